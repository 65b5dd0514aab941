"""What one block of our Hopper kernel does when, from clocks that the kernel reads itself."""

from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from numpy.typing import NDArray

from kernelproof.gpu.jit import ceil_div
from kernelproof.lab import Results, style
from kernelproof.lab.bench.stats import milliseconds
from kernelproof.lab.bench.tidy import join
from kernelproof.lab.plotting import canvas
from kernelproof.studies.tlx import roles, roles_kernel
from kernelproof.studies.tlx.lineup import Lineup
from kernelproof.studies.tlx.oracle import Oracle
from kernelproof.studies.tlx.roles_kernel import Variant
from kernelproof.studies.tlx.workloads import Inputs

# The roles are compared at two consumers. With three, one that also loads has no registers left for the clocks.
_TWO, _THREE = roles.TILES[-2:]
VARIANTS = Variant(_TWO, False), Variant(_TWO, True), Variant(_THREE._replace(stages=2), True), Variant(_THREE, True)
CYCLES_DRAWN = 10_000
WITH_CLOCKS, WITHOUT_CLOCKS = "with clocks", "without clocks"
COPY, DATA, TURN, PRODUCTS, OTHER = "copy under way", "waits for data", "waits for its turn", "products", "epilogue"
LOADS = "asks for a copy"
_SHADES = {
    COPY: "#E69F00", DATA: "#D55E00", TURN: "#DDDDDD", PRODUCTS: style.colour(style.OURS), OTHER: "#009E73",
    LOADS: style.INK,
}  # fmt: skip
_COLUMNS = ["case", "lane", "tile", "chunk", "activity", "start", "end"]


def record(lineup: Lineup, work: tuple[Inputs, Oracle] | None) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A row for each span of block 0's time, in cycles; and timings that show what reading the clocks costs."""
    if not work:
        return pd.DataFrame(columns=_COLUMNS), join([])
    inputs, oracle = work
    roles_kernel.compile_together(variant.program(lineup.dtype, traced=True) for variant in VARIANTS)
    found, samples = [], []
    for variant in VARIANTS:
        clocks = roles_kernel.blank_clocks(variant.tile, lineup.run.device)
        untraced = partial(roles_kernel.compress, variant, inputs)
        oracle.check(_case(variant), traced := partial(untraced, clocks))
        samples.append(lineup.time(_case(variant), {WITHOUT_CLOCKS: untraced, WITH_CLOCKS: traced}, 10))
        chunks = ceil_div(lineup.shape.k_cand, variant.tile.depth)
        found.append(spans(variant, clocks.cpu().numpy(), chunks))  # of the last timed call
    return join(found), join(samples)


def spans(variant: Variant, clocks: NDArray[np.int32], chunks_in_a_tile: int) -> pd.DataFrame:
    """A clock of zero was never written: the block ran out of tiles."""
    cycles = np.where(clocks == 0, np.nan, clocks - clocks[0, 0, 0])  # in 32 bits, so the counter may wrap
    rows, slots = [], variant.tile.stages
    for chunk in range(cycles.shape[1]):
        where = chunk // chunks_in_a_tile, chunk
        rows.append((f"slot {chunk % slots + 1}", *where, COPY, *cycles[-1, chunk, :2]))
        for consumer, of_consumer in enumerate(cycles[:-1]):
            lane, (wants_slot, has_slot, has_turn, started, finished) = f"consumer {consumer + 1}", of_consumer[chunk]
            rows += [(lane, *where, DATA, wants_slot, has_slot), (lane, *where, TURN, has_slot, has_turn)]
            rows.append((lane, *where, PRODUCTS, has_turn, finished))
            if chunk + 1 < len(of_consumer):
                rows.append((lane, *where, OTHER, finished, of_consumer[chunk + 1, 0]))
            if not variant.separate and consumer == 0 and chunk + slots - 1 < len(of_consumer):
                rows.append((lane, *where, LOADS, started, cycles[-1, chunk + slots - 1, 0]))
    table = pd.DataFrame([(_case(variant), *row) for row in rows], columns=_COLUMNS)
    return table.dropna().astype({"start": int, "end": int})


def summarize(timeline: pd.DataFrame, samples: pd.DataFrame) -> pd.DataFrame:
    """Over the traced tiles but the first, which starts from an empty ring."""
    rows, needed = [], {_case(variant): roles.product_cycles(variant.tile) for variant in VARIANTS}
    for case, of_case in timeline[timeline["tile"] >= min(1, timeline["tile"].max())].groupby("case", sort=False):
        lengths = (of_case["end"] - of_case["start"]).groupby(of_case["activity"]).mean()
        first_consumer = of_case[of_case["lane"] == "consumer 1"]
        pace = (first_consumer["end"].max() - first_consumer["start"].min()) / first_consumer["chunk"].nunique()
        ms = milliseconds(samples[samples["case"] == case]).set_index("contender")["median"]
        shares = 100 * needed[str(case)] / pace, 100 * lengths[DATA] / pace
        rows.append((case, pace, *shares, lengths.get(COPY, np.nan), ms[WITHOUT_CLOCKS], ms[WITH_CLOCKS]))
    columns = ["cycles a chunk", "tensor cores busy, %", "a consumer waits for data, %", "cycles a copy"]
    return pd.DataFrame(rows, columns=["case", *columns, f"ms {WITHOUT_CLOCKS}", f"ms {WITH_CLOCKS}"])


def draw(results: Results) -> Figure | None:
    if (timeline := results.tables["timeline"]).empty:
        return None
    lanes = timeline.groupby("case", sort=False)["lane"].nunique()
    lanes = lanes[canvas.this_page(list(lanes.index), list(0.2 * lanes + 0.4), margin=1)]
    cases, size = (
        timeline[timeline["case"].isin(lanes.index)].groupby("case", sort=False),
        (12, 1 + 0.29 * sum(lanes + 1)),
    )
    figure, axes = plt.subplots(len(cases), 1, figsize=size, sharex=True, height_ratios=lanes + 1, squeeze=False)
    for ax, (case, of_case) in zip(axes[:, 0], cases, strict=True):
        _draw_lanes(ax, of_case)
        ax.set_title(str(case))
    axes[-1, 0].set(xlabel="cycles from the start of a tile", xlim=(-CYCLES_DRAWN / 2, CYCLES_DRAWN / 2))
    style.legend(figure, {activity: Patch(color=shade) for activity, shade in _SHADES.items()})
    return figure


def _draw_lanes(ax: Axes, of_case: pd.DataFrame) -> None:
    middle_tile = of_case[(of_case["tile"] == (of_case["tile"].max() + 1) // 2) & (of_case["activity"] == PRODUCTS)]
    origin = middle_tile["start"].min()
    lanes = sorted(of_case["lane"].unique(), key=lambda lane: (not lane.startswith("slot"), lane))
    for at, lane in enumerate(lanes):
        for activity, shade in _SHADES.items():
            found = of_case[(of_case["lane"] == lane) & (of_case["activity"] == activity)]
            bars = list(zip(found["start"] - origin, found["end"] - found["start"], strict=True))
            height = 0.4 if activity == LOADS else 0.8  # it lies within the products
            ax.broken_barh(bars, (at - height / 2, height), color=shade, linewidth=0)
    ax.set_yticks(range(len(lanes)), lanes)
    ax.yaxis.set_inverted(True)
    ax.grid(visible=False, axis="y")


def _case(variant: Variant) -> str:
    producer = "separate producer" if variant.separate else "no producer"
    return f"Tile of {roles.tile_name(variant.tile)}, {variant.tile.stages} slots, {producer}"
