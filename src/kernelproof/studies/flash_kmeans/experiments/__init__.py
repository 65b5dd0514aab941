"""What notebooks 20 to 26 check and time."""
