"""The examples in the public docstrings."""

import doctest

import pytest
import torch

from kernelproof import EmbeddingOptimizer, ShardedEmbeddingBag, TableBatchedEmbeddingBag

CLASSES = TableBatchedEmbeddingBag, ShardedEmbeddingBag, EmbeddingOptimizer
METHODS = [
    member
    for owner in CLASSES
    for name, member in vars(owner).items()
    if callable(member) and not name.startswith("_") and name != "extra_repr"
]


@pytest.mark.parametrize("public", [*CLASSES, *METHODS], ids=lambda public: public.__qualname__)
def test_the_example_prints_what_it_shows(public, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {} if public in CLASSES else {"torch": torch} | {owner.__name__: owner for owner in CLASSES}
    example = doctest.DocTestParser().get_doctest(public.__doc__, names, public.__qualname__, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed
