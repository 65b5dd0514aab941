"""A short run through every path of the tokenizer's kernels, for compute-sanitizer."""

import contextlib
import random

import torch
from samples import GPT2, MANUAL, random_text

from kernelproof import Tokenizer
from kernelproof.bpe import gpu_input
from kernelproof.bpe.program import TILE

gpu = Tokenizer.from_pretrained(GPT2, device="cuda")
cpu = Tokenizer(gpu.vocabulary, device="cpu")
rng = random.Random(0)
batch = [random_text(rng, rng.randrange(60)) for _ in range(300)]
long_pieces = " ".join(["-" * 80, "".join(rng.choices("ACGT", k=300)), "q" + "ab" * 9000])
resident = torch.tensor(list(b"word " * TILE), dtype=torch.uint8, device="cuda")
strings = ["", "a", long_pieces, "".join(batch), "é" * 40_000, MANUAL[:40_000] + "水\ud800"]
for text in [*strings, resident, resident[3:-1], *strings]:
    if text is resident:
        gpu_input.SHORT_BYTES = -1  # from here on as long texts go, each in memory of its own
    assert gpu.encode(text, allowed_special="all") == cpu.encode(text, allowed_special="all")
    assert gpu.encode_to_tensor(text, allowed_special="all").tolist() == gpu.encode(text, allowed_special="all")
assert gpu.encode_batch(batch, allowed_special="all") == cpu.encode_batch(batch, allowed_special="all")
for faulty in (rng.randbytes(3 * TILE), b"\xff" * TILE, b"a\xf0\x9f", "".join(batch)):
    with contextlib.suppress(ValueError):
        gpu.encode(faulty)
        raise SystemExit("a faulty text was accepted")
