"""A pattern is one small file, from which both the CPU's split and the GPU's follow."""

import random
import re
import tomllib
from pathlib import Path

import pytest
import tiktoken

from kernelproof.bpe.pretokenize import patterns
from kernelproof.bpe.pretokenize.dfa import compile_pattern
from kernelproof.bpe.pretokenize.patterns import Pattern
from kernelproof.bpe.vocabulary import Vocabulary
from kernelproof.studies.gputok import stress


def test_the_pattern_in_the_manual(make_tokenizer, oracle, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "tokenizer-kernels.md").read_text(encoding="utf-8")
    regex = tomllib.loads(re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1])["regex"]
    monkeypatch.setitem(patterns.known(), "new", Pattern("new", regex))
    ranks = {token: rank for token, rank in oracle._mergeable_ranks.items() if rank < 3000}
    encoding = tiktoken.Encoding("new", pat_str=regex, mergeable_ranks=ranks, special_tokens={})
    texts = [*stress.random_strings(0, 1000), "".join(random.Random(0).choices("012", k=20_001))]
    assert make_tokenizer(Vocabulary(ranks, {}, pattern=regex)).encode_batch(texts) == encoding.encode_batch(texts)


@pytest.mark.parametrize(
    ("regex", "message"),
    [
        (r"\p{Han}+|[\s\S]", "names characters other than"),
        (r"\p{L}+", "can skip"),
        (r"(?<=a)b|\s|\S", "not supported"),
        (r"\p{N}{1,200}|\s|\S", "more states"),
    ],
)
def test_what_the_automata_cannot_do_is_refused(regex, message):
    with pytest.raises(ValueError, match=message):
        compile_pattern(Pattern("new", regex))
