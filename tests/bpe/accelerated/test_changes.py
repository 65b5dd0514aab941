"""Whatever changes a tokenizer, the accelerated one never gives stale ids."""

import itertools
import types
from operator import methodcaller
from unittest.mock import Mock

import pytest
import torch
from samples import END, MANUAL
from small_tokenizers import byte_level, described, original
from tokenizers import AddedToken, models, normalizers, pre_tokenizers, processors, trainers

from kernelproof import accelerate
from kernelproof.bpe.accelerated import accelerator

HAS_WAITED = accelerator.Accelerator._has_waited
TEXTS = [f"The nitrate of the  aspirin {END} e\u0301 12345 [PAD] statement", MANUAL[:300]]


def results(tokenizer):
    return [described(tokenizer(TEXTS, padding=True, split_special_tokens=splits)) for splits in (False, True)]


def assign(path, make):
    def change(tokenizer):
        *owners, name = path.split(".")
        for owner in owners:
            tokenizer = getattr(tokenizer, owner)
        setattr(tokenizer, name, make())

    return change


def retrain(tokenizer, size=600):
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=[END], initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.backend_tokenizer.train_from_iterator([MANUAL[-9000:]], trainer)


class Halves:
    def pre_tokenize(self, text):
        text.split(lambda _, piece: piece.split("e", "isolated"))


BACKEND = "backend_tokenizer"
TEMPLATE = {"single": f"$A {END} {END}", "special_tokens": [(END, 0)]}
KEPT_ON_THE_GPU = {
    "add_tokens": methodcaller("add_tokens", ["aspirin", "nitrate"]),
    "add_special_tokens": methodcaller("add_special_tokens", {"pad_token": "[PAD]"}),
    "a known token added": lambda tokenizer: tokenizer.backend_tokenizer.add_tokens(["e"]),
    "a token's flag": methodcaller("add_tokens", AddedToken(END, lstrip=True, special=True, normalized=False)),
    "pad_token": assign("pad_token", lambda: "a"),
    "add_bos_token": assign("add_bos_token", lambda: True),
    "normalizer": assign(f"{BACKEND}.normalizer", normalizers.NFC),
    "pre_tokenizer": assign(f"{BACKEND}.pre_tokenizer", lambda: pre_tokenizers.ByteLevel(True)),
    "pre_tokenizer in place": assign(f"{BACKEND}.pre_tokenizer.add_prefix_space", lambda: True),
    "post_processor": assign(f"{BACKEND}.post_processor", lambda: processors.TemplateProcessing(**TEMPLATE)),
    "model of one size": assign(f"{BACKEND}.model", lambda: _model_of(byte_level(END, start=50_000))),
    "backend": assign("_tokenizer", lambda: original("Qwen").backend_tokenizer),
    "training": retrain,
}
LEFT_TO_THE_CPU = {
    "dropout": assign(f"{BACKEND}.model.dropout", lambda: 1.0),
    "Lowercase": assign(f"{BACKEND}.normalizer", normalizers.Lowercase),
    "Python": assign(f"{BACKEND}.pre_tokenizer", lambda: pre_tokenizers.PreTokenizer.custom(Halves())),
    "WordLevel": assign(f"{BACKEND}.model", lambda: models.WordLevel({END: 0, "The": 1}, END)),
}


def _model_of(trained):
    """It differs from the first in nothing that can be read quickly."""
    return models.BPE(**trained, continuing_subword_prefix="", end_of_word_suffix="")


@pytest.mark.parametrize("name", KEPT_ON_THE_GPU | LEFT_TO_THE_CPU)
def test_a_change_is_noticed(both, name):
    theirs, ours = both("GPT-2")
    before = results(ours)
    for tokenizer in (theirs, ours):
        (KEPT_ON_THE_GPU | LEFT_TO_THE_CPU)[name](tokenizer)
    assert results(ours) == results(theirs) != before
    if name in KEPT_ON_THE_GPU:
        assert ours.acceleration[1:] == (None, 4)
    else:
        assert ours.acceleration.gpu_calls == 2 and name in ours.acceleration.reason
    assert results(accelerate(theirs)) == results(theirs)


def test_adding_a_token_that_is_there_changes_nothing(both):
    _, ours = both("GPT-2")
    ours.add_special_tokens({"pad_token": ours.added_tokens_decoder[0]})
    assert ours.acceleration.reason is None


def test_a_token_that_was_special_once_is_still_split(both):
    theirs, ours = both("GPT-2")
    for tokenizer in (theirs, ours):
        tokenizer.add_tokens([END])
    assert results(ours) == results(accelerate(theirs)) == results(theirs)
    assert ours.acceleration.gpu_calls == 1


def test_added_tokens_keep_the_ids_that_they_got_beside_an_earlier_model(both):
    theirs, ours = both("GPT-2")
    for tokenizer in (theirs, ours):
        tokenizer.add_tokens(["aspirin"])
        retrain(tokenizer, 500)
    assert results(ours) == results(accelerate(theirs)) == results(theirs)
    assert "another model" in ours.acceleration.reason


def test_added_tokens_stay_as_they_were_normalized_before_a_change_in_place(both):
    theirs, ours = both("GPT-2")
    for tokenizer in (theirs, ours):
        tokenizer.backend_tokenizer.normalizer = normalizers.Sequence([normalizers.NFD()])
        tokenizer.add_tokens(["\u00e9"])
        tokenizer.backend_tokenizer.normalizer[0] = normalizers.NFC()
    assert results(ours) == results(theirs)


def test_whisper_s_prefix_tokens(both):
    theirs, ours = both("Whisper")
    before = ours(TEXTS)
    for tokenizer in (theirs, ours):
        tokenizer.set_prefix_tokens(language="german", task="translate")
    assert ours(TEXTS) == theirs(TEXTS) != before and ours.acceleration.gpu_calls == 2


def test_a_class_that_switches_its_template_for_targets(both):
    theirs, ours = both("NLLB")
    for tokenizer in (theirs, ours):
        tokenizer.tgt_lang = "fra_Latn"
        tokenizer.backend_tokenizer.model = original("Llama").backend_tokenizer.model
        tokenizer.backend_tokenizer.normalizer = None
    result = ours(TEXTS, text_target=TEXTS)
    assert described(result) == described(theirs(TEXTS, text_target=TEXTS)) and result.labels != result.input_ids
    assert ours.acceleration[1:] == (None, 2)


def test_a_class_with_an_encode_plus_of_its_own(both):
    theirs, ours = both("Code Llama")
    for text in ("def f(): pass", "def f(<FILL_ME>): pass", "return 1"):
        assert described(ours(text)) == described(theirs(text)) and ours.tokenize(text) == theirs.tokenize(text)
    assert ours.acceleration.gpu_calls >= 2


def test_tables_are_built_again_only_once_the_cpu_has_lost_as_much_time(both, monkeypatch):
    monkeypatch.setattr(accelerator.Accelerator, "_has_waited", HAS_WAITED)
    clock = types.SimpleNamespace(perf_counter=itertools.count(0, accelerator.LEAST_PATIENCE / 4).__next__)
    monkeypatch.setattr(accelerator, "time", clock)
    theirs, ours = both("GPT-2")
    used = []
    for number in range(6):
        for tokenizer in (theirs, ours):
            tokenizer.add_tokens([str(number + 10)])
        assert "changed" in ours.acceleration.reason and ours(TEXTS) == theirs(TEXTS)
        used.append(ours.acceleration.gpu_calls)
    assert used == [0, 0, 0, 0, 1, 1]
    assert accelerate(ours) is ours and ours.acceleration.reason is None


def test_a_full_gpu_leaves_the_call_to_the_cpu(both, monkeypatch):
    def no_memory(*arguments):
        raise torch.OutOfMemoryError

    theirs, ours = both("GPT-2")
    monkeypatch.setattr(ours._accelerator._built.gpu.encoder, "pad_rows", no_memory)
    assert results(ours) == results(theirs) and ours.acceleration.gpu_calls == 0


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA out of memory."), RuntimeError("error: out of memory")])
def test_a_gpu_that_was_too_full_for_the_tables_can_be_tried_again(both, monkeypatch, error):
    with monkeypatch.context() as full:
        full.setattr(accelerator, "own_stream", Mock(side_effect=error))
        theirs, ours = both("GPT-2")
        assert results(ours) == results(theirs) and "no room" in ours.acceleration.reason
        full.setattr(accelerator, "own_stream", Mock(side_effect=RuntimeError("illegal address")))
        with pytest.raises(RuntimeError, match="illegal address"):
            accelerate(ours)
    assert results(accelerate(ours)) == results(theirs) and ours.acceleration[1:] == (None, 2)
