"""scikit-learn's installed `test_k_means.py`, with our class in place of theirs."""

import json
import os
import subprocess
import sys

import pytest

# The tests that cannot pass, each with the only way in which it may fail. docs/kmeans.md lists them too.
EXCLUDED = {
    "test_kmeans_init_auto_with_initial_centroids": "AttributeError: 'KMeans' object has no attribute '_n_init'",
    "test_n_init_auto": "AttributeError: 'KMeans' object has no attribute '_n_init'",
    "test_sample_weight_init": "AttributeError: 'KMeans' object has no attribute '_init_centroids'",
    "test_sample_weight_zero": "AttributeError: 'KMeans' object has no attribute '_init_centroids'",
    "test_wrong_params": "AssertionError: Regex pattern did not match",  # a ValueError, in other words than theirs
}
SLOW = "elkan_results or kmeans_predict or kmeans_convergence or partial_fit_init or init_auto_with or predict_dense"


@pytest.mark.parametrize(
    ("chosen", "least", "gpus"),
    [
        pytest.param(f"not ({SLOW})", 90, "", id="quick"),
        pytest.param("", 159, "", id="all", marks=pytest.mark.thorough),
        pytest.param("", 159, None, id="gpu", marks=pytest.mark.gpu),
    ],
)
def test_every_case_passes_but_those_that_need_its_private_names_or_wording(tmp_path, chosen, least, gpus):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("SKLEARN_", "PYTEST_"))}
    environment |= {"PYTHONPATH": os.pathsep.join(sys.path), "OUTCOMES": "outcomes", "SKLEARN_RUN_FLOAT32_TESTS": "1"}
    environment |= {} if gpus is None else {"CUDA_VISIBLE_DEVICES": gpus}
    command = [sys.executable, "-m", "pytest", "-q", "--tb=no", "-p", "in_place_of_scikit_learn", "-k", chosen]
    command += ["--pyargs", "sklearn.cluster.tests.test_k_means"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode in (0, 1) and (tmp_path / "outcomes").exists(), done.stdout + done.stderr

    outcomes = json.loads((tmp_path / "outcomes").read_text())
    expected = {case: EXCLUDED.get(case.partition("[")[0], "ok") for case in outcomes}
    assert {case: said for case, said in outcomes.items() if not said.startswith(expected[case])} == {}
    assert list(outcomes.values()).count("ok") >= least
    assert chosen or EXCLUDED.keys() <= {case.partition("[")[0] for case in outcomes}
