"""Runs notebooks through papermill, one after another."""
