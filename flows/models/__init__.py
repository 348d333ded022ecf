"""Lifts, the bound, the model and its presets."""
