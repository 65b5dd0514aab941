"""What notebooks 15 and 16 need for the newer families and for `accelerate`."""

import json
import sys
from pathlib import Path
from unittest.mock import MagicMock, patch

import pandas as pd
import pytest
import tokenizers
import torch
from samples import GPT2, MANUAL

from kernelproof.lab import Run, Suite, style
from kernelproof.studies.gputok import vocabularies
from kernelproof.studies.gputok.experiments import acceleration, cold_start, first_input, latency, parity
from kernelproof.studies.gputok.experiments.throughput import Resident
from kernelproof.studies.gputok.providers import Accelerated, Ours, Tokenizers, Tokenizers1InProcess, Wrapped
from kernelproof.studies.gputok.workloads import LISTS, TENSORS, Bulk, Call, Conversation, Prompt, Texts, find_ids

TEXT = MANUAL[:20_000]


@pytest.fixture
def run(project, shown):
    return Run("16_bpe_first_input", device="cpu")


def with_a_prefix(kind):
    """A small vocabulary that puts a space before a text, in each of Hugging Face's three ways."""
    steps = tokenizers.pre_tokenizers
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = steps.ByteLevel(add_prefix_space=True) if kind == "ByteLevel" else steps.Metaspace()
    backend.train_from_iterator([TEXT], tokenizers.trainers.BpeTrainer(vocab_size=600, show_progress=False))
    if kind == "ByteLevel":
        backend.decoder = tokenizers.decoders.ByteLevel()
        return backend
    model = json.loads(backend.to_str())["model"]
    ids = model["vocab"] | {f"<0x{byte:02X}>": len(model["vocab"]) + byte for byte in range(256)}
    backend.model = tokenizers.models.BPE(ids, list(map(tuple, model["merges"])), byte_fallback=True)
    undo = tokenizers.decoders
    backend.decoder = undo.Sequence([undo.Replace("▁", " "), undo.ByteFallback(), undo.Fuse(), undo.Strip(" ", 1, 0)])
    if kind == "Prepend":
        change = tokenizers.normalizers
        backend.normalizer, backend.pre_tokenizer = (
            change.Sequence([change.Prepend("▁"), change.Replace(" ", "▁")]),
            None,
        )
    return backend


@pytest.mark.parametrize("kind", ["ByteLevel", "Metaspace", "Prepend"])
def test_windows_and_bulk_text_have_the_length_asked_for_under_a_prefix_space(run, tmp_path, kind):
    (backend := with_a_prefix(kind)).save(str(tmp_path / "tokenizer.json"))
    source, words = vocabularies.find(str(tmp_path)), " ".join(TEXT.split())
    assert source.ours.vocabulary.prefix != "never"
    for tokens in 16, 300, 20_000:
        prompt = Prompt(source, words, tokens)
        assert {len(backend.encode(prompt.input(call)).ids) for call in range(16)} == {tokens}
    samples, _ = Suite(run, [Ours()]).measure(Resident, [Bulk(source, "the words", 100)], samples=1)
    assert samples["bytes"].tolist() == [100]


def test_ids_that_are_found_ahead_belong_to_their_workloads(oracle):
    sources = vocabularies.find(vocabularies.R50K), vocabularies.find(GPT2)
    workloads = [Texts(source, (text, "x")) for source in sources for text in ("Hello", "a<|endoftext|>b")]
    find_ids(workloads)
    for source in sources:
        source.ids = None
    wanted = [oracle.encode_batch([text, "x"]) for text in ("Hello", "a\nb")] * 2
    assert [[ids.tolist() for ids in workload.ids] for workload in workloads] == wanted


def test_a_peer_that_cannot_load_a_vocabulary_is_left_out_once_with_its_reason(run):
    class Picky(Tokenizers):
        loads_without_gil = True

        @staticmethod
        def make(source):
            if source.name == GPT2:
                raise ValueError("no such step")
            return Tokenizers.make(source)

    suite = Suite(run, [Ours(), Tokenizers(style.HUGGING_FACE), Picky("picky")])
    sources = [vocabularies.find(vocabularies.R50K), vocabularies.find(GPT2)]
    latency.load_ahead(suite, sources)
    assert [Picky.make in source._loaded for source in sources] == [True, False]
    able = parity.providers_of(suite, sources)
    assert list(able.values()) == [{style.OURS, "picky"}, {style.OURS, style.HUGGING_FACE}]
    assert suite.left_out == {("picky", f"vocabulary={GPT2}"): "failed with ValueError (no such step)"}


def test_the_newer_tokenizers_is_imported_beside_the_installed_one(run, tmp_path):
    (tmp_path / "tokenizers-1.0.1.dist-info").mkdir()
    (tmp_path / "tokenizers").mkdir()
    (tmp_path / "tokenizers" / "__init__.py").write_text("from .tokenizers import __version__")
    (tmp_path / "tokenizers" / "tokenizers.py").write_text("__version__ = '1.0.1'")
    assert "tokenizers 1.0 is not under authors_code" in repr(Suite(run, [Tokenizers1InProcess()]))
    with patch.dict(sys.modules):
        assert list(Suite(run, [Tokenizers1InProcess(str(tmp_path))]).providers) == ["tokenizers 1.0"]
        assert sys.modules["tokenizers"] is tokenizers
    assert run.results().manifest["packages"]["tokenizers (tokenizers 1.0)"] == "1.0.1"


def test_a_conversation_holds_its_whole_prompt_and_ends_with_a_question():
    source = vocabularies.find(vocabularies.R50K)
    chat = Conversation(source, TEXT, 1700)
    assert [message["role"] for message in chat.input(3)] == ["user", "assistant"] * 3 + ["user"]
    assert "".join(message["content"] for message in chat.input(3)) == Prompt(source, TEXT, 1700).input(3)
    assert chat.columns() == {"vocabulary": "r50k_base", "call": "chat", "tokens": 1700, "messages": 7}


@pytest.mark.parametrize(
    ("kind", "change"),
    [(LISTS, lambda ids: ids[:-1]), (TENSORS, lambda ids: ids + 1), (TENSORS, lambda ids: ids.to(torch.int32))],
)
def test_any_other_result_than_the_wrapped_tokenizers_stops_the_notebook(run, kind, change):
    class Wrong(Accelerated):
        @staticmethod
        def make(source):
            def call(text, **options):
                result = source.loaded(Wrapped.make)(text, **options)
                result["input_ids"] = change(result["input_ids"])
                return result

            return call

    with pytest.raises(AssertionError, match=r"Checking kernelproof \(accelerate\)"):
        Suite(run, [Wrong()]).measure(acceleration.SameCall, [Call(vocabularies.find(GPT2), "a b", 8, kind=kind)])


def test_a_time_above_one_is_our_loss():
    rows = [(LISTS, 4, Accelerated.name, 0.003), (LISTS, 4, Wrapped.name, 0.002)]
    table = acceleration.side_by_side(pd.DataFrame(rows, columns=["call", "tokens", "contender", "seconds"]))
    assert table.loc[4].tolist() == [2, "1.5× [1.5, 1.5]"]


def test_each_first_load_has_empty_caches_and_leaves_them_to_its_second(monkeypatch, oracle):
    found = []

    def worker(process=None):
        def call(function, *_):
            if function is not cold_start.first_result:
                return 1.0
            folders = [Path(process.env[name]) for name in ("KERNELPROOF_CACHE", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH")]
            found.append(sum(folder.exists() for folder in folders))
            for folder in folders:
                folder.mkdir(exist_ok=True)
            return 1.0, oracle.encode(cold_start.GREETING)

        fake = MagicMock(call=call)
        fake.__enter__.return_value = fake
        return fake

    monkeypatch.setattr(first_input, "Worker", worker)
    starts = first_input.starts([vocabularies.find(vocabularies.R50K), vocabularies.find(GPT2)], samples=2)
    assert found == [0, 3, 3] * 2
    assert starts["contender"].tolist() == [first_input.FIRST_LOAD, style.OURS, style.OURS, Tokenizers.name] * 2
