"""The caller's arrays: their validation, and the views of them that the rest of the package reads."""
