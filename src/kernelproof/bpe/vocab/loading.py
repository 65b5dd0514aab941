"""Vocabularies from Hugging Face files, tiktoken and rank files, by way of the disk cache."""

import base64
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from kernelproof._utils.io import encoding_of
from kernelproof._utils.validation import check_flag
from kernelproof.bpe import conventions
from kernelproof.bpe.conventions import Conventions
from kernelproof.bpe.vocab import disk_cache, hub, tokenizer_json
from kernelproof.bpe.vocabulary import Vocabulary

if TYPE_CHECKING:
    import tiktoken


def from_tiktoken(encoding: "tiktoken.Encoding | str") -> Vocabulary:
    import tiktoken
    from tiktoken_ext import openai_public

    if isinstance(encoding, str):
        name = encoding
        if name not in openai_public.ENCODING_CONSTRUCTORS:
            return from_tiktoken(tiktoken.get_encoding(name))
        # That module pins the hash of each file, so it stands for them, and tiktoken need not build its own tables.
        key = Path(openai_public.__file__).read_bytes(), name.encode()
        return Vocabulary.from_arrays(disk_cache.cached(key, lambda: _from_encoding(tiktoken.get_encoding(name))))
    if not isinstance(encoding, tiktoken.Encoding):
        raise TypeError(f"encoding must be a tiktoken.Encoding or its name, not {type(encoding).__name__}")
    ranks = encoding._mergeable_ranks
    numbers = np.fromiter([*map(len, ranks), *ranks.values()], np.int64).tobytes()
    contents = b"".join(ranks), numbers, ascii((encoding._pat_str, encoding._special_tokens)).encode()
    return Vocabulary.from_arrays(disk_cache.cached(contents, lambda: _from_encoding(encoding)))


def _from_encoding(encoding: "tiktoken.Encoding") -> disk_cache.Arrays:
    with _errors_of(f"encoding {encoding.name!r}"):
        return Vocabulary(encoding._mergeable_ranks, encoding._special_tokens, pattern=encoding._pat_str).arrays


def from_rank_file(
    path: str | os.PathLike[str], pattern: str, special_tokens: Mapping[str, int] | None = None, nfc: bool = False
) -> Vocabulary:
    if not isinstance(pattern, str):
        raise TypeError(f"pattern must be a regular expression as a str, or its name, not {type(pattern).__name__}")
    if not isinstance(special_tokens, Mapping | None):
        raise TypeError(f"special_tokens must map each token to its id, not be a {type(special_tokens).__name__}")
    check_flag("nfc", nfc)
    file, specials = Path(path).expanduser(), dict(special_tokens or {})
    if not file.is_file():
        raise ValueError(f"path {os.fspath(path)!r} is not a file")
    data = file.read_bytes()

    def build() -> disk_cache.Arrays:
        with _errors_of(file):
            return Vocabulary(read_ranks(data), specials, pattern=pattern, nfc=bool(nfc)).arrays

    return Vocabulary.from_arrays(disk_cache.cached([data, ascii((pattern, specials, bool(nfc))).encode()], build))


def read_ranks(data: bytes) -> dict[bytes, int]:
    ranks: dict[bytes, int] = {}
    for number, line in enumerate(data.decode(encoding_of(data, None), "replace").splitlines(), 1):
        if not line.strip():
            continue
        try:
            spelling, rank = line.split()
            token, id_ = base64.b64decode(spelling, validate=True), int(rank)
        except ValueError:
            raise ValueError(f"line {number} is not a token in base64 and its rank: {line[:60]!r}") from None
        if ranks.setdefault(token, id_) != id_:
            raise ValueError(f"line {number} gives the token {token!r} a second rank")
    return ranks


def locate(name: str | os.PathLike[str], **hub_options: Any) -> Path:
    """The `tokenizer.json` of a hub name, a folder or the file itself."""
    return hub.find(name, **hub_options).tokenizer


def from_pretrained(name: str | os.PathLike[str]) -> Vocabulary:
    return with_conventions(name)[0]


def with_conventions(
    name: str | os.PathLike[str], settings: Mapping[str, Any] | None = None, **hub_options: Any
) -> tuple[Vocabulary, Conventions]:
    """`settings` take the place of those in the files, so a token that they give a role is special."""
    files = hub.find(name, **hub_options)
    file, config = files.tokenizer, _config(files) | dict(settings or {})
    data = file.read_bytes()
    key = {name: value for name, value in config.items() if name not in conventions.CALL_SETTINGS}

    def build() -> disk_cache.Arrays:
        description = _object(data)
        pipeline = json.dumps({key: description.get(key) for key in ("post_processor", "padding", "truncation")})
        arrays = tokenizer_json.vocabulary(description, config).arrays
        return {**arrays, "pipeline": np.frombuffer(pipeline.encode(), np.uint8)}

    with _errors_of(f"{file} with the settings beside it" if config else file):
        arrays = disk_cache.cached([data, ascii(key).encode()], build)
        pipeline = json.loads(arrays.pop("pipeline").tobytes())
        vocabulary = Vocabulary.from_arrays(arrays)
        return vocabulary, conventions.from_files(vocabulary, pipeline, config)


def _config(files: hub.Local | hub.Revision) -> dict[str, Any]:
    """`tokenizer_config.json`, with what older releases of transformers kept in two more files."""

    def read(file: str) -> dict[str, Any]:
        path = files.beside(file)
        with _errors_of(path):
            return _object(path.read_bytes()) if path else {}

    config = read("tokenizer_config.json")
    if "added_tokens_decoder" not in config:
        config |= read("special_tokens_map.json")
        if added := read("added_tokens.json"):
            config["added_tokens"] = added
    return config


def _object(data: bytes) -> dict[str, Any]:
    try:
        parsed = json.loads(data.decode(encoding_of(data, None)))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not JSON: {error}") from error
    if not isinstance(parsed, dict):
        raise ValueError("it is not a JSON object")
    return parsed


@contextmanager
def _errors_of(source: object) -> Iterator[None]:
    try:
        yield
    except (LookupError, AttributeError) as error:
        raise ValueError(f"{source} is not a byte-level BPE tokenizer: {error!r}") from error
    except (TypeError, ValueError) as error:
        raise ValueError(f"{source}: {error}") from error
