"""Vocabularies from Hugging Face files and from tiktoken. Whatever would change the ids is refused by name."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernelproof.bpe.vocabulary import Vocabulary

if TYPE_CHECKING:
    import tiktoken

# Spellings of the same split: GPT-2's own, and those of older and newer tiktoken releases.
_GPT2_PATTERNS = {
    r"""'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+""",
    r"""'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+""",
    r"""'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s""",
}
_FILE_NAME = "tokenizer.json"


def from_tiktoken(encoding: "tiktoken.Encoding | str") -> Vocabulary:
    import tiktoken

    if isinstance(encoding, str):
        encoding = tiktoken.get_encoding(encoding)
    if not isinstance(encoding, tiktoken.Encoding):
        raise TypeError(f"encoding must be a tiktoken.Encoding or its name, not {type(encoding).__name__}")
    if encoding._pat_str not in _GPT2_PATTERNS:
        raise ValueError(f"encoding {encoding.name!r} does not split as GPT-2 does, the one supported pattern")
    return Vocabulary(encoding._mergeable_ranks, encoding._special_tokens)


def from_pretrained(name: str | os.PathLike[str]) -> Vocabulary:
    path = locate(name)
    try:
        return _from_description(json.loads(path.read_bytes()))
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{path} is not JSON: {error}") from error
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is not a byte-level BPE {_FILE_NAME}: {error!r}") from error
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def locate(name: str | os.PathLike[str]) -> Path:
    """The `tokenizer.json` of a hub name, a folder or the file itself."""
    path = Path(name).expanduser()
    if path.is_dir():
        path /= _FILE_NAME
        if not path.is_file():
            raise ValueError(f"the folder {path.parent} holds no {_FILE_NAME}")
    if path.is_file():
        return path

    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(os.fspath(name), _FILE_NAME))
    except (OSError, ValueError) as error:
        raise ValueError(
            f"name {os.fspath(name)!r} is no file or folder, and the hub gave no {_FILE_NAME} for it: {error}"
        ) from error


def _from_description(description: dict[str, Any]) -> Vocabulary:
    _refuse_other_pipelines(description)
    model = description["model"]
    special_tokens = {token["content"]: token["id"] for token in description.get("added_tokens") or []}
    ids = model["vocab"]
    byte_of = _byte_alphabet()
    ranks = {bytes(map(byte_of.__getitem__, name)): id_ for name, id_ in ids.items() if name not in special_tokens}
    vocabulary = Vocabulary(ranks, special_tokens)
    pairs = (pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"])
    if [(ids[left], ids[right], ids[left + right]) for left, right in pairs] != vocabulary.merges:
        raise ValueError("its merges are not those that its ids imply; only ids in merge order are supported")
    return vocabulary


def _refuse_other_pipelines(description: dict[str, Any]) -> None:
    model, splitter = description["model"], description.get("pre_tokenizer") or {}
    added = description.get("added_tokens") or []
    kind = model.get("type", "BPE" if "merges" in model else "without merges")
    features = {
        f"the model {kind}": kind != "BPE",
        f"the normalizer {(description.get('normalizer') or {}).get('type')}": description.get("normalizer"),
        f"the pre-tokenizer {splitter.get('type')}": splitter.get("type") != "ByteLevel",
        "add_prefix_space": splitter.get("add_prefix_space"),
        "use_regex=false": not splitter.get("use_regex", True),
        **{name: model.get(name) for name in ("dropout", "continuing_subword_prefix", "end_of_word_suffix")},
        **{
            f"an added token with {name}": any(token.get(name) for token in added)
            for name in ("lstrip", "rstrip", "single_word")
        },
        "an added token that is not special": any(not token.get("special") for token in added),
    }
    for feature, used in features.items():
        if used:
            raise ValueError(f"it uses {feature}, which is not supported; the tokenizer must work as GPT-2's does")


def _byte_alphabet() -> dict[str, int]:
    """GPT-2's files spell a visible Latin-1 byte as itself, and the others as U+0100 onwards."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    invisible = sorted(set(range(256)) - set(visible))
    return {chr(byte): byte for byte in visible} | {chr(256 + n): byte for n, byte in enumerate(invisible)}
