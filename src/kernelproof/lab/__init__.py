"""The test bench: timing, verdicts, results and figures. Needs the `lab` extra; the libraries never import it."""

from kernelproof.lab import display, style
from kernelproof.lab.bench.benchmark import Benchmark, Entries, Mismatch, Provider, Row, Unavailable, Workload
from kernelproof.lab.bench.peers import Peer, load_peer
from kernelproof.lab.bench.stats import Estimate, break_even, median, milliseconds, ratio, speedup, speedups, summarize
from kernelproof.lab.bench.suite import Suite
from kernelproof.lab.bench.timing import Clock, Contender, measure
from kernelproof.lab.bench.worker import Process
from kernelproof.lab.datasets import Corpus, load_corpus
from kernelproof.lab.results import Results
from kernelproof.lab.run import Run
from kernelproof.lab.vectors import load_vectors

__all__ = [
    "Benchmark",
    "Clock",
    "Contender",
    "Corpus",
    "Entries",
    "Estimate",
    "Mismatch",
    "Peer",
    "Process",
    "Provider",
    "Results",
    "Row",
    "Run",
    "Suite",
    "Unavailable",
    "Workload",
    "break_even",
    "display",
    "load_corpus",
    "load_peer",
    "load_vectors",
    "measure",
    "median",
    "milliseconds",
    "ratio",
    "speedup",
    "speedups",
    "style",
    "summarize",
]
