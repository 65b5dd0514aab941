"""What comes before merging: special tokens, normalization, and the split into pieces."""
