"""A pytest plugin for scikit-learn's own k-means tests. It puts our class in place of theirs, keeps the cases that use
it, and writes what became of each to the file that OUTCOMES names."""

import json
import os
import sys
from pathlib import Path

import pytest
import sklearn.cluster
import sklearn.cluster._kmeans

from kernelproof import KMeans

sklearn.cluster.KMeans = sklearn.cluster._kmeans.KMeans = KMeans  # the second is the one that `k_means` calls
outcomes, fitted = {}, []


def uses_only_partial_fit(item):
    return "partial_fit" in item.name


def is_about_ours(item):
    given = item.callspec.params.values() if hasattr(item, "callspec") else ()
    if classes := [value for value in given if isinstance(value, type) and value.__name__.endswith("KMeans")]:
        return classes == [KMeans]
    return uses_only_partial_fit(item) or bool({"KMeans", "k_means"} & set(item.function.__code__.co_names))


def pytest_collection_modifyitems(items):
    items[:] = filter(is_about_ours, items)


@pytest.fixture(autouse=True)
def ours_throughout(request, monkeypatch):
    if uses_only_partial_fit(request.node):
        monkeypatch.setattr(request.module, "MiniBatchKMeans", KMeans)
    fitted.clear()
    check = sys.modules[KMeans.__module__].options_of
    monkeypatch.setattr(f"{KMeans.__module__}.options_of", lambda model: fitted.append(model) or check(model))


def pytest_runtest_makereport(item, call):
    if call.excinfo:
        outcomes[item.name] = f"{call.excinfo.typename}: {call.excinfo.value}"
    elif call.when == "call":
        outcomes[item.name] = "ok" if fitted else "ours was never fitted"


def pytest_sessionfinish():
    Path(os.environ["OUTCOMES"]).write_text(json.dumps(outcomes))
