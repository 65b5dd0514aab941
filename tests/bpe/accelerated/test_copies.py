"""`accelerate` itself, and copying, pickling and saving what it returns."""

import copy
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from samples import MANUAL
from small_tokenizers import described, original
from transformers import AutoTokenizer

import kernelproof
from kernelproof import accelerate
from kernelproof._utils import torch_internals
from kernelproof.bpe.accelerated import accelerator, break_even
from kernelproof.gpu.device import GpuUnusableError

FIXED_COST = break_even.FIXED_COST
FIND_GPU = accelerator.find_gpu
TEXT = MANUAL[:200] + " aspirin"


def test_the_argument_is_not_changed(both):
    theirs, _ = both("RoBERTa")
    kind, before = type(theirs), pickle.dumps(theirs)
    ours = accelerate(theirs)
    assert isinstance(ours, kind) and repr(ours) == repr(theirs) and vars(ours).keys() == vars(theirs).keys()
    ours.add_special_tokens({"pad_token": "aspirin"})
    ours(TEXT, padding=True, max_length=9, truncation=True)
    ours.backend_tokenizer.model.dropout = 0.5
    ours.backend_tokenizer.pre_tokenizer.add_prefix_space = True
    assert type(theirs) is kind and pickle.dumps(theirs) == before
    assert accelerate(ours) is ours and kernelproof.accelerate is kernelproof.bpe.accelerate is accelerate


def test_bad_arguments():
    with pytest.raises(TypeError, match="tokenizer must be one of transformers' tokenizers, not str"):
        accelerate("openai-community/gpt2")
    with pytest.raises(ValueError, match="device"):
        accelerate(original("GPT-2"), "tpu")


@pytest.mark.parametrize(("name", "reason"), [("BERT", "WordPiece"), ("T5", "Unigram"), ("ByT5", "TokenizersBackend")])
def test_other_kinds_of_tokenizer_work_and_say_why_they_stay_on_the_cpu(both, name, reason):
    theirs, ours = both(name)
    for each in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert isinstance(each, type(theirs)) and described(each(TEXT)) == described(theirs(TEXT))
        assert each.acceleration.device is None and reason in each.acceleration.reason
    assert ours.add_tokens(["aspirin"]) == 1 and len(ours) == len(theirs) + 1


def test_only_long_inputs_take_the_gpu(both, monkeypatch):
    monkeypatch.setattr(break_even, "FIXED_COST", FIXED_COST)
    theirs, ours = both("GPT-2")
    long, half = MANUAL[: 2 * break_even.FIXED_COST], MANUAL[: break_even.FIXED_COST * 2 // 3]
    for calls, inputs in (
        (0, [["Hi"], [half], [[TEXT] * 4]]),
        (4, [[long], [half, half], [[(half, half)]], [["a"] * 999]]),
    ):
        assert all(ours(*texts) == theirs(*texts) for texts in inputs) and ours.acceleration.gpu_calls == calls


def test_copies_share_the_tables_and_not_the_settings(both):
    theirs, ours = both("GPT-2")
    shallow, deep = copy.copy(ours), copy.deepcopy(ours)
    assert shallow.acceleration == deep.acceleration == ours.acceleration and ours.acceleration.reason is None
    shallow.padding_side = "left"
    deep.add_tokens(["aspirin"])
    assert shallow([TEXT, "a"], padding=True).attention_mask[1][0] == 0
    assert ours([TEXT, "a"], padding=True) == theirs([TEXT, "a"], padding=True)
    shallow.add_tokens(["aspirin"])  # as in transformers, it shares the backend
    assert ours(TEXT) == deep(TEXT) != theirs(TEXT)
    assert [each.acceleration.gpu_calls for each in (ours, shallow, deep)] == [2, 1, 1]


def test_a_subclass_of_its_class_is_kept(both, monkeypatch, tmp_path):
    theirs, ours = both("GPT-2")
    ours.__class__ = mine = type("Mine", (type(ours),), {"__module__": __name__})
    monkeypatch.setitem(globals(), "Mine", mine)
    ours.save_pretrained(tmp_path)
    for each in (
        copy.copy(ours),
        copy.deepcopy(ours),
        pickle.loads(pickle.dumps(ours)),
        mine.from_pretrained(tmp_path),
    ):
        assert type(each) is mine and each(TEXT) == theirs(TEXT) and each.acceleration.gpu_calls == 1


def test_a_pickle_is_the_original_s_state_and_opens_without_a_gpu(both, monkeypatch):
    theirs, ours = both("Llama")
    assert ours(TEXT) == theirs(TEXT)
    stored = pickle.dumps(ours)
    assert stored.count(b"kernelproof") == 1 and len(stored) < len(pickle.dumps(theirs)) + 100
    opened = pickle.loads(stored)
    assert type(opened) is type(ours) and opened(TEXT) == theirs(TEXT) and opened.acceleration.gpu_calls == 1

    monkeypatch.setattr(accelerator, "find_gpu", FIND_GPU)
    monkeypatch.setattr(accelerator, "resolve_device", lambda device: torch.device("cpu"))
    opened = pickle.loads(stored)
    assert opened(TEXT) == theirs(TEXT) and opened.acceleration == (None, "there is no GPU", 0)


def test_the_stored_call_stays_as_it_is():
    stored = b"ckernelproof.bpe.accelerated\nrestore\n(ctransformers\nGPT2Tokenizer\nNtR."
    opened = pickle.loads(stored)
    vars(opened).update(vars(theirs := original("GPT-2")))
    assert opened(TEXT) == theirs(TEXT) and stored.partition(b"(")[0] in pickle.dumps(opened, 2)


def test_a_gpu_that_cannot_be_used_gets_one_warning(both, monkeypatch):
    def refuse(device):
        raise GpuUnusableError("CuPy does not load.")

    theirs, _ = both("GPT-2")
    monkeypatch.setattr(accelerator, "find_gpu", FIND_GPU)
    monkeypatch.setattr(accelerator, "resolve_device", refuse)
    with pytest.warns(UserWarning, match="stays on the CPU. CuPy") as caught:
        ours = accelerate(theirs)
        assert ours(TEXT) == theirs(TEXT) and accelerate(ours).acceleration.reason == "CuPy does not load."
    assert len(caught) == 1


def test_a_forked_process_stays_on_the_cpu(both, monkeypatch):
    theirs, ours = both("GPT-2")
    monkeypatch.setattr(torch_internals, "is_in_bad_fork", lambda: True)
    for each in (ours, pickle.loads(pickle.dumps(ours)), copy.deepcopy(ours), accelerate(theirs)):
        assert each(TEXT) == theirs(TEXT) and each.acceleration.gpu_calls == 0 and "forked" in each.acceleration.reason


@pytest.mark.parametrize("name", ["GPT-2", "RoBERTa", "Llama", "Gemma", "plain", "T5", "ByT5"])
def test_saved_files_are_the_original_s(both, name, tmp_path):
    files = []
    for folder, tokenizer in zip(("theirs", "ours"), both(name), strict=True):
        tokenizer.add_tokens(["aspirin"])
        tokenizer([TEXT, "a"], padding=True, truncation=True, max_length=9)  # which `tokenizer.json` records
        tokenizer.save_pretrained(tmp_path / folder)
        files.append({file.name: file.read_bytes() for file in (tmp_path / folder).iterdir()})
    assert files[0] == files[1] and "tokenizer_config.json" in files[0]
    loaded, reloaded = AutoTokenizer.from_pretrained(tmp_path / "ours"), tokenizer.from_pretrained(tmp_path / "ours")
    assert isinstance(tokenizer, type(loaded)) and type(reloaded) is type(tokenizer) and reloaded(TEXT) == loaded(TEXT)


def test_threads(both_with_kernels):
    theirs, ours = both_with_kernels("GPT-2")
    texts = [MANUAL[start:][:300] for start in range(24)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            found = list(pool.map(lambda text: (result := ours(text), result.tokens()), texts))
    finally:
        sys.setswitchinterval(interval)
    assert found == [(theirs(text), theirs.tokenize(text)) for text in texts]
    assert ours.acceleration.gpu_calls == len(texts)


@pytest.mark.gpu
def test_a_call_does_not_wait_for_the_work_on_the_current_stream():
    ours, theirs = accelerate(original("GPT-2")), original("GPT-2")
    text, matrix = MANUAL[:20_000], torch.ones(2048, 2048, device="cuda")
    wanted = theirs(text)
    assert ours(text) == wanted
    for _ in range(500):
        matrix @ matrix
    assert ours(text) == wanted and not torch.cuda.current_stream().query()
    assert ours.acceleration.gpu_calls == 2
