"""KMeans among scikit-learn's tools, and in a pickle."""

import copy
import os
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from kmeans_oracles import blobs
from sklearn.base import clone, is_clusterer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks

from kernelproof import KMeans

X = blobs(120, 16, 3)


def run_python(code, **environment):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **environment}
    return subprocess.run(
        [sys.executable, "-c", code], env=environment, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


@pytest.mark.filterwarnings("ignore:Estimator KMeans does not inherit")
def test_scikit_learn_estimator_checks():
    model = KMeans(2, n_init=2, max_iter=5, device="cpu")
    by_chance = {"check_sample_weight_equivalence_on_dense_data": "repeating rows changes which are drawn"}
    results = estimator_checks.check_estimator(model, expected_failed_checks=by_chance, on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 40
    # These are left out above, for want of scikit-learn's base classes.
    estimator_checks.check_clustering("KMeans", model)
    estimator_checks.check_clusterer_compute_labels_predict("KMeans", model)
    assert is_clusterer(model)


def test_in_a_pipeline_and_a_search(device):
    pipeline = make_pipeline(StandardScaler(), KMeans(random_state=np.random.RandomState(0), device=device))
    search = GridSearchCV(pipeline, {"kmeans__n_clusters": [1, 3]}, cv=2, error_score="raise").fit(X)
    assert search.best_params_ == {"kmeans__n_clusters": 3}
    assert search.best_estimator_.get_feature_names_out().tolist() == ["kmeans0", "kmeans1", "kmeans2"]
    assert search.transform(X).argmin(1).tolist() == search.predict(X).tolist()


def test_parameters():
    model = KMeans(3, init=X[:3], metric="cosine")
    assert repr(clone(model)) == "KMeans(n_clusters=3, init=<array [3, 16]>, metric='cosine')"
    with pytest.raises(ValueError, match="no parameter 'k'"):
        model.set_params(n_clusters=4, k=4)
    assert model.n_clusters == 3


def test_columns_must_keep_their_order():
    frame = pd.DataFrame(X[:, :2], columns=["a", "b"])
    model = KMeans(2, device="cpu").fit(frame)
    assert model.feature_names_in_.tolist() == ["a", "b"]
    with pytest.raises(ValueError, match="column 'b' where the fitted data had 'a'"):
        model.predict(frame[["b", "a"]])
    assert not hasattr(model.fit(X), "feature_names_in_")


def test_copies_keep_their_device(device):
    x = torch.tensor(X, device=device)
    model = KMeans(3, init=x[:3], device=device).fit(x)
    for twin in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert twin.init.device == twin.cluster_centers_.device == device
        assert torch.equal(twin.predict(x), model.labels_)


@pytest.mark.gpu
def test_a_model_fitted_on_the_gpu_loads_without_one(tmp_path):
    import cupy

    models = [KMeans(3, random_state=0).fit(x) for x in (torch.tensor(X).cuda(), cupy.asarray(X))]
    assert isinstance(pickle.loads(pickle.dumps(models[1])).labels_, cupy.ndarray)
    (tmp_path / "models").write_bytes(pickle.dumps((models, X)))
    code = f"""
import pickle
models, x = pickle.load(open({str(tmp_path / "models")!r}, "rb"))
print([(type(m.labels_).__name__, m.predict(x).tolist()) for m in models])"""
    expected = [(name, models[0].labels_.tolist()) for name in ("Tensor", "ndarray")]
    assert run_python(code, CUDA_VISIBLE_DEVICES="").strip() == str(expected)


def test_a_cpu_fit_loads_nothing_heavy_and_needs_no_scikit_learn():
    code = """
import sys
from kernelproof import KMeans
KMeans(2, device="cpu").fit([[0], [1], [5]])
print(*sys.modules)
sys.modules["sklearn"] = None
try:
    KMeans().predict([[0]])
except ValueError as error:
    print(type(error).__name__)
import warnings
with warnings.catch_warnings(record=True) as caught:
    KMeans(2, device="cpu").fit([[0], [0]])
print(caught[0].category.__name__)"""
    printed = set(run_python(code).split())
    assert {"torch", "NotFittedError", "ConvergenceWarning"} <= printed
    heavy = {
        "pandas",
        "sklearn",
        "scipy",
        "matplotlib",
        "IPython",
        "triton",
        "cupy",
        "kernelproof.lab",
        "kernelproof.bpe",
    }
    assert not printed & heavy
