"""A small SentencePiece model in the manner of Llama's, and texts that try it."""

import functools
import io
import random

import pytest

WORDS = "the then there in into ink and band Hello world naïve 中文 中国 <b> </b> <table>".split()  # noqa: SIM905
_PARTS = [
    *WORDS,
    " ",
    " ",
    " ",
    "  ",
    " " * 7,
    " " * 23,
    "\n",
    "\n\n",
    "\t",
    "▁",
    "▁▁",
    "é",
    "🙂",
    "q",
    "1",
    "_",
    "<0x41>",
]


def texts(seed, count, more=()):
    rng, parts = random.Random(seed), [*_PARTS, *more, *more]
    return ["", *parts, *("".join(rng.choices(parts, k=rng.randrange(2, 9))) for _ in range(count))]


def parsed(data):
    return pytest.importorskip("sentencepiece.sentencepiece_model_pb2").ModelProto.FromString(data)


@functools.cache
def sentencepiece_model(**options):
    """Its runs of spaces share the worst score, but have early ids."""
    sentencepiece, rng, written = pytest.importorskip("sentencepiece"), random.Random(0), io.BytesIO()
    usual = {
        "model_type": "bpe",
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "control_symbols": "[INST]",
        "user_defined_symbols": "[REF],[REF]x",
    }
    sentences = (" ".join(rng.choices(WORDS, k=8)) for _ in range(200))
    fixed = {"vocab_size": 340, "hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=sentences, model_writer=written, **fixed | usual | options
    )
    model = parsed(written.getvalue())
    for size in (2, 4, 8, 5, 3, 6):
        model.pieces.insert(262, type(model).SentencePiece(piece="▁" * size, score=-1e9))
    return model.SerializeToString()
