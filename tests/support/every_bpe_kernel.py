"""A short run through every path of the tokenizer's kernels, for compute-sanitizer."""

import contextlib
import random

import tiny_tokenizers
import torch
from samples import GPT2, MANUAL, random_text

from kernelproof import Tokenizer
from kernelproof.bpe.cuda import upload
from kernelproof.bpe.cuda.program import TILE
from kernelproof.bpe.vocab.added_tokens import AddedToken
from kernelproof.bpe.vocabulary import Vocabulary
from kernelproof.studies.gputok import stress

gpu = Tokenizer.from_pretrained(GPT2, device="cuda")
cpu = Tokenizer(gpu.vocabulary, device="cpu")
rng = random.Random(0)
batch = [random_text(rng, rng.randrange(60)) for _ in range(300)]
long_pieces = " ".join(["-" * 80, "".join(rng.choices("ACGT", k=300)), "q" + "ab" * 9000])
resident = torch.tensor(list(b"word " * TILE), dtype=torch.uint8, device="cuda")
strings = ["", "a", long_pieces, "".join(batch), "é" * 40_000, MANUAL[:40_000] + "水\ud800"]
for text in [*strings, resident, resident[3:-1], *strings]:
    if text is resident:
        upload.SHORT_BYTES = -1  # from here on as long texts go, each in memory of its own
    assert gpu.encode(text, allowed_special="all") == cpu.encode(text, allowed_special="all")
    assert gpu.encode_to_tensor(text, allowed_special="all").tolist() == gpu.encode(text, allowed_special="all")
assert gpu.encode_batch(batch, allowed_special="all") == cpu.encode_batch(batch, allowed_special="all")
for faulty in (rng.randbytes(3 * TILE), b"\xff" * TILE, b"a\xf0\x9f", "".join(batch)):
    with contextlib.suppress(ValueError):
        gpu.encode(faulty, disallowed_special="all")
        raise SystemExit("a faulty text was accepted")

upload.SHORT_BYTES = 1 << 20
# A wide vocabulary with NFC, one that drops bytes and strips spaces, and SentencePiece's kind: what GPT-2 never needs.
runs = [*stress.random_strings(0, 100, ["<x>"]), "7" * 9000, "A" + "ʰ" * 5000 + "b", "e" + "\u0323\u0301" * 40, "  <x>"]
runs += [tiny_tokenizers.random_text(rng, 5000, ["  ", "▁▁", "aa"]), " " * 5000, "水" * 100]
ranks = {token: 70_000 + id_ for token, id_ in gpu.vocabulary.ranks.items()} | {b"\xff%d" % n: n for n in range(20_000)}
small = {bytes([byte]): byte for byte in range(5, 256)} | {b"77": 256}
for vocabulary in (
    Vocabulary(ranks, {"<x>": 200_000}, pattern="o200k", nfc=True),
    Vocabulary(small, {}, pattern="llama3", pairs=[(b"7", b"7")], added=[AddedToken("<x>", 300, lstrip=True)]),
    tiny_tokenizers.build("Prepend", 0)[1],
    tiny_tokenizers.build("NFC and prefix space", 1)[1],
):
    gpu, cpu = Tokenizer(vocabulary, "cuda"), Tokenizer(vocabulary, "cpu")
    for texts in (runs, 2 * runs):
        assert gpu(texts, return_offsets_mapping=True) == cpu(texts, return_offsets_mapping=True)
