"""The notebook on whole fits: its sets, its float64 measures, and what makes it stop."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_sample_images

from kernelproof.lab import Mismatch, Run, Suite, style
from kernelproof.lab.bench.suite import INPUTS
from kernelproof.lab.datasets import WIKITEXT, Corpus
from kernelproof.studies.flash_kmeans import fit_sets, reference, token_embeddings
from kernelproof.studies.flash_kmeans.experiments import fits
from kernelproof.studies.flash_kmeans.fit_sets import FitCase
from kernelproof.studies.flash_kmeans.providers import FaissCpu, Fit, KMeansProvider, Ours
from kernelproof.studies.flash_kmeans.workloads import Shape

NOTEBOOK, CPU = "26_kmeans_whole_fits", torch.device("cpu")
WORDS = [f"w{number}" for number in range(50)]
NOISE = FitCase(Shape(300, 7, 5), "fp32", iterations=4)


def load(**given):
    defaults = {"sets": None, "rows": 64, "iterations": 3, "encoder": token_embeddings.MINILM, "corpus": None}
    return fit_sets.load(Run(NOTEBOOK, device="cpu", **defaults | given))[1]


def squared_distances(x, centres):
    return ((x.numpy().astype(float)[:, :, None] - centres.numpy().astype(float)[:, None]) ** 2).sum(3)


@pytest.fixture
def no_hub(monkeypatch):
    monkeypatch.setattr(token_embeddings, "fetch_from_hub", lambda *_: None)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """A folder with a tiny BERT, and a text of 400 of its words."""
    from transformers import BertConfig, BertModel, BertTokenizer

    folder, vocabulary = tmp_path_factory.mktemp("encoder"), ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = BertModel(BertConfig(vocab_size=len(vocabulary), **sizes)).eval()
    model.save_pretrained(folder)
    BertTokenizer({token: index for index, token in enumerate(vocabulary)}).save_pretrained(folder)
    words = np.random.default_rng(0).integers(len(WORDS), size=400)
    (folder / "text.txt").write_text("\n\n".join(" ".join(WORDS[w] for w in line) for line in words.reshape(8, 50)))
    return {"encoder": str(folder), "corpus": str(folder / "text.txt")}, model, torch.tensor(words) + 5


@pytest.mark.parametrize("offset", [0, 1e6])
def test_distances_are_those_of_the_definition(monkeypatch, offset):
    monkeypatch.setattr(reference, "BLOCK_ON_A_CPU", 700)
    generator = torch.Generator().manual_seed(0)
    x, centres = (offset + torch.randn(2, count, 3, generator=generator) for count in (333, 11))
    centres[:, 7] = centres[:, 2]
    every, found = squared_distances(x, centres), reference.Distances(x, centres)
    assert found.inertia == pytest.approx(every.min(2).sum(), rel=1e-12)

    labels = torch.from_numpy(every.argmin(2))
    assert found.wrong(labels) == found.wrong(labels.where(labels != 2, 7)) == 0
    labels[0, 0], labels[0, 100], labels[1, -1] = -1, 11, every[1, -1].argmax()
    assert found.wrong(labels) == 3


def test_a_centre_that_overflowed_is_nobodys_nearest():
    found = reference.Distances(torch.tensor([[[1.0], [4.0]]]), torch.tensor([[[torch.nan], [2.0], [torch.inf]]]))
    assert (found.inertia, found.wrong(torch.tensor([[1, 1]])), found.wrong(torch.tensor([[0, 2]]))) == (5, 0, 2)


class Plain(KMeansProvider):
    """Lloyd's loop as the Triton peers run it: the labels are from before the last update."""

    name, spoilt = "plain", 0

    def fit(self, x, centres, iterations):
        for _ in range(iterations):
            every = torch.from_numpy(squared_distances(x, centres))
            labels = every.argmin(2)
            centres = torch.stack([x[labels == k].mean(0) for k in range(centres.shape[1])])[None]
        labels[0, : self.spoilt] = every[0, : self.spoilt].argmax(1)
        return Fit(centres, labels, iterations)


@pytest.mark.parametrize("spoilt", [0, 3])
def test_labels_are_held_to_the_centres_that_they_were_chosen_among(project, shown, monkeypatch, spoilt):
    monkeypatch.setattr(Plain, "spoilt", spoilt)
    x, start = NOISE.generate(CPU, 0)
    centres, labels, *_ = Plain().fit(x, start, NOISE.iterations)
    every = squared_distances(x, centres)
    assert (every.argmin(2) != labels.numpy()).sum() > spoilt  # so the final centres would give another count

    suite = Suite(Run(NOTEBOOK, device="cpu"), [Ours(prune=True), Plain()])
    _, checks = suite.measure(fits.Fits, [NOISE], timed=False)
    assert checks["wrong"].tolist() == [0, spoilt]
    assert checks["inertia"].tolist() == pytest.approx([every.min(2).sum()] * 2)


def test_a_peer_that_stops_early_is_checked_but_not_timed(project, shown):
    class Early(FaissCpu):
        def fit(self, rows, start, iterations):
            return super().fit(rows, start, min(iterations, 2))

    suite = Suite(Run(NOTEBOOK, device="cpu"), [Early()])
    samples, checks = suite.measure(fits.Fits, [NOISE])
    assert (len(samples), len(checks)) == (0, 1)
    assert "stopped after 2 of 4 iterations" in suite.reason(NOISE, Early.name)


@pytest.mark.parametrize(("length", "part", "message"), [(2, 0, "after 2 iterations"), (4, 1, "1 wrong labels")])
def test_a_bit_of_a_pruned_centre_or_a_wrong_label_stops_the_notebook(project, shown, length, part, message):
    class Spoilt(Ours):
        def fit(self, x, start, iterations):
            result = super().fit(x, start, iterations)
            if iterations == length:
                result[part].view(torch.int32).view(-1)[-1] ^= 1
            return result

    with pytest.raises(Mismatch, match=message):
        Suite(Run(NOTEBOOK, device="cpu"), [Spoilt(prune=True)]).measure(fits.Fits, [NOISE])


def test_the_tables_of_gains_and_costs():
    names = [style.OURS, fits.UNPRUNED, "flashlib (Triton)", "flashlib (CuTe)", "FAISS GPU"]
    samples = pd.DataFrame({"case": "a", "contender": names, "seconds": [2.0, 1.6, 9, 6, 3]})
    assert fits.gains(samples).iloc[0].tolist() == ["a", 3, 0.8]
    assert fits.pruning_cost(samples)["percent longer"].item() == pytest.approx(25)
    checks = samples.rename(columns={"seconds": "inertia"})
    assert fits.excess_inertia(checks)["excess"].tolist() == pytest.approx([0, -20, 350, 200, 50])


def test_the_full_sets_of_images_hold_every_patch_and_pixel(project, shown):
    patches, pixels = load(sets=["patches", "pixels"], rows=2**20).usual
    assert (patches.shape, pixels.shape) == (Shape(531_720, 1024, 192), Shape(546_560, 64, 3))
    photos = np.stack(load_sample_images().images) / 255
    np.testing.assert_allclose(pixels.generate(CPU, 0)[0][0], photos.reshape(-1, 3), rtol=1e-6)
    (few,) = load(sets=["patches"], rows=840).usual  # one from each line of either photo
    np.testing.assert_allclose(few.generate(CPU, 0)[0][0, 425], photos[1, 5:13, :8].ravel(), rtol=1e-6)


def test_token_embeddings_are_each_windows_hidden_states(project, shown, encoder):
    given, model, ids = encoder
    tokens, quantizer = load(sets=["tokens", "quantizer"], rows=4096, **given).usual
    assert (tokens.shape, quantizer.shape) == (Shape(5 * 128, 20, 16), Shape(160, 5, 8, batch=2))
    assert any("the text gives only 640" in text for text in shown)
    x = tokens.generate(CPU, 0)[0][0]
    states = model(ids[None, 240:368]).last_hidden_state[0].detach()
    torch.testing.assert_close(x[-128:], states / states.norm(dim=1, keepdim=True))
    assert torch.equal(quantizer.generate(CPU, 0)[0][1], x[:160, 8:])


def test_the_default_text_goes_on_into_the_validation_split(project, shown, encoder, monkeypatch, tmp_path):
    pd.DataFrame({"text": ["w2 " * 88]}).to_parquet(tmp_path / "valid.parquet")
    monkeypatch.setattr(Run, "corpus", lambda *_: Corpus(WIKITEXT, "w1 " * 100, "", ""))
    monkeypatch.setattr(token_embeddings, "fetch_from_hub", lambda *_: tmp_path / "valid.parquet")
    assert load(sets=["tokens"], rows=4096, encoder=encoder[0]["encoder"]).usual[0].shape.n == 2 * 128


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"sets": ["tokns"]}, "^sets: expected one of tokens, "),
        ({"rows": 15}, "^rows: expected at least 16"),
        ({"iterations": 1}, "^iterations: expected at least 2"),
        ({"encoder": "."}, "^encoder: "),
    ],
)
def test_bad_parameters(project, shown, given, message):
    with pytest.raises(ValueError, match=message):
        load(**given)


def test_every_set_with_an_encoder_that_cannot_be_fetched(execute, no_hub):
    results = execute(NOTEBOOK, rows=64, iterations=2)
    tables = results.tables
    assert list(tables["checks"]["data"].unique()) == ["image patches", "pixels", "points on a map", "islands"]
    assert list(tables["hard"]["data"].unique()) == list(fit_sets.HARD)
    assert set(tables["samples"]["contender"]) == {style.OURS, style.FAISS_CPU}
    left_out = tables["left_out"].set_index("left out")["case"]
    assert set(left_out[INPUTS]) == {"token embeddings", "product quantizer"}
    assert "could not be fetched" in " ".join(results.fallbacks)


def test_a_file_stands_in_for_all_the_sets_and_a_function_joins(execute, tmp_path):
    def with_mine(cells):
        for cell in cells:
            cell.source = cell.source.replace('# suite.add("mine", fit=my_fit)', 'suite.add("mine", fit=my_fit)')
        return cells

    def my_fit(x, centroids, iterations):
        return [part[0] for part in Plain().fit(x[None], centroids[None], iterations)[:2]]

    np.save(tmp_path / "mine.npy", np.random.default_rng(0).normal(size=(100, 3)))
    tables = execute(NOTEBOOK, order=with_mine, vectors=str(tmp_path / "mine.npy"), iterations=2, my_fit=my_fit).tables
    assert set(tables["samples"]["case"]) == {"mine.npy: 100 × 3 × 3, fp32, 2 iterations"}
    assert set(tables["long"]["case"]) == {"mine.npy: 100 × 3 × 3, fp32, 8 iterations"}
    assert "yours (mine)" in set(tables["long"]["contender"]) and tables["hard"].empty
