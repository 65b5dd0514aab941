"""Run one notebook over a grid of parameters, one process a point, and gather one table and one figure."""

import argparse
from pathlib import Path

from kernelproof.commands import refuse, refuse_without_lab


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(after_interrupt="Finished points are saved; --resume goes on from there.")
    parser.add_argument(
        "notebook",
        metavar="NOTEBOOK|FILE.yaml",
        help="a notebook's name or a part of it, or a file that describes the sweep",
    )
    parser.add_argument(
        "--grid",
        action="extend",
        default=[],
        nargs="+",
        metavar="NAME=A,B,C",
        help="a parameter and its values; repeatable. Lists go in brackets: 'shape=[1000,8,16],[2000,8,16]'",
    )
    parser.add_argument(
        "-p",
        action="append",
        default=[],
        nargs=2,
        dest="given",
        metavar=("NAME", "VALUE"),
        help="set a parameter at every point; repeatable",
    )
    parser.add_argument(
        "--profile",
        choices=["quick", "lean", "full"],
        help="default: full on a fast GPU, lean on a slow one, else quick",
    )
    parser.add_argument("--label", help="where results go; default: the machine and profile, such as h100-full")
    parser.add_argument("--name", help="of the sweep's folder; default: the notebook and the grid's parameters")
    parser.add_argument("--table", help="which of the notebook's tables to gather, or findings; default: its timings")
    parser.add_argument("--resume", action="store_true", help="skip the points whose results are still current")


def main(options: argparse.Namespace) -> int:
    from kernelproof.gpu.device import GpuUnusableError

    try:
        from kernelproof.lab.project import Project
        from kernelproof.lab.results.saving import LabelBusyError
        from kernelproof.lab.sweep.execution import run_sweep
        from kernelproof.lab.sweep.plan import Sweep
        from kernelproof.lab.sweep.request import Request, read_request
    except ModuleNotFoundError as error:
        return refuse_without_lab(error)
    try:
        project = Project.find()
        in_a_file = options.notebook.lower().endswith((".yaml", ".yml"))
        file = project.sweep_file(Path(options.notebook)) if in_a_file else None
        request = read_request(file) if file else Request(notebook=options.notebook)
        settings = {key: getattr(options, key) for key in ("profile", "label", "name", "table")}
        sweep = Sweep(project, request.with_options(options.grid, options.given, **settings))
    except (GpuUnusableError, OSError, TypeError, ValueError) as error:
        return refuse(str(error))
    try:
        return run_sweep(sweep, resume=options.resume)
    except LabelBusyError as error:
        return refuse(str(error))
