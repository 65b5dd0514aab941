"""The working memory of a training step."""

import gc

import pandas as pd
import torch

from kernelproof.lab.bench.roster import THE_DATA
from kernelproof.lab.bench.tidy import join
from kernelproof.studies.fbtriton import batches
from kernelproof.studies.fbtriton.lineup import ENTRIES, Lineup
from kernelproof.studies.fbtriton.workloads import Workload


def sweep(lineup: Lineup, workloads: list[Workload]) -> pd.DataFrame:
    """A row for each workload and contender. Empty without a GPU, whose allocator does the counting."""
    lineup.keep_only(())
    chosen = workloads if lineup.run.on_gpu else []
    return join(lineup.attempt(THE_DATA, workload, _of_workload, lineup, workload) for workload in chosen)


def _of_workload(lineup: Lineup, workload: Workload) -> pd.DataFrame:
    # Whatever was freed during a measurement would be taken off it. So old layers go now, and new ones stay.
    gc.collect()
    layers, device = [], lineup.run.device
    batch = batches.generate(workload, device, lineup.run.seed)
    gradient = torch.ones(workload.batch, sum(workload.widths), device=device)
    kept = workload.table_bytes + 4 * sum(workload.rows) + workload.output_bytes

    def peak(name: str) -> int:
        """Of a new layer, so that scratch which it keeps from step to step counts too."""
        torch.empty(1, device=device)  # makes the allocator take back what other streams have finished with
        before = _requested("current")
        layers.append(ENTRIES[name].build(workload.tables, device))
        forward = layers[-1].bind(batch)
        torch.cuda.reset_peak_memory_stats()
        for _ in range(2):
            forward().backward(gradient)
            torch.cuda.synchronize()
        return _requested("peak") - before - kept

    rows = []
    for name in lineup.names:
        if (extra := lineup.attempt(name, workload, peak, name)) is not None:
            rows.append((workload.name, name, extra, extra / len(batch.indices)))
    return pd.DataFrame(rows, columns=["case", "contender", "peak_bytes", "bytes_per_lookup"])


def _requested(which: str) -> int:
    """What was asked of the allocator. What it hands out is rounded up by as much as a small batch needs in all."""
    return int(torch.cuda.memory_stats()[f"requested_bytes.all.{which}"])
