"""The array store that training and evaluation read, and the readers that fill it. No model code."""
