"""Vocabularies from models' files, tiktoken and rank files, by way of the disk cache."""

import base64
import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from kernelproof._utils.io import encoding_of
from kernelproof._utils.validation import check_flag
from kernelproof.bpe.conventions import Conventions
from kernelproof.bpe.transformers import auto_tokenizer
from kernelproof.bpe.vocab import disk_cache, hub, sentencepiece_model, tekken, tokenizer_json
from kernelproof.bpe.vocab.tokenizer_json import Json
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
        return _of_ranks(encoding._mergeable_ranks, encoding._special_tokens, encoding._pat_str)


def _of_ranks(
    ranks: Mapping[bytes, int], special_tokens: Mapping[str, int], pattern: str, nfc: bool = False
) -> disk_cache.Arrays:
    if not pattern:
        raise ValueError("the pattern is empty")
    spare = {ranks[b""]: b""} if b"" in ranks else {}  # Whisper has an empty token
    tokens = {token: id_ for token, id_ in ranks.items() if token != b""} if spare else ranks
    return Vocabulary(tokens, special_tokens, pattern=pattern, nfc=nfc, spare=spare).arrays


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
            return _of_ranks(read_ranks(data), specials, pattern, bool(nfc))

    return Vocabulary.from_arrays(disk_cache.cached([data, ascii((pattern, specials, bool(nfc))).encode()], build))


def read_ranks(data: bytes) -> dict[bytes, int]:
    ranks: dict[bytes, int] = {}
    for number, line in enumerate(data.decode(encoding_of(data, None), "replace").splitlines(), 1):
        if not line.strip():
            continue
        try:
            spelling, rank = line.split()
            token, id_ = b"" if spelling == "=" else base64.b64decode(spelling, validate=True), int(rank)
        except ValueError:
            raise ValueError(f"line {number} is not a token in base64 and its rank: {line[:60]!r}") from None
        if ranks.setdefault(token, id_) != id_:
            raise ValueError(f"line {number} gives the token {token!r} a second rank")
    return ranks


def locate(name: str | os.PathLike[str], **hub_options: Any) -> Path:
    """The vocabulary's file, for a hub name, a folder or that file itself."""
    return hub.find(name, **hub_options).tokenizer


def from_pretrained(name: str | os.PathLike[str]) -> Vocabulary:
    return with_conventions(name)[0]


def from_backend(text: str) -> Vocabulary:
    """From `tokenizers.Tokenizer.to_str()`. Only what decides the ids of one text is read."""

    def build() -> disk_cache.Arrays:
        with _errors_of("the tokenizer"):
            return tokenizer_json.vocabulary(_object(data) | {"decoder": None}).arrays

    data = text.encode()
    return Vocabulary.from_arrays(disk_cache.cached([b"backend", data], build))


def with_conventions(
    name: str | os.PathLike[str], keywords: Mapping[str, Any] | None = None, **hub_options: Any
) -> tuple[Vocabulary, Conventions]:
    """`keywords` take the place of the settings in the files, so a token that they give a role is special."""
    files, keywords = hub.find(name, **hub_options), keywords or {}
    file, data = files.tokenizer, files.tokenizer.read_bytes()
    if b'"default_num_special_tokens"' in data:  # a tekken.json; any file can have such a name
        return _from_tekken(file, data, keywords, files.is_alone)
    config, model_config = _config(files), cache(lambda: _read(files, "config.json"))
    parse: Callable[[bytes], Json] = _object
    if ".model" in file.suffixes and file.suffix != ".json" and not data.startswith(b"{"):
        is_transformers = config or model_config()
        parse = sentencepiece_model.as_transformers if is_transformers else sentencepiece_model.as_sentencepiece
    key, description = [parse.__name__.encode(), hashlib.sha256(data).digest()], cache(lambda: parse(data))

    with _errors_of(f"{file} with the settings beside it" if config else file):
        outline = json.loads(disk_cache.cached(key, lambda: _outline(description()))["json"].tobytes())
        loaded = auto_tokenizer.Loaded(outline, {**config, **keywords}, model_config)
        changes = loaded.changes()

        def build() -> disk_cache.Arrays:
            return tokenizer_json.vocabulary(auto_tokenizer.with_changes(description(), changes)).arrays

        vocabulary = Vocabulary.from_arrays(disk_cache.cached([*key, ascii(changes).encode()], build))
        return vocabulary, loaded.conventions(vocabulary)


def _outline(description: Json) -> disk_cache.Arrays:
    """All that the settings are read against, so that a second load need not parse the tokens."""
    tokenizer_json.refuse_other_models(model := description["model"])
    outline = {**description, "model": None, "vocab_size": len(model["vocab"])}
    return {"json": np.frombuffer(json.dumps(outline).encode(), np.uint8)}


def _from_tekken(
    file: Path, data: bytes, keywords: Mapping[str, Any], is_alone: bool
) -> tuple[Vocabulary, Conventions]:
    """A folder's settings are those of transformers' wrapper of mistral-common, which reads no other file."""
    with _errors_of(file):
        arrays = disk_cache.cached([b"tekken", data], lambda: tekken.vocabulary(_object(data)).arrays)
        vocabulary = Vocabulary.from_arrays(arrays)
        config = {"split_special_tokens": True} | ({} if is_alone else {"add_bos_token": True, "padding_side": "left"})
        outline = {"pre_tokenizer": {"type": "ByteLevel"}}
        return vocabulary, auto_tokenizer.Loaded(outline, {**config, **keywords}, dict).conventions(vocabulary)


def _config(files: hub.Local | hub.Revision) -> dict[str, Any]:
    """`tokenizer_config.json`, with what older releases of transformers kept in two more files."""
    config = _read(files, "tokenizer_config.json")
    if "added_tokens_decoder" not in config:
        config |= _read(files, "special_tokens_map.json")
        if added := _read(files, "added_tokens.json"):
            config["added_tokens"] = added
    if files.tokenizer.name == hub.FILE_NAME:  # which has the template
        config = {key: value for key, value in config.items() if key not in ("add_bos_token", "add_eos_token")}
    return {"model_max_length": config["max_len"]} | config if "max_len" in config else config


def _read(files: hub.Local | hub.Revision, file: str) -> dict[str, Any]:
    path = files.beside(file)
    with _errors_of(path):
        return _object(path.read_bytes()) if path else {}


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
        raise ValueError(f"{source} is not a BPE tokenizer: {error!r}") from error
    except (TypeError, ValueError) as error:
        raise ValueError(f"{source}: {error}") from error
