"""Calling the tokenizer gives what transformers gives."""

import copy
import functools
import json
import pickle
import random

import numpy as np
import pytest
import tokenizers
import torch
from marks import thorough
from samples import GPT2
from tokenizers import processors
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from kernelproof import Tokenizer
from kernelproof.bpe.vocab import loading
from kernelproof.bpe.vocab.added_tokens import AddedToken
from kernelproof.bpe.vocabulary import Vocabulary
from kernelproof.studies.gputok import stress, vocabularies

ROBERTA, SMOLLM = "FacebookAI/roberta-base", "HuggingFaceTB/SmolLM2-135M-Instruct"
EXTRAS = dict.fromkeys(["return_offsets_mapping", "return_special_tokens_mask", "return_token_type_ids"], True)


@functools.cache
def loaded(name):
    return loading.with_conventions(name)


def ours(make_tokenizer, name):
    vocabulary, conventions = loaded(name)
    tok = make_tokenizer(vocabulary)
    tok.conventions = copy.copy(conventions)
    return tok


@functools.cache
def theirs(name):
    """AutoTokenizer would rebuild SmolLM2's pipeline without the Digits step that its file has."""
    return (PreTrainedTokenizerFast if name == SMOLLM else AutoTokenizer).from_pretrained(name)


@pytest.fixture(scope="module")
def folders(tmp_path_factory, rank_files):
    """Llama 3 and Qwen as their makers publish them, and GPT-2 with all that else can be set."""

    def saved(source, post_processor=None, added=(), **options):
        backend = tokenizers.Tokenizer.from_file(str(source.file))
        backend.post_processor = post_processor or backend.post_processor
        backend.add_tokens(list(added))
        folder = tmp_path_factory.mktemp("tokenizer")
        PreTrainedTokenizerFast(tokenizer_object=backend, **options).save_pretrained(folder)
        return str(folder)

    def llama():
        start = "<|begin_of_text|>"
        template = processors.TemplateProcessing(f"{start} $A", f"{start} $A {start}:1 $B:1", [(start, 128_000)])
        steps = processors.Sequence([processors.ByteLevel(trim_offsets=False), template])
        return saved(vocabularies.find("Llama 3", rank_files), steps, bos_token=start, eos_token="<|eot_id|>")

    def qwen():
        options = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>", "model_max_length": 64}
        return saved(vocabularies.find("Qwen", rank_files), added=["<think>", "</think>"], **options)

    def trimming():
        options = {"padding_side": "left", "truncation_side": "left", "eos_token": "<|endoftext|>"}
        return saved(vocabularies.find("r50k_base"), processors.ByteLevel(trim_offsets=True), ["[a b]"], **options)

    makers = {"Llama 3": llama, "Qwen": qwen, "trimming": trimming}
    return functools.cache(lambda name: makers[name]() if name in makers else name)


def as_lists(result):
    return {name: value.tolist() if hasattr(value, "tolist") else value for name, value in result.items()}


def without_dropped_bytes(tok, texts):
    """In a piece that loses a byte, Hugging Face's offsets slip."""
    dropped = set(tok.vocabulary.dropped_bytes)
    return ["".join(char for char in text if dropped.isdisjoint(char.encode())) for text in texts]


def random_options(rng):
    options = {
        "padding": rng.choice([False, True, "longest", "max_length"]),
        "truncation": rng.choice([None, False, True, "longest_first"]),
        "max_length": rng.choice([8, 9, 16, 31]),
        "add_special_tokens": rng.random() < 0.7,
        "padding_side": rng.choice([None, "left", "right"]),
        "split_special_tokens": rng.random() < 0.2,
        **{name: rng.random() < 0.6 for name in [*EXTRAS, "return_length"]},
    }
    if options["padding"] and not (options["truncation"] and options["max_length"] % 8):
        options["pad_to_multiple_of"] = rng.choice([None, 8])
    if options["padding"] in (True, "longest") or (options["padding"] and options["truncation"]):
        options["return_tensors"] = rng.choice([None, "pt", "np"])
    return options


@pytest.mark.filterwarnings("ignore:.*max_length.*is ignored")
@pytest.mark.parametrize(
    "model", [thorough(GPT2), ROBERTA, SMOLLM, thorough("Llama 3"), "Qwen", "trimming"], scope="module"
)
def test_random_calls(make_tokenizer, folders, model):
    tok, expected = ours(make_tokenizer, folders(model)), theirs(folders(model))
    if tok.pad_token is None:
        tok.pad_token = expected.pad_token = tok.eos_token
    for role in ("bos", "eos", "pad", "unk", "mask"):
        assert getattr(tok, f"{role}_token_id") == getattr(expected, f"{role}_token_id")
    added = [token.content for token in tok.vocabulary.added]
    rng = random.Random(0)
    for seed in range(40):
        texts = stress.random_strings(seed, 24, 4 * [*added[:2], *added[-2:], f"  {added[-1]}"])
        texts = without_dropped_bytes(tok, texts)
        pairs = list(zip(texts[:12], texts[12:], strict=True))
        arguments = rng.choice([(texts,), (texts,), (texts[:12], texts[12:]), (pairs,), texts[:1], texts[:2]])
        options = random_options(rng)
        if arguments[0] is pairs or len(arguments) == 2:  # releases of tokenizers differ on who gets an odd token
            options["max_length"] -= options["max_length"] % 2
        result = tok(*arguments, **options)
        assert as_lists(result) == as_lists(expected(*arguments, **options)), (seed, options)
        if options.get("return_tensors") == "pt":
            assert {(value.device, value.dtype) for value in result.values()} == {(tok.device, torch.int64)}
    assert tok.encode_batch(texts) == list(map(expected.encode, texts))
    ids = tok(texts, padding=True, return_tensors="pt").input_ids
    for skip in (False, True):
        assert tok.batch_decode(ids, skip_special_tokens=skip) == expected.batch_decode(ids, skip_special_tokens=skip)


@pytest.mark.parametrize("model", [ROBERTA, SMOLLM, "Qwen"], scope="module")
def test_offsets_across_tiles(make_tokenizer, folders, model):
    tok = ours(make_tokenizer, folders(model))
    last = tok.vocabulary.added[-1].content
    texts = ["".join(stress.random_strings(0, 800, [last])), "", *(run + last for run in stress.long_runs(0, 9000))]
    texts = without_dropped_bytes(tok, texts)
    assert tok(texts, **EXTRAS) == dict(theirs(folders(model))(texts, verbose=False, **EXTRAS))


def test_offsets_stay_on_their_characters_past_a_dropped_byte(make_tokenizer):
    tok, rng = ours(make_tokenizer, SMOLLM), random.Random(0)
    result = tok("a \x04\x04!水! b", return_offsets_mapping=True)
    assert result.offset_mapping == [(0, 1), (1, 5), (5, 6), (5, 6), (5, 6), (6, 7), (7, 9)]
    units = [*"\x04\x06\x04 !?.ab7\n", "<|im_end|>", "-" * 40]
    texts = ["".join(rng.choices(units, k=size)) for size in [*range(40), 3000]]
    result = tok(texts, return_offsets_mapping=True)
    assert result.input_ids == theirs(SMOLLM)(texts, verbose=False).input_ids
    for text, ids, spans in zip(texts, result.input_ids, result.offset_mapping, strict=True):
        found = [text[start:end] for start, end in spans]
        assert [part.encode().translate(None, b"\x04\x06") for part in found] == tok.decode_tokens_bytes(ids)
        assert found == [part.strip("\x04\x06") for part in found]


def test_an_added_token_keeps_the_bytes_that_other_text_drops(make_tokenizer):
    added = [AddedToken("\x01", 300), AddedToken("<\x02>", 301)]
    tok = make_tokenizer(Vocabulary({bytes([byte]): byte for byte in range(3, 256)}, {}, pairs=[], added=added))
    result = tok("\x02!\x01<\x02>\x02!", return_offsets_mapping=True)
    assert (result.input_ids, result.offset_mapping) == ([33, 300, 301, 33], [(1, 2), (2, 3), (3, 6), (7, 8)])


@pytest.mark.parametrize("strategy", ["longest_first", "only_first", "only_second"])
def test_truncating_pairs(strategy):
    tok = Tokenizer.from_pretrained(ROBERTA, device="cpu")
    for first, second, room in ((a, b, room) for a in range(7) for b in range(1, 7) for room in range(9)):
        call = {"text": " a" * first, "text_pair": " b" * second, "truncation": strategy, "max_length": 4 + room}
        try:
            expected = dict(theirs(ROBERTA)(**call))
        except Exception:
            with pytest.raises(ValueError, match="cannot cut"):
                tok(**call)
        else:
            assert tok(**call) == expected, call


def test_defaults_come_from_the_model():
    tok, text = Tokenizer.from_pretrained(ROBERTA, device="cpu"), "word " * 600
    for options in ({"truncation": True}, {"max_length": 7}, {"padding": "max_length", "truncation": True}, {}):
        assert tok([text, "a"], **options) == dict(theirs(ROBERTA)([text, "a"], verbose=False, **options))
    assert tok.encode("Hello", add_special_tokens=True) == theirs(ROBERTA).encode("Hello") == [0, 31414, 2]


def test_the_result_feeds_generate(make_tokenizer):
    tok, expected = ours(make_tokenizer, GPT2), theirs(GPT2)
    tok.pad_token_id, tok.padding_side, expected.pad_token = tok.eos_token_id, "left", expected.eos_token
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=2, n_embd=16, initializer_range=0.5)).to(tok.device).eval()
    prompts = ["The capital of France is", "Hi"]

    def generate(inputs):
        return model.generate(**inputs.to(model.device), max_new_tokens=5, pad_token_id=tok.pad_token_id)

    written = generate(tok(prompts, padding=True, return_tensors="pt"))
    assert torch.equal(written, generate(expected(prompts, padding=True, padding_side="left", return_tensors="pt")))
    assert tok.batch_decode(written, skip_special_tokens=True)[1].startswith("Hi")


def test_empty_inputs(make_tokenizer):
    tok = ours(make_tokenizer, SMOLLM)
    assert tok([]) == {"input_ids": [], "attention_mask": []}
    for texts, shape in (([], (0, 0)), (["", ""], (2, 0)), ("", (1, 0))):
        result = tok(texts, padding=True, return_tensors="pt", return_offsets_mapping=True)
        assert (result.input_ids.shape, result.offset_mapping.shape) == (shape, (*shape, 2))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"return_tensors": "pt"}, ValueError, "from 1 to 2 tokens.*padding=True"),
        ({"return_tensors": "tf"}, ValueError, "return_tensors"),
        ({"padding": "yes"}, ValueError, "padding must be one of"),
        ({"padding": True, "padding_side": "top"}, ValueError, "padding_side"),
        ({"truncation": "only_second", "max_length": 1}, ValueError, "needs text_pair"),
        ({"max_length": -1}, ValueError, "max_length must be at least 0"),
        ({"max_length": 2.5}, TypeError, "max_length must be an integer"),
        ({"padding": True, "truncation": True, "max_length": 9, "pad_to_multiple_of": 8}, ValueError, "multiple"),
        ({"text_pair": ["c"]}, ValueError, "2 and 1 texts"),
        ({"add_special_tokens": "no"}, TypeError, "add_special_tokens must be True or False"),
        ({"split_special_tokens": "false"}, TypeError, "split_special_tokens must be True or False"),
        ({"return_offsets_mapping": "no"}, TypeError, "return_offsets_mapping must be True or False"),
        ({"return_overflowing_tokens": True}, TypeError, "return_overflowing_tokens"),
    ],
)
def test_wrong_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        Tokenizer.from_pretrained(SMOLLM, device="cpu")(["a", "a b"], **options)


def test_settings():
    tok = Tokenizer.from_pretrained(GPT2, device="cpu", padding_side="left")
    with pytest.raises(ValueError, match=r"set tok\.pad_token"):
        tok(["a"], padding=True)
    with pytest.raises(ValueError, match=r"PAD.* is not one token"):
        tok.pad_token = "[PAD]"
    with pytest.raises(TypeError, match="pading_side is not a setting"):
        Tokenizer.from_pretrained(GPT2, device="cpu", pading_side="left")
    tok.pad_token = tok.eos_token
    for twin in (pickle.loads(pickle.dumps(tok)), copy.copy(tok)):
        assert twin(["a", "a b"], padding=True).input_ids == [[50256, 64], [64, 275]]
        twin.padding_side = "right"
    assert tok.padding_side == "left"
    assert tok("a b", max_length=torch.tensor(1)).input_ids == [64]
    assert pickle.loads(pickle.dumps(tok("a"))).input_ids == [64]


X = {"content": "<x>", "special": True, **dict.fromkeys(["lstrip", "rstrip", "single_word", "normalized"], False)}
PADDING = {"strategy": "BatchLongest", "direction": "Left", "pad_id": 0, "pad_type_id": 1, "pad_token": "!"}


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config": {"added_tokens_decoder": {"50257": X}, "pad_token": "<x>"}},
        {"tokenizer_config": {"pad_token": "!", "model_max_length": float("inf")}},
        {"added_tokens": {"<x>": 50257}, "special_tokens_map": {"eos_token": "<x>"}},
        {"tokenizer": {"added_tokens": [X | {"id": 50300}]}, "tokenizer_config": {"extra_special_tokens": ["<x>"]}},
        {
            "tokenizer": {"added_tokens": [X | {"id": 50257}]},
            "tokenizer_config": {"added_tokens_decoder": {"50257": X | {"lstrip": True}}},
        },
        {"tokenizer": {"post_processor": {"type": "BertProcessing", "cls": ["a", 64], "sep": ["b", 65]}}},
        {"tokenizer_config": {"image_token": "!", "max_len": 7}},
        {"tokenizer_config": {"add_bos_token": True, "add_eos_token": True, "bos_token": "!", "eos_token": "!"}},
        {"tokenizer_config": {"backend": "tokenizers"}, "special_tokens_map": {"pad_token": "!"}},
        {"tokenizer": {"padding": PADDING}},
    ],
)
def test_what_other_files_add(tmp_path, files):
    description = json.loads(loading.locate(GPT2).read_bytes())
    description["model"]["merges"] = description["model"]["merges"][:100]
    for name, content in (files | {"tokenizer": description | files.get("tokenizer", {})}).items():
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    tok, expected = Tokenizer.from_pretrained(tmp_path, device="cpu"), PreTrainedTokenizerFast.from_pretrained(tmp_path)
    for pair in (None, "", "b"):
        result = tok("wow!!! <x> ok", pair, **EXTRAS)
        assert result == dict(expected("wow!!! <x> ok", pair, **EXTRAS))
    for setting in ("pad_token_id", "padding_side"):
        assert getattr(tok, setting) == getattr(expected, setting)
    assert tok.model_max_length == min(expected.model_max_length, int(1e30))
    for ids in ([[*result.input_ids, 60_000]], result.input_ids):
        assert tok.batch_decode(ids, skip_special_tokens=True) == expected.batch_decode(ids, skip_special_tokens=True)


def test_transformers_other_methods():
    tok, expected = Tokenizer.from_pretrained(ROBERTA, device="cpu"), theirs(ROBERTA)
    for options in ({"return_tensors": "np"}, {"truncation": True, "max_length": 4}, {"add_special_tokens": False}):
        ids = expected.encode("a naïve <mask>", **options)
        assert np.array_equal(tok.encode("a naïve <mask>", **options), ids)
    names = expected.convert_ids_to_tokens(ids)
    assert (tok.convert_ids_to_tokens(ids), tok.convert_tokens_to_ids(names)) == (names, ids)
    assert (len(tok), tok.sep_token_id, tok.convert_tokens_to_ids("<mask>")) == (len(expected), 2, 50264)
