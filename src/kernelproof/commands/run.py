"""Run the notebooks and print the verdicts."""

import argparse

from kernelproof.commands import refuse, refuse_without_lab


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(after_interrupt="Finished notebooks are saved; --resume goes on from there.")
    parser.add_argument(
        "--profile",
        choices=["quick", "lean", "full"],
        help="default: full on a fast GPU, lean on a slow one, else quick",
    )
    parser.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="PATTERN",
        help="run the notebooks whose names contain PATTERN, and the scorecard; repeatable, and * is a wildcard",
    )
    parser.add_argument("--label", help="where results go; default: the machine and profile, such as h100-full")
    parser.add_argument(
        "-p",
        action="append",
        default=[],
        nargs=2,
        dest="given",
        metavar=("NAME", "VALUE"),
        help="set a parameter in every notebook that has it; repeatable",
    )
    parser.add_argument("--resume", action="store_true", help="skip the notebooks whose results are still current")


def main(options: argparse.Namespace) -> int:
    from kernelproof.gpu.device import GpuUnusableError

    try:
        from kernelproof.lab.project import Project
        from kernelproof.lab.results.saving import LabelBusyError
        from kernelproof.lab.runner.plan import make_plan
        from kernelproof.lab.runner.terminal import run_all
    except ModuleNotFoundError as error:
        return refuse_without_lab(error)
    try:
        plan = make_plan(
            Project.find(), profile=options.profile, label=options.label, only=options.only, given=options.given
        )
    except (GpuUnusableError, OSError, TypeError, ValueError) as error:
        return refuse(str(error))
    try:
        return run_all(plan, resume=options.resume)
    except LabelBusyError as error:
        return refuse(str(error))
