"""Stored results as files for a paper or slides, and as one HTML page."""
