"""`kernelproof lab` as a person uses it, in Chromium."""

import shutil
from pathlib import Path

import pytest

from kernelproof.lab.explore.working_copies import FOLDER
from kernelproof.lab.results import load_results

NAME = "41_lce_warp_specialization"  # quick without a GPU

pytestmark = pytest.mark.thorough


def test_exploring_never_touches_the_originals_or_the_recorded_run(project):
    pytest.importorskip("playwright")
    from jupyterlab_page import CHROMIUM, opened

    if not CHROMIUM:
        pytest.skip("needs Chromium or Chrome")
    original = Path(shutil.copy(Path(__file__).parents[2] / "notebooks" / f"{NAME}.ipynb", project.root / "notebooks"))
    before = original.read_bytes()

    def saved():
        return load_results(project.results("cpu-quick") / NAME).manifest["parameters"]

    with opened(project.root) as lab:
        lab.page.wait_for_selector(f".jp-BreadCrumbs >> text={FOLDER}")
        lab.open(f"{FOLDER}/{NAME}.ipynb")
        lab.edit("device = None", 'device = "cpu"')
        lab.run_all()
        assert "Saved in" in lab.output("run.save()")

        lab.edit("lce_shape: list[int] = None", "lce_shape: list[int] = [8, 4, 8, 5, 3, 2]")
        lab.run("profile:")
        assert "lce_shape changed" in lab.run("roles.predict")
        assert "Not saved" in lab.run("run.save()")
        lab.run("Run.of_notebook")
        assert "have not run to their end" in lab.run("run.save()")
        assert saved() == {"lce_shape": None}
        lab.run_all()
        assert saved() == {"lce_shape": [8, 4, 8, 5, 3, 2]}

        lab.restart()
        lab.delete("roles_timeline.summarize")
        lab.run_all()
        assert "Not saved: 1 cell(s)" in lab.output("run.save()")
        lab.save()
        assert "Saved in" in lab.run("run.save()")

        lab.edit("label: str = None", 'label: str = "reference-h100"')
        lab.run_all()
        assert "Not saved" in lab.output("run.save()")
        assert not (project.root / "data" / "results" / "reference-h100").exists()
        lab.save()
        assert "[8, 4, 8, 5, 3, 2]" in (project.root / FOLDER / original.name).read_text("utf-8")

        lab.open(f"notebooks/{NAME}.ipynb")
        lab.edit("seed = 0", "seed = 1")
        with pytest.raises(Exception, match="holds the recorded outputs"):
            lab.save()
    assert original.read_bytes() == before
