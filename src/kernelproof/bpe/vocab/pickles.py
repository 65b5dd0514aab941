"""A pickled tokenizer's state, in this format and the one before."""

import copy
import re
from pathlib import PurePosixPath
from typing import Any

from kernelproof.bpe.conventions import Conventions
from kernelproof.bpe.vocabulary import Vocabulary

FORMAT = 2  # the first has no number in its state, and does not say which library the vocabulary is from


def state_of(conventions: Conventions, name: str) -> dict[str, Any]:
    return {"format": FORMAT, "conventions": copy.deepcopy(conventions), "name": name}  # a copy has its own settings


def restore(state: dict[str, Any], vocabulary: Vocabulary) -> tuple[Conventions, str]:
    conventions, name = state["conventions"], state["name"]
    if state.get("format", 1) > FORMAT:
        raise ValueError("this tokenizer was stored by a later release of kernelproof")
    if "format" not in state and (_needs_hugging_face(vocabulary, conventions) or _names_pretrained(name)):
        conventions.library = "transformers"
    return conventions, name


def _needs_hugging_face(vocabulary: Vocabulary, conventions: Conventions) -> bool:
    """Whether it has anything that only those files can give.

    If not, it has no template, and tiktoken's methods give either the same result as transformers' or an error.
    """
    plain = Conventions()
    return (
        not vocabulary.whole_pieces
        or bool(vocabulary.dropped_bytes)
        or any(token.lstrip or token.normalized or not token.special for token in vocabulary.added)
        or (conventions.single, conventions.pair, conventions.trims_offsets) != (plain.single, plain.pair, False)
    )


def _names_pretrained(name: str) -> bool:
    """`name` is what the loader was given. Only its spelling counts, so that a pickle opens alike in every folder."""
    suffix = PurePosixPath(name).suffix
    is_hub_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) is not None
    return suffix == ".json" or (is_hub_name and suffix not in (".tiktoken", ".model", ".bpe", ".txt"))
