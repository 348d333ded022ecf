"""Layers and conditioner networks. Nothing here knows what a flow is."""
