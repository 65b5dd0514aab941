import json

import pytest

from kernelproof.cli import main
from kernelproof.lab.explore import working_copies


def write(path, *sources, metadata=None):
    cells = [{"cell_type": "code", "source": source} for source in sources]
    path.write_text(json.dumps({"cells": cells, "metadata": metadata or {}}))


def sources(path):
    return [cell["source"] for cell in json.loads(path.read_text())["cells"]]


@pytest.fixture
def pair(project):
    """An original and its working copy."""
    write(original := project.root / "notebooks" / "10_a.ipynb", "x = 1")
    assert working_copies.update(project) == []
    return original, project.root / working_copies.FOLDER / original.name


def save(copy, *cells):
    write(copy, *cells, metadata=json.loads(copy.read_text())["metadata"])


def test_a_copy_that_was_only_run_follows_its_original(project, pair):
    original, copy = pair
    save(copy, "x = 1", "")
    write(original, "x = 2")
    assert working_copies.update(project) == []
    assert sources(copy) == ["x = 2"]
    assert (copy.parent / ".gitignore").read_text() == "*\n"


def test_edits_are_never_lost(project, pair):
    original, copy = pair
    save(copy, "x = 'mine'")
    assert working_copies.update(project) == []
    write(original, "x = 2")
    assert working_copies.update(project) == [copy]
    assert sources(copy) == ["x = 'mine'"]

    copy.write_text('{"cells": [cut short')
    working_copies.update(project)
    assert copy.read_text() == '{"cells": [cut short'


def test_the_arguments_are_jupyterlabs(project, pair, monkeypatch):
    served = []
    monkeypatch.setattr("kernelproof.lab.explore.jupyter.serve", lambda *given: served.append(given))
    assert main(["lab", "--port", "9000", "--no-browser", "-y"]) == 0
    assert served == [(project, ["--port", "9000", "--no-browser", "-y"])]
