"""Stored results: their format, their provenance, and how they are replaced."""

from kernelproof.lab.results.store import Results, load_results

__all__ = ["Results", "load_results"]
