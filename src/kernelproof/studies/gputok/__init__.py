"""GPUTOK (arXiv 2603.02597): its design rebuilt, its workloads, and the tokenizers it is compared with."""
