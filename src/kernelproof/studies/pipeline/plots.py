"""The figure of notebook 50. Redrawing it imports none of the libraries."""

import textwrap

import matplotlib.pyplot as plt
from matplotlib.figure import Figure

from kernelproof.lab import Results, style
from kernelproof.lab.plotting import canvas


def clusters(results: Results) -> Figure:
    table = results.tables["clusters"].head(30)
    most = 1.12 * table["documents"].max()
    table = table.iloc[canvas.this_page(range(len(table)), [0.22] * len(table), margin=1.3)]
    words = [textwrap.shorten(canvas.printable(str(text)), 64, placeholder=" …") for text in table["words"].fillna("")]
    figure, ax = plt.subplots(figsize=(10, 1.4 + 0.3 * len(table)))
    ax.bar_label(ax.barh(range(len(table)), table["documents"], color=style.colour(style.OURS)), padding=4)
    ax.set_yticks(range(len(table)), words)
    ax.yaxis.set_inverted(True)
    ax.grid(visible=False, axis="y")
    ax.set(xlabel="documents", xlim=(0, most))
    figure.suptitle("The largest clusters, by the words that set them apart", x=0.01, ha="left", fontweight="bold")
    return figure
