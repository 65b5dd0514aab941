"""The size of a figure and of its type in a notebook, on a page and on a slide, and fitting a drawing to it.

A drawing states its size in inches as for a notebook. A canvas scales the type, and limits the room.
"""

import math
import re
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeVar

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Annotation, Text

T = TypeVar("T")

_UNPRINTABLE = re.compile("[\0-\t\v-\x1f\x7f\ud800-\udfff\ufffe\uffff]")  # XML has no place for most of these


@dataclass(frozen=True)
class Canvas:
    scale: float  # of type, lines and marks
    dpi: int
    width: float = math.inf  # the limits, in inches
    height: float = math.inf
    stretch: float = 1  # how far a small drawing grows towards them


NOTEBOOK = Canvas(1, 130)
STYLES = {"paper": Canvas(0.68, 240, 6.5, 9), "slides": Canvas(1.5, 144, 40 / 3, 7.5, stretch=1.3)}


@dataclass
class Page:
    canvas: Canvas
    number: int = 0
    count: int = 1  # set by `this_page`


_PAGE: ContextVar[Page] = ContextVar("page")


@contextmanager
def drawing_on(page: Page) -> Iterator[None]:
    token = _PAGE.set(page)
    try:
        yield
    finally:
        _PAGE.reset(token)


def room(width: float, height: float = math.inf) -> tuple[float, float]:
    """What a drawing of this size gets on the current canvas, in a notebook's inches."""
    canvas = _PAGE.get(Page(NOTEBOOK)).canvas
    return (
        min(width * canvas.stretch, canvas.width / canvas.scale),
        min(height * canvas.stretch, canvas.height / canvas.scale),
    )


def this_page(items: Sequence[T], heights: Sequence[float], margin: float) -> list[T]:
    """The items to draw now. Those that do not fit go on further pages, for each of which `draw` is called again."""
    page, limit = _PAGE.get(Page(NOTEBOOK)), room(math.inf)[1] - margin
    pages: list[list[T]] = [[]]
    used = 0.0
    for item, height in zip(items, heights, strict=True):
        if pages[-1] and used + height > limit:
            pages.append([])
            used = 0
        pages[-1].append(item)
        used += height
    page.count = len(pages)
    return pages[page.number]


def fit(figure: Figure) -> None:
    """Give the figure its final size and layout, so that saving it in each format only has to paint."""
    canvas = _PAGE.get(Page(NOTEBOOK)).canvas
    width, height = room(*figure.get_size_inches())
    figure.set_size_inches(canvas.scale * width, canvas.scale * height)
    figure.set_dpi(canvas.dpi)
    _scale_marks(figure, canvas.scale)
    for text in figure.findobj(Text):
        text.set_text(printable(text.get_text()))
    if figure.axes and (engine := figure.get_layout_engine()):
        engine.execute(figure)
        # A list, so that every panel is seen to.
        if any([_wrap_labels(ax) | _thin_ticks(ax) for ax in figure.axes if ax.axison]):  # noqa: C419
            engine.execute(figure)
    with rc_context({"figure.constrained_layout.use": False}):  # or None would mean the theme's engine
        figure.set_layout_engine(None)


def printable(text: str) -> str:
    return _UNPRINTABLE.sub("\N{REPLACEMENT CHARACTER}", text)


def _scale_marks(figure: Figure, scale: float) -> None:
    """The theme scales type and axes. Drawings give these in points."""
    owners = [*figure.legends, *(child for ax in figure.axes for child in (*ax.lines, *ax.collections, *ax.texts))]
    owners += filter(None, (ax.get_legend() for ax in figure.axes))
    for artist in {found for owner in owners for found in owner.findobj()}:
        if isinstance(artist, Line2D):
            artist.set_linewidth(scale * artist.get_linewidth())
            artist.set_markersize(scale * artist.get_markersize())
            artist.set_markeredgewidth(scale * artist.get_markeredgewidth())
        elif isinstance(artist, PathCollection):
            artist.set_sizes(scale**2 * artist.get_sizes())
        elif isinstance(artist, Annotation) and artist.anncoords == "offset points":
            artist.xyann = (scale * artist.xyann[0], scale * artist.xyann[1])


def _wrap_labels(ax: Axes) -> bool:
    """Break a title or an axis label that is longer than its panel. Layout takes no account of their length."""
    changed = False
    for text in ax.get_children():
        if isinstance(text, Text) and text.get_text() and text.get_text() == ax.get_title("left"):
            changed |= _wrap(text, text.get_window_extent().width, ax.bbox.width)
    x, y = ax.xaxis.label, ax.yaxis.label
    changed |= _wrap(x, x.get_window_extent().width, ax.bbox.width)
    return changed | _wrap(y, y.get_window_extent().height, 1.1 * ax.bbox.height)


def _wrap(text: Text, length: float, limit: float) -> bool:
    if length <= limit or not (lines := text.get_text().splitlines()):
        return False
    width = max(8, int(max(map(len, lines)) * limit / length))
    text.set_text("\n".join(textwrap.fill(line, width, break_long_words=False) for line in lines))
    return True


def _thin_ticks(ax: Axes) -> bool:
    """Keep every second or third number on the x axis, if they would run together."""
    low, high = sorted(ax.get_xlim())
    ticks = [(x, label) for x, label in zip(ax.get_xticks(), ax.get_xticklabels(), strict=False) if low <= x <= high]
    if not ticks or not all(re.fullmatch(r"[−\d.,]+", label.get_text()) for _, label in ticks):
        return False
    ticks.sort(key=lambda tick: tick[0])  # a sweep sets them in its grid's order
    boxes = [label.get_window_extent() for _, label in ticks]
    for step in range(1, len(ticks)):
        if all(after.x0 - before.x1 > 0.4 * before.height for before, after in pairwise(boxes[::step])):
            if step > 1:
                ax.set_xticks([x for x, _ in ticks[::step]])
            return step > 1
    return False
