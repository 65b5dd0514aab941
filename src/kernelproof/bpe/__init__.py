"""Exact byte-level BPE for GPT-2, on the GPU."""

from kernelproof.bpe.tokenizer import Tokenizer

__all__ = ["Tokenizer"]
