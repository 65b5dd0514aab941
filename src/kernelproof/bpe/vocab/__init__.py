"""Loads, checks and caches vocabularies."""
