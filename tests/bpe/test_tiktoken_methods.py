"""The behaviours that tiktoken's own tests check, each compared with tiktoken."""

import pickle

import numpy as np
import pytest
import tiktoken
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from marks import thorough

from kernelproof import Tokenizer

cl100k = pytest.mark.parametrize("name", ["cl100k_base"])


@pytest.mark.parametrize("name", ["r50k_base", "p50k_edit", "cl100k_base", thorough("o200k_harmony")])
def test_by_name(name, rank_files):
    tok, encoding = Tokenizer.from_tiktoken(name, device="cpu"), tiktoken.get_encoding(name)
    for fact in ("name", "n_vocab", "max_token_value", "eot_token", "special_tokens_set"):
        assert getattr(tok, fact) == getattr(encoding, fact)
    assert tok.token_byte_values() == encoding.token_byte_values()
    for id_ in [*range(0, tok.n_vocab, 37), *range(tok.n_vocab - 30, tok.n_vocab + 1)]:
        try:
            encoding.decode_single_token_bytes(id_)
        except KeyError:
            with pytest.raises(KeyError, match=str(id_)):
                tok.decode_single_token_bytes(id_)
        else:
            assert tok.encode_single_token(tok.decode_single_token_bytes(id_)) == id_
            assert tok.is_special_token(id_) == (id_ in encoding._special_tokens.values())
    with pytest.raises(KeyError, match="not one token"):
        tok.encode_single_token("two words")


@cl100k
def test_known_ids(each):
    assert each.encode("hello world") == [15339, 1917]
    assert each.encode("hello <|endoftext|>", allowed_special="all") == [15339, 220, 100257]
    assert each.encode("\ud83d\udc4d") == each.encode("👍") == [9468, 239, 235]
    assert each.encode("\ud83d") == each.encode("\ufffd")
    assert each.encode_batch(["today\n ", "today\n \n", " \x850", ""]) == [
        [31213, 198, 220],
        [31213, 27907],
        [220, 126, 227, 15],
        [],
    ]


@cl100k
def test_special_token_rules(each, source):
    text = "<|endoftext|> hello <|fim_prefix|> there <|fim_middle|>"
    choices = [set(), "all", {"<|endoftext|>"}, {"<|fim_prefix|>", "<|fim_middle|>"}, {"<|fim_suffix|>"}]
    for rules in ({"allowed_special": a, "disallowed_special": d} for a in choices for d in choices):
        try:
            expected = source.encoding.encode(text, **rules)
        except ValueError:
            with pytest.raises(ValueError, match="disallowed special token"):
                each.count_tokens(text, **rules)
        else:
            assert each.encode(text, **rules) == expected
            assert each.count_tokens(text, **rules) == len(expected)


@cl100k
def test_repetitive_text(each, source):
    for text in (
        lead + unit * 10_000 + end for unit in ["^", "0", "a", "'s", " ", "\n"] for lead, end in ["  ", " \n"]
    ):
        assert each.encode(text) == source.encoding.encode(text)


@cl100k
@settings(max_examples=60, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(texts=st.lists(st.text(), max_size=5))
def test_round_trips(each, source, texts):
    batch = each.encode_batch(texts, disallowed_special=())
    assert batch == each.encode_ordinary_batch(texts) == source.encoding.encode_ordinary_batch(texts)
    assert each.decode_batch(batch) == texts
    assert each.decode_bytes_batch(batch) == [text.encode() for text in texts]
    for text, ids in zip(texts, batch, strict=True):
        assert each.decode_with_offsets(ids) == source.encoding.decode_with_offsets(ids)
        assert each.decode_tokens_bytes(ids) == source.encoding.decode_tokens_bytes(ids)
        array = each.encode_to_numpy(text, disallowed_special=())
        assert (array.tolist(), array.dtype) == (ids, np.uint32)


def test_an_encoding_with_more_special_tokens_pickles(oracle):
    extended = tiktoken.Encoding(
        "chat", pat_str=oracle._pat_str, mergeable_ranks=oracle._mergeable_ranks, special_tokens={"<|turn|>": 100_000}
    )
    tok = pickle.loads(pickle.dumps(Tokenizer.from_tiktoken(extended, device="cpu")))
    assert (tok.name, tok.encode("a<|turn|>", allowed_special="all")) == ("chat", [64, 100_000])
    with pytest.raises(KeyError, match="endoftext"):
        _ = tok.eot_token
