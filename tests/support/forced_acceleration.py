"""Makes `kernelproof.accelerate` take its GPU path for inputs of every length, after every change, GPU or none."""

import contextlib

import torch

from kernelproof.bpe.accelerated import accelerator, break_even
from kernelproof.bpe.cpu_encoder import CpuEncoder


def force(monkeypatch, encoder):
    """`encoder` is "gpu", "reference", or "host build", which needs the fixture `host_stream` too."""
    monkeypatch.setattr(break_even, "FIXED_COST", 0)
    monkeypatch.setattr(accelerator.Accelerator, "_has_waited", lambda self: True)
    if encoder != "gpu":
        monkeypatch.setattr(accelerator, "find_gpu", lambda asked: torch.device("cpu"))
        monkeypatch.setattr(accelerator, "own_stream", lambda device: contextlib.nullcontext)
    if encoder == "reference":
        monkeypatch.setattr(accelerator, "GpuEncoder", lambda vocabulary, device: CpuEncoder(vocabulary))
