"""`encode` and `decode` are those of the library that the vocabulary came from, whatever else the call is given."""

import functools

import numpy as np
import pytest
import torch
from samples import END, GPT2
from transformers import AutoTokenizer

from kernelproof import Tokenizer
from kernelproof.bpe.vocab import loading

ROBERTA, SMOLLM = "FacebookAI/roberta-base", "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ["Hi", "", f"a <mask>{END} naïve </s><|im_end|>"]
IDLE = [{}, {"padding": False}, {"truncation": False}, {"add_special_tokens": True}, {"return_tensors": None}]

theirs = functools.cache(AutoTokenizer.from_pretrained)
loaded = functools.cache(loading.with_conventions)


@functools.cache
def ours(name):
    return Tokenizer.from_pretrained(name, device="cpu")


@pytest.mark.parametrize("model", [GPT2, ROBERTA, SMOLLM])
def test_from_transformers_files(make_tokenizer, model):
    tok, expected = make_tokenizer(loaded(model)[0]), theirs(model)
    tok.conventions = loaded(model)[1]
    for text in TEXTS:
        for options in IDLE:
            assert tok.encode(text, **options) == expected.encode(text)
        assert tok.encode(text, "b</s>") == expected.encode(text, "b</s>")
        assert tok.encode(text, None, False) == expected.encode(text, None, False)
    for options in ({}, {"add_special_tokens": False}, {"split_special_tokens": True}):
        rows = [expected.encode(text, **options) for text in TEXTS]
        arrays = [tok.encode_to_numpy(text, **options) for text in TEXTS]
        assert tok.encode_batch(TEXTS, **options) == [tok.encode(text, **options) for text in TEXTS] == rows
        assert [(array.tolist(), array.dtype) for array in arrays] == [(row, np.uint32) for row in rows]
        assert [tok.count_tokens(text, **options) for text in TEXTS] == list(map(len, rows))


def test_ordinary_and_tensor_calls_add_no_template():
    tok = ours(ROBERTA)
    plain = theirs(ROBERTA)(TEXTS, add_special_tokens=False, split_special_tokens=True).input_ids
    assert tok.encode_ordinary_batch(TEXTS) == list(map(tok.encode_ordinary, TEXTS)) == plain
    assert tok.encode_to_tensor("Hi").tolist() == tok.encode_batch_to_tensor(["Hi"])[0].tolist() == [30086]
    with pytest.raises(ValueError, match="disallowed special token"):
        tok.encode_to_tensor("</s>")


@pytest.mark.parametrize("options", IDLE, ids=str)
def test_tiktokens_arguments_rule_only_the_special_tokens(oracle, options):
    text = f"a {END}"
    for rules in ({"allowed_special": "all"}, {"allowed_special": {END}}, {"disallowed_special": ()}):
        assert ours(GPT2).encode(text, **rules, **options) == oracle.encode(text, **rules)
        assert ours(ROBERTA).encode("Hi", **rules, **options) == [0, 30086, 2]
    for rules in ({"allowed_special": ()}, {"disallowed_special": "all"}):
        with pytest.raises(ValueError, match="disallowed special token"):
            ours(GPT2).encode(text, **rules, **options)
    with pytest.raises(TypeError, match="does not go with"):
        ours(GPT2).encode(text, allowed_special="all", split_special_tokens=True, **options)


def test_from_tiktoken(oracle):
    tok, text = Tokenizer.from_tiktoken(oracle, device="cpu"), f"a {END}"
    for options in IDLE:
        assert tok.encode("Hi there", **options) == oracle.encode("Hi there")
        with pytest.raises(ValueError, match="disallowed special token"):
            tok.encode(text, **options)
    for call in (tok.count_tokens, tok.encode_to_numpy, lambda text: tok.encode_batch([text])):
        with pytest.raises(ValueError, match="disallowed special token"):
            call(text)
    assert tok.encode(text, split_special_tokens=False) == oracle.encode(text, allowed_special="all")
    for options in ({}, {"skip_special_tokens": False}, {"skip_special_tokens": True}):
        with pytest.raises(KeyError, match="60000"):
            tok.decode([64, 60_000], **options)
    assert tok.decode([64, 50256], skip_special_tokens=True) == "a"
    with pytest.raises(ValueError, match="see decode_batch"):
        tok.decode(torch.tensor([[64]]))


def test_decode_from_transformers_files():
    tok, expected, row = ours(ROBERTA), theirs(ROBERTA), [0, 30086, 60_000, 47643, 2]
    for ids in (row, [row, row[:2]], torch.tensor([row]), np.array(row), 30086, []):
        assert tok.decode(ids) == expected.decode(ids)
        for skip in (False, True):
            assert tok.decode(ids, skip_special_tokens=skip) == tok.decode(ids, skip) == expected.decode(ids, skip)
    assert tok.decode_batch([row]) == [expected.decode(row)]
    with pytest.raises(ValueError, match="-100"):
        tok.decode([-100])
    with pytest.raises(KeyError, match="60000"):
        tok.decode_bytes(row)


def test_decode_takes_each_librarys_name_for_the_ids():
    tok = ours(ROBERTA)
    assert tok.decode(token_ids=[0, 30086, 2], skip_special_tokens=True) == tok.decode(tokens=[30086]) == "Hi"
    assert tok.decode(token_ids=0) == tok.decode(ids=[0]) == "<s>"
    for arguments in {}, {"ids": [0], "token_ids": [0]}:
        with pytest.raises(TypeError, match="takes one of"):
            tok.decode(**arguments)


def test_an_unknown_keyword_is_named():
    with pytest.raises(TypeError, match="add_special_token"):
        ours(GPT2).encode("a", add_special_token=False)
