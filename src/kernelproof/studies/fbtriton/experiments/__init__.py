"""The benchmarks. Each checks a whole training step before it times any part of one."""
