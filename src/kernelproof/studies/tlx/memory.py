"""The memory that a call holds beyond its inputs and output."""

import gc

import pandas as pd
import torch

from kernelproof.lab.bench.tidy import has
from kernelproof.lab.style import OURS
from kernelproof.studies.tlx import ladder
from kernelproof.studies.tlx.contenders import OURS_UNPADDED, TORCH_FORMS
from kernelproof.studies.tlx.forms import Call
from kernelproof.studies.tlx.lineup import Lineup
from kernelproof.studies.tlx.workloads import Shape, round_up

TARGET = "lce.memory"
TILE_M, TILE_N, TILE_K = 256, 64, 64  # the most by which each size may be rounded up


def allowance(shape: Shape, dtype: torch.dtype) -> int:
    """Bytes for the per-user results in fp32 and for both weights, in whole tiles. The library is not asked."""
    m, k = round_up(shape.m, TILE_M), round_up(shape.k_user, TILE_K) + round_up(shape.k_cand, TILE_K)
    return 4 * shape.users * m * round_up(shape.n, TILE_N) + dtype.itemsize * m * k


def measure(lineup: Lineup, calls: dict[str, Call]) -> pd.DataFrame:
    """A row for each contender. Empty without a GPU, whose allocator does the counting."""
    gc.collect()  # whatever was freed during a call would be taken off its count
    rows = [(name, extra_bytes(call)) for name, call in calls.items() if lineup.run.on_gpu]
    table = pd.DataFrame(rows, columns=["contender", "peak_bytes"])
    return table.assign(allowances=table["peak_bytes"] / allowance(lineup.shape, lineup.dtype))


def extra_bytes(call: Call) -> int:
    """As asked of torch's allocator, which hands out rounder sizes."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    out = call()
    return int(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - out.nbytes)


def judge(lineup: Lineup, table: pd.DataFrame) -> None:
    if not (lineup.at_metas_shape and has(table, OURS, OURS_UNPADDED)):
        lineup.run.not_tested(TARGET, ladder.why_not(lineup, OURS, OURS_UNPADDED))
        return
    used = table.set_index("contender")["allowances"]
    peers = used[used.index.isin(TORCH_FORMS)]
    best = "" if peers.empty else f"{peers.idxmin()}: {peers.min():.3g} times"
    lineup.run.target(TARGET, float(used[[OURS, OURS_UNPADDED]].max()), best_peer=best)
