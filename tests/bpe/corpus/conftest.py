import functools
import itertools
import random

import pytest
from samples import END, GPT2, MANUAL, random_text

from kernelproof import Tokenizer
from kernelproof.bpe.corpus import tokenize_files


@pytest.fixture(scope="session")
def cpu():
    return Tokenizer.from_pretrained(GPT2, "cpu")


@pytest.fixture(scope="session")
def documents():
    rng = random.Random(0)
    prose = [MANUAL[start : start + rng.randint(1, 600)] for start in range(0, 24_000, 600)]
    awkward = ["", "a\r\nb\rc\n\n", f"one{END}two", "\ufeffmark", "x\u2028y\x85z", MANUAL[:5000], ""]
    return [*prose, *awkward, *(random_text(rng, 40) for _ in range(30))]


@pytest.fixture
def run(cpu, tmp_path):
    """Into a new folder unless `out` is given, and in shards small enough that every file has many."""
    numbers = itertools.count()

    def tokenize(files, out=None, tokenizer=cpu, **options):
        return tokenize_files(files, out or tmp_path / f"out {next(numbers)}", tokenizer, **options)

    return functools.partial(tokenize, shard_bytes=2000)
