"""Exact byte-level BPE on the GPU."""

from kernelproof.bpe.tokenizer import Tokenizer

__all__ = ["Tokenizer"]
