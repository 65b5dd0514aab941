"""Do the tokenizers agree, and how far do the ids drift without GPT-2's split?"""

import zlib
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from kernelproof.bpe import reference
from kernelproof.lab import Row, Suite, style
from kernelproof.lab.bench.tidy import select
from kernelproof.studies.gputok.design.released import encode_unsplit
from kernelproof.studies.gputok.experiments.latency import Encode
from kernelproof.studies.gputok.providers import TokenizerProvider
from kernelproof.studies.gputok.reference import mismatches, require
from kernelproof.studies.gputok.texts import spell
from kernelproof.studies.gputok.vocabularies import Source
from kernelproof.studies.gputok.workloads import Text, Texts


class Parity(Encode[Text]):
    """Counts the tokens that differ from tiktoken's. Equal checksums show who else gives the same ids."""

    operation = "encode"

    def check(self, provider: TokenizerProvider, call: Any) -> Row:
        ids = provider.ids(self.tokenizer(provider), self.workload.content)
        wrong = mismatches(ids, self.expected, self.source.ours.vocabulary)
        counts = {"tiktoken's tokens": len(self.expected), "tokens": len(ids), "mismatches": wrong}
        checksum = f"{zlib.crc32(np.array(ids, '<i4').tobytes()):#010x}"
        return counts | {"decodes": self.decodes(ids, self.workload.content), "checksum": checksum}


class OwnReference(Encode[Text]):
    """For the authors' module: counts the tokens that differ from its CPU reference's, with and without the cuts."""

    def check(self, provider: TokenizerProvider, call: Any) -> Row:
        module, ids = self.tokenizer(provider), call()
        chunked, whole = (module.reference(self.workload.content, cut) for cut in (self.source.cut_length, None))
        wrong = [mismatches(ids, theirs, self.source.ours.vocabulary) for theirs in (chunked, whole)]
        return {"tokens": max(len(ids), len(chunked)), "mismatches": wrong[0], "mismatches without its cuts": wrong[1]}


class _Loads(Encode[Text]):
    def check(self, provider: TokenizerProvider, call: Any) -> None:
        call()


def providers_of(suite: Suite, sources: Sequence[Source]) -> dict[Source, set[str]]:
    """Those that can load each. The suite keeps the others' reasons.

    Hugging Face's old library is far behind and would take most of the time, so it runs only as the reference.
    """
    tried = {Text(s, "a"): set(suite.providers) - ({style.HUGGING_FACE} - {s.library}) for s in sources}
    loaded = suite.measure(_Loads, tried, timed=False).checks
    return {source: set(select(loaded, vocabulary=source.name)["contender"]) for source in sources}


class TextParity(Encode[Texts]):
    """Counts the texts that get other ids than the vocabulary's own library gives. Ours must get none."""

    operation = "encode"

    @cached_property
    def _cases(self) -> list[tuple[str, list[int]]]:
        return [(text, ids.tolist()) for text, ids in zip(self.workload.strings, self.workload.ids, strict=True)]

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

    def spelt(ids: list[int]) -> str:
        return " ".join(spell(source.ours, [id_]) for id_ in ids)

    rows = []
    for pair, times in pairs.value_counts().items():
        right, unsplit = source.ids([pair])[0], encode_unsplit(pair, source.ours.vocabulary)
        if right != unsplit:
            rows.append((repr(pair), times, spelt(right), spelt(unsplit)))
        if len(rows) == count:
            break
    return pd.DataFrame(rows, columns=["text", "times", "GPT-2's tokens", "without the split"])


def features(sources: Sequence[Source]) -> pd.DataFrame:
    """What each vocabulary asks of a tokenizer, and where its reference ids come from."""
    rows = [
        {
            "vocabulary": source.name,
            "tokens": len(source.ours),
            "added": len(source.ours.vocabulary.added),
            "merges": "characters" if source.ours.vocabulary.metaspace else "bytes",
            "reference": source.library,
            "stand-in": source.note,
        }
        for source in sources
    ]
    return pd.DataFrame(rows)


def stand_ins(sources: Sequence[Source]) -> list[str]:
    """As a table's departures."""
    names = [source.name for source in sources if source.note]
    return [f"not the publisher's own file for {', '.join(names)}"] if names else []


def out_of(table: pd.DataFrame) -> pd.Series:
    """The denominator of `Parity`'s mismatches, which are counted on the side with more tokens."""
    return table[["tokens", "tiktoken's tokens"]].max(axis=1)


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
