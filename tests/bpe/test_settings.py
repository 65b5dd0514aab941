"""A setting is checked wherever it comes from, and means what it does in transformers."""

import json

import pytest
from transformers import AutoTokenizer

from kernelproof import Tokenizer
from kernelproof.bpe.vocab import loading

BAD = [
    ("padding_side", "up"),
    ("truncation_side", "Left"),
    ("model_max_length", "512"),
    ("model_max_length", -1),
    ("model_max_length", 2.5),
    ("model_max_length", float("nan")),
    ("model_max_length", True),
    ("model_input_names", "input_ids"),
    ("split_special_tokens", "false"),
    ("pad_token", 0),
]


@pytest.fixture(scope="module")
def description():
    """RoBERTa's file with few merges, and only the tokens that they and the text need."""
    whole = json.loads(loading.locate("FacebookAI/roberta-base").read_bytes())
    model = whole["model"]
    model["merges"] = model["merges"][:20]
    made = {merge.replace(" ", "") for merge in model["merges"]} | {token["content"] for token in whole["added_tokens"]}
    kept = [token for token in model["vocab"] if len(token) == 1 or token in made]
    model["vocab"] = {token: id_ for id_, token in enumerate(kept)}
    for token in whole["added_tokens"]:
        token["id"] = model["vocab"][token["content"]]
    return whole


@pytest.fixture
def folder(tmp_path, description):
    (tmp_path / "tokenizer.json").write_text(json.dumps(description))
    return tmp_path


@pytest.mark.parametrize(("name", "value"), [*BAD, ("pad_token_id", True), ("eos_token_id", 10**6)])
def test_a_bad_keyword_or_attribute(folder, name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        Tokenizer.from_pretrained(folder, "cpu", **{name: value})
    tok = Tokenizer.from_pretrained(folder, "cpu")
    before = getattr(tok, name)
    with pytest.raises((TypeError, ValueError), match=name):
        setattr(tok, name, value)
    assert getattr(tok, name) == before


@pytest.mark.parametrize(("name", "value"), BAD)
def test_a_bad_setting_in_a_file(folder, name, value):
    (folder / "tokenizer_config.json").write_text(json.dumps({name: value}))
    with pytest.raises(ValueError, match=name):
        Tokenizer.from_pretrained(folder, "cpu")


def test_a_setting_that_would_have_no_effect(folder):
    with pytest.raises(TypeError, match="pading_side is not a setting"):
        Tokenizer.from_pretrained(folder, "cpu", pading_side="left")
    with pytest.warns(UserWarning, match="add_prefix_space has no effect"):
        Tokenizer.from_pretrained(folder, "cpu", add_prefix_space=True)
    for name in ("add_eos_token", "add_prefix_space", "pading_side"):
        with pytest.raises(AttributeError, match=f"{name} is not a setting"):
            setattr(Tokenizer.from_pretrained(folder, "cpu"), name, True)


def test_a_misspelt_model_input(folder):
    names = ["input_ids", "atention_mask"]
    with pytest.raises(ValueError, match=r"model_input_names.*'atention_mask'"):
        Tokenizer.from_pretrained(folder, "cpu", model_input_names=names)
    with pytest.raises(ValueError, match=r"model_input_names.*'atention_mask'"):
        Tokenizer.from_pretrained(folder, "cpu").model_input_names = names


def test_the_loaders_own_options(folder):
    for option, value in {"local_files_only": "no", "revision": 1, "token": 1, "cache_dir": 1, "legacy": 1}.items():
        with pytest.raises(TypeError, match=option):
            Tokenizer.from_pretrained(folder, "cpu", **{option: value})
    with pytest.raises(TypeError, match="nfc"):
        Tokenizer.from_rank_file(folder / "ranks", "gpt2", nfc="no")


@pytest.mark.parametrize(
    ("config", "keywords"),
    [
        ({"tokenizer_class": "RobertaTokenizer", "trim_offsets": False}, {}),
        ({"tokenizer_class": "RobertaTokenizer", "cls_token": "<unk>"}, {}),
        ({"tokenizer_class": "PreTrainedTokenizerFast", "trim_offsets": False}, {}),
        ({"tokenizer_class": "RobertaTokenizer"}, {"pad_token": "!", "model_max_length": None}),
        ({"tokenizer_class": "RobertaTokenizer", "padding_side": "up"}, {"padding_side": "left"}),
    ],
    ids=str,
)
def test_settings_mean_what_they_do_in_transformers(folder, config, keywords):
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    tok, expected = (kind.from_pretrained(folder, **keywords) for kind in (Tokenizer, AutoTokenizer))
    text = " the a! a"
    assert tok(text, return_offsets_mapping=True) == dict(expected(text, return_offsets_mapping=True))
    assert tok.decode(tok.encode(text), True) == expected.decode(expected.encode(text), True)
    for name in ("pad_token_id", "bos_token_id", "model_max_length", "padding_side"):
        assert getattr(tok, name) == getattr(expected, name)
