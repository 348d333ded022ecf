"""The stored form of a model and its training state."""
