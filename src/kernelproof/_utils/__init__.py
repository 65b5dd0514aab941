"""Plumbing that the other parts share."""
