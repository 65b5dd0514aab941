"""What a user names must load. Only a default falls back, and then the manifest and every figure say so."""

import json
import shutil
from dataclasses import replace

import huggingface_hub as hub
import matplotlib.pyplot as plt
import pytest
import torch
from safetensors.torch import save_file
from samples import GPT2

from kernelproof import Tokenizer
from kernelproof.bpe.vocab import loading
from kernelproof.lab import Run, datasets, style
from kernelproof.lab.claims import overview, scorecard
from kernelproof.lab.plotting import canvas
from kernelproof.studies.flash_kmeans import vector_sets
from kernelproof.studies.gputok import texts, vocabularies
from kernelproof.studies.gputok.experiments import generation
from kernelproof.studies.pipeline import steps

TYPO = "openai-community/gtp2"


@pytest.fixture
def run(project, shown, monkeypatch):
    """With a hub that has no weights and no text."""
    for module in (datasets, vector_sets):
        monkeypatch.setattr(module, "fetch_from_hub", lambda *_: None)
    return Run("10_bpe_parity", device="cpu")


@pytest.fixture(scope="module")
def gpt2():
    return Tokenizer.from_pretrained(GPT2, "cpu")


def notes(run):
    return " ".join(run.results().fallbacks)


def test_embeddings_fall_back_only_by_default_or_when_asked(run, gpt2):
    with pytest.raises(ValueError, match=f"^embeddings: {TYPO} is no folder"):
        steps.token_vectors(run, TYPO, gpt2)
    assert steps.token_vectors(run, GPT2, gpt2).shape == (gpt2.n_vocab, steps.RANDOM_WIDTH)
    assert "could not be fetched from the hub, so the tokens get random vectors" in notes(run)
    steps.token_vectors(run, "none", gpt2)
    assert notes(run) == "Note: the tokens get random vectors, as asked."


def test_a_default_that_was_given_by_name_must_load(project, run, gpt2):
    cell = {"cell_type": "code", "metadata": {"tags": ["parameters"]}, "source": "device = 'cpu'\nembeddings = ''"}
    (project.root / "notebooks/50_pipeline.ipynb").write_text(json.dumps({"cells": [cell]}))
    history = [cell["source"], f"# Parameters\nembeddings = {GPT2!r}"]
    given = Run.of_notebook("50_pipeline", {"device": "cpu", "embeddings": GPT2, "In": history})
    with pytest.raises(ValueError, match=r"^embeddings: "):
        steps.token_vectors(given, GPT2, gpt2)


def test_rows_are_indexed_only_by_their_own_tokenizers_ids(run, gpt2, tmp_path):
    """The other tokenizer is as large as GPT-2's, and differs in two ids."""
    weights, other = tmp_path / "weights", tmp_path / "other"
    weights.mkdir()
    save_file({"wte.weight": (table := torch.rand(gpt2.n_vocab, 2))}, weights / "model.safetensors")
    shutil.copytree(weights, other)
    description = json.loads(loading.locate(GPT2).read_bytes())
    ids = description["model"]["vocab"]
    ids["!"], ids["?"] = ids["?"], ids["!"]
    (other / "tokenizer.json").write_text(json.dumps(description))
    swapped = Tokenizer.from_pretrained(other, "cpu")

    for embeddings, tokenizer in (weights, gpt2), (other, swapped):
        torch.testing.assert_close(steps.token_vectors(run, str(embeddings), tokenizer), table - table.mean(0))
    assert not notes(run)
    (larger := tmp_path / "larger").mkdir()
    save_file({"wte.weight": torch.rand(gpt2.n_vocab + 9, 2)}, larger / "model.safetensors")
    for embeddings, tokenizer in (weights, swapped), (other, gpt2), (GPT2, swapped), (larger, gpt2):
        with pytest.raises(ValueError, match="belong to other tokens"):
            steps.token_vectors(run, str(embeddings), tokenizer)


def test_a_model_without_weights_is_an_error_unless_it_is_the_default(run, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match=r"^model: .* is no folder with a model\.safetensors"):
        vector_sets.token_embeddings(run, "model", str(tmp_path), 8, "")

    def absent(name):
        raise OSError(f"no {name}")

    monkeypatch.setattr("transformers.AutoModelForCausalLM.from_pretrained", absent)
    with pytest.raises(ValueError, match=f"^model: the weights of {TYPO} cannot be loaded"):
        generation.load_model(run, TYPO)
    assert generation.load_model(run, GPT2) is None
    assert "nothing is generated" in notes(run)


def test_only_a_vocabulary_that_nobody_named_is_left_out(run, tmp_path, monkeypatch):
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setitem(vocabularies.FAMILIES, "Qwen", replace(vocabularies.FAMILIES["Qwen"], hub_name=str(tmp_path)))
    monkeypatch.setitem(vocabularies.FAMILIES, "SmolLM2", vocabularies.Family(str(loading.locate(GPT2))))
    names = ["Qwen", "SmolLM2"]
    with pytest.raises(ValueError, match=r"^vocabularies: Qwen cannot be loaded"):
        vocabularies.available(run, names, [], None)
    with pytest.raises(ValueError, match=r"^rank_files: the folder .* holds none of llama3\.tiktoken"):
        vocabularies.available(run, [], names, str(tmp_path))
    (tmp_path / "qwen.tiktoken").write_text("not ranks")
    with pytest.raises(ValueError, match=r"^rank_files: Qwen cannot be loaded from qwen\.tiktoken"):
        vocabularies.available(run, [], names, str(tmp_path))
    assert [source.name for source in vocabularies.available(run, [], names, None)] == ["SmolLM2"]
    assert notes(run) == "Note: Qwen could not be fetched, and is left out."


def test_a_copy_that_is_not_the_publishers_file_says_so(run, tmp_path, monkeypatch):
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    (tmp_path / "phi4").symlink_to(loading.locate(GPT2).parent)
    (tmp_path / "phi4.note").write_text("GPT-2's file\n")
    sources = vocabularies.available(run, [], ["Kimi K2", "Phi-4"], str(tmp_path))
    assert [source.ids(["Hello"]) for source in sources] == [[[15496]]]
    assert notes(run) == "Note: Kimi K2 could not be fetched, and is left out. Note: Phi-4 is GPT-2's file."


def test_other_text_is_named_under_a_figures_own_caption_and_the_scorecards(project, run):
    def draw(_):
        style.caption(figure := plt.figure(), "My caption.")
        return figure

    def caption(draw, results):
        return " ".join(style.pages(draw, results, canvas.NOTEBOOK, lambda figure: figure.get_supxlabel())[0].split())

    run.corpus()
    texts.chinese(run, None, "only English")
    run.save()
    stored = scorecard.current(project, run.label, run.notebook)
    said = caption(draw, stored)
    assert said.startswith("My caption.") and "Python's language reference" in said and "random characters" in said
    card = scorecard.evaluate(project, run.label, {run.notebook: stored})
    assert "Python's language reference" in caption(overview.draw, card)


def test_a_text_that_was_shortened_is_named(run, tmp_path):
    (tmp_path / "a.txt").write_text("a" * 5000)
    assert len(texts.corpus(run, str(tmp_path / "a.txt"))) == texts.LONGEST_PIECE
    assert "1 unbroken piece(s) of the corpus text were cut" in notes(run)


def test_the_hubs_latest_file_comes_before_the_cached_one(monkeypatch):
    monkeypatch.setattr(hub, "try_to_load_from_cache", lambda *_, **__: "cached")
    monkeypatch.setattr(hub, "hf_hub_download", lambda *_, **__: "latest")
    monkeypatch.setattr(hub, "get_hf_file_metadata", lambda *_, **__: None)
    assert datasets.fetch_from_hub(GPT2, "file") == "latest"
    monkeypatch.setattr(hub, "get_hf_file_metadata", lambda *_, **__: 1 / 0)
    assert datasets.fetch_from_hub(GPT2, "file") == "cached"
