import shutil
from pathlib import Path

import pytest

from kernelproof.lab import display
from kernelproof.lab.project import Project

CHECKOUT = Path(__file__).parents[2]


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty project with the real claims, in a folder whose name is awkward on purpose."""
    root = tmp_path / "my {project}"
    (root / "notebooks").mkdir(parents=True)
    (root / "data").mkdir()
    shutil.copy(CHECKOUT / "data" / "claims.toml", root / "data")
    monkeypatch.setenv("KERNELPROOF_ROOT", str(root))
    return Project.find()


@pytest.fixture
def shown(monkeypatch):
    """Whatever a notebook would display: the HTML of notes and tables, and the bytes of pictures."""
    seen = []
    monkeypatch.setattr(
        display, "display", lambda item, raw=False: seen.append(item["text/html"] if raw else item.data)
    )
    return seen
