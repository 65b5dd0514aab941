"""Streams files of any size through the tokenizer, into shards that `numpy.memmap` opens."""

from kernelproof.bpe.corpus.job import tokenize_files
from kernelproof.bpe.corpus.shards import Shards
from kernelproof.readers.records import BrokenRecordError

__all__ = ["BrokenRecordError", "Shards", "tokenize_files"]
