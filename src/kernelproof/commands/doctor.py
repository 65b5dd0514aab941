"""Say what this environment has, and whether the GPU can be used."""

import argparse
import platform
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from kernelproof import __version__
from kernelproof.commands import lab_install_command

_PACKAGES = {
    "libraries": ("torch", "numpy", "tiktoken", "huggingface_hub", "scikit-learn"),
    "GPU": ("triton", "cupy-cuda12x", "cupy-cuda13x", "cuda-bindings"),
    "notebooks": (
        *("papermill", "ipykernel", "jupyterlab", "pydantic"),
        *("pandas", "seaborn", "transformers"),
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
    from kernelproof.gpu.card import SWITCH, card_of, free_memory
    from kernelproof.gpu.device import GpuUnusableError, gpu_facts, resolve_device
    from kernelproof.gpu.triton_launch import TESTED_TRITONS, untested_triton

    print(f"{'python':<11}{platform.python_version()} at {sys.executable}")
    print(f"{'package':<11}kernelproof {__version__} at {Path(__file__).parents[1]}")
    for group, packages in _PACKAGES.items():
        print(f"{group:<11}{', '.join(map(_installed, packages))}")
    if any(_installed(package).startswith("no ") for package in _PACKAGES["notebooks"]):
        print(f"{'':<11}For the notebooks, run: {lab_install_command()}")
    if find_spec("triton") and (version := untested_triton()):
        print(
            f"{'':<11}Triton {version} is not one of those tested ({', '.join(TESTED_TRITONS)}). "
            "Launches cost the host more, and the rebuild of TLX's step 4 is left out."
        )
    try:
        device = resolve_device()
    except (GpuUnusableError, ValueError) as error:  # the latter for a wrong emulation setting
        print(f"{'device':<11}UNUSABLE. {error}")
        return 1
    if (gpu := gpu_facts(device)) is None:
        print(f"{'device':<11}the CPU. No GPU is visible, so the claims that need one will be 'not tested'.")
        return 0
    card = card_of(device)
    print(f"{'device':<11}{card.name}, compute capability {gpu['capability']}, ready")
    if card.emulated:
        print(f"{'':<11}EMULATED, as {SWITCH} asks: the limits are a lesser card's, but the speed is not.")
    print(
        f"{'limits':<11}{min(free_memory(device), card.memory_bytes) / 1e9:.1f} of {card.memory_bytes / 1e9:.1f} GB "
        f"free, {card.multiprocessors} SMs, {card.shared_limit // 1024} KB of shared memory per block, "
        f"{'slow' if card.slow_float64 else 'fast'} float64"
    )
    print(f"{'driver':<11}{gpu['driver']}, up to CUDA {gpu['driver_cuda']}; torch uses CUDA {gpu['torch_cuda']}")
    return 0


def _installed(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"no {package}"
