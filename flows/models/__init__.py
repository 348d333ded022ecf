"""A model with its weights: its compiled functions, loading it, and the check of a user's own code."""
