"""Run one notebook through papermill, and copy its outputs back for the recorded run."""

import logging
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import nbformat
import papermill
from nbclient.exceptions import DeadKernelError
from nbformat import NotebookNode

from kernelproof._utils.io import atomic_write
from kernelproof.lab.parameters import Parameter, declared
from kernelproof.lab.project import Project
from kernelproof.lab.results.saving import SaveError
from kernelproof.lab.runner.kernel import kernel_manager

KERNEL_DIED = "the kernel died; it crashed, or was killed for lack of memory"


class Notebook(NamedTuple):
    path: Path
    sources: list[str]
    code_cells: int  # that will run, with the one that papermill adds
    parameters: dict[str, Parameter]

    @property
    def defaults(self) -> dict[str, Any]:
        return {name: parameter.default for name, parameter in self.parameters.items()}


class _Log(logging.StreamHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """Prints no traceback: a full disk is raised when the file is closed."""


def read(path: Path) -> NotebookNode:
    try:
        return nbformat.reads(path.read_text(encoding="utf-8-sig"), as_version=4)
    except (ValueError, nbformat.ValidationError) as error:
        raise ValueError(f"{path.name} is not a valid notebook: {error}") from None


def load(path: Path) -> Notebook:
    cells = read(path).cells
    code_cells = 1 + sum(cell.cell_type == "code" and bool(cell.source.strip()) for cell in cells)
    try:
        return Notebook(path, [cell.source for cell in cells], code_cells, declared(cells))
    except (SyntaxError, ValueError) as error:
        raise ValueError(f"{path.name}: {error}") from None


def execute(
    project: Project, source: Path, executed: Path, parameters: dict[str, Any], on_cell: Callable[[], None]
) -> str | None:
    """Run `source` into `executed`, with a log beside it. Returns why it failed, or None. A full disk raises.

    The kernel and its children have ended when this returns or raises.
    """
    with executed.with_suffix(".log").open("w", encoding="utf-8") as log, kernel_manager(project.root, log) as kernel:
        logger, handler = logging.getLogger("papermill"), _Log(log)
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
        try:
            papermill.execute_notebook(
                *(str(path).replace("{", "{{").replace("}", "}}") for path in (source, executed)),  # it formats paths
                parameters=parameters,
                kernel_name="python3",
                language="python",
                km=kernel,
                on_cell_complete=lambda **_: on_cell(),
                progress_bar=False,
                log_output=True,
                request_save_on_cell_execute=False,
            )
        except papermill.PapermillExecutionError as error:
            logger.error("%s", error)
            if error.ename == SaveError.__name__:
                raise SaveError(error.evalue) from None
            return f"{error.ename}: {error.evalue}"
        except DeadKernelError:
            return KERNEL_DIED
        except RuntimeError as error:  # the kernel never came up
            return str(error)
        finally:
            logger.removeHandler(handler)
    return None


def copy_outputs(executed: Path, source: Path, private_paths: Iterable[Path]) -> str | None:
    """Give `source` the outputs of its run, while its parameters stay the defaults. Returns why not, or None."""
    try:
        notebook = read(source)
    except ValueError as error:
        return str(error)
    cells = [cell for cell in read(executed).cells if "injected-parameters" not in cell.metadata.get("tags", ())]
    if [cell.source for cell in cells] != [cell.source for cell in notebook.cells]:
        return f"{source.name} was edited while it ran, so its outputs were not copied back"
    folders = sorted({str(path) for path in private_paths if path != path.parent}, key=len, reverse=True)
    code = [(cell, ran) for cell, ran in zip(notebook.cells, cells, strict=True) if cell.cell_type == "code"]
    for count, (cell, ran) in enumerate(code, start=1):
        cell.execution_count = count
        cell.outputs = [_tidy(output, count, folders) for output in ran.outputs if not _is_noise(output)]
    with atomic_write(source) as file:
        file.write(f"{nbformat.writes(notebook)}\n".encode())
    return None


def _is_noise(output: NotebookNode) -> bool:
    """Warnings and progress bars."""
    return output.get("name") == "stderr" or "application/vnd.jupyter.widget-view+json" in output.get("data", {})


def _tidy(output: NotebookNode, count: int, folders: list[str]) -> NotebookNode:
    if "execution_count" in output:
        output.execution_count = count
    texts = output.get("data", output)
    for key in [key for key in texts if key.startswith("text")]:
        for folder in folders:
            texts[key] = texts[key].replace(folder + os.sep, "")
    return output
