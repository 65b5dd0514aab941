"""What makes `--resume` run a notebook again."""

import os

import numpy as np
import pytest
from rich.console import Console
from tiny_notebooks import write_notebook

from kernelproof.lab import Run, datasets
from kernelproof.lab.results import inputs
from kernelproof.lab.runner import jobs, notebooks, terminal
from kernelproof.lab.runner.plan import make_plan
from kernelproof.lab.sweep.plan import Sweep
from kernelproof.lab.sweep.request import Request, read_request

NAME = "10_bpe_parity"
GIVEN = [("device", "cpu"), ("folder", "given")]


@pytest.fixture
def here(project, tmp_path, monkeypatch):
    (here := tmp_path / "work").mkdir()
    monkeypatch.chdir(here)
    for name in ("given/deep/a.txt", "default/a.txt", "../elsewhere/a.txt", "mine.py", "other.py", "unrelated.txt"):
        (here / name).parent.mkdir(parents=True, exist_ok=True)
        (here / name).write_text("one")
    (here / "given/link").symlink_to(tmp_path / "elsewhere")
    (here / "given/loop").symlink_to(here / "given")
    parameters = "folder: str = None\ndata = ['default']\nmodel = 'some/model'\nseed = 0"
    write_notebook(project, NAME, "import mine", parameters=parameters)
    return here


def with_its_old_date(path):
    before = path.stat()
    (draft := path.with_suffix(".new")).write_text("two")
    os.utime(draft, ns=(before.st_atime_ns, before.st_mtime_ns))
    draft.replace(path)


def install_a_peer(here, monkeypatch):
    (here / "site/peer-1.0.dist-info").mkdir(parents=True)
    (here / "site/peer-1.0.dist-info/METADATA").write_text("Name: peer\nVersion: 1.0\n")
    monkeypatch.syspath_prepend(here / "site")


CHANGES = {
    "a file deep in a folder": lambda here, *_: (here / "given/deep/a.txt").write_text("three"),
    "the same size and date": lambda here, *_: with_its_old_date(here / "given/deep/a.txt"),
    "a file removed": lambda here, *_: (here / "given/deep/a.txt").unlink(),
    "behind a link": lambda here, *_: (here / "../elsewhere/a.txt").write_text("three"),
    "a default's folder": lambda here, *_: (here / "default/a.txt").write_text("three"),
    "beside an imported module": lambda here, *_: (here / "other.py").write_text("three"),
    "a new peer": lambda here, _, monkeypatch: install_a_peer(here, monkeypatch),
    "its claim": lambda _, project, __: project.claims.write_text(
        project.claims.read_text("utf-8").replace("Ids identical", "Ids equal"), "utf-8"
    ),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_changed_input_outdates_a_run_and_a_sweep(project, here, monkeypatch, change):
    def of_both():
        sweep = Sweep(project, Request(notebook="parity").with_options(["seed=1"], GIVEN))
        return {make_plan(project, given=GIVEN).jobs[0].fingerprint, sweep.points[0].job.fingerprint}

    before = of_both()
    (here / "unrelated.txt").write_text("three")
    assert of_both() == before
    change(here, project, monkeypatch)
    assert not of_both() & before


def test_a_file_with_options_is_watched_and_found_beside_a_sweeps_file(project, here):
    write_notebook(project, NAME, parameters="corpus: str = None\nvectors: list[str] = None\nseed = 0")
    given = "{device: cpu, corpus: 'a.csv:field=b', vectors: 'a.npz:x'}"
    (here / "given/s.yaml").write_text(f"notebook: parity\ngrid: {{seed: [1]}}\nparameters: {given}")

    def job():
        return Sweep(project, read_request(here / "given/s.yaml")).points[0].job

    (here / "given/a.csv").write_text("a,b\none,two\n")
    np.savez(here / "given/a.npz", x=np.ones((2, 2)))
    first = job()
    assert first.parameters["corpus"] == f"{here}/given/a.csv:field=b"
    (here / "given/a.csv").write_text("a,b\none,three\n")
    second = job()
    np.savez(here / "given/a.npz", x=np.ones((3, 2)))
    assert len({first.fingerprint, second.fingerprint, job().fingerprint, job().fingerprint}) == 3


@pytest.mark.parametrize(("name", "value"), [("vectors", "data.npz:train"), ("corpus", "a.csv:field=body")])
def test_resume_notices_a_changed_file_behind_a_choice(project, here, shown, monkeypatch, name, value):
    write_notebook(project, NAME, parameters="corpus: str = None\nvectors: list[str] = None")
    monkeypatch.setattr(notebooks, "execute", lambda *_: Run(NAME, device="cpu").save())

    def skipped():
        plan = make_plan(project, given=[("device", "cpu"), (name, value)])
        return plan.jobs[0].run(resume=True).skipped

    for n in (1, 2):
        np.savez("data.npz", train=np.full((2, 2), n), test=np.ones((2, 2)))
        (here / "a.csv").write_text(f"id,body\n1,text {n}\n")
        assert [skipped(), skipped()] == [False, True]


def test_a_folder_too_large_to_look_through_is_never_current(project, here, monkeypatch):
    monkeypatch.setattr(inputs, "MOST_FILES", 1)
    assert len({make_plan(project, given=GIVEN).jobs[0].fingerprint for _ in range(2)}) == 2


@pytest.fixture
def resume(project, here, shown, monkeypatch, capsys):
    """Runs a notebook that finds no hub, in this process. Returns what the terminal says of it."""

    def execute(*_):
        run = Run(NAME, device="cpu")
        run.corpus()
        run.save()

    monkeypatch.setattr(notebooks, "execute", execute)
    monkeypatch.setattr(datasets, "fetch_from_hub", lambda *_: None)
    monkeypatch.setattr(jobs, "_can_fetch", lambda *_: False)

    def again():
        plan = make_plan(project, given=GIVEN)
        terminal.follow(Console(soft_wrap=True), NAME, *plan.jobs, resume=True)
        return capsys.readouterr().out

    return again


def test_a_fallback_is_named_in_the_terminal_and_lasts_until_the_hub_answers(resume, monkeypatch):
    first, second = resume(), resume()
    assert "done in" in first and "skipped" in second
    assert "Note: the text is Python's language reference" in first and "language reference" in second
    monkeypatch.setattr(jobs, "_can_fetch", lambda *file: file == datasets.WIKITEXT_ON_HUB)
    assert "done in" in resume()


def test_a_newer_revision_of_a_model_outdates_a_run(resume, here, monkeypatch):
    monkeypatch.setattr(inputs.hub, "HF_HUB_CACHE", str(here / "hub"))
    (reference := here / "hub/models--some--model/refs/main").parent.mkdir(parents=True)
    reference.write_text("1")
    assert "done in" in resume() and "skipped" in resume()
    reference.write_text("2")
    assert "done in" in resume()
