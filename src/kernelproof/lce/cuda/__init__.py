"""The launchers of the GPU path. They import Triton, so they are loaded only once a GPU is in use."""
