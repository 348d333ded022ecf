"""Normalizing flows on images."""
