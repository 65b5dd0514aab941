"""The most memory that checking and timing a workload takes. An upper bound, since nothing tries a smaller one."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from kernelproof.lab import Run, Suite
from kernelproof.lab.bench import sizing
from kernelproof.lab.bench.timing import FLUSH_BYTES
from kernelproof.lab.style import FBGEMM, is_yours

if TYPE_CHECKING:
    from kernelproof.studies.fbtriton.workloads import Bags

MOST_LAYERS = 6  # ours, ours with its defaults, the release, the rebuild, FBGEMM and the reader's
_USABLE = 0.88  # of the free memory. The rest is for the gaps in torch's allocator
_LOADED_LATER = 256 << 20  # kernels and cuBLAS's workspace
# Bytes per lookup. Notebook 34 records 40 for FBGEMM's sort; making the batch and the reference takes a little more.
_SCRATCH, _SORTING_WEIGHTS = 64, 32


@dataclass(frozen=True)
class Budget:
    """The memory for one workload, and who shares it."""

    memory: float
    layers: int  # alive together, since they are interleaved
    functions: int  # the reader's, each of which gets its own gradient and batch
    with_torch: bool  # which is timed alone, after them
    threshold: int  # the design's: it keeps a row of sums for each segment that may be as long

    @classmethod
    def of(cls, run: Run, threshold: int, *, for_torch: bool, suite: Suite | None = None) -> "Budget":
        """With a suite, only its providers count, and torch only if it has to stand in for FBGEMM."""
        from kernelproof.studies.fbtriton.providers import LAYERS  # which imports this module

        LAYERS.keep_only((), run.device)  # an earlier cell's
        memory = _USABLE * sizing.room(run.device) - (FLUSH_BYTES + _LOADED_LATER) * run.on_gpu
        if suite is None:
            return cls(memory, MOST_LAYERS, 1, for_torch, threshold)
        kinds = {type(provider) for provider in suite.providers.values() if not provider.timed_alone}
        functions = sum(map(is_yours, suite.providers))
        return cls(memory, len(kinds), functions, for_torch and FBGEMM not in suite.providers, threshold)

    def needed(self, workload: "Bags") -> int:
        lookups, output = workload.lookups, workload.output_bytes
        bags = workload.batch * len(workload.rows)
        # The tables' first values, the gradient, the batch and the reference's weight for each lookup.
        inputs = workload.table_bytes + output + (16 + 4 * workload.weighted) * lookups + 8 * bags
        sums = 4 * max(workload.widths) * min(lookups // self.threshold, sum(workload.rows))
        scratch = 2 * output + (_SCRATCH + _SORTING_WEIGHTS * workload.weighted) * lookups + 16 * bags
        scratch += sums + reference_pooling(workload) + self.functions * (output + 12 * lookups)
        alone = 2 * layer(workload) + torch_scratch(workload)  # notebook 34 counts its memory on a second layer
        return inputs + max(self.layers * layer(workload) + scratch, alone * self.with_torch)

    def holds(self, workload: "Bags") -> bool:
        return self.needed(workload) <= self.memory


def layer(workload: "Bags") -> int:
    """The tables and Adagrad's state."""
    return workload.table_bytes + 4 * sum(workload.rows)


def reference_pooling(workload: "Bags") -> int:
    """The reference pads every bag of a sample to the longest, and keeps some lines of output in FP64."""
    return (48 * workload.longest_bag + 1024) * sum(workload.widths)


def torch_scratch(workload: "Bags") -> int:
    """A gradient for every lookup, and several fp32 copies of each row that may be used."""
    size, total = workload.dtype.itemsize, 3 * workload.output_bytes + 2 * _SCRATCH * workload.lookups
    for (rows, width), bag in zip(workload.tables, workload.bags, strict=True):
        lookups = workload.batch * bag
        total += width * ((1 + workload.weighted) * size * lookups + (10 + 2 * size) * min(rows, lookups))
    return total


def has_room_for_torch(workload: "Bags", room: float) -> bool:
    return layer(workload) + torch_scratch(workload) + FLUSH_BYTES <= _USABLE * room
