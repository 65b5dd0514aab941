"""Plumbing that needs no GPU: array conversion, file I/O, argument validation, and torch's private calls."""
