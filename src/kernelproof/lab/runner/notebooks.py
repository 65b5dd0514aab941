"""Run one notebook through papermill, and copy its outputs back for the recorded run."""

import logging
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import nbformat
import papermill
from nbclient.exceptions import DeadKernelError
from nbformat import NotebookNode

from kernelproof._utils.io import atomic_write
from kernelproof.lab.project import Project
from kernelproof.lab.results.saving import SaveError
from kernelproof.lab.runner.kernel import start_kernel

KERNEL_DIED = "the kernel died; it crashed, or was killed for lack of memory"


class _Log(logging.StreamHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """Prints no traceback: a full disk is raised when the file is closed."""


def read(path: Path) -> NotebookNode:
    try:
        return nbformat.reads(path.read_text(encoding="utf-8-sig"), as_version=4)
    except (ValueError, nbformat.ValidationError) as error:
        raise ValueError(f"{path.name} is not a valid notebook: {error}") from None


def sources(notebook: NotebookNode) -> list[str]:
    return [cell.source for cell in notebook.cells]


def execute(
    project: Project, source: Path, executed: Path, parameters: dict[str, Any], on_cell: Callable[[], None]
) -> str | None:
    """Run `source` into `executed`, with a log beside it. Returns why it failed, or None. A full disk raises.

    The kernel and its children have ended when this returns or raises.
    """
    with executed.with_suffix(".log").open("w", encoding="utf-8") as log, start_kernel(project.root, log) as kernel:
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


def copy_outputs(executed: Path, source: Path, private_paths: Iterable[Path]) -> None:
    """Give `source` the outputs of its run, and nothing else: its parameters stay the harmless defaults."""
    notebook = read(source)
    cells = [cell for cell in read(executed).cells if "injected-parameters" not in cell.metadata.get("tags", ())]
    if [cell.source for cell in cells] != sources(notebook):
        raise ValueError(f"{source.name} was edited while it ran, so its outputs were not copied back")
    folders = sorted({str(path) for path in private_paths if path != path.parent}, key=len, reverse=True)
    code = [(cell, ran) for cell, ran in zip(notebook.cells, cells, strict=True) if cell.cell_type == "code"]
    for count, (cell, ran) in enumerate(code, start=1):
        cell.execution_count = count
        cell.outputs = [_tidy(output, count, folders) for output in ran.outputs if not _is_noise(output)]
    with atomic_write(source) as file:
        file.write(f"{nbformat.writes(notebook)}\n".encode())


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
