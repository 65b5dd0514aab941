"""Launchers of the update: the full one, and the one that a fit repeats."""
