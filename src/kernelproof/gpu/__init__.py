"""What the libraries share: devices, CUDA compilation and launches, arrays, argument checks, files and ranks."""
