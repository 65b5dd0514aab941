"""JupyterLab on a project, with the original notebooks read-only."""

import os
import sys
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from jupyter_server.services.contents.largefilemanager import AsyncLargeFileManager
from jupyterlab.labapp import LabApp
from tornado.web import HTTPError

from kernelproof.lab.explore.working_copies import FOLDER
from kernelproof.lab.project import Project

_NO_WIDGETS = "ignore:IProgress not found"  # or tqdm would greet each notebook with a warning


class KeepsOriginals(AsyncLargeFileManager):
    """The README links to the originals, and autosave would replace their outputs unasked."""

    def is_writable(self, path: str) -> bool:
        return not self._is_original(path) and bool(super().is_writable(path))

    async def save(self, model: Any, path: str = "") -> Any:
        if self._is_original(path):
            raise HTTPError(403, f"This notebook holds the recorded outputs. Use its copy in {FOLDER}/.")
        return await super().save(model, path)

    def _is_original(self, path: str) -> bool:
        return Path(self.root_dir, path.strip("/")).resolve() in self._originals

    @cached_property
    def _originals(self) -> set[Path]:
        return {path.resolve() for path in Project.find().notebooks()}


def serve(project: Project, arguments: Sequence[str]) -> None:
    """Returns when the server is shut down. `arguments` are JupyterLab's own."""
    os.chdir(project.root)
    os.environ["KERNELPROOF_ROOT"] = str(project.root)
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    os.environ.setdefault("PYTHONWARNINGS", _NO_WIDGETS)
    ours = [f"--ServerApp.contents_manager_class={__name__}.{KeepsOriginals.__name__}"]
    if not any("default_url" in given for given in arguments):
        ours.append(f"--LabApp.default_url=/lab/tree/{FOLDER}")
    LabApp.launch_instance([*ours, *arguments])
