"""The benchmarks, and what follows from them. Fresh interpreters import this file, so it imports nothing."""
