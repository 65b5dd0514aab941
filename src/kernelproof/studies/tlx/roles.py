"""Times our Hopper kernel with and without a separate producer, by tile size and ring depth."""

from collections.abc import Callable
from functools import partial

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.figure import Figure
from torch import Tensor

from kernelproof.gpu import streams
from kernelproof.gpu.driver import BOX_COLUMNS
from kernelproof.gpu.jit import ceil_div
from kernelproof.lab import Results, speedup, style
from kernelproof.lab.bench.roster import THE_DATA
from kernelproof.lab.bench.stats import milliseconds
from kernelproof.lab.bench.tidy import join
from kernelproof.lab.claims.register import number
from kernelproof.lce.cuda import hopper
from kernelproof.lce.cuda.hopper_tiles import Tile
from kernelproof.studies.tlx import roles_kernel
from kernelproof.studies.tlx.lineup import Lineup
from kernelproof.studies.tlx.oracle import Oracle
from kernelproof.studies.tlx.roles_kernel import Variant
from kernelproof.studies.tlx.workloads import Inputs, Shape

SEPARATE, SHARED = f"{style.OURS}, separate producer", style.OURS_NO_PRODUCER
TILES = tuple(Tile.deepest(*shape) for shape in ((1, 128, 64), (2, 128, 64), (2, 224, 64), (3, 224, 32)))
MOST_SLOTS = 5
OPERATIONS_A_CYCLE = 4096  # of one Hopper multiprocessor, in 16 bits


def name(variant: Variant) -> str:
    return SEPARATE if variant.separate else SHARED


def tile_name(tile: Tile) -> str:
    return f"{tile.columns} × {tile.rows}"


def product_cycles(tile: Tile) -> int:
    """For which one chunk keeps the tensor cores busy."""
    return 2 * tile.columns * tile.rows * tile.depth // OPERATIONS_A_CYCLE


def variants() -> list[Variant]:
    """Without a producer, one slot is always being refilled, so a ring of one cannot work."""
    return [
        Variant(tile._replace(stages=slots), separate)
        for tile in TILES
        for separate in (True, False)
        for slots in range(1 if separate else 2, min(tile.stages, MOST_SLOTS) + 1)
    ]


def predict(shape: Shape) -> pd.DataFrame:
    """What each size of tile asks of the L2 cache, for the candidates' product."""
    rows = []
    for tile in TILES:
        chunks = tile.needed(shape.batch * ceil_div(shape.n, BOX_COLUMNS), shape.m) * ceil_div(shape.k_cand, tile.depth)
        cycles, loaded = product_cycles(tile), tile.stage_bytes
        rows.append((tile_name(tile), tile.consumers, tile.depth, cycles, loaded / cycles, chunks * loaded / 1e9))
    columns = ["tile", "consumers", "K in a chunk", "cycles a chunk", "bytes a cycle", "GB loaded"]
    return pd.DataFrame(rows, columns=columns)


def prepare(lineup: Lineup) -> tuple[Inputs, Oracle] | None:
    """None, with the reason kept, where the kernel cannot run."""
    reason: str | None = "needs a GPU of the Hopper generation"
    if lineup.run.on_gpu and (stream := streams.current_stream(lineup.run.device)).capability == (9, 0):
        if (inputs := lineup.attempt(THE_DATA, "", lineup.generate, lineup.shape)) is None:
            return None
        with stream.selected():
            reason = hopper.obstacle(inputs.user, inputs.cand, stream)
        if reason is None:
            oracle = lineup.attempt(THE_DATA, "", Oracle, inputs)
            return None if oracle is None else (inputs, oracle)
        reason = f"cannot run, since {reason}"
    lineup.leave_out("our Hopper kernel", "", str(reason))
    return None


def check(lineup: Lineup, work: tuple[Inputs, Oracle] | None) -> pd.DataFrame:
    """Each variant's error. One beyond what is allowed raises."""
    rows = []
    if work:
        inputs, oracle = work
        roles_kernel.compile_together(variant.program(lineup.dtype) for variant in variants())
        for variant, call in _calls(inputs).items():
            rows.append((*_key(variant), oracle.check(str(variant), call), oracle.allowed))
    return pd.DataFrame(rows, columns=["case", "slots", "contender", "error", "allowed"])


def measure(lineup: Lineup, work: tuple[Inputs, Oracle] | None) -> pd.DataFrame:
    if not work:
        return join([]).assign(slots=0)
    calls = {str(variant): call for variant, call in _calls(work[0]).items()}
    samples = lineup.time("", calls, lineup.run.pick(quick=10, full=30))
    keys = samples["contender"].map({str(variant): _key(variant) for variant in variants()})
    return samples.assign(case=keys.str[0], slots=keys.str[1], contender=keys.str[2])


def gains(samples: pd.DataFrame) -> pd.DataFrame:
    """For each tile, both forms at their best ring depth, and what the producer is worth between the two."""
    rows = []
    for case, of_tile in samples.groupby("case", sort=False):
        medians = milliseconds(of_tile, "slots").sort_values("median").drop_duplicates("contender")
        best = medians.set_index("contender")[["slots", "median"]]
        gain = speedup(of_tile.merge(medians[["slots", "contender"]]), SEPARATE, SHARED)
        rows.append((case, *best.loc[SHARED], *best.loc[SEPARATE], *gain))
    columns = ["tile", "slots without", "ms without", "slots with", "ms with", "gain", "low", "high"]
    return pd.DataFrame(rows, columns=columns)


def conclusion(samples: pd.DataFrame) -> str:
    if samples.empty:
        return "Nothing could be measured here."
    table = gains(samples)
    best = table.loc[table["ms with"].idxmin()]
    depths = samples[(samples["case"] == best["tile"]) & (samples["contender"] == SEPARATE)]
    ms = depths.groupby("slots")["seconds"].median() * 1e3
    return (
        f"A separate producer is worth {number(best['gain'])}× at the fastest tile, {best['tile']}, and "
        f"{number(table['gain'].min())}× to {number(table['gain'].max())}× over all tiles. At that tile the ring is "
        f"worth {number(ms[1] / ms.min())}× over a single slot, and the tile itself "
        f"{number(table['ms with'].max() / best['ms with'])}× over the slowest."
    )


def draw(results: Results) -> Figure | None:
    if (samples := results.tables["samples"]).empty:
        return None
    panels = milliseconds(samples, ["case", "slots"]).groupby("case", sort=False)
    figure, axes = plt.subplots(1, len(panels), figsize=(12, 4), sharex=True, sharey=True, squeeze=False)
    for ax, (case, times) in zip(axes[0], panels, strict=True):
        style.lines(ax, times, "slots")
        ax.set(title=f"Tile of {case}", xlabel="slots in the ring", xticks=range(1, MOST_SLOTS + 1))
    axes[0, 0].set(ylabel="ms for the whole call", ylim=(0, None))
    style.legend(figure)
    return figure


def _key(variant: Variant) -> tuple[str, int, str]:
    return tile_name(variant.tile), variant.tile.stages, name(variant)


def _calls(inputs: Inputs) -> dict[Variant, Callable[[], Tensor]]:
    return {variant: partial(roles_kernel.compress, variant, inputs) for variant in variants()}
