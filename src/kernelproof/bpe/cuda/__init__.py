"""Uploads texts and tables, and launches the kernels in `kernels/`."""
