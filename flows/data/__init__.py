"""The array store that training and evaluation read."""
