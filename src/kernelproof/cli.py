"""The `kernelproof` command. Each command imports what it needs, so `doctor` works without the `lab` extra."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

_COMMANDS = {
    "run": "run the notebooks and print the verdicts",
    "sweep": "run one notebook over a grid of parameters, and gather a table and a figure",
    "figures": "redraw the figures and write the tables, from stored results",
    "report": "write one HTML page with the verdicts and figures of one or more labels",
    "tokenize": "turn text, JSON Lines and Parquet files into shards of ids",
    "lab": "open working copies of the notebooks in JupyterLab",
    "doctor": "say what this environment has, and whether the GPU can be used",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status: 0, or 1 if the work failed or the GPU is unusable, 2 for bad input, 130 on Ctrl-C."""
    options = _parser().parse_args(argv)
    try:
        return int(options.command(options))
    except KeyboardInterrupt:
        print(f"\nInterrupted. {options.after_interrupt}".rstrip(), file=sys.stderr)
        return 130
    except OSError as error:  # such as a full disk
        cause = ": ".join(str(part) for part in (error.filename, error.strerror) if part) or error
        print(f"kernelproof: stopped: {cause}. {options.after_interrupt}".rstrip(), file=sys.stderr)
        return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="kernelproof", description="Test published GPU speed-ups on this machine.")
    commands = parser.add_subparsers(required=True, metavar="{" + ",".join(_COMMANDS) + "}")
    for name, summary in _COMMANDS.items():
        module = import_module(f"kernelproof.commands.{name}")
        command = commands.add_parser(name, help=summary, description=module.__doc__)
        command.set_defaults(command=module.main, after_interrupt="")
        module.configure(command)
    return parser
