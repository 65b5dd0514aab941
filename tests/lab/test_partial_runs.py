"""Cells sent to a real kernel one by one, as JupyterLab and papermill send them."""

import os

import nbformat
import pytest
from filelock import FileLock, Timeout
from jupyter_client.manager import start_new_kernel
from nbformat.v4 import new_code_cell
from tiny_notebooks import SOURCE, write_notebook

from kernelproof.lab.results import load_results
from kernelproof.lab.results.store import read_folder

NAME, LABEL = "60_mine", "cpu-quick"
PARAMETERS, START, FIRST, SECOND, SAVE = range(5)
CELLS = [
    f'import pandas as pd\nfrom kernelproof.lab import Run\nrun = Run.of_notebook("{NAME}", globals())\nafter_start()',
    'run.add_table("first", pd.DataFrame({"n": [1]}))',
    'run.add_table("second", pd.DataFrame({"n": [2]}))\nafter_second()',
    "run.save()",
]


@pytest.fixture(scope="module")
def client():
    manager, client = start_new_kernel(env=os.environ | {"PYTHONPATH": str(SOURCE), "CUDA_VISIBLE_DEVICES": ""})
    yield client
    client.stop_channels()
    manager.shutdown_kernel(now=True)


class Session:
    def __init__(self, client, project):
        self.client, self.project = client, project
        self.cells = nbformat.read(write_notebook(project, NAME, *CELLS), 4).cells
        self.by_hand = self.sends_ids = True
        self.file = project.root / "copy.ipynb"
        self.save_notebook()
        self.restart()

    def restart(self):
        """Keeps the imports, which take seconds."""
        self.send("%reset -f")
        self.send(f"import os; os.environ['KERNELPROOF_ROOT'] = {str(self.project.root)!r}")
        self.send(f"__session__ = {str(self.file)!r}; after_start = after_second = int")

    def save_notebook(self):
        nbformat.write(nbformat.v4.new_notebook(cells=self.cells), self.file)

    def run(self, *places):
        """What the last of these cells, or of all, shows."""
        return [self.send(self.cells[at].source, self.cells[at].id) for at in places or range(len(self.cells))][-1]

    def send(self, code, cell_id=None):
        content = {"code": code, "silent": False, "allow_stdin": self.by_hand, "stop_on_error": False}
        metadata = {"cellId": cell_id} if self.by_hand and self.sends_ids else {}
        self.client.shell_channel.send(
            request := self.client.session.msg("execute_request", content, metadata=metadata)
        )
        shown = ""
        while True:
            message = self.client.get_iopub_msg(timeout=200)
            content = message["content"] if message["parent_header"].get("msg_id") == request["msg_id"] else {}
            shown += content.get("data", {}).get("text/plain", "") + content.get("evalue", "")
            if content.get("execution_state") == "idle":
                return shown

    @property
    def folder(self):
        return self.project.results(LABEL) / NAME


@pytest.fixture
def session(client, project):
    return Session(client, project)


@pytest.mark.parametrize("sends_ids", [True, False])
@pytest.mark.parametrize("has_earlier_results", [True, False])
def test_a_skipped_cell_is_named_and_nothing_is_saved(session, has_earlier_results, sends_ids):
    session.sends_ids = sends_ids
    if has_earlier_results:
        assert "Saved in" in session.run()
        session.restart()
    before = read_folder(session.folder)
    said = session.run(PARAMETERS, START, FIRST, SAVE)
    assert said.startswith("Not saved: 1 cell(s)") and '"second"' in said and '"first"' not in said
    assert read_folder(session.folder) == before
    assert "Saved in" in session.run(SECOND, SAVE)


def test_a_new_run_needs_every_cell_again(session):
    session.run()
    assert "Not saved: 2 cell(s)" in session.run(START, SAVE)


@pytest.mark.parametrize("by_hand", [True, False])
@pytest.mark.parametrize("error", ["ValueError", "KeyboardInterrupt"])
@pytest.mark.parametrize("hook", ["after_start", "after_second"])
def test_a_cell_that_stopped_after_storing_its_table_does_not_count(session, hook, error, by_hand):
    session.by_hand = by_hand
    session.send(f"def {hook}(): raise {error}")
    assert "Not saved: 1 cell(s)" in session.run()
    assert not session.folder.exists()


def test_an_edited_copy_saves_and_what_it_no_longer_makes_is_kept(session):
    session.run()
    before = read_folder(session.folder)
    session.cells[FIRST].source = session.cells[FIRST].source.replace("[1]", "[7]")
    session.cells[SECOND] = new_code_cell("1 / 0  # a scratch cell, in place of the second")
    session.restart()
    assert "save the notebook first" in session.run()
    session.save_notebook()
    assert "kept in runs/cpu-quick/replaced/" in session.run(SAVE)
    assert {name: list(table["n"]) for name, table in load_results(session.folder).tables.items()} == {"first": [7]}
    assert list(map(read_folder, (session.project.runs(LABEL) / "replaced").iterdir())) == [before]


def test_an_added_cell_that_stores_something_must_run(session):
    session.cells.insert(SAVE, new_code_cell('run.add_table("mine", pd.DataFrame({"n": [3]}))'))
    session.save_notebook()
    assert '"mine"' in session.run(PARAMETERS, START, FIRST, SECOND, SAVE + 1)
    assert not session.folder.exists()


def test_under_papermill_a_shortened_copy_saves_but_never_over_more(session):
    session.by_hand = False
    shortened = PARAMETERS, START, FIRST, SAVE
    assert "Saved in" in session.run(*shortened) and "Saved in" in session.run(*shortened)
    assert "Saved in" in session.run()
    assert "Not saved: the cells that make second.csv did not run" in session.run(*shortened)
    assert set(load_results(session.folder).tables) == {"first", "second"}


def test_by_hand_the_label_is_needed_only_to_save(session):
    session.run(PARAMETERS, START, FIRST, SECOND)
    with FileLock(session.project.runs(LABEL) / "lock", blocking=False):
        assert "Not saved: another command or notebook is already running" in session.run(SAVE)
    assert not session.folder.exists()
    assert "Saved in" in session.run(SAVE)


def test_papermill_holds_the_label_from_the_start_until_it_has_saved(session):
    session.by_hand = False
    with (lock := FileLock(session.project.runs(LABEL) / "lock", blocking=False)):
        assert "already running under the label cpu-quick" in session.run(PARAMETERS, START)
    session.run(START)
    with pytest.raises(Timeout):
        lock.acquire()
    session.run(FIRST, SECOND, SAVE)
    with lock:
        assert session.folder.exists()
