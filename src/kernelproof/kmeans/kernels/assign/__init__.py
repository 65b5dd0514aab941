"""The kernels that find each point's nearest centroid."""
