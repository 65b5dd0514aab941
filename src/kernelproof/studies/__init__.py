"""One study per paper: its workloads, its providers, its design as published, and its figures."""
