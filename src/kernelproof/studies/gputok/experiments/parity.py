"""Do the tokenizers agree, and how far do the ids drift without GPT-2's split?"""

from functools import cached_property
from itertools import pairwise
from typing import Any

import pandas as pd

from kernelproof.bpe import reference
from kernelproof.lab import Row, style
from kernelproof.studies.gputok.design.released import encode_unsplit
from kernelproof.studies.gputok.experiments.latency import Encode
from kernelproof.studies.gputok.providers import TokenizerProvider
from kernelproof.studies.gputok.reference import mismatches, require
from kernelproof.studies.gputok.vocabularies import Source
from kernelproof.studies.gputok.workloads import Text


class Parity(Encode[Text]):
    """Counts the tokens that differ from tiktoken's."""

    def check(self, provider: TokenizerProvider, call: Any) -> Row:
        ids = provider.ids(self.tokenizer(provider), self.workload.content)
        wrong = mismatches(ids, self.expected, self.source.ours.vocabulary)
        return {"tiktoken's tokens": len(self.expected), "tokens": len(ids), "mismatches": wrong}


class TextParity(Encode[Text]):
    """Counts the texts that get other ids than the vocabulary's own library gives. Ours must get none."""

    @cached_property
    def _cases(self) -> list[tuple[str, list[int]]]:
        texts = list(map(self.source.without_specials, self.workload.content))
        return list(zip(texts, self.source.ids(texts), strict=True))

    def check(self, provider: TokenizerProvider, call: Any) -> Row:
        def is_wrong(text: str, expected: list[int]) -> bool:
            try:
                return provider.ids(self.tokenizer(provider), text) != expected
            except Exception:  # a refusal is not the right answer either
                return True

        wrong = sum(is_wrong(*case) for case in self._cases)
        require(not (wrong and provider.name.startswith(style.OURS)))
        return {"texts": len(self._cases), "tokens": sum(len(ids) for _, ids in self._cases), "wrong": wrong}


def drift_examples(source: Source, text: str, count: int = 5) -> pd.DataFrame:
    """The commonest pairs of neighbouring pieces whose tokens change when nothing separates them."""
    pieces = list(reference.split(text))
    pairs = pd.Series([left + right for left, right in pairwise(pieces)], dtype=object)

    def spell(ids: list[int]) -> str:
        return " ".join(repr(source.ours.decode([id_])) for id_ in ids)

    rows = []
    for pair, times in pairs.value_counts().items():
        right, unsplit = source.ids([pair])[0], encode_unsplit(pair, source.ours.vocabulary)
        if right != unsplit:
            rows.append((repr(pair), times, spell(right), spell(unsplit)))
        if len(rows) == count:
            break
    return pd.DataFrame(rows, columns=["text", "times", "GPT-2's tokens", "without the split"])


def total(table: pd.DataFrame, *names: str) -> int:
    return int(table.loc[table["contender"].isin(names), "mismatches"].sum())


def wrong_texts(counts: pd.DataFrame) -> pd.DataFrame:
    """A row for each vocabulary, and a column for each library: its kinds of text with other ids, or "none"."""

    def described(rows: pd.DataFrame) -> str:
        wrong = rows[rows["wrong"] > 0]
        kinds = [
            row.text if row.texts == 1 else f"{row.wrong:,} of {row.texts:,} {row.text}" for row in wrong.itertuples()
        ]
        return "; ".join(kinds) or "none"

    table = []
    for vocabulary, group in counts.groupby("vocabulary", sort=False):
        by_name = {name: described(rows) for name, rows in group.groupby("contender", sort=False)}
        table.append({"vocabulary": vocabulary, "tokens": group.drop_duplicates("text")["tokens"].sum(), **by_name})
    return pd.DataFrame(table).fillna("")
