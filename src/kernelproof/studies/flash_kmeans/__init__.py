"""Flash-KMeans (arXiv:2603.09229): its workloads, its release and the other k-means libraries."""
