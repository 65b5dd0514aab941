"""Notebooks run by hand: JupyterLab, the copies that it edits, and cells that are run again."""
