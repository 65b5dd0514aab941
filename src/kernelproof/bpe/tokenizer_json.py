"""Hugging Face's `tokenizer.json` as a vocabulary. Whatever else would change the ids is refused by name."""

from collections.abc import Mapping
from typing import Any

from kernelproof.bpe import patterns
from kernelproof.bpe.added_tokens import AddedToken
from kernelproof.bpe.vocabulary import Vocabulary

Json = Mapping[str, Any]


def vocabulary(description: Json, config: Json) -> Vocabulary:
    """`config` is `tokenizer_config.json`, which can list more added tokens."""
    model = description["model"]
    _refuse_other_models(model)
    _refuse_if(config.get("add_prefix_space"), "add_prefix_space")
    nfc, pattern = _is_nfc(description.get("normalizer")), _pattern(description.get("pre_tokenizer"))
    added = _added_tokens(description, config)

    named_pairs = [pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]]
    if malformed := [pair for pair in named_pairs if len(pair) != 2]:
        raise ValueError(f"the merge {malformed[0]!r} is not two tokens")
    merging = {name for left, right in named_pairs for name in (left, right, left + right)}
    added_ids = {token.content: token.id for token in added}
    if differing := [name for name, id_ in added_ids.items() if model["vocab"].get(name, id_) != id_]:
        raise ValueError(f"the added token {differing[0]!r} has two ids")
    ranks = {
        _spelling(name): id_
        for name, id_ in model["vocab"].items()
        if name not in added_ids or name in merging or name in _BYTE_OF
    }
    pairs = [(_spelling(left), _spelling(right)) for left, right in named_pairs]
    whole_pieces = bool(model.get("ignore_merges"))
    result = Vocabulary(ranks, {}, pattern=pattern, pairs=pairs, whole_pieces=whole_pieces, added=added, nfc=nfc)
    for name in ("unk_token", "byte_fallback"):
        _refuse_if(result.dropped_bytes and model.get(name), f"{name} for bytes without a token")
    return result


def _refuse_if(used: object, feature: str) -> None:
    if used:
        raise ValueError(f"it uses {feature}, which is not supported")


def _refuse_other_models(model: Json) -> None:
    # Old files leave the type out.
    implied = "BPE" if "merges" in model else "Unigram" if isinstance(model.get("vocab"), list) else "WordPiece"
    kind = model.get("type", implied)
    _refuse_if(kind != "BPE", f"the model {kind}")
    for name in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        _refuse_if(model.get(name), name)


def _steps(step: Json | None, inner_key: str) -> list[Json]:
    if step and step["type"] == "Sequence":
        return [each for inner in step[inner_key] for each in _steps(inner, inner_key)]
    return [step] if step else []


def _is_nfc(normalizer: Json | None) -> bool:
    steps = _steps(normalizer, "normalizers")
    for step in steps:
        _refuse_if(step["type"] != "NFC", f"the normalizer {step['type']}")
    return bool(steps)


def _pattern(pre_tokenizer: Json | None) -> str:
    """The steps as a spelling that a pattern's file can list."""
    steps, spellings = _steps(pre_tokenizer, "pretokenizers"), []
    for step in steps:
        kind = step["type"]
        if kind == "ByteLevel":
            _refuse_if(step.get("add_prefix_space"), "add_prefix_space")
            _refuse_if(step is not steps[-1], "a pre-tokenizer after ByteLevel")
            spellings += [patterns.known()[patterns.GPT2].regex] * step.get("use_regex", True)
        elif kind == "Split":
            # These patterns match every character, so keeping only the matches is the same as isolating them.
            keeps_matches = step["behavior"] == "Isolated" or (step["behavior"] == "Removed" and step.get("invert"))
            _refuse_if(not keeps_matches, f"the pre-tokenizer Split with the behavior {step['behavior']}")
            _refuse_if("Regex" not in step["pattern"], f"the pre-tokenizer Split at {step['pattern']}")
            spellings.append(step["pattern"]["Regex"])
        else:
            _refuse_if(kind != "Digits" or not step.get("individual_digits"), f"the pre-tokenizer {kind}")
            spellings.append(kind)
    _refuse_if(not steps or steps[-1]["type"] != "ByteLevel", "BPE without the pre-tokenizer ByteLevel")
    _refuse_if(not spellings, "use_regex=false without a Split")
    return ", then ".join(spellings)


def _added_tokens(description: Json, config: Json) -> list[AddedToken]:
    entries = {entry["content"]: entry for entry in description.get("added_tokens") or []}
    for id_, entry in (config.get("added_tokens_decoder") or {}).items():
        entries.setdefault(entry["content"], {**entry, "id": int(id_)})
    for entry in entries.values():
        for name in ("rstrip", "single_word"):
            _refuse_if(entry.get(name), f"the added token {entry['content']!r} with {name}")
    return [
        AddedToken(content, entry["id"], *(bool(entry.get(name)) for name in ("special", "lstrip", "normalized")))
        for content, entry in entries.items()
    ]


def _byte_alphabet() -> dict[str, int]:
    """These files spell a visible Latin-1 byte as itself, and the others as U+0100 onwards."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    invisible = sorted(set(range(256)) - set(visible))
    return {chr(byte): byte for byte in visible} | {chr(256 + n): byte for n, byte in enumerate(invisible)}


_BYTE_OF = _byte_alphabet()


def _spelling(name: str) -> bytes:
    try:
        return bytes(map(_BYTE_OF.__getitem__, name))
    except KeyError:
        raise ValueError(f"the token {name!r} is not written in the byte-level alphabet") from None
