"""The `kernelproof` command. Each command imports what it needs, so `doctor` works without the `lab` extra."""

import argparse
import platform
import sys
from collections.abc import Sequence
from importlib import metadata

_PACKAGES = {
    "libraries": ("torch", "numpy", "tiktoken", "huggingface_hub"),
    "GPU": ("triton", "cupy-cuda12x", "cupy-cuda13x"),
    "notebooks": ("papermill", "ipykernel", "jupyterlab", "pandas", "seaborn", "transformers", "scikit-learn"),
    "peers": (
        *("gigatoken", "fastokens"),
        *("flash-kmeans", "flashlib", "fast-pytorch-kmeans", "fastkmeans", "faiss-cpu", "faiss-gpu"),
        *("fbgemm-gpu", "fbgemm-gpu-cpu"),
    ),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status: 0, or 1 if the work failed or the GPU is unusable, 2 for bad input, 130 on Ctrl-C."""
    options = _parser().parse_args(argv)
    try:
        return int(options.command(options))
    except KeyboardInterrupt:
        saved = " Finished notebooks are saved; --resume goes on from there." if options.command is _run else ""
        print(f"\nInterrupted.{saved}", file=sys.stderr)
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="kernelproof", description="Test published GPU speed-ups on this machine.")
    commands = parser.add_subparsers(required=True, metavar="{run,tokenize,doctor}")

    run = commands.add_parser("run", help="run the notebooks and print the verdicts")
    run.set_defaults(command=_run)
    run.add_argument("--profile", choices=["quick", "full"], help="default: full with a GPU, quick without")
    run.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="PATTERN",
        help="run the notebooks whose names contain PATTERN, and the scorecard; repeatable, and * is a wildcard",
    )
    run.add_argument("--label", help="where results go; default: the machine and profile, such as h100-full")
    run.add_argument(
        "-p",
        action="append",
        default=[],
        nargs=2,
        dest="given",
        metavar=("NAME", "VALUE"),
        help="set a parameter in every notebook that has it; repeatable",
    )
    run.add_argument("--resume", action="store_true", help="skip the notebooks whose results are still current")

    _add_tokenize(commands.add_parser("tokenize", help="turn text, JSON Lines and Parquet files into shards of ids"))

    doctor = commands.add_parser("doctor", help="say what this environment has, and whether the GPU can be used")
    doctor.set_defaults(command=_doctor)
    return parser


def _add_tokenize(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(command=_tokenize)
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help="plain text, JSON Lines or Parquet; the first two may be compressed")
    add("--out", required=True, metavar="DIR", help="where the shards go; a run that stopped there is resumed")
    add(
        "--tokenizer",
        default="openai-community/gpt2",
        metavar="NAME",
        help="a hub name, a folder, a tokenizer.json or one of tiktoken's encodings; default: %(default)s",
    )
    add("--field", default="text", help="the JSON field or Parquet column with the text; default: %(default)s")
    add("--format", choices=["text", "jsonl", "parquet"], help="default: by each file's name")
    add("--encoding", help="of files without a byte-order mark, such as cp1252; default: UTF-8")
    add("--append-eot", action="store_true", help="end each document with the end-of-text token")
    add("--allow-special", action="store_true", help="read special tokens in the text as tokens, and not as text")
    add("--skip-broken", action="store_true", help="list broken records in skipped.jsonl and go on")
    add("--shard-bytes", type=int, default=256 << 20, metavar="N", help="text to a shard, roughly; default: 256 MiB")
    add("--threads", type=int, metavar="N", help="that read and write; default: 8 with a GPU, else 1")
    add("--device", help="cpu or cuda:N; default: the GPU if there is one, and under torchrun the rank's own")
    add("--quiet", action="store_true", help="show no progress or summary")


def _tokenize(options: argparse.Namespace) -> int:
    from kernelproof.bpe.corpus import command

    return command.run(options)


def _run(options: argparse.Namespace) -> int:
    from kernelproof.gpu.device import GpuUnusableError

    try:
        from kernelproof.lab.project import Project
        from kernelproof.lab.runner import make_plan
        from kernelproof.lab.terminal import run_all
    except ModuleNotFoundError as error:
        return _refuse(f'the notebooks need {error.name}. Run `pip install ".[lab]"` in the checkout.')
    try:
        plan = make_plan(
            Project.find(), profile=options.profile, label=options.label, only=options.only, given=options.given
        )
    except (GpuUnusableError, OSError, TypeError, ValueError) as error:
        return _refuse(str(error))
    return run_all(plan, resume=options.resume)


def _doctor(_: argparse.Namespace) -> int:
    from kernelproof.gpu.device import GpuUnusableError, gpu_facts, resolve_device

    print(f"{'python':<11}{platform.python_version()} at {sys.executable}")
    for group, packages in _PACKAGES.items():
        print(f"{group:<11}{', '.join(map(_installed, packages))}")
    try:
        gpu = gpu_facts(resolve_device())
    except GpuUnusableError as error:
        print(f"{'device':<11}UNUSABLE. {error}")
        return 1
    if gpu is None:
        print(f"{'device':<11}the CPU. No GPU is visible, so the claims that need one will be 'not tested'.")
    else:
        print(f"{'device':<11}{gpu['name']}, compute capability {gpu['capability']}, ready")
        print(f"{'driver':<11}{gpu['driver']}, up to CUDA {gpu['driver_cuda']}; torch uses CUDA {gpu['torch_cuda']}")
    return 0


def _installed(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"no {package}"


def _refuse(message: str) -> int:
    print(f"kernelproof: {message}", file=sys.stderr)
    return 2
