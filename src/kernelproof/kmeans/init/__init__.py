"""Initialization: k-means++, random rows or given centres, and the best of `n_init` runs."""
