"""The Jupyter kernels that notebooks run in: started ahead, and never left behind."""
