"""Checkpoints and pickles that commit 7891c6b wrote, with OPTIONS, on x.npy in each dtype."""

import pickle
import shutil
from pathlib import Path

import kmeans_oracles as oracles
import numpy as np
import pandas as pd
import pytest
import torch
from kmeans_fits import assert_same_bits, assert_same_fit

from kernelproof import KMeans
from kernelproof._utils.arrays import library_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FILES = Path(__file__).parent / "version_1"
X = torch.from_numpy(np.load(FILES / "x.npy"))
ROWS = X[:40].float()
OPTIONS = {"n_clusters": 5, "init": "random", "n_init": 2, "random_state": 0, "device": "cpu"}


def model_at(name, tmp_path):
    return KMeans(**OPTIONS, checkpoint=shutil.copy(FILES / f"{name}.npz", tmp_path))


def test_a_float32_fit_goes_on_as_if_unbroken(tmp_path):
    assert_same_bits(model_at("float32-cut-short", tmp_path).fit(X.float()), KMeans(**OPTIONS).fit(X.float()))


@pytest.mark.parametrize(
    ("name", "weights", "n_iter", "inertia"),
    [("float32-finished", None, 19, 621.4815423421678), ("ones-finished", np.ones(300), 24, 614.1837631383096)],
)
def test_a_finished_float32_fit_is_handed_back(tmp_path, name, weights, n_iter, inertia):
    model = model_at(name, tmp_path).fit(X.float(), sample_weight=weights)
    assert (model.n_iter_, model.inertia_) == (n_iter, pytest.approx(inertia, rel=1e-13))
    assert Path(model.checkpoint).read_bytes() == (FILES / f"{name}.npz").read_bytes()


@pytest.mark.parametrize("name", ["bfloat16-cut-short", "bfloat16-finished", "float16-finished"])
def test_half_precision_centres_go_on_in_float32_until_they_converge(tmp_path, name):
    x, model = X.to(getattr(torch, name.partition("-")[0])), model_at(name, tmp_path)
    with pytest.warns(UserWarning, match="rounded to half precision"):
        model.fit(x)
    centres = model.cluster_centers_
    torch.testing.assert_close(centres, oracles.means(x, oracles.nearest(x, centres), centres).float())

    # No run that was stored, the earlier one included, would have ended better.
    with np.load(FILES / f"{name}.npz") as stored:
        starts = [stored[key][0] for key in stored if key.endswith("centres")]
    for start in starts:
        assert model.inertia_ <= KMeans(5, start, device="cpu").fit(x.float()).inertia_ * (1 + 1e-13)

    # The file is now of today's version, so a repeat neither warns nor iterates.
    assert_same_bits(KMeans(**model.get_params()).fit(x), model)


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32"])
def test_a_pickle_predicts_as_it_did_and_fits_as_today(name):
    model, x = pickle.loads((FILES / "models.pickle").read_bytes())[name], X.to(getattr(torch, name))
    assert str(model.cluster_centers_.dtype).endswith(name)
    assert model.predict(x).tolist() == model.labels_.tolist()
    assert -model.score(x) == pytest.approx(model.inertia_, rel=1e-13)
    torch.testing.assert_close(model.transform(x), oracles.distances(x, model.cluster_centers_).float())
    assert_same_bits(model.fit(x), KMeans(**OPTIONS).fit(x.float()))


def stored(name):
    """From kinds.pickle, fitted on ROWS. Its GPU arrays were fitted on the CPU, and wrapped as that commit does."""
    return pickle.loads((FILES / "kinds.pickle").read_bytes())[name]


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_a_pickle_of_gpu_arrays_opens_on_any_machine(library):
    model, today = stored(f"{library} on a GPU"), KMeans(3, random_state=0, device="cpu").fit(ROWS)
    expected = library if library == "torch" or torch.cuda.is_available() else "numpy"
    assert library_of(model.cluster_centers_) == library_of(model.labels_) == expected
    assert model.cluster_centers_.tolist() == today.cluster_centers_.tolist()
    assert model.predict(ROWS).tolist() == model.labels_.tolist() == today.labels_.tolist()


def test_a_pickle_keeps_its_column_names():
    model, names = stored("dataframe"), [f"c{column}" for column in range(ROWS.shape[1])]
    assert model.feature_names_in_.tolist() == names
    assert model.predict(pd.DataFrame(ROWS.numpy(), columns=names)).tolist() == model.labels_.tolist()


def test_a_pickle_of_a_batch_keeps_its_given_centres():
    model, x = stored("batch"), ROWS.view(2, 20, -1)
    assert model.init.equal(ROWS[:3]) and model.predict(x).equal(model.labels_)
    assert_same_fit(KMeans(**model.get_params()).fit(x), model, bits=True)


def test_a_pickle_goes_on_in_mini_batches():
    model, today = stored("torch on a GPU"), KMeans(3, random_state=0, device="cpu").fit(ROWS)
    assert model.set_params(device="cpu").get_params() == today.get_params()
    found, expected = (each.partial_fit(X[40:].float()).cluster_centers_ for each in (model, today))
    assert found.tolist() == expected.tolist()


def test_an_unfitted_pickle_keeps_every_parameter():
    found = stored("unfitted").get_params()
    expected = KMeans(3, "random", 2, memory_limit=1 << 20, checkpoint="fit.npz", checkpoint_interval=5).get_params()
    assert found["random_state"].random() == np.random.default_rng(1).random()
    assert found | {"random_state": None} == expected
