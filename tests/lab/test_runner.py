"""The command line, on tiny notebooks in real kernels."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
from tiny_notebooks import write_notebook

from kernelproof.cli import main
from kernelproof.lab import Run
from kernelproof.lab.claims import scorecard
from kernelproof.lab.project import Project
from kernelproof.lab.results import load_results
from kernelproof.lab.results.store import read_folder
from kernelproof.lab.runner import notebooks
from kernelproof.lab.runner.plan import make_plan
from kernelproof.lab.sweep.plan import Sweep
from kernelproof.lab.sweep.request import Request

CHECKOUT = Project(Path(__file__).parents[2])
PARITY, LATENCY = "10_bpe_parity", "11_bpe_latency"
JUDGE = f"""
from kernelproof.lab import Run
run = Run("{PARITY}", profile=profile, label=label, device=device, mismatches=mismatches)
run.judge("gputok.gpt2_ids", mismatches, code="authors' code")
run.save()
"""


@pytest.fixture(autouse=True)
def kernels_import_this_checkout(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT.root / "src"), prepend=":")
    monkeypatch.setenv("COLUMNS", "200")


def write(project, name, *code):
    parameters = "corpus = None\nvectors = None\nmismatches = 0\nshape: list[int] = None\nindices: str = None"
    return write_notebook(project, name, *code, parameters=parameters)


def run(*options):
    return main(["run", "-p", "device", "cpu", *options])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-p", "mismaches", "1"], "Did you mean mismatches?"),
        (["-p", "mismatches", "many"], "expected a whole number"),
        (["-p", "label", "reference-h100"], "use --label"),
        (["-p", "corpus", "absent.txt"], "there is no file"),
        (["-p", "vectors", "absent.npy,other.fvecs"], "vectors: there is no file"),
        (["-p", "indices", "absent.npz"], "indices: there is no file"),
        (["--only", "kmeans"], f"There are: {PARITY}"),
        (["--only", "partiy"], "Did you mean parity?"),
        (["-p", "shape", "foo"], "expected a list of whole numbers"),
        (["--label", "../up"], "label: "),
        (["--label", "reference-h100"], "would replace the H100's results"),
    ],
)
def test_mistakes_are_refused_before_anything_starts(project, capsys, options, message):
    write(project, PARITY, JUDGE)
    assert run(*options) == 2
    assert message in capsys.readouterr().err
    assert not (project.root / "runs").exists()


def test_a_corpus_needs_no_field_of_its_own_where_a_parameter_gives_it(project, tmp_path):
    write_notebook(project, "50_pipeline", parameters="corpus: str = None\nfield = 'text'")
    write_notebook(project, PARITY, parameters="corpus: str = None")
    (file := tmp_path / "a.jsonl").write_text('{"body": "one"}')
    given = [("device", "cpu"), ("corpus", str(file)), ("field", "body")]
    assert make_plan(project, only=["pipeline"], given=given).jobs[0].parameters["field"] == "body"
    assert Sweep(project, Request(notebook="pipeline").with_options(["field=body"], given[:2])).points
    with pytest.raises(ValueError, match=r"^corpus: "):  # the other notebook has no `field`
        make_plan(project, given=given)
    file.unlink()
    with pytest.raises(FileNotFoundError):
        make_plan(project, only=["pipeline"], given=given)


def test_failures_stop_nothing_else_and_hide_nothing(project, capsys, shown):
    earlier = Run(LATENCY, device="cpu")
    earlier.judge("gputok.speedup_hf", 12.0)
    earlier.save()
    kept = read_folder(project.results("cpu-quick") / LATENCY)
    write(project, "02_killed", "import os; os.kill(os.getpid(), 9)")
    write(project, "03_forgets_to_save", "pass")
    write(project, PARITY, f"import sys; assert sys.executable == {sys.executable!r}", JUDGE)
    write(project, LATENCY, "raise MemoryError('[too] big')")

    assert run() == 1
    out = capsys.readouterr().out
    assert "the kernel died" in out
    assert "saved no results" in out
    assert "MemoryError: [too] big" in out
    assert "3 of 4 notebooks failed" in out
    assert out.splitlines()[-1].startswith("Total time: ")
    assert "MemoryError" in (project.runs("cpu-quick") / f"{LATENCY}.log").read_text("utf-8")
    assert read_folder(project.results("cpu-quick") / LATENCY) == kept

    def verdicts():
        return scorecard.claims(project, "cpu-quick").set_index("id")["verdict"]

    assert (verdicts()["gputok.gpt2_ids"], verdicts()["gputok.speedup_hf"]) == ("holds", "not tested")
    earlier.save()  # as if mended and run in JupyterLab
    assert verdicts()["gputok.speedup_hf"] == "holds"


def test_without_any_result_there_is_no_scorecard_to_fail(project, capsys):
    write(project, "00_scorecard", "raise ValueError")
    write(project, PARITY, "raise ValueError('shape: wrong')")
    assert run() == 1
    out = capsys.readouterr().out
    assert "1 of 1 notebooks failed" in out and "not tested" not in out


def test_resume_skips_only_what_is_current(project, capsys, monkeypatch):
    monkeypatch.setattr("kernelproof.lab.results.provenance.source_hash", lambda: "unchanged")
    source = write(project, PARITY, JUDGE)
    untouched = source.read_bytes()
    assert run("--resume") == 0
    out = capsys.readouterr().out
    assert "skipped" not in out and out.splitlines()[1].startswith("Expected time: about ")
    assert run("--resume") == 0
    out = capsys.readouterr().out
    assert "from an earlier run" in out and "Expected time" not in out

    assert run("--resume", "-p", "mismatches", "2") == 0  # a claim that fails is not an error
    assert "fails" in capsys.readouterr().out
    assert load_results(project.results("cpu-quick") / PARITY).manifest["parameters"] == {"mismatches": 2}
    assert source.read_bytes() == untouched


def test_after_only_the_terminal_has_that_notebooks_timings_and_verdicts(project, capsys):
    rows = [
        (f"shape {n}", name, 0, n * ms / 1e3) for n in range(1, 41) for name, ms in [("[red]quick", 1), ("slow", 3)]
    ]
    timings = f"import pandas; rows = pandas.DataFrame({rows}, columns=['case', 'contender', 'sample', 'seconds'])"
    write(project, PARITY, timings, JUDGE.replace("run.save()", "run.add_table('samples', rows); run.save()"))
    write(project, LATENCY, "pass")
    assert run("--only", "parity") == 0
    out = capsys.readouterr().out
    assert re.search(r"\[red]quick +1 .* 40 *\n +slow +3 .* 120 *\n", out) and "10 of 40 cases" in out
    assert "the tokens are GPT-2's" in out and "holds" in out
    assert "Flash-KMeans" not in out and "tiktoken at" not in out and "has not been run" not in out


def test_the_recorded_run_copies_clean_outputs_back(project, tmp_path):
    corpus = tmp_path / "mine.txt"
    corpus.write_text("some text")
    source = write(project, PARITY, "import sys; print(corpus); print('50%|##', file=sys.stderr)", JUDGE)
    before = notebooks.read(source)
    assert run("--label", "reference-h100", "--only", "parity", "-p", "corpus", str(corpus)) == 0

    after = notebooks.read(source)
    assert [cell.source for cell in after.cells] == [cell.source for cell in before.cells]
    assert after.metadata == before.metadata
    assert [output.text for output in after.cells[1].outputs] == ["mine.txt\n"]
    assert [cell.execution_count for cell in after.cells] == [1, 2, 3]
    assert "papermill" not in json.dumps(after)


def test_the_real_hardware_notebook_then_the_scorecard(project, capsys):
    for name in ("00_scorecard", "01_hardware_limits"):
        shutil.copy(CHECKOUT.root / "notebooks" / f"{name}.ipynb", project.root / "notebooks")
    assert run("--only", "notebooks/01_hardware_limits.ipynb", "-p", "mebibytes", "8", "-p", "side", "128") == 0
    assert "[2/2] 00_scorecard: done" in capsys.readouterr().out
    executed = (project.runs("cpu-quick") / "00_scorecard.ipynb").read_text("utf-8")
    assert executed.count('<a href=\\"22_kmeans_update.ipynb') >= 3  # its claims, its comparison and its source
    assert {path.name for path in project.figures("cpu-quick").rglob("*.png")} == {
        "limits.png",
        "overview.png",
        "scorecard.png",
    }


@pytest.mark.parametrize("path", CHECKOUT.notebooks(), ids=lambda path: path.stem)
def test_opening_a_committed_notebook_cannot_overwrite_the_recorded_run(path):
    notebook = notebooks.read(path)
    defaults = notebooks.load(path).defaults
    assert (defaults["label"], defaults["profile"], defaults["device"]) == (None, None, None)
    assert "injected-parameters" not in json.dumps(notebook)
