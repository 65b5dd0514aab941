"""Every public name documents its parameters and result, with an example that runs."""

import doctest
import inspect
import re

import pytest
import torch

from kernelproof import kmeans

METHODS = [
    method
    for name, method in vars(kmeans.KMeans).items()
    if inspect.isfunction(method) and not name.startswith("_")  # scikit-learn documents those that it adds
]
PUBLIC = [getattr(kmeans, name) for name in kmeans.__all__] + METHODS

pytestmark = pytest.mark.parametrize("public", PUBLIC, ids=lambda public: public.__name__)


def test_every_parameter_and_the_result_are_described(public):
    _, *parts = re.split(r"^(\w+)\n-+\n", inspect.getdoc(public), flags=re.MULTILINE)
    sections = dict(zip(parts[::2], parts[1::2], strict=True))
    assert list(sections) == ["Parameters", "Attributes" if inspect.isclass(public) else "Returns", "Examples"]
    entries = re.findall(r"^[*\w][\w*, ]*", sections["Parameters"], re.MULTILINE)
    assert re.findall(r"\w+", " ".join(entries)) == [p for p in inspect.signature(public).parameters if p != "self"]


def test_the_example_runs_on_the_cpu(public, monkeypatch):
    monkeypatch.setattr("kernelproof.kmeans.inputs.validation.resolve_device", lambda device: torch.device("cpu"))
    (example,) = doctest.DocTestFinder(recurse=False).find(public, globs=dict(vars(inspect.getmodule(public))))
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert attempted and not failed
