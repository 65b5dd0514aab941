"""A text and a vocabulary, in each form that the notebooks time."""

from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from itertools import cycle, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelproof.gpu.jit import ceil_div
from kernelproof.lab import Workload
from kernelproof.lab.bench.host import usable_cores
from kernelproof.studies.gputok.settings import WINDOWS
from kernelproof.studies.gputok.vocabularies import Source

PAPER_TOKENS = 131_072
PLAIN, JSON_LINES, PARQUET = "plain text", "JSON Lines", "Parquet"
BATCH_CHARACTERS = 1024
DOCUMENT_CHARACTERS = 65_536
LISTS, TENSORS, CHAT = "lists", "tensors", "chat"

_TURN_TOKENS, _QUESTION_SHARE = 500, 0.2  # a question and its answer
_HEAD_TOKENS = 8  # a space in front of a text changes no more than these


@dataclass(frozen=True)
class Text(Workload):
    """`kind` names the `content` in the tables."""

    source: Source
    content: Any = field(repr=False)
    kind: str = field(default="", kw_only=True)

    def __str__(self) -> str:
        return ", ".join(f"{column}={value}" for column, value in self.columns().items())

    def columns(self) -> dict[str, Any]:
        return self.source.columns() | ({"text": self.kind} if self.kind else {})

    def input(self, call: int) -> Any:
        """The argument of the call with this number."""
        return self.content


@dataclass(frozen=True)
class Texts(Text):
    """A tuple of strings, of which only the ids are compared."""

    @cached_property
    def strings(self) -> list[str]:
        return list(map(self.source.without_specials, self.content))

    @cached_property
    def ids(self) -> list[NDArray[np.int32]]:
        return [np.array(row, np.int32) for row in self.source.ids(self.strings)]


@dataclass(frozen=True)
class Piece(Text):
    """One unbroken piece of about `size` bytes."""

    size: int

    def columns(self) -> dict[str, Any]:
        return {"piece": self.kind, "bytes": self.size}


@dataclass(frozen=True)
class Prompt(Text):
    """The paper's evenly spaced windows of so many tokens. A short text is repeated."""

    tokens: int
    windows: int = WINDOWS  # the most that take turns

    def columns(self) -> dict[str, Any]:
        return super().columns() | {"tokens": self.tokens}

    def input(self, call: int) -> Any:
        """A new `str`, as a server would have: Python keeps a string's UTF-8 once a library has asked for it."""
        return self._windows[call % len(self._windows)].decode()

    @cached_property
    def ids(self) -> NDArray[np.int32]:
        """Of the first window."""
        return np.array(self.source.ids([self._windows[0].decode()])[0], np.int32)

    @cached_property
    def _windows(self) -> list[bytes]:
        data, sizes = _in_tokens(self.source, self.content)
        copies = ceil_div(self.tokens, len(sizes))
        pool, edges = data * copies, np.append(0, np.tile(sizes, copies).cumsum())

        def cut(start: int, tokens: int) -> str:
            return pool[edges[start] : edges[min(start + tokens, len(edges) - 1)]].decode(errors="ignore")

        def window(start: int) -> str:
            if self.source.ours.vocabulary.prefix == "never":
                return cut(start, self.tokens)
            # The tokenizer puts the space back, or adds one, which can change the number of tokens at the head.
            head = min(self.tokens, _HEAD_TOKENS)
            extra = len(self.source.ids([cut(start, head).removeprefix(" ")])[0]) - head
            return cut(start, max(1, self.tokens - extra)).removeprefix(" ")

        starts = np.unique(np.linspace(0, len(sizes) * copies - self.tokens, self.windows).astype(int))
        return [window(start).encode() for start in starts]


def _in_tokens(source: Source, text: str) -> tuple[bytes, NDArray[np.int32]]:
    """The text as its tokens spell it, with the size of each. The source keeps it, for prompts of other lengths."""
    known = source.loaded(_texts_in_tokens)
    if text not in known:
        (ids,) = source.ids([source.without_specials(text) + "\n"])
        tokens = list(map(source.ours.vocabulary.bytes_of.__getitem__, ids))
        known[text] = b"".join(tokens), np.fromiter(map(len, tokens), np.int32)
    return known[text]


def _texts_in_tokens(_: Source) -> dict[str, tuple[bytes, NDArray[np.int32]]]:
    return {}


def find_ids(workloads: Iterable[Texts | Prompt]) -> None:
    """Ahead of their checks, with a thread for each vocabulary: the references are slow, and release the GIL."""
    by_source = defaultdict(list)
    for workload in workloads:
        by_source[workload.source].append(workload)
    with ThreadPoolExecutor(usable_cores()) as pool:
        list(pool.map(lambda own: [workload.ids for workload in own], by_source.values()))


@dataclass(frozen=True)
class Call(Prompt):
    """A prompt for one of transformers' calls, which is its `kind`."""

    def columns(self) -> dict[str, Any]:
        return self.source.columns() | {"call": self.kind, "tokens": self.tokens}


@dataclass(frozen=True)
class Conversation(Call):
    """A prompt cut into short questions and longer answers. It ends with a question, and a template adds tokens."""

    kind: str = field(default=CHAT, kw_only=True)

    def columns(self) -> dict[str, Any]:
        return super().columns() | {"messages": len(self._edges) - 1}

    def input(self, call: int) -> list[dict[str, str]]:
        text = super().input(call)
        parts = (text[start:end] for start, end in pairwise((len(text) * self._edges).round().astype(int)))
        return [{"role": role, "content": part} for role, part in zip(cycle(["user", "assistant"]), parts)]

    @cached_property
    def _edges(self) -> NDArray[np.float64]:
        shares = [_QUESTION_SHARE, 1 - _QUESTION_SHARE] * (self.tokens // _TURN_TOKENS) + [_QUESTION_SHARE]
        return np.cumsum([0, *shares]) / sum(shares)


@dataclass(frozen=True)
class Batch(Text):
    """So many evenly spaced texts, as new strings for every call."""

    texts: int
    characters: int = BATCH_CHARACTERS  # of each

    def columns(self) -> dict[str, Any]:
        return super().columns() | {"texts": self.texts}

    def input(self, call: int) -> list[str]:
        return [data.decode() for data in self._encoded]

    @cached_property
    def _encoded(self) -> list[bytes]:
        pool = self.source.without_specials(self.content)
        pool *= 1 + self.characters // len(pool)
        starts = np.linspace(0, len(pool) - self.characters, self.texts).astype(int)
        return [pool[start : start + self.characters].encode() for start in starts]


@dataclass(frozen=True)
class Bulk(Text):
    """A text repeated to about `size` bytes, whole or cut into documents."""

    size: float
    document_characters: int = DOCUMENT_CHARACTERS

    @cached_property
    def unit(self) -> str:
        """What is repeated. It ends in a line end and starts with none, so GPT-2's ids repeat too."""
        return self.source.without_specials(self.content)[: int(self.size)].strip() + "\n"

    @cached_property
    def unit_bytes(self) -> int:
        return len(self.unit.encode())

    def copies(self, size: float | None = None) -> int:
        return max(1, round(min(size or self.size, self.size) / self.unit_bytes))

    @cached_property
    def ids(self) -> list[int]:
        return self.source.ids([self.unit])[0]

    @cached_property
    def documents(self) -> list[str]:
        starts = range(0, len(self.unit), self.document_characters)
        return [self.unit[start : start + self.document_characters] for start in starts]

    @cached_property
    def document_ids(self) -> list[list[int]]:
        return self.source.ids(self.documents)


@dataclass(frozen=True)
class File(Bulk):
    """The same in a file, whose format is its `kind`."""

    def columns(self) -> dict[str, Any]:
        return {"file": self.kind, "bytes": self.copies() * self.unit_bytes}
