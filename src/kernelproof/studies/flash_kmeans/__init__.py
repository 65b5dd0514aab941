"""Flash-KMeans (arXiv:2603.09229): workloads, providers, an FP64 reference, experiments and plots."""
