"""Hugging Face's `tokenizer.json` as a vocabulary. Whatever else would change the ids is refused by name."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from kernelproof.bpe import reference
from kernelproof.bpe.pretokenize import patterns
from kernelproof.bpe.pretokenize.preparation import METASPACE, Metaspace, Prefix
from kernelproof.bpe.vocab import decoders
from kernelproof.bpe.vocab.added_tokens import AddedToken
from kernelproof.bpe.vocabulary import Vocabulary

Json = Mapping[str, Any]

REPLACE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": METASPACE}  # a normalizer

_INNER = ("normalizers", "pretokenizers", "decoders", "processors")
_FLAGS = AddedToken._fields[2:]


class _Pipeline(NamedTuple):
    pattern: str
    nfc: bool
    metaspace: Metaspace
    prefix: Prefix
    splits_at_spaces: bool = False


def vocabulary(description: Json) -> Vocabulary:
    model = description["model"]
    refuse_other_models(model)
    pipeline = _pipeline(description)
    decoder = decoders.name(steps(description.get("decoder")), pipeline.metaspace is not None)
    vocab: dict[str, int] = model["vocab"]
    added = _added_tokens(description.get("added_tokens") or [], vocab)
    named_pairs = [pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]]
    if set(map(len, named_pairs)) - {2}:
        raise ValueError(f"the merge {next(pair for pair in named_pairs if len(pair) != 2)!r} is not two tokens")
    whole_pieces = bool(model.get("ignore_merges"))

    byte_fallback = {}
    if pipeline.metaspace:
        refuse_if(not model.get("byte_fallback"), "SentencePiece-style BPE without byte_fallback")
        refuse_if(whole_pieces, "ignore_merges in SentencePiece-style BPE")
        refuse_if(METASPACE not in vocab, f"SentencePiece-style BPE without the token {METASPACE}")
        byte_fallback = {byte: vocab[name] for name, byte in decoders.FALLBACK_BYTES.items() if name in vocab}
        spare = {name for name in vocab if " " in name or not name}  # the text has no space left
        if spare - {""}:
            named_pairs = [pair for pair in named_pairs if spare.isdisjoint(pair)]
        if pipeline.splits_at_spaces:
            named_pairs = [pair for pair in named_pairs if not pair[1].startswith(METASPACE)]
    else:
        # Command R has emoji outside the byte-level alphabet, which can only be decoded.
        foreign = set("".join(vocab)) - decoders.BYTE_OF.keys()
        spare = {name for name in vocab if not (name and foreign.isdisjoint(name))} - {t.content for t in added}
    parts = list(chain.from_iterable(named_pairs))
    apart = {token.content for token in added if token.content in vocab and not _is_unit(token.content, pipeline)}
    apart |= decoders.FALLBACK_BYTES.keys() & vocab if pipeline.metaspace else set()
    merging = apart.intersection(chain(parts, map("".join, named_pairs))) if apart else set()
    refuse_if(pipeline.metaspace and merging & decoders.FALLBACK_BYTES.keys(), "merges of <0x..> tokens")
    if whole_pieces:
        merging.update(name for name in apart if _is_piece(name, pipeline.pattern))
    apart = apart - merging | spare

    names = [name for name in vocab if name not in apart]
    spellings = _spellings(parts, pipeline)
    result = Vocabulary(
        dict(zip(_spellings(names, pipeline), map(vocab.__getitem__, names), strict=True)),
        {},
        pattern=pipeline.pattern,
        pairs=list(zip(spellings[::2], spellings[1::2], strict=True)),
        whole_pieces=whole_pieces,
        added=added,
        nfc=pipeline.nfc,
        metaspace=pipeline.metaspace,
        prefix=pipeline.prefix,
        byte_fallback=byte_fallback,
        spare={vocab[name]: name.encode() for name in spare},
        decoder=decoder,
    )
    for name in ("unk_token", "byte_fallback"):
        refuse_if(result.dropped_bytes and model.get(name), f"{name} for bytes without a token")
    return result


def refuse_if(used: object, feature: str) -> None:
    if used:
        raise ValueError(f"it uses {feature}, which is not supported")


def refuse_other_models(model: Json) -> None:
    # Old files leave the type out.
    implied = "BPE" if "merges" in model else "Unigram" if isinstance(model.get("vocab"), list) else "WordPiece"
    kind = model.get("type", implied)
    refuse_if(kind != "BPE", f"the model {kind}")
    for name in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        refuse_if(model.get(name), name)


def steps(step: Json | None) -> list[Json]:
    """Those of a normalizer, pre-tokenizer, decoder or post-processor, with each Sequence unpacked."""
    if step and step["type"] == "Sequence":
        return [each for key in _INNER for inner in step.get(key, ()) for each in steps(inner)]
    return [step] if step else []


def is_byte_level(description: Json) -> bool:
    return any(step["type"] == "ByteLevel" for step in steps(description.get("pre_tokenizer")))


def _pipeline(description: Json) -> _Pipeline:
    nfc = replaces = prepends = False
    byte_level = is_byte_level(description)
    for step in steps(description.get("normalizer")):
        kind = step["type"]
        if kind == "NFC":
            nfc = True
        elif not byte_level and REPLACE_SPACES.items() <= step.items():
            replaces = True
        elif not byte_level and kind == "Prepend" and step["prepend"] == METASPACE and not prepends:
            prepends = True
        else:
            refuse_if(True, f"the normalizer {kind}")
    splits = steps(description.get("pre_tokenizer"))
    if byte_level:
        prefixing = [step for step in splits if step["type"] == "ByteLevel" and step.get("add_prefix_space")]
        refuse_if(any(step is not splits[0] for step in prefixing), "add_prefix_space after a split, on every piece")
        return _Pipeline(patterns.find(patterns.of_steps(splits)).name, nfc, None, "always" if prefixing else "never")

    if replaces:  # Gemma splits at spaces when none is left
        splits = [step for step in splits if step.get("pattern") != {"String": " "} or step.get("invert")]
    for step in splits:
        is_metaspace = step["type"] == "Metaspace" and step is splits[0]
        refuse_if(not is_metaspace, f"the pre-tokenizer {step['type']} without ByteLevel")
    refuse_if(not splits and not replaces, "BPE with neither ByteLevel nor Metaspace")
    refuse_if(prepends and (splits or not replaces), "the normalizer Prepend with Metaspace")
    if not splits:
        return _Pipeline("", nfc, "normalizer", "normalizer" if prepends else "never")
    refuse_if(splits[0].get("replacement") != METASPACE, f"the pre-tokenizer Metaspace without {METASPACE}")
    prefix, metaspace = decoders.prepend_scheme(splits[0]), "normalizer" if replaces else "pre_tokenizer"
    return _Pipeline("", nfc, metaspace, prefix, splits[0].get("split") is not False)  # type: ignore[arg-type]


def _is_unit(name: str, pipeline: _Pipeline) -> bool:
    """Whether merging can start from it."""
    return len(name) == 1 and (pipeline.metaspace is not None or name in decoders.BYTE_OF)


def _is_piece(name: str, pattern: str) -> bool:
    """Whether `ignore_merges` can find it in a text."""
    if not decoders.BYTE_OF.keys() >= set(name):
        return False
    text = decoders.spelling_of(name).decode(errors="replace")
    return bool(pattern) and next(reference.split(text, pattern), None) == text


def _spellings(names: Sequence[str], pipeline: _Pipeline) -> list[bytes]:
    if pipeline.metaspace:
        return [name.replace(METASPACE, " ").encode() for name in names]
    return decoders.spellings_of(names)


def _added_tokens(entries: Iterable[Json], vocab: Mapping[str, int]) -> list[AddedToken]:
    """Hugging Face's library numbers them itself, and takes the file's ids only as a hint."""
    tokens, next_id, taken = [], len(vocab), set(vocab.values())
    for content, entry in {entry["content"]: entry for entry in entries if entry["content"] != ""}.items():
        id_ = vocab[content] if content in vocab else entry["id"] if next_id in taken else next_id
        next_id = max(next_id, id_ + 1)
        tokens.append(AddedToken(content, id_, *(bool(entry.get(name)) for name in _FLAGS)))
    return tokens
