"""Say what this environment has, and whether the GPU can be used."""

import argparse
import platform
import sys
from importlib import metadata
from pathlib import Path

from kernelproof import __version__
from kernelproof.commands import lab_install_command

_PACKAGES = {
    "libraries": ("torch", "numpy", "tiktoken", "huggingface_hub"),
    "GPU": ("triton", "cupy-cuda12x", "cupy-cuda13x"),
    "notebooks": (
        *("papermill", "ipykernel", "jupyterlab", "pydantic"),
        *("pandas", "seaborn", "transformers", "scikit-learn"),
    ),
    "peers": (
        *("gigatoken", "fastokens"),
        *("flash-kmeans", "flashlib", "fast-pytorch-kmeans", "fastkmeans", "faiss-cpu", "faiss-gpu"),
        *("fbgemm-gpu", "fbgemm-gpu-cpu"),
    ),
}


def configure(_: argparse.ArgumentParser) -> None:
    """It has no options."""


def main(_: argparse.Namespace) -> int:
    from kernelproof.gpu.device import GpuUnusableError, gpu_facts, resolve_device

    print(f"{'python':<11}{platform.python_version()} at {sys.executable}")
    print(f"{'package':<11}kernelproof {__version__} at {Path(__file__).parents[1]}")
    for group, packages in _PACKAGES.items():
        print(f"{group:<11}{', '.join(map(_installed, packages))}")
    if any(_installed(package).startswith("no ") for package in _PACKAGES["notebooks"]):
        print(f"{'':<11}For the notebooks, run: {lab_install_command()}")
    try:
        gpu = gpu_facts(resolve_device())
    except GpuUnusableError as error:
        print(f"{'device':<11}UNUSABLE. {error}")
        return 1
    if gpu is None:
        print(f"{'device':<11}the CPU. No GPU is visible, so the claims that need one will be 'not tested'.")
    else:
        print(f"{'device':<11}{gpu['name']}, compute capability {gpu['capability']}, ready")
        print(f"{'driver':<11}{gpu['driver']}, up to CUDA {gpu['driver_cuda']}; torch uses CUDA {gpu['torch_cuda']}")
    return 0


def _installed(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"no {package}"
