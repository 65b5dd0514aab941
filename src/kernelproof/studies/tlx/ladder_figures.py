"""The ladder as bars, and on the roofline."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.figure import Figure

from kernelproof.lab import Results, milliseconds, style
from kernelproof.lab.claims.register import number
from kernelproof.studies import hardware
from kernelproof.studies.tlx.contenders import OURS_UNPADDED, RUNGS
from kernelproof.studies.tlx.costs import Roof


def draw_times(results: Results) -> Figure | None:
    if results.tables["samples"].empty:
        return None
    table = milliseconds(results.tables["samples"])
    places = {name: place for place, name in enumerate(table["contender"])}
    figure, ax = plt.subplots(figsize=(10, 0.36 * len(table) + 1.3))
    style.bars(ax, table, text=number)
    marks: list[tuple[str, str, float, dict[str, Any]]] = [
        ("published", "ms", -0.42, {"marker": "v", "color": style.INK, "label": "published, on Meta's H100"}),
        ("costs", "floor_ms", 0, {"marker": "d", "color": "white", "label": "the least that its work allows"}),
    ]
    for name, column, offset, look in marks:
        rows = results.tables[name][results.tables[name]["contender"].isin(places)]
        if not rows.empty:
            ax.scatter(rows[column], rows["contender"].map(places) + offset, 30, edgecolor=style.INK, zorder=3, **look)
    ax.set(title=results.tables["samples"]["case"].iloc[0], xlabel="ms", ylim=(len(table) - 0.4, -0.8))
    style.legend(figure)
    return figure


def draw_roofline(results: Results) -> Figure | None:
    if results.tables["samples"].empty:
        return None
    table = results.tables["costs"].merge(milliseconds(results.tables["samples"]), on="contender")
    table = table[table["contender"] != OURS_UNPADDED]  # it would hide behind the padded one
    roof, intensity = Roof.of(hardware.stored_ceilings(results)), table["operations"] / table["bytes"]
    ridge, peak = roof.operations_per_second / roof.bytes_per_second, roof.operations_per_second / 1e12
    edge = np.array([0, ridge, 1.15 * max(ridge, intensity.max())])
    figure, ax = plt.subplots(figsize=(10, 4.8))
    ceilings = f"ceilings: {number(roof.bytes_per_second / 1e9)} GB/s, {number(peak)} TFLOP/s"
    ax.plot(edge, np.minimum(edge / ridge, 1) * peak, color=style.MUTED, linestyle=":", label=ceilings)
    for name, x, rate in zip(table["contender"], intensity, table["operations"] / table["median"] / 1e9, strict=True):
        ax.scatter(x, rate, 64, style.colour(name), marker=style.marker(name), label=f"{name}: {number(rate)}")
        if name in RUNGS:
            rung = RUNGS.index(name)
            beside = (8 if rung % 2 else -15, -4)  # neighbouring rungs can all but coincide
            ax.annotate(str(rung), (x, rate), beside, textcoords="offset points", fontweight="bold")
    ax.set(xlabel="operations for each byte moved", ylabel="TFLOP/s", xlim=(0, edge[-1]), ylim=(0, None))
    ax.set_title("The roofline")
    figure.legend(loc="outside right center", fontsize="small")
    style.caption(
        figure, f"{results.hardware}. Each is credited with its own operations, so higher is not always faster."
    )
    return figure
