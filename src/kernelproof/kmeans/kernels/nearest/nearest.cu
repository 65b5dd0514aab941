// Each point's nearest k centroids. cuda/shortlists.py launches these in this order, the middle two once per slab.
#include "pack.cuh"
#include "score.cuh"
#include "tighten.cuh"
#include "settle.cuh"
