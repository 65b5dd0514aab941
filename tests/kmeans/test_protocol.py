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
from sklearn import config_context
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


def test_scikit_learn_estimator_checks():
    model = KMeans(2, n_init=2, max_iter=5, device="cpu")
    # scikit-learn's own KMeans is excused these two.
    by_chance = {
        f"check_sample_weight_equivalence_on_{form}_data": "repeating rows changes which are drawn"
        for form in ("dense", "sparse")
    }
    results = estimator_checks.check_estimator(model, expected_failed_checks=by_chance, on_skip=None)
    passed = {result["check_name"] for result in results if result["status"] == "passed"}
    assert {"check_clustering", "check_estimators_partial_fit_n_features", "check_estimator_sparse_array"} <= passed
    assert is_clusterer(model)


@pytest.mark.filterwarnings("ignore:X (does not have valid|has) feature names")
@pytest.mark.parametrize(
    "check",
    [
        "check_dataframe_column_names_consistency",
        "check_get_feature_names_out_error",
        "check_transformer_get_feature_names_out",
        "check_transformer_get_feature_names_out_pandas",
        "check_set_output_transform",
        "check_set_output_transform_pandas",
        "check_global_output_transform_pandas",
    ],
)
def test_the_checks_that_scikit_learn_keeps_for_its_own_estimators(check):
    assert getattr(estimator_checks, check)("KMeans", KMeans(2, max_iter=5, device="cpu")) is None


def test_in_a_pipeline_and_a_search(device):
    pipeline = make_pipeline(StandardScaler(), KMeans(random_state=np.random.RandomState(0), device=device))
    search = GridSearchCV(pipeline, {"kmeans__n_clusters": [1, 3]}, cv=2, error_score="raise").fit(X)
    assert search.best_params_ == {"kmeans__n_clusters": 3}
    assert search.best_estimator_.get_feature_names_out().tolist() == ["kmeans0", "kmeans1", "kmeans2"]
    assert search.transform(X).argmin(1).tolist() == search.predict(X).tolist()


def test_weights_and_the_output_s_form_reach_a_clone_in_a_pipeline():
    frame, weights = pd.DataFrame(X, index=range(5, 125)), np.arange(120)
    with config_context(enable_metadata_routing=True):
        model = KMeans(1, device="cpu").set_fit_request(sample_weight=True).set_output(transform="pandas")
        pipeline = clone(make_pipeline(model)).fit(frame, sample_weight=weights)
    found = pipeline.transform(frame)
    assert found.index.equals(frame.index) and found.columns.tolist() == ["kmeans0"]
    np.testing.assert_allclose(found["kmeans0"], np.linalg.norm(X - np.average(X, 0, weights), axis=1))


def test_parameters():
    assert repr(clone(KMeans(3, metric="cosine"))) == "KMeans(metric='cosine', n_clusters=3)"
    names = "n_clusters", "init", "n_init", "max_iter", "tol", "random_state", "device"
    assert [KMeans(*range(7)).get_params()[name] for name in names] == list(range(7))


@pytest.mark.parametrize("name", ["x", "X"])
def test_the_data_may_be_named_in_either_case(name):
    def fitted():
        return KMeans(3, random_state=0, device="cpu").fit(X)

    for method in ("fit", "partial_fit", "fit_predict", "fit_transform", "predict", "transform", "score"):
        found, expected = getattr(fitted(), method)(**{name: X[:50]}), getattr(fitted(), method)(X[:50])
        assert np.array_equal(getattr(found, "labels_", found), getattr(expected, "labels_", expected))
    with pytest.raises(TypeError, match="'x'"):
        fitted().fit(x=X, X=X)


def test_columns_must_keep_their_order():
    frame = pd.DataFrame(X[:, :2], columns=["a", "b"])
    model = KMeans(2, device="cpu").fit(frame)
    assert model.feature_names_in_.tolist() == ["a", "b"]
    with pytest.raises(ValueError, match="must be in the same order"):
        model.predict(frame[["b", "a"]])
    with pytest.warns(UserWarning, match="X does not have valid feature names"):
        model.predict(X[:, :2])
    assert not hasattr(model.fit(X), "feature_names_in_")
    mixed = frame.rename(columns={"a": 0})
    assert model.fit(mixed).predict(mixed).tolist() == model.labels_.tolist()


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


def test_the_steps_need_no_scikit_learn_and_a_cpu_fit_loads_nothing_of_a_gpu():
    code = """
import sys
from kernelproof.kmeans import assign, update
x = [[0], [1], [5]]
assert update(x, assign(x, x[:2], device="cpu"), x[:2], device="cpu").tolist() == [[0], [3]]
assert not {"sklearn", "scipy", "pandas"} & sys.modules.keys()
from kernelproof import KMeans
KMeans(2, device="cpu").fit(x)
print(*sys.modules)"""
    loaded = set(run_python(code).split())
    assert "torch" in loaded
    assert not loaded & {"matplotlib", "IPython", "triton", "cupy", "kernelproof.lab", "kernelproof.bpe"}
