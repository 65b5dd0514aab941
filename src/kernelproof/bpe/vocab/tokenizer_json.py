"""Hugging Face's `tokenizer.json` as a vocabulary. Whatever else would change the ids is refused by name."""

import re
from collections.abc import Mapping
from typing import Any

from kernelproof.bpe.conventions import named_tokens, with_defaults
from kernelproof.bpe.pretokenize import patterns
from kernelproof.bpe.vocab.added_tokens import AddedToken
from kernelproof.bpe.vocabulary import Vocabulary

Json = Mapping[str, Any]

# Keys of `tokenizer_config.json` with which transformers gives other ids or other text.
_REFUSED_SETTINGS = (
    "add_prefix_space",
    "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output",
    "fast_tokenizer_files",
    "fix_mistral_regex",
)


def vocabulary(description: Json, config: Json) -> Vocabulary:
    """`config` is `tokenizer_config.json`, which can list more added tokens."""
    model = description["model"]
    _refuse_other_models(model)
    _refuse_settings(config)
    for step in _steps(description.get("decoder"), "decoders"):
        _refuse_if(step["type"] != "ByteLevel", f"the decoder {step['type']}")
    nfc, pattern = _is_nfc(description.get("normalizer")), _pattern(description.get("pre_tokenizer"))
    added = _added_tokens(description, with_defaults(description, config))

    named_pairs = [pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]]
    if malformed := [pair for pair in named_pairs if len(pair) != 2]:
        raise ValueError(f"the merge {malformed[0]!r} is not two tokens")
    merging = {name for left, right in named_pairs for name in (left, right, left + right)}
    added_names = {token.content for token in added}
    ranks = {
        spelling_of(name): id_
        for name, id_ in model["vocab"].items()
        if name and (name not in added_names or name in merging or name in _BYTE_OF)
    }
    pairs = [(spelling_of(left), spelling_of(right)) for left, right in named_pairs]
    whole_pieces = bool(model.get("ignore_merges"))
    result = Vocabulary(ranks, {}, pattern=pattern, pairs=pairs, whole_pieces=whole_pieces, added=added, nfc=nfc)
    for name in ("unk_token", "byte_fallback"):
        _refuse_if(result.dropped_bytes and model.get(name), f"{name} for bytes without a token")
    return result


def _refuse_if(used: object, feature: str) -> None:
    if used:
        raise ValueError(f"it uses {feature}, which is not supported")


def _refuse_settings(config: Json) -> None:
    for name in _REFUSED_SETTINGS:
        _refuse_if(config.get(name), name)
    if isinstance(code := config.get("auto_map") or {}, list) or "AutoTokenizer" in code:
        raise ValueError(
            "its auto_map names a tokenizer of the model's own, whose code is not run here: "
            "name its tokenizer.json to load that file alone"
        )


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
            if re.search(r"\d}\+", regex := step["pattern"]["Regex"]):
                raise ValueError(
                    f"the pattern {regex} is not supported here, since Hugging Face's library reads {{m,n}}+ as two "
                    "repeats and tiktoken does not: for tiktoken's ids, use from_tiktoken"
                )
            spellings.append(regex)
        else:
            _refuse_if(kind != "Digits" or not step.get("individual_digits"), f"the pre-tokenizer {kind}")
            spellings.append(kind)
    _refuse_if(not steps or steps[-1]["type"] != "ByteLevel", "BPE without the pre-tokenizer ByteLevel")
    _refuse_if(not spellings, "use_regex=false without a Split")
    return ", then ".join(spellings)


def _added_tokens(description: Json, config: Json) -> list[AddedToken]:
    vocab = description["model"]["vocab"]
    entries = {entry["content"]: entry for entry in description.get("added_tokens") or []}
    for id_, entry in sorted((config.get("added_tokens_decoder") or {}).items(), key=lambda item: int(item[0])):
        entries[entry["content"]] = {**entry, "id": int(id_)}
    for content, id_ in sorted(config.get("added_tokens", {}).items(), key=lambda item: item[1]):
        entries.setdefault(content, {"id": id_, "normalized": True})
    for content in named_tokens(config):
        if content not in entries and content not in vocab:
            raise ValueError(f"the special token {content!r} has no id: load and save it with transformers to add one")
        entries[content] = {**entries.get(content, {}), "special": True}

    # Hugging Face's library numbers them itself, and takes the file's ids only as a hint.
    tokens, next_id, taken = [], len(vocab), set(vocab.values())
    for content, entry in entries.items():
        for name in ("rstrip", "single_word"):
            _refuse_if(entry.get(name), f"the added token {content!r} with {name}")
        id_ = vocab.get(content, entry.get("id") if next_id in taken else next_id)
        next_id = max(next_id, id_ + 1)
        tokens.append(
            AddedToken(content, id_, *(bool(entry.get(name)) for name in ("special", "lstrip", "normalized")))
        )
    return tokens


def _byte_alphabet() -> dict[str, int]:
    """These files spell a visible Latin-1 byte as itself, and the others as U+0100 onwards."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    invisible = sorted(set(range(256)) - set(visible))
    return {chr(byte): byte for byte in visible} | {chr(256 + n): byte for n, byte in enumerate(invisible)}


_BYTE_OF = _byte_alphabet()
_LETTER_OF = {byte: letter for letter, byte in _BYTE_OF.items()}


def name_of(token: bytes) -> str:
    return "".join(map(_LETTER_OF.__getitem__, token))


def spelling_of(name: str) -> bytes:
    try:
        return bytes(map(_BYTE_OF.__getitem__, name))
    except KeyError:
        raise ValueError(f"the token {name!r} is not written in the byte-level alphabet") from None
