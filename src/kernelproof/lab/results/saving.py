"""Writing under a label: one writer at a time, and nothing replaced that a new run does not stand in for."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from kernelproof.lab.project import SCORECARD, Project
from kernelproof.lab.results.store import Results, load_results, read_folder, recover, replace_folder, unsettled

_HELD = "KERNELPROOF_HELD_LABEL"  # how a command tells the kernels that it starts that they write for it
# The manifest's fields that a repeat shares.
_SETTING = ("profile", "seed", "parameters", "inputs_sha256", "data", "gpu", "cpu", "missing_peers")

_taken: dict[Path, ExitStack] = {}


class LabelBusyError(RuntimeError):
    """Another process is writing under the label."""


class SaveError(OSError):
    """The disk did not take the results."""


@contextmanager
def hold_label(project: Project, label: str) -> Iterator[None]:
    """The system releases the lock when its process ends, so a writer that is killed leaves none."""
    project.runs(label).mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(project.runs(label) / "lock", timeout=0, thread_local=False))
        except Timeout:
            raise LabelBusyError(
                f"another command or notebook is already running under the label {label}; "
                "wait for it to end, or choose another label"
            ) from None
        homes = _homes(project, label)
        for name in {name for home in homes for name in unsettled(home)}:
            recover(*(home / name for home in homes))
        yield


@contextmanager
def lend_label(project: Project, label: str) -> Iterator[None]:
    """`hold_label`, also for the notebooks that are started meanwhile."""
    with hold_label(project, label):
        os.environ[_HELD] = str(project.runs(label))
        try:
            yield
        finally:
            os.environ.pop(_HELD, None)


def is_lent(project: Project, label: str) -> bool:
    """Whether the command that started this process holds the label for it."""
    return os.environ.get(_HELD) == str(project.runs(label))


def take_label(project: Project, label: str) -> None:
    """For a notebook: hold the label until `release_label` or the process's end, unless it is lent or taken already."""
    if project.runs(label) not in _taken and not is_lent(project, label):
        stack = ExitStack()
        stack.enter_context(hold_label(project, label))
        _taken[project.runs(label)] = stack


def release_label(project: Project, label: str) -> None:
    _taken.pop(project.runs(label), ExitStack()).close()


def save(project: Project, label: str, name: str, results: Results, figures: Mapping[str, bytes]) -> Path | None:
    """For the label's holder. Returns where the earlier results were put, unless the new ones are a repeat of them."""
    folder, pictures = (home / name for home in _homes(project, label))
    try:
        recover(folder, pictures)
        earlier, drawn, before, kept = read_folder(folder), read_folder(pictures), readable(folder), None
        repeats = before and _repeats(results, before) and drawn.keys() <= figures.keys()
        if earlier and not repeats and name != SCORECARD:  # which only sums up the others
            kept = set_aside_in(project, label, name, results)
            replace_folder(kept, earlier | drawn)
        replace_folder(folder, results.to_files(), (pictures, figures))
    except OSError as error:
        raise SaveError(f"{label}/{name} could not be saved: {error.strerror or error}") from None
    return kept


def set_aside_in(project: Project, label: str, name: str, replacement: Results) -> Path:
    when = re.sub(r"[^\dT]", "", replacement.manifest["created"].partition("+")[0])
    return project.runs(label) / "replaced" / f"{name}-{when}"


def kept_note(kept: Path) -> str:
    return f"The earlier results differ, and are kept in {os.path.relpath(kept)}"


def readable(folder: Path) -> Results | None:
    try:
        return load_results(folder)
    except ValueError:
        return None


def _homes(project: Project, label: str) -> tuple[Path, Path]:
    return project.results(label), project.figures(label)


def _repeats(new: Results, earlier: Results) -> bool:
    same = all(new.manifest.get(field) == earlier.manifest.get(field) for field in _SETTING)
    return same and new.fallbacks == earlier.fallbacks and earlier.tables.keys() <= new.tables.keys()
