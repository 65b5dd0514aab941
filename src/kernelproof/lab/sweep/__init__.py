"""One notebook over a grid of parameters. A stored sweep is `Results`, which `is_sweep` tells and `draw` shows."""

from kernelproof.lab.sweep.figure import draw
from kernelproof.lab.sweep.layout import NAME, is_sweep

__all__ = ["NAME", "draw", "is_sweep"]
