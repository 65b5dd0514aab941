"""Three of the libraries in a row: from files to topics."""
