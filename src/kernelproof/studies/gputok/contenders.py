"""Every tokenizer that the notebooks compare, behind the calls that suit each best."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tiktoken
from huggingface_hub import hf_hub_download
from tiktoken.load import data_gym_to_mergeable_bpe_ranks
from tiktoken_ext.openai_public import ENDOFTEXT, r50k_pat_str

from kernelproof.bpe import Tokenizer
from kernelproof.bpe.vocab import loading
from kernelproof.lab import Contender, Run, style
from kernelproof.lab.bench.timing import Clock
from kernelproof.lab.datasets import GPT2_ON_HUB
from kernelproof.studies.gputok.design import PaperTokenizer

HUGGING_FACE_BACKEND = f"{style.HUGGING_FACE} (backend)"
OURS_LIST = f"{style.OURS} (to a list)"


def tiktoken_encoding(model: str = GPT2_ON_HUB) -> tiktoken.Encoding:
    """`tiktoken.get_encoding("gpt2")`, built from the hub's copy of the same two files."""
    merges, ids = (
        str(Path(model, name)) if Path(model).is_dir() else hf_hub_download(model, name)
        for name in ("merges.txt", "vocab.json")
    )
    ranks = data_gym_to_mergeable_bpe_ranks(merges, ids)
    return tiktoken.Encoding("gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={ENDOFTEXT: 50256})


@dataclass(frozen=True)
class Entry:
    """A tokenizer. The timed calls return whatever it returns natively; `to_list` is for checking only."""

    make: Callable[[], Any]
    encode: Callable[[Any, str], Any]
    encode_batch: Callable[[Any, Sequence[Any]], Any] | None = None
    to_list: Callable[[Any], list[int]] = list
    batch_to_array: Callable[[Any], Any] = np.concatenate
    clock: Clock = "host"
    has_word_cache: bool = False
    takes_bytes: bool = False

    @cached_property
    def instance(self) -> Any:
        return self.make()

    def ids(self, text: str) -> list[int]:
        return self.to_list(self.encode(self.instance, text))

    def timed(self) -> Contender:
        encode, instance = self.encode, self.instance
        return Contender(lambda text: encode(instance, text), self.clock)


class Lineup:
    """The tokenizers that can run on this machine, by name."""

    def __init__(self, run: Run, model: str = GPT2_ON_HUB) -> None:
        self.ours = Tokenizer.from_pretrained(model, device=run.device)
        self.tiktoken = tiktoken_encoding(model)
        self.paper = PaperTokenizer(self.ours.vocabulary, run.device) if run.on_gpu else None
        self.entries = {
            style.OURS: Entry(
                lambda: self.ours, Tokenizer.encode_to_tensor, to_list=lambda ids: ids.tolist(), clock="wall"
            ),
            OURS_LIST: Entry(lambda: self.ours, Tokenizer.encode, clock="wall"),
            style.DESIGN: Entry(lambda: self.paper, PaperTokenizer.encode, clock="wall"),
            style.TIKTOKEN: Entry(
                lambda: self.tiktoken,
                tiktoken.Encoding.encode_ordinary,
                lambda encoding, texts: encoding.encode_ordinary_batch(texts, num_threads=os.cpu_count() or 1),
            ),
            **_hugging_face(model),
            **optional_peers(run, str(loading.locate(model))),
        }
        if not run.on_gpu:
            del self.entries[style.DESIGN], self.entries[OURS_LIST]

    def __repr__(self) -> str:
        return f"GPT-2 from {'; '.join(self.entries)}"

    def check(self, text: str, names: Sequence[str]) -> None:
        """A wrong answer is not worth timing."""
        expected = self.tiktoken.encode_ordinary(text)
        for name in names:
            require(self.entries[name].ids(text) == expected, name)


def require(ids_are_right: bool, name: str) -> None:
    if not ids_are_right:
        raise AssertionError(f"{name} does not give the reference library's ids on this text")


def _hugging_face(model: str) -> dict[str, Entry]:
    """transformers' call, which the paper times, and the quicker one beneath it, which works out no offsets."""

    def make() -> Any:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(model)

    def encode_batch(backend: Any, texts: Sequence[str]) -> Any:
        return backend.encode_batch_fast(texts, add_special_tokens=False)

    return {
        style.HUGGING_FACE: Entry(make, lambda tok, text: tok.encode(text, add_special_tokens=False, verbose=False)),
        HUGGING_FACE_BACKEND: Entry(
            lambda: make().backend_tokenizer,
            lambda backend, text: encode_batch(backend, [text])[0].ids,
            encode_batch,
            batch_to_array=lambda encodings: np.concatenate([encoding.ids for encoding in encodings]),
            has_word_cache=True,
        ),
    }


def optional_peers(run: Run, file: str) -> dict[str, Entry]:
    entries = {}
    if gigatoken := run.peer("gigatoken").module:
        entries[style.GIGATOKEN] = Entry(
            lambda: gigatoken.Tokenizer(file),
            lambda tokenizer, text: tokenizer.encode(text),
            lambda tokenizer, texts: tokenizer.encode_batch(texts),
            to_list=lambda ids: ids.tolist(),
            batch_to_array=lambda rows: np.concatenate([row.to_numpy() for row in rows]),
            takes_bytes=True,
            has_word_cache=True,
        )
    if fastokens := run.peer("fastokens").module:
        entries[style.FASTOKENS] = Entry(
            lambda: fastokens.Tokenizer.from_file(file),
            lambda tokenizer, text: tokenizer.encode_batch_flat([text]),
            lambda tokenizer, texts: tokenizer.encode_batch_flat(texts),
            to_list=lambda flat: np.frombuffer(flat[0], np.uint32).tolist(),
            batch_to_array=lambda flat: np.frombuffer(flat[0], np.uint32),
            has_word_cache=True,
        )
    return entries
