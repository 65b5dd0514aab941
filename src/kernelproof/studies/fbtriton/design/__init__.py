"""Our rebuild of the published design. Its modules import Triton."""
