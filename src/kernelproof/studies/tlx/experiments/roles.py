"""Times our Hopper kernel with and without a separate producer warpgroup, by tile size and pipeline depth."""

from collections.abc import Mapping
from functools import partial

import pandas as pd
import torch

from kernelproof.gpu import streams
from kernelproof.gpu.driver import BOX_COLUMNS
from kernelproof.gpu.jit import ceil_div
from kernelproof.lab import Run, milliseconds, speedup, style
from kernelproof.lab.claims.register import number
from kernelproof.lce.cuda import hopper
from kernelproof.lce.cuda.hopper_tiles import Tile
from kernelproof.studies.tlx.experiments import roles_kernel
from kernelproof.studies.tlx.experiments.roles_kernel import Variant
from kernelproof.studies.tlx.providers import Call, Compressor
from kernelproof.studies.tlx.workloads import Inputs, Shape

SEPARATE, SHARED = f"{style.OURS}, separate producer", style.OURS_NO_PRODUCER
TILES = tuple(Tile.deepest(*shape) for shape in ((1, 128, 64), (2, 128, 64), (2, 224, 64), (3, 224, 32)))
MOST_STAGES = 5
FLOP_PER_CYCLE = 4096  # of one Hopper SM, in 16 bits


class Build(Compressor):
    """One build of our kernel. `key` is how the tables name it: by tile, stages and form."""

    padded = False

    def __init__(self, variant: Variant) -> None:
        self.variant = variant
        self.key = tile_name(variant.tile), variant.tile.stages, SEPARATE if variant.separate else SHARED
        super().__init__("{2}, {0}, {1} stages".format(*self.key))

    def compress(self, inputs: Inputs) -> Call:
        return partial(roles_kernel.compress, self.variant, inputs)


def builds(dtype: torch.dtype) -> list[Build]:
    """Compiled on every core. Without a producer one stage is always being refilled, so it takes at least two."""
    variants = [
        Variant(tile._replace(stages=stages), separate)
        for tile in TILES
        for separate in (True, False)
        for stages in range(1 if separate else 2, min(tile.stages, MOST_STAGES) + 1)
    ]
    roles_kernel.compile_together(variant.program(dtype) for variant in variants)
    return list(map(Build, variants))


def obstacle(run: Run, shape: Shape) -> str | None:
    """Why the kernel cannot run here."""
    if not run.on_gpu or (stream := streams.current_stream(run.device)).capability != (9, 0):
        return "needs a GPU of the Hopper generation"
    sizes = (shape.users, shape.k_user, shape.n), (shape.batch, shape.k_cand, shape.n)
    user, cand = (torch.empty(size, dtype=torch.float16, device="meta") for size in sizes)
    with stream.selected():
        reason = hopper.obstacle(user, cand, stream)
    return reason and f"cannot run, since {reason}"


def by_tile(table: pd.DataFrame, providers: Mapping[str, Build]) -> pd.DataFrame:
    """With each build's name split into its tile as the case, its stages, and its form."""
    keys = [providers[name].key for name in table["contender"]]
    return table.assign(**dict(pd.DataFrame(keys, columns=["case", "slots", "contender"]).items()))


def tile_name(tile: Tile) -> str:
    return f"{tile.columns} × {tile.rows}"


def product_cycles(tile: Tile) -> int:
    """For which one chunk keeps the tensor cores busy."""
    return 2 * tile.columns * tile.rows * tile.depth // FLOP_PER_CYCLE


def predict(shape: Shape) -> pd.DataFrame:
    """What each size of tile asks of the L2 cache, for the candidates' product."""
    rows = []
    for tile in TILES:
        chunks = tile.needed(shape.batch * ceil_div(shape.n, BOX_COLUMNS), shape.m) * ceil_div(shape.k_cand, tile.depth)
        cycles, loaded = product_cycles(tile), tile.stage_bytes
        rows.append((tile_name(tile), tile.consumers, tile.depth, cycles, loaded / cycles, chunks * loaded / 1e9))
    columns = ["tile", "consumers", "K in a chunk", "cycles a chunk", "bytes a cycle", "GB loaded"]
    return pd.DataFrame(rows, columns=columns)


def gains(samples: pd.DataFrame) -> pd.DataFrame:
    """For each tile, both forms at their best pipeline depth, and what the producer is worth between the two."""
    rows = []
    for case, of_tile in samples.groupby("case", sort=False):
        medians = milliseconds(of_tile, "slots").sort_values("median").drop_duplicates("contender")
        best = medians.set_index("contender")[["slots", "median"]]
        gain = speedup(of_tile.merge(medians[["slots", "contender"]]), SEPARATE, SHARED)
        rows.append((case, *best.loc[SHARED], *best.loc[SEPARATE], *gain))
    columns = ["tile", "stages without", "ms without", "stages with", "ms with", "gain", "low", "high"]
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
        f"{number(table['gain'].min())}× to {number(table['gain'].max())}× over all tiles. There the pipeline is "
        f"worth {number(ms[1] / ms.min())}× over a single stage, and the tile itself "
        f"{number(table['ms with'].max() / best['ms with'])}× over the slowest."
    )
