"""Hand-written kernels, a folder each, and what they share."""
