"""The examples in the docstrings of the lab's public names."""

import doctest
import inspect
import shutil

import pytest
from tiny_notebooks import SOURCE

from kernelproof.lab import Results, load_corpus, load_vectors
from kernelproof.lab.project import Project
from kernelproof.lab.results import load_results


@pytest.mark.parametrize("public", [Project, Results, load_corpus, load_results, load_vectors])
def test_the_example_runs(public, tmp_path, monkeypatch):
    recorded = "data/results/reference-h100/11_bpe_latency"
    shutil.copytree(SOURCE.parent / recorded, tmp_path / recorded)
    (tmp_path / "reviews.csv").write_text("body,stars,votes\nGood,5,12\nBad,1,3\n")
    monkeypatch.chdir(tmp_path)
    names = dict(vars(inspect.getmodule(public)))
    example = doctest.DocTestParser().get_doctest(public.__doc__, names, public.__name__, None, 0)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert attempted and not failed
