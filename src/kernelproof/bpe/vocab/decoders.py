"""Hugging Face's names for tokens, such as "Ġthe", "▁the" and "<0x0A>", and the decoders that make text of them."""

import codecs
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, groupby, pairwise
from typing import Any

from kernelproof.bpe.pretokenize.preparation import METASPACE, Prefix
from kernelproof.bpe.pretokenize.steps import BYTE_LETTERS
from kernelproof.bpe.vocabulary import Vocabulary

BYTE_LEVEL = "bytes"
FALLBACK_BYTES = {f"<0x{byte:02X}>": byte for byte in range(256)}

_LETTERS = "".join(map(chr, BYTE_LETTERS))
BYTE_OF = {letter: byte for byte, letter in enumerate(_LETTERS)}
_ENCODING = str.maketrans(BYTE_OF)


def name_of(token: bytes) -> str:
    return codecs.charmap_decode(token, "strict", _LETTERS)[0]  # type: ignore[arg-type]


def spelling_of(name: str) -> bytes:
    return spellings_of([name])[0]


def spellings_of(names: Sequence[str]) -> list[bytes]:
    try:
        joined = codecs.charmap_encode("".join(names), "strict", _ENCODING)[0]
    except UnicodeEncodeError as error:
        name = next(name for name in names if error.object[error.start] in name)
        raise ValueError(f"the token {name!r} is not written in the byte-level alphabet") from None
    return [joined[start:end] for start, end in pairwise(accumulate(map(len, names), initial=0))]


def names(vocabulary: Vocabulary) -> dict[int, str]:
    """By id."""
    if vocabulary.metaspace:
        found = {id_: token.decode(errors="ignore").replace(" ", METASPACE) for token, id_ in vocabulary.ranks.items()}
    else:
        found = {id_: name_of(token) for token, id_ in vocabulary.ranks.items()}
    found |= {id_: token.decode(errors="ignore") for id_, token in vocabulary.spare.items()}
    found |= {id_: f"<0x{byte:02X}>" for byte, id_ in vocabulary.byte_fallback.items()}
    return found | {token.id: token.content for token in reversed(vocabulary.added)}


def prepend_scheme(step: Mapping[str, Any]) -> Prefix:
    """Of a Metaspace step, in its present spelling or the old one."""
    scheme: Prefix = "never" if step.get("add_prefix_space") is False else step.get("prepend_scheme", "always")
    if scheme not in ("always", "first", "never"):
        raise ValueError(f"Metaspace has the prepend_scheme {scheme!r}, which is not always, first or never")
    return scheme


def name(steps: Sequence[Mapping[str, Any]], has_metaspace: bool) -> str:
    """A file's decoder as `Vocabulary.decoder` keeps it. One that is left out is taken to undo the encoding."""
    kinds = []
    for step in steps:
        kind = step["type"]
        if kind == "Metaspace" and step["replacement"] == METASPACE:
            kinds += ["Metaspace"] * (prepend_scheme(step) != "never") + ["Replace"]
        elif kind in _SETTINGS and _SETTINGS[kind].items() <= step.items():
            kinds.append(kind)
        else:
            raise ValueError(f"it uses the decoder {kind}, which is not supported")
        if (kind == "ByteLevel") == has_metaspace:
            raise ValueError(f"it uses the decoder {kind} for tokens of another kind, which is not supported")
    return " ".join(kinds or ["Replace", "ByteFallback"]) if has_metaspace else BYTE_LEVEL


def usual(strips: bool) -> dict[str, Any]:
    """That of Llama's files, which strip the space in front, and of Gemma's."""
    kinds = ["Replace", "ByteFallback", "Fuse", *["Strip"] * strips]
    return {"type": "Sequence", "decoders": [{"type": kind, **_SETTINGS[kind]} for kind in kinds]}


def decode(decoder: str, tokens: list[str], errors: str) -> str:
    """SentencePiece-style tokens, given by name."""
    for kind in decoder.split():
        tokens = _STEPS[kind](tokens, errors)
    return "".join(tokens)


def _from_bytes(tokens: list[str], errors: str, replace: Callable[[bytes], str]) -> list[str]:
    texts: list[str] = []
    for is_byte, run in groupby(tokens, FALLBACK_BYTES.__contains__):
        if not is_byte:
            texts += run
            continue
        data = bytes(map(FALLBACK_BYTES.__getitem__, run))
        try:
            texts.append(data.decode())
        except UnicodeDecodeError:
            texts.append(replace(data) if errors == "replace" else data.decode(errors=errors))
    return texts


def _replace_bad_bytes(data: bytes) -> str:
    return re.sub("[\udc80-\udcff]", "\ufffd", data.decode(errors="surrogateescape"))


_STEPS: dict[str, Callable[[list[str], str], list[str]]] = {
    "Replace": lambda tokens, _: [token.replace(METASPACE, " ") for token in tokens],
    "Metaspace": lambda tokens, _: [token.replace(METASPACE, "") for token in tokens[:1]] + tokens[1:],
    "ByteFallback": lambda tokens, errors: _from_bytes(tokens, errors, lambda run: "\ufffd" * len(run)),
    "Fuse": lambda tokens, _: ["".join(tokens)],
    "Strip": lambda tokens, _: [token.removeprefix(" ") for token in tokens],
    # These two are SentencePiece's own.
    "DummyPrefix": lambda tokens, _: [token.removeprefix(METASPACE) for token in tokens[:1]] + tokens[1:],
    "BytePieces": lambda tokens, errors: _from_bytes(tokens, errors, _replace_bad_bytes),
}
_SETTINGS: dict[str, dict[str, Any]] = {
    "Replace": {"pattern": {"String": METASPACE}, "content": " "},
    "Strip": {"content": " ", "start": 1, "stop": 0},
    **{kind: {} for kind in ("ByteLevel", "ByteFallback", "Fuse", "DummyPrefix", "BytePieces")},
}
