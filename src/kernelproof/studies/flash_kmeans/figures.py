"""What the k-means figures and tables share."""

from collections.abc import Callable

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.patches import Rectangle

from kernelproof.lab import style
from kernelproof.lab.bench.tidy import losses, show_losses, times, wide
from kernelproof.lab.claims.findings import CHIPS
from kernelproof.lab.claims.register import NOT_TESTED
from kernelproof.lab.plotting.bar_charts import bar_panels

__all__ = ["NO_TILE", "Tile", "accuracy", "bar_panels", "losses", "show_losses", "tiles", "times", "wide"]

Tile = tuple[str, str | tuple[float, ...]]  # text and colour
NO_TILE: Tile = ("–", CHIPS[NOT_TESTED])


def accuracy(checks: pd.DataFrame) -> pd.DataFrame:
    """Wrong labels by case and contender, after the number of rows checked and our share redone in float64."""
    table = wide(checks, "wrong")
    if not checks.empty:
        cases = checks.groupby("case", sort=False)
        table.insert(1, "rows checked", cases["checked"].first().to_numpy())
        if "rechecked" in checks:
            table.insert(2, "ours redid in float64", [f"{share:.2%}" for share in cases["rechecked"].max()])
    return table


def tiles(ax: Axes, rows: list[str], columns: list[str], tile: Callable[[int, int], Tile]) -> None:
    """A table of coloured cells. `tile(row, column)` gives each its text and colour."""
    for y in range(len(rows)):
        for x in range(len(columns)):
            text, shade = tile(y, x)
            ax.add_patch(Rectangle((x - 0.5, y - 0.5), 1, 1, facecolor=shade, edgecolor="white", linewidth=2))
            ink = "white" if sum(to_rgb(shade)) < 1.1 else style.INK  # type: ignore[arg-type]
            ax.text(x, y, text, ha="center", va="center", color=ink, fontsize="small")
    ax.set(xlim=(-0.5, len(columns) - 0.5), ylim=(len(rows) - 0.5, -0.5))
    ax.set_xticks(range(len(columns)), columns)
    ax.set_yticks(range(len(rows)), rows)
    ax.grid(visible=False)
    ax.spines[:].set_visible(False)
