"""K-means a chunk at a time: for data larger than the device, shared among ranks, or fitted with checkpoints."""
