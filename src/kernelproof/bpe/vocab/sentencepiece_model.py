"""SentencePiece's `tokenizer.model` of type BPE, in the form of a `tokenizer.json`."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

from kernelproof.bpe.pretokenize.preparation import METASPACE
from kernelproof.bpe.vocab import decoders
from kernelproof.bpe.vocab.tokenizer_json import REPLACE_SPACES, Json, refuse_if


def as_sentencepiece(data: bytes) -> Json:
    """It merges by score, puts one ▁ before the whole text, and never looks for a control token."""
    model = _parsed(data)
    refuse_if(model.normalizer_spec.remove_extra_whitespaces, "remove_extra_whitespaces")
    refuse_if(not model.normalizer_spec.escape_whitespaces, "escape_whitespaces=false")
    refuse_if(model.denormalizer_spec.precompiled_charsmap, "a denormalizer")
    refuse_if(any(piece.type == piece.UNUSED for piece in model.pieces), "unused pieces")
    scores = {piece.piece: piece.score for piece in model.pieces if piece.type == piece.NORMAL}
    # Llama gives all runs of spaces one score, so they merge from the left. Taking the longest first does the same.
    merges = _merges(sorted(scores, key=lambda name: (-scores[name], -len(name))), scores)
    tied = defaultdict(set)
    for left, right in merges:
        tied[scores[left + right]].add(left + right)
    for names in tied.values():
        refuse_if(len(names) > 1 and len(set("".join(names))) > 1, f"one score for {min(names)!r} and {max(names)!r}")

    added = [
        {"content": piece.piece, "id": id_}
        | ({"normalized": True, "user_defined": True} if piece.type == piece.USER_DEFINED else {"special": True})
        for id_, piece in enumerate(model.pieces)
        if piece.type in (piece.UNKNOWN, piece.CONTROL, piece.USER_DEFINED)
    ]
    prefix = [{"type": "Prepend", "prepend": METASPACE}] * model.normalizer_spec.add_dummy_prefix
    steps = [{"type": "DummyPrefix"}] * len(prefix) + [
        decoders.usual(strips=False)["decoders"][0],
        {"type": "BytePieces"},
    ]
    description = _description(model, merges)
    return description | {
        "added_tokens": added,
        "normalizer": {"type": "Sequence", "normalizers": [*prefix, REPLACE_SPACES]},
        "decoder": {"type": "Sequence", "decoders": steps},
        "settings": description["settings"] | {"split_special_tokens": True},
    }


def as_transformers(data: bytes) -> Json:
    """It merges in the order of the ids, and leaves the ▁ in front to the tokenizer's class."""
    model = _parsed(data)
    names = [piece.piece for piece in model.pieces]
    symbols = [
        {"content": piece.piece, "special": piece.type == piece.CONTROL, "normalized": False}
        for piece in model.pieces
        if piece.type in (piece.CONTROL, piece.USER_DEFINED)
    ]
    steps = {"normalizer": REPLACE_SPACES, "decoder": decoders.usual(strips=False)}
    return _description(model, _merges(names, set(names))) | steps | {"symbols": symbols}


def _parsed(data: bytes) -> Any:
    try:
        from google.protobuf.message import DecodeError
        from sentencepiece.sentencepiece_model_pb2 import ModelProto
    except ImportError as error:
        raise ImportError('to read a SentencePiece model, pip install "kernelproof[sentencepiece]"') from error
    try:
        model = ModelProto.FromString(data)
    except DecodeError:
        model = ModelProto()
    if not model.pieces or not model.HasField("normalizer_spec"):  # which comes last, so a file cut short has none
        raise ValueError("it is not a whole SentencePiece model; if it is a rank file, use from_rank_file")
    spec = model.trainer_spec
    refuse_if(spec.model_type != spec.BPE, f"the model {spec.ModelType.Name(spec.model_type).title()}")
    refuse_if(model.normalizer_spec.precompiled_charsmap, f"the normalizer {model.normalizer_spec.name}")
    refuse_if(spec.treat_whitespace_as_suffix, "treat_whitespace_as_suffix")
    return model


def _description(model: Any, merges: list[tuple[str, str]]) -> dict[str, Any]:
    spec, vocab = model.trainer_spec, {piece.piece: id_ for id_, piece in enumerate(model.pieces)}
    roles = {f"{role}_token": getattr(spec, f"{role}_piece") for role in ("bos", "eos", "unk")}
    return {
        "model": {"type": "BPE", "vocab": vocab, "merges": merges, "byte_fallback": spec.byte_fallback},
        "settings": {role: name for role, name in roles.items() if name in vocab},
    }


def _merges(names: Iterable[str], known: Collection[str]) -> list[tuple[str, str]]:
    """Every way to make each of two others."""
    halves = ((name[:cut], name[cut:]) for name in names for cut in range(1, len(name)) if name[:cut] in known)
    return [pair for pair in halves if pair[1] in known]
