"""Invertible maps. Nothing here knows of data, ranks or files."""
