"""Drawing figures from stored results."""
