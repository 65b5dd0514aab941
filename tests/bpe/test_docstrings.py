"""The public names have docstrings, and the examples in them are true."""

import doctest

import pytest
from huggingface_hub import constants
from samples import GPT2

from kernelproof import Tokenizer
from kernelproof.bpe import accelerated, decoding, encoding, tokenizer
from kernelproof.bpe.corpus import Shards, job, shards

EXAMPLES = {
    test.name: test
    for module in (tokenizer, accelerated, encoding, decoding, job, shards)
    for test in doctest.DocTestFinder().find(module, globs={"Tokenizer": Tokenizer})
    if test.examples
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name, tmp_path, monkeypatch):
    Tokenizer.from_pretrained(GPT2, "cpu")  # fills the caches, so that the example needs no network
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    assert not doctest.DocTestRunner().run(EXAMPLES[name]).failed


@pytest.mark.parametrize("owner", [Tokenizer, Shards])
def test_every_public_method_has_a_docstring(owner):
    methods = [name for name in dir(owner) if not name.startswith("_") and callable(getattr(owner, name))]
    assert methods and [name for name in methods if not getattr(owner, name).__doc__] == []
