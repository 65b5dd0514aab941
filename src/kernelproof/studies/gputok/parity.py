"""Do the tokenizers agree, and how far do the ids drift without GPT-2's split?"""

from collections.abc import Mapping
from itertools import pairwise

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from numpy.typing import NDArray

from kernelproof.bpe import reference
from kernelproof.bpe.vocabulary import Vocabulary
from kernelproof.lab import Results, style
from kernelproof.lab.plotting.bar_charts import published_claim
from kernelproof.studies.gputok.contenders import OURS_LIST, Lineup
from kernelproof.studies.gputok.design import SEQUENCE_BYTES, encode_as_released, encode_unsplit

NO_SPLIT = "no split"
CUT = f"no split, cut every {SEQUENCE_BYTES:,} bytes"
RELEASED_RULE = "the released code's rule"


def mismatches(ids: list[int], expected: list[int], vocabulary: Vocabulary) -> int:
    """Tokens that only one side has at that place in the text, counted on the side with more. 0 means equal."""
    if ids == expected:
        return 0
    shared = np.intersect1d(_placed(ids, vocabulary), _placed(expected, vocabulary), assume_unique=True)
    return max(len(ids), len(expected)) - len(shared)


def compare(lineup: Lineup, texts: Mapping[str, str]) -> pd.DataFrame:
    """Every tokenizer, and CPU models of the released code's short cuts, against tiktoken on each text."""
    vocabulary = lineup.ours.vocabulary
    rows = []
    for kind, text in texts.items():
        found = {name: entry.ids(text) for name, entry in lineup.entries.items() if name != OURS_LIST}
        expected = found.pop(style.TIKTOKEN)
        if lineup.paper:
            found[style.DESIGN_BASELINE] = lineup.paper.encode(text, "baseline")
        found[NO_SPLIT] = encode_unsplit(text, vocabulary)
        found[CUT] = encode_unsplit(text, vocabulary, SEQUENCE_BYTES)
        found[RELEASED_RULE] = encode_as_released(text, vocabulary)
        rows += [
            (kind, name, len(expected), len(ids), mismatches(ids, expected, vocabulary)) for name, ids in found.items()
        ]
    return pd.DataFrame(rows, columns=["text", "contender", "tiktoken's tokens", "tokens", "mismatches"])


def drift_examples(lineup: Lineup, text: str, count: int = 5) -> pd.DataFrame:
    """The commonest pairs of neighbouring pieces whose tokens change when nothing separates them."""
    pieces = list(reference.split(text))
    pairs = pd.Series([left + right for left, right in pairwise(pieces)], dtype=object)

    def spell(ids: list[int]) -> str:
        return " ".join(repr(lineup.ours.decode([id_])) for id_ in ids)

    rows = []
    for pair, times in pairs.value_counts().items():
        right, unsplit = lineup.tiktoken.encode_ordinary(pair), encode_unsplit(pair, lineup.ours.vocabulary)
        if right != unsplit:
            rows.append((repr(pair), times, spell(right), spell(unsplit)))
        if len(rows) == count:
            break
    return pd.DataFrame(rows, columns=["text", "times", "GPT-2's tokens", "without the split"])


def total(table: pd.DataFrame, *names: str) -> int:
    return int(table.loc[table["contender"].isin(names), "mismatches"].sum())


def draw(results: Results) -> Figure:
    table = results.tables["parity"]
    share = 100 * table["mismatches"] / table["tiktoken's tokens"]
    table = table.assign(median=share, low=share, high=share)
    figure, _ = plt.subplots(1, table["text"].nunique(), figsize=(11, 4), sharey=True)
    for ax, (kind, rows) in zip(figure.axes, table.groupby("text", sort=False), strict=True):
        style.bars(ax, rows, text="{:.2g}")
        ax.set(title=kind, xlabel="tokens that differ, %", xlim=(0, 1.3 * max(rows["median"].max(), 0.01)))
    figure.suptitle("Disagreement with tiktoken", x=0.01, ha="left", fontweight="bold")
    published = f"Published for the paper's design: {published_claim('gputok.parity').published_as}."
    style.caption(figure, f"{style.provenance(results)} {published}")
    return figure


def _placed(ids: list[int], vocabulary: Vocabulary) -> NDArray[np.int64]:
    """One number for each token: where it ends, and its id."""
    ends = np.fromiter((len(vocabulary.bytes_of[id_]) for id_ in ids), np.int64, len(ids)).cumsum()
    return ends << 32 | np.array(ids, np.int64)
