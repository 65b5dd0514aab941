import random

import pytest
import torch
from samples import MANUAL, random_text

from kernelproof.bpe.vocabulary import Vocabulary
from kernelproof.studies.gputok.design import rebuild, released


@pytest.fixture(params=["host build", pytest.param("gpu", marks=pytest.mark.gpu)])
def paper(request, vocabulary):
    if request.param == "gpu":
        return rebuild.PaperTokenizer(vocabulary, torch.device("cuda", 0))
    return rebuild.PaperTokenizer(vocabulary, request.getfixturevalue("host_stream").device)


@pytest.mark.parametrize("kernel", ["baseline", "optimised"])
def test_the_rebuild_is_exact(paper, oracle, kernel):
    wider_than_shared_memory = "word " + "水" * 1500 + " end"
    for text in ["", "a", MANUAL[:4500], random_text(random.Random(0), 1500), wider_than_shared_memory]:
        assert paper.encode(text, kernel, "pool") == oracle.encode_ordinary(text)
    assert set(paper.api_ms) == {"allocation", "copies", "kernels"}


@pytest.mark.gpu
def test_allocation_from_the_driver_is_given_back(vocabulary, oracle, monkeypatch):
    from cupy.cuda import runtime

    paper = rebuild.PaperTokenizer(vocabulary, torch.device("cuda", 0))
    freed, free = [], runtime.free
    monkeypatch.setattr(runtime, "free", lambda address: freed.append(address) or free(address))
    assert paper.encode(MANUAL) == oracle.encode(MANUAL)
    assert len(set(freed)) == 5


def test_without_the_split_tokens_cross_pieces_and_stop_at_cuts():
    vocabulary = Vocabulary({bytes([byte]): byte for byte in range(256)} | {b"a.": 256}, {})
    assert released.encode_unsplit("a.a.", vocabulary) == [256, 256]
    assert released.encode_unsplit("a.a.", vocabulary, 3) == [256, 97, 46]


def test_the_released_rule_merges_a_pair_before_a_better_one_has_formed():
    vocabulary = Vocabulary({bytes([byte]): byte for byte in range(256)} | {b"ab": 256, b"abc": 257, b"cd": 258}, {})
    assert released.encode_unsplit("abcd", vocabulary) == [257, 100]
    assert released.encode_as_released("abcd", vocabulary) == [256, 258]
