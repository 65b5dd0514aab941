"""JupyterLab on a project, with the original notebooks read-only."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jupyter_server.services.contents.largefilemanager import AsyncLargeFileManager
from jupyterlab.labapp import LabApp
from tornado.web import HTTPError
from traitlets.config import Config

from kernelproof.lab.project import Project
from kernelproof.lab.working_copies import FOLDER


def serve(project: Project, arguments: Sequence[str]) -> None:
    """Returns when the server is shut down. `arguments` are JupyterLab's own."""
    originals = {path.resolve() for path in project.notebooks()}

    class KeepsOriginals(AsyncLargeFileManager):
        """The README links to the originals, and autosave would replace their outputs unasked."""

        def is_original(self, path: str) -> bool:
            return Path(self.root_dir, path.strip("/")).resolve() in originals

        def is_writable(self, path: str) -> bool:
            return not self.is_original(path) and bool(super().is_writable(path))

        async def save(self, model: Any, path: str = "") -> Any:
            if self.is_original(path):
                raise HTTPError(403, f"This notebook holds the recorded outputs. Use its copy in {FOLDER}/.")
            return await super().save(model, path)

    os.environ["KERNELPROOF_ROOT"] = str(project.root)
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    settings = {
        "ServerApp": {"root_dir": str(project.root), "contents_manager_class": KeepsOriginals},
        "LabApp": {"default_url": f"/lab/tree/{FOLDER}"},
    }
    LabApp.launch_instance(list(arguments), config=Config(settings))
