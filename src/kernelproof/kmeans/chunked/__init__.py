"""K-means a chunk at a time: for data larger than the device, sharded across ranks, or fitted with checkpoints."""
