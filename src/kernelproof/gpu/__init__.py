"""What the libraries share: choosing a device and compiling CUDA for it."""
