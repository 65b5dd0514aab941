"""An accelerated tokenizer's results, errors and warnings are the original's."""

import copy
import pickle
import random
from operator import methodcaller

import pytest
import torch
from samples import END, MANUAL, random_text
from small_tokenizers import described, outcome
from transformers import tokenization_utils_base

TEXT = f"The naïve <mask> wrote 水 🙂{END} and  more.\n"
CHOICES = {
    "add_special_tokens": [True, False],
    "padding": [True, True, "longest", "max_length", False],
    "truncation": [True, True, "only_first", "only_second", False],
    "max_length": [0, 4, 7, 16, 24, 64],
    "pad_to_multiple_of": [0, 1, 8],
    "padding_side": ["left", "right"],
    "return_tensors": ["pt", "np"],
    "return_token_type_ids": [True, False],
    "return_attention_mask": [True, False],
    "return_special_tokens_mask": [True],
    "return_length": [True],
    "split_special_tokens": [True, False],
}


def random_call(rng):
    def text():
        return rng.choice(["", " ", TEXT, random_text(rng, rng.randint(1, 12)), MANUAL[rng.randrange(999) :][:70]])

    firsts, seconds = ([text() for _ in range(rows)] for rows in [rng.choice([1, 2, 5, 20])] * 2)
    pairs = list(zip(firsts, seconds, strict=True))
    texts = rng.choice([[text()], [text(), text()], [firsts], [tuple(firsts)], [firsts, seconds], [pairs]])
    options = {name: rng.choice(values) for name, values in CHOICES.items() if rng.random() < 0.4}
    return methodcaller(rng.choice(["__call__", "__call__", "encode"]), *texts, **options)


def agree_on_random_calls(theirs, ours, calls):
    rng = random.Random(type(theirs).__name__)
    for _ in range(calls):
        theirs.truncation_side = ours.truncation_side = rng.choice(["left", "right"])
        call = random_call(rng)
        assert outcome(call, ours) == outcome(call, theirs), call
    assert ours.acceleration.gpu_calls > calls // 2


@pytest.mark.filterwarnings("ignore:`max_length` is ignored")
@pytest.mark.parametrize("name", ["GPT-2", "RoBERTa", "Qwen", "Llama", "Gemma", "plain"])
def test_random_calls(both, name):
    agree_on_random_calls(*both(name), 120)


@pytest.mark.filterwarnings("ignore:`max_length` is ignored")
def test_random_calls_through_the_kernels(both_with_kernels):
    agree_on_random_calls(*both_with_kernels("GPT-2"), 40)


@pytest.mark.parametrize("name", ["GPT-2", "RoBERTa", "Qwen", "Llama"])
def test_tokenize(both, name):
    theirs, ours = both(name)
    for tokenizer in (theirs, ours):
        tokenizer.add_tokens(["wrote", "e\u0301e"])
    rng = random.Random(0)
    for text in [TEXT, "ée e\u0301e", "", *(random_text(rng, 9) for _ in range(20))]:
        assert ours.tokenize(text) == theirs.tokenize(text)
    assert ours.acceleration.gpu_calls >= 20
    for call in (methodcaller("tokenize", TEXT, "b", True), methodcaller("tokenize", TEXT, split_special_tokens=True)):
        assert call(ours) == call(theirs)


@pytest.mark.parametrize(
    ("texts", "options"),
    [
        ([TEXT], {"return_offsets_mapping": True}),
        ([TEXT], {"return_overflowing_tokens": True, "max_length": 8, "stride": 2}),
        ([["pre", "split"]], {"is_split_into_words": True}),
        ([["one", ("a", "pair")]], {}),
        (["lone \ud800"], {}),
        ([["a", "joined \ud83d\ude42"]], {}),
        ([[]], {}),
        ([b"bytes"], {}),
        ([["a", None]], {}),
        ([["a", "b"], ["c"]], {}),
        ([["a", "b"], "cd"], {}),
        (["a", ["b"]], {}),
        ([TEXT], {"return_tensors": "tf"}),
        ([TEXT], {"add_special_tokens": 1}),
        ([TEXT], {"split_special_tokens": "yes"}),
        ([TEXT], {"max_length": -1}),
        ([TEXT], {"max_length": 1}),
        ([TEXT], {"padding": True, "padding_side": "up"}),
        ([TEXT], {"max_length": 4, "truncation": "only_second"}),
    ],
    ids=ascii,
)
def test_what_the_gpu_lacks_and_bad_input_go_to_the_original(both, texts, options):
    theirs, ours = both("RoBERTa")
    call = methodcaller("__call__", *texts, **options)
    assert outcome(call, ours) == outcome(call, theirs)
    assert ours.acceleration.gpu_calls == 0


def alignment(result):
    return (
        [(row.ids, row.tokens, row.offsets, row.n_sequences, len(row.overflowing)) for row in result.encodings],
        (result.is_fast, result.word_ids(1), result.tokens(), result.sequence_ids(1), result[-1].type_ids),
        (result.char_to_token(0, 5), result.token_to_chars(1, 1), result.word_to_tokens(0, 1)),
        (isinstance(result.encodings, list), type(result[:1]), type(result.encodings + []), len(result.encodings)),  # noqa: RUF005
    )


@pytest.mark.parametrize("keep", [lambda result: result, copy.copy, copy.deepcopy, pickle.dumps])
def test_encodings_are_those_of_the_tokenizer_as_it_was_at_the_call(both, keep):
    found = []
    for tokenizer in both("RoBERTa"):
        texts = [TEXT, "Hi there"]
        result = tokenizer(texts, padding=True, truncation=True, max_length=12)
        texts.clear()
        tokenizer.add_tokens(["naïve", "there"])
        tokenizer.add_bos_token = False
        tokenizer("other", "settings").word_ids()
        tokenizer.backend_tokenizer.model.dropout = 1.0
        kept = keep(result)
        if isinstance(kept, bytes):
            assert b"kernelproof" not in kept
            kept = pickle.loads(kept)
        found.append(alignment(kept))
    assert found[0] == found[1] and tokenizer.acceleration.gpu_calls == 2


def test_the_warning_about_a_long_sequence_is_the_same(both, monkeypatch):
    said = []
    monkeypatch.setattr(tokenization_utils_base.logger, "warning", said.append)
    for tokenizer in both("GPT-2"):
        tokenizer.model_max_length = 5
        tokenizer(MANUAL[:300], verbose=False)
        tokenizer(MANUAL[:200], max_length=50, truncation=True)
        tokenizer(["a", TEXT, MANUAL[:400]])
        tokenizer(MANUAL[:500])
    assert len(said) == 2 and said[0] == said[1] and tokenizer.acceleration.gpu_calls == 4


def test_tensors_are_ordinary_and_follow_the_default_device(both):
    theirs, ours = both("GPT-2")
    first = ours(TEXT, return_tensors="pt")
    ours(MANUAL[:99], return_tensors="pt").input_ids.zero_()
    assert described(first) == described(theirs(TEXT, return_tensors="pt"))
    assert first.input_ids.is_contiguous() and not first.input_ids.is_inference()
    with torch.device("meta"):
        assert ours(TEXT, return_tensors="pt").input_ids.is_meta
        assert described(ours(TEXT, return_tensors="np")) == described(theirs(TEXT, return_tensors="np"))
    assert ours.acceleration.gpu_calls == 4


def weather(city: str):
    """Gives the weather.

    Args:
        city: Its name.
    """


@pytest.mark.parametrize(
    "options",
    [
        {"add_generation_prompt": True, "return_tensors": "pt"},
        {"return_dict": False, "continue_final_message": True},
        {"tools": [weather], "truncation": True, "max_length": 40},
        {"return_assistant_tokens_mask": True},
        {"return_assistant_tokens_mask": True, "return_tensors": "pt"},
    ],
    ids=",".join,
)
def test_chat_templates(both, options):
    theirs, ours = both("GPT-2")
    chat = [{"role": "user", "content": TEXT}, {"role": "assistant", "content": "It is so."}]
    for given in (chat, [chat, chat * 2]):
        call = methodcaller("apply_chat_template", given, padding=True, **options)
        assert described(call(ours)) == described(call(theirs))
    assert ours(TEXT) == theirs(TEXT)
    assert ours.acceleration.gpu_calls == (1 if "return_assistant_tokens_mask" in options else 3)
