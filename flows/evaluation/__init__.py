"""The bound over a data set, comparisons and out-of-distribution scores."""
