"""What the linear compression notebooks measure."""
