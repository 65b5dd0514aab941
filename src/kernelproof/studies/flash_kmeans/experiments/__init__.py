"""What notebooks 20 to 25 check and time."""
