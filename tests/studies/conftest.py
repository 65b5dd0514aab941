import shutil
from pathlib import Path

import pytest

from kernelproof.lab import display
from kernelproof.lab.project import Project


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A project with the real claims and no results, in which nothing is displayed."""
    (tmp_path / "data").mkdir()
    shutil.copy(Path(__file__).parents[2] / "data" / "claims.toml", tmp_path / "data")
    monkeypatch.setenv("KERNELPROOF_ROOT", str(tmp_path))
    monkeypatch.setattr(display, "display", lambda *_, **__: None)
    return Project.find()
