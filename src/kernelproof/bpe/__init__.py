"""Exact byte-level BPE on the GPU."""

from kernelproof.bpe.accelerated import accelerate
from kernelproof.bpe.tokenizer import Tokenizer

__all__ = ["Tokenizer", "accelerate"]
