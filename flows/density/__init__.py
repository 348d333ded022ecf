"""From a flow to a density of images: the data space, lifts, conditions, the base density and the bound."""
