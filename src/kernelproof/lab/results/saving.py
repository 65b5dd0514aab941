"""Writing under a label: one writer at a time, and a backup of results that a new run does not repeat."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from kernelproof.lab.project import SCORECARD, Project
from kernelproof.lab.results.store import (
    Results,
    interrupted_writes,
    load_results,
    read_folder,
    recover,
    replace_folder,
)

_LOCKED = "KERNELPROOF_LOCKED_LABEL"  # tells the kernels that a command starts that it holds the lock for them
# The manifest's fields that a repeat shares.
_SETTING = ("profile", "seed", "parameters", "inputs_sha256", "data", "gpu", "cpu", "missing_peers")

_acquired: dict[Path, ExitStack] = {}


class LabelBusyError(RuntimeError):
    """Another process is writing under the label."""


class SaveError(OSError):
    """The disk did not take the results."""


@contextmanager
def lock_label(project: Project, label: str, *, inheritable: bool = False) -> Iterator[None]:
    """A killed writer leaves no lock. An `inheritable` one also covers the notebooks that start meanwhile."""
    project.runs(label).mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(project.runs(label) / "lock", timeout=0, thread_local=False))
        except Timeout:
            raise LabelBusyError(
                f"another command or notebook is already running under the label {label}; "
                "wait for it to end, or choose another label"
            ) from None
        if inheritable:
            os.environ[_LOCKED] = str(project.runs(label))
            stack.callback(os.environ.pop, _LOCKED, None)
        homes = project.results(label), project.figures(label)
        for name in {name for home in homes for name in interrupted_writes(home)}:
            recover(*(home / name for home in homes))
        yield


def inherits_lock(project: Project, label: str) -> bool:
    return os.environ.get(_LOCKED) == str(project.runs(label))


def acquire_lock(project: Project, label: str) -> None:
    """For a notebook: lock the label until `release_lock` or the process's end, unless it has the lock already."""
    if project.runs(label) not in _acquired and not inherits_lock(project, label):
        stack = ExitStack()
        stack.enter_context(lock_label(project, label))
        _acquired[project.runs(label)] = stack


def release_lock(project: Project, label: str) -> None:
    _acquired.pop(project.runs(label), ExitStack()).close()


def save(project: Project, label: str, name: str, results: Results, figures: Mapping[str, bytes]) -> Path | None:
    """Call with the label locked. Returns the backup of the earlier results, unless the new ones repeat them."""
    folder, pictures = project.results(label) / name, project.figures(label) / name
    try:
        recover(folder, pictures)
        earlier, drawn, before, backup = read_folder(folder), read_folder(pictures), try_load(folder), None
        repeats = before and _repeats(results, before) and drawn.keys() <= figures.keys()
        if earlier and not repeats and name != SCORECARD:  # which only sums up the others
            backup = backup_folder(project, label, name, results)
            replace_folder(backup, earlier | drawn)
        replace_folder(folder, results.to_files(), (pictures, figures))
    except OSError as error:
        raise SaveError(f"{label}/{name} could not be saved: {error.strerror or error}") from None
    return backup


def backup_folder(project: Project, label: str, name: str, replacement: Results) -> Path:
    when = re.sub(r"[^\dT]", "", replacement.manifest["created"].partition("+")[0])
    return project.runs(label) / "replaced" / f"{name}-{when}"


def backup_note(backup: Path) -> str:
    return f"The earlier results differ, and are kept in {os.path.relpath(backup)}"


def try_load(folder: Path) -> Results | None:
    try:
        return load_results(folder)
    except ValueError:
        return None


def _repeats(new: Results, earlier: Results) -> bool:
    same = all(new.manifest.get(field) == earlier.manifest.get(field) for field in _SETTING)
    return same and new.fallbacks == earlier.fallbacks and earlier.tables.keys() <= new.tables.keys()
