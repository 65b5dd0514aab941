"""Embedding tables shared out among the ranks of a process group."""
