"""One study per paper: its workloads, its contenders, its design as published, and its figures."""
