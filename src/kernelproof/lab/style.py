"""One look for every figure, and one colour for each contender wherever it appears."""

import io
import textwrap
from collections.abc import Callable
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from kernelproof.lab.results import Results

Draw = Callable[[Results], Figure | None]

OURS = "kernelproof"
DESIGN = "paper's design"
DESIGN_BASELINE = "paper's design, baseline kernel"
DESIGN_POOLED = "paper's design, pooled"
TIKTOKEN, HUGGING_FACE, GIGATOKEN, FASTOKENS = "tiktoken", "Hugging Face", "gigatoken", "fastokens"
FLASHLIB, FAISS_GPU, FAISS_CPU, CUML = "flashlib", "FAISS GPU", "FAISS CPU", "cuML"
FAST_PYTORCH, SCIKIT_LEARN = "fast_pytorch_kmeans", "scikit-learn"
FASTKMEANS = "fastkmeans"
MATERIALISED, ATOMIC = "materialised", "atomic scatter"
FBGEMM, FBGEMM_CPU, EMBEDDING_BAG = "FBGEMM", "FBGEMM CPU", "torch embedding_bag"
BASELINE, TORCH, TORCH_COMPILE = "baseline", "torch", "torch.compile"
OURS_INEXACT = f"{OURS}, exact=False"
OURS_NO_PRODUCER = f"{OURS}, no producer"

INK, MUTED = "#222222", "#777777"
# Okabe and Ito's colour-blind safe set, plus three of Paul Tol's. Markers repeat the distinction without colour.
_LOOKS = {
    OURS: ("#0072B2", "o"),
    DESIGN: ("#D55E00", "s"),
    DESIGN_BASELINE: ("#882255", "X"),
    DESIGN_POOLED: ("#E69F00", "P"),
    TIKTOKEN: ("#009E73", "^"),
    HUGGING_FACE: ("#CC79A7", "v"),
    GIGATOKEN: ("#56B4E9", "D"),
    FASTOKENS: ("#332288", "p"),
    # K-means peers never share a figure with a tokenizer, so the colours serve again.
    OURS_INEXACT: ("#56B4E9", "D"),
    FLASHLIB: ("#009E73", "^"),
    FAISS_GPU: ("#CC79A7", "v"),
    FAISS_CPU: ("#882255", "<"),
    FAST_PYTORCH: ("#E69F00", "P"),
    FASTKMEANS: ("#E69F00", "P"),
    SCIKIT_LEARN: ("#332288", "p"),
    CUML: ("#999933", "h"),
    MATERIALISED: ("#882255", "X"),
    ATOMIC: ("#882255", "X"),
    # And again for embedding bags.
    FBGEMM: ("#009E73", "^"),
    FBGEMM_CPU: ("#882255", "<"),
    EMBEDDING_BAG: ("#CC79A7", "v"),
    # And for linear compression.
    OURS_NO_PRODUCER: ("#E69F00", "P"),
    BASELINE: ("#882255", "X"),
    TORCH: ("#009E73", "^"),
    TORCH_COMPILE: ("#CC79A7", "v"),
}
_THEME = {
    **sns.axes_style("whitegrid"),
    **sns.plotting_context("notebook", font_scale=0.9),
    "axes.prop_cycle": plt.cycler(color=sns.color_palette("colorblind")),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "figure.constrained_layout.use": True,
    "figure.figsize": (8, 4.5),
    "font.sans-serif": ["DejaVu Sans"],  # ships with matplotlib, so figures match across machines
    "grid.color": "#E6E6E6",
    "legend.frameon": False,
    "text.parse_math": False,  # titles and labels may hold users' file names
}


def colour(contender: str) -> str:
    """A suffix after a comma or in brackets keeps the colour: "gigatoken (repeated)". Unknown names are grey."""
    return _look(contender)[0]


def marker(contender: str) -> str:
    return _look(contender)[1]


def lines(ax: Axes, summary: pd.DataFrame, x: str, y: str = "median", **options: Any) -> None:
    """A line and an interval band per contender, from `summarize` or `speedups`."""
    for name, rows in summary.sort_values(x, kind="stable").groupby("contender", sort=False):
        shade, marker = _look(name)
        ax.plot(rows[x], rows[y], **{"color": shade, "marker": marker, "markersize": 5, "label": name, **options})
        ax.fill_between(rows[x], rows["low"], rows["high"], color=shade, alpha=0.2, linewidth=0)


def bars(ax: Axes, summary: pd.DataFrame, value: str = "median", text: str | Callable[[float], str] = "{:.3g}") -> None:
    """A horizontal bar per row, with its interval and its value. `text` is a format or a function for the value."""
    names, values = list(summary["contender"]), summary[value]
    spread = [values - summary["low"], summary["high"] - values]
    drawn = ax.barh(range(len(names)), values, xerr=spread, color=list(map(colour, names)), ecolor=INK, height=0.65)
    ax.bar_label(drawn, list(map(text.format if isinstance(text, str) else text, values)), padding=4)
    ax.set_yticks(range(len(names)), names)
    ax.yaxis.set_inverted(True)
    ax.grid(visible=False, axis="y")
    ax.margins(x=0.18)


def log_axis(ax: Axes, which: str, base: int = 10) -> None:
    """Make the "x" or "y" axis logarithmic, with plain numbers as its ticks."""
    (ax.set_xscale if which == "x" else ax.set_yscale)("log", base=base)
    axis = ax.xaxis if which == "x" else ax.yaxis
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    axis.set_minor_formatter(NullFormatter())


def published(ax: Axes, text: str, *, x: float | None = None, y: float | None = None) -> None:
    """Mark the paper's figure: a star at a point, or a dashed line if only x or y is given."""
    if x is None or y is None:
        _rule(ax, f"published: {text}", x, y, INK, "--")
        return
    ax.plot(x, y, marker="*", markersize=14, color=INK, markeredgecolor="white", linestyle="", zorder=5)
    ax.annotate(f"published: {text}", (x, y), (6, -13), textcoords="offset points", fontsize="small")


def ceiling(ax: Axes, text: str, *, x: float | None = None, y: float | None = None) -> None:
    """Mark a measured limit of the machine."""
    _rule(ax, text, x, y, MUTED, ":")


def caption(figure: Figure, text: str) -> None:
    """Small print under the figure. `render` adds the hardware and data unless the figure has a caption already."""
    wrapped = textwrap.fill(text, int(figure.get_figwidth() * 16))
    figure.supxlabel(wrapped, x=0.01, ha="left", fontsize=8, color=MUTED, parse_math=False)


def render(draw: Draw, results: Results) -> bytes | None:
    """Draw in the house style and return a PNG, or None if `draw` found nothing to draw."""
    plt.close(plt.figure())  # starts the backend, whose settings would be lost if it started inside the context
    with plt.rc_context(_THEME):
        figure = draw(results)
        if figure is None:
            return None
        if not figure.get_supxlabel():
            data = ", ".join(results.manifest["data"])
            caption(figure, f"{results.hardware}." + (f" Data: {data}." if data else ""))
        png = io.BytesIO()
        figure.savefig(png, format="png", dpi=130, metadata={"Software": None})
    plt.close(figure)
    return png.getvalue()


def _look(contender: str) -> tuple[str, str]:
    matches = [name for name in _LOOKS if contender == name or contender.startswith((f"{name},", f"{name} ("))]
    return _LOOKS[max(matches, key=len)] if matches else (MUTED, ".")


def _rule(ax: Axes, text: str, x: float | None, y: float | None, shade: str, dashes: str) -> None:
    note: dict[str, Any] = {"textcoords": "offset points", "color": shade, "fontsize": "small"}
    if x is not None and y is None:
        ax.axvline(x, color=shade, linestyle=dashes, linewidth=1.2)
        ax.annotate(text, (x, 0), (-3, 3), ax.get_xaxis_transform(), rotation=90, ha="right", va="bottom", **note)
    elif y is not None and x is None:
        ax.axhline(y, color=shade, linestyle=dashes, linewidth=1.2)
        ax.annotate(text, (0, y), (4, 3), ax.get_yaxis_transform(), **note)
    else:
        raise ValueError("give exactly one of x and y")
