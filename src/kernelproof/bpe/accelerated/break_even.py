"""Which calls are worth the GPU. Costs are in characters: the time that the tokenizers library takes for one."""

from collections.abc import Sequence
from typing import Any

# Set so that an H100 takes about half the CPU's time or less at the threshold, which leaves room for a slower card.
FIXED_COST = 4096
ROW_COST = 10  # transformers' Python for each row of a batch
BATCH_SPEED_UP = 12  # the library's threads share out a batch's rows, but not the building of its lists


def cpu_cost(sizes: Sequence[int]) -> int:
    """Of rows with this many characters."""
    longest = max(sizes)
    return longest + (sum(sizes) - longest) // BATCH_SPEED_UP + ROW_COST * (len(sizes) - 1)


def is_surely_short(text: Any, text_pair: Any) -> bool:
    """A bound on `cpu_cost` that takes well under a microsecond for a short input. It never raises."""
    if text_pair is None:
        return (len(text) if type(text) is str else _most_cost(text)) < FIXED_COST
    return _most_cost(text) + _most_cost(text_pair) < FIXED_COST


def _most_cost(texts: Any) -> int:
    if isinstance(texts, str):
        return len(texts)
    cost = 0
    if isinstance(texts, (list, tuple)):
        for text in texts:
            cost += ROW_COST + (len(text) if type(text) is str else _most_cost(text))
            if cost >= FIXED_COST:
                break
    return cost
