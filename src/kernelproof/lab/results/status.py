"""How each notebook's latest run ended, stored in runs/LABEL/. It serves --resume, and exposes stale results."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from kernelproof._utils.io import atomic_write
from kernelproof.lab.project import Project
from kernelproof.lab.results.store import Results

INTERRUPTED = "it was interrupted"  # the error on record while a notebook runs


@dataclass(frozen=True)
class RunStatus:
    fingerprint: str  # of the code, parameters and machine
    error: str | None
    left_on_disk: str | None  # when the results that were there afterwards had been created
    revisions: dict[str, str] = field(default_factory=dict)  # of the hub's models, which the run itself may fetch

    def applies_to(self, results: Results | None) -> bool:
        """False once something else, such as a run in JupyterLab, has replaced the results."""
        return self.left_on_disk == created(results)


def created(results: Results | None) -> str | None:
    return results.manifest["created"] if results else None


def status_file(project: Project, label: str, notebook: str) -> Path:
    return project.runs(label) / f"{notebook}.json"


def load_status(project: Project, label: str, notebook: str) -> RunStatus | None:
    try:
        return RunStatus(**json.loads(status_file(project, label, notebook).read_bytes()))
    except (FileNotFoundError, TypeError, ValueError):  # without it the notebook just runs again
        return None


def save_status(project: Project, label: str, notebook: str, status: RunStatus) -> None:
    with atomic_write(status_file(project, label, notebook)) as file:
        file.write(json.dumps(asdict(status), indent=2).encode())
