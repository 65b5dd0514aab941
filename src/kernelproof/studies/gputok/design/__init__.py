"""GPUTOK as published: its kernels rebuilt, and a CPU model of the rule in its released code."""
