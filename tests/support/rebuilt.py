"""`tokenizer.json` files, rebuilt from GGUF files and SentencePiece models with their publishers' pipelines."""

import json

import llama_cpp

UNKNOWN, CONTROL, USER_DEFINED = 2, 3, 4  # the kinds of token in both formats

_REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_DECODERS = [
    {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
]
_STRIPPING = {"type": "Sequence", "decoders": [*_DECODERS, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]}


def split(regex):
    return {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}


def digits(individual):
    return {"type": "Digits", "individual_digits": individual}


def byte_level(use_regex):
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": use_regex}


def steps(*pre_tokenizers, nfc=False):
    """A byte-level pipeline."""
    pre_tokenizer = {"type": "Sequence", "pretokenizers": pre_tokenizers}
    return {"normalizer": {"type": "NFC"} if nfc else None, "pre_tokenizer": pre_tokenizer, "decoder": byte_level(True)}


PREPEND = {
    "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, _REPLACE]},
    "decoder": _STRIPPING,
}
METASPACE = {
    "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False},
    "decoder": _STRIPPING,
}
REPLACE = {
    "normalizer": _REPLACE,
    "pre_tokenizer": {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False},
    "decoder": {"type": "Sequence", "decoders": _DECODERS},
}


def from_gguf(name, pipeline, is_added=lambda token: False, **flags):
    """`flags` are those of every added token, and `is_added` picks more of them."""
    data = llama_cpp.metadata(name)
    pairs = zip(data["tokens"], data["token_type"], strict=True)
    kinds = [USER_DEFINED if kind == 1 and is_added(token) else kind for token, kind in pairs]
    return _files(data | {"token_type": kinds}, pipeline, flags)


def from_sentencepiece(file, pipeline):
    import sentencepiece

    model = sentencepiece.SentencePieceProcessor(model_file=str(file))
    ids = range(model.vocab_size())
    tokens, scores = [*map(model.id_to_piece, ids)], [*map(model.get_score, ids)]
    # Its interface does not tell user-defined symbols apart, but only they score zero, besides the bytes.
    kinds = [
        CONTROL if model.is_control(i) or model.is_unknown(i) else 1 if scores[i] or model.is_byte(i) else USER_DEFINED
        for i in ids
    ]
    roles = {"bos_token_id": model.bos_id(), "eos_token_id": model.eos_id(), "unknown_token_id": model.unk_id()}
    return _files(
        {"tokens": tokens, "scores": scores, "token_type": kinds, "add_bos_token": True} | roles, pipeline, {}
    )


def _files(data, pipeline, flags):
    from transformers.tokenization_utils_base import generate_merges

    tokens, plain = data["tokens"], dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [
        {"id": id_, "content": token, **plain, "special": kind != USER_DEFINED, **flags}
        for id_, (token, kind) in enumerate(zip(tokens, data["token_type"], strict=True))
        if kind in (UNKNOWN, CONTROL, USER_DEFINED) and not token.startswith("[PAD")  # the converter's filler
    ]
    vocab = {token: id_ for id_, token in enumerate(tokens) if not token.startswith("[PAD")}
    if "merges" in data:
        merges = [merge.split(" ") for merge in data["merges"]]
    else:
        merges = generate_merges(vocab, dict(zip(tokens, data["scores"], strict=True)), [t["content"] for t in added])
    model = {"type": "BPE", "vocab": vocab, "merges": merges}
    if "<0x00>" in vocab:
        model |= {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True}
    config = {f"{role}_token": tokens[data[f"{role}_token_id"]] for role in ("bos", "eos")}
    template = _template(config["bos_token"], data["bos_token_id"]) if data.get("add_bos_token") else None
    empty = dict.fromkeys(["truncation", "padding", "normalizer", "pre_tokenizer"])
    file = {"version": "1.0", **empty, "added_tokens": added, **pipeline, "post_processor": template, "model": model}
    return {"tokenizer.json": file, "tokenizer_config.json": config}


def _template(start, id_):
    from tokenizers.processors import TemplateProcessing

    return json.loads(TemplateProcessing(f"{start} $A", f"{start} $A {start}:1 $B:1", [(start, id_)]).__getstate__())
