"""`kernelproof tokenize`, alone or under torchrun."""

import argparse
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

import torch
import torch.distributed as dist

from kernelproof._utils.arrays import Device
from kernelproof.bpe.corpus import BrokenRecordError, Shards, shards, tokenize_files
from kernelproof.bpe.tokenizer import Tokenizer
from kernelproof.gpu.device import GpuUnusableError
from kernelproof.gpu.ranks import Group, RankError
from kernelproof.readers.formats import DEFAULT_FIELD
from kernelproof.readers.sources import inspect_all

_RESUME = "Finished shards are kept, and the same command goes on from there."


class _Terminated(BaseException):
    pass


def run(options: argparse.Namespace) -> int:
    """Exit status: 0; 1 if the disk, the memory or another rank failed; 2 for bad input; 130 or 143 after a signal."""
    try:
        with _stopping_on_sigterm(), _launched_group() as group:
            if options.field == DEFAULT_FIELD:  # `tokenize_files` cannot tell that this one was given
                inspect_all(options.files, options.format, options.encoding, options.field)
            result = tokenize_files(
                options.files,
                options.out,
                _load(options.tokenizer, _own_device(options.device)),
                field=DEFAULT_FIELD if options.field is None else options.field,
                format=options.format,
                encoding=options.encoding,
                append_eot=options.append_eot,
                allow_special=options.allow_special,
                skip_broken=options.skip_broken,
                shard_bytes=options.shard_bytes,
                threads=options.threads,
                progress=not options.quiet,
                process_group=group,
            )
            if group is None or group.rank() == 0:
                _summarize(result, options.quiet)
    except BrokenRecordError as error:
        return _fail(2, f"{error}. --skip-broken goes on from there; if you mend the file, it alone is read again.")
    except (GpuUnusableError, ImportError, TypeError, ValueError) as error:
        return _fail(2, str(error))
    except OSError as error:
        return _fail(1, f"cannot write to {options.out}: {error.strerror or error}. {_RESUME}")
    except MemoryError:
        return _fail(1, f"out of memory: try fewer --threads, or a GPU for very long unbroken text. {_RESUME}")
    except RankError as error:
        return _fail(1, f"{error}. {_RESUME}")
    except KeyboardInterrupt:
        return _fail(130, f"interrupted. {_RESUME}")
    except _Terminated:
        why = ", as torchrun does when another rank has ended" if dist.is_torchelastic_launched() else ""
        return _fail(143, f"told to stop by SIGTERM{why}. {_RESUME}")
    return 0


def _load(name: str, device: Device) -> Tokenizer:
    import tiktoken

    try:
        if name in tiktoken.list_encoding_names() and not Path(name).exists():
            return Tokenizer.from_tiktoken(name, device)
        return Tokenizer.from_pretrained(name, device)
    except OSError as error:
        raise ValueError(f"the tokenizer {name} cannot be fetched: {error}") from error


def _own_device(given: str | None) -> Device:
    """Ranks take the machine's GPUs in turn."""
    if given in (None, "cuda") and "LOCAL_RANK" in os.environ and torch.cuda.is_available():
        return int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()
    return given


@contextmanager
def _launched_group() -> Iterator[Group]:
    """Over gloo on any hardware: the ranks exchange only small messages, and it notices a dead one at once."""
    if not dist.is_torchelastic_launched():
        yield None
        return
    dist.init_process_group("gloo")
    try:
        yield dist.group.WORLD
    finally:
        dist.destroy_process_group()


@contextmanager
def _stopping_on_sigterm() -> Iterator[None]:
    def stop(*_: object) -> NoReturn:
        raise _Terminated

    before = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _summarize(result: Shards, quiet: bool) -> None:
    if not quiet:
        counts = (
            f"documents {len(result):,}, tokens {result.n_tokens:,} as {result.dtype}, shards {len(result.files):,}"
        )
        print(f"{result.folder}: {counts}")
    if skipped := result.manifest["skipped"]:
        print(f"kernelproof: broken records: {skipped:,}, listed in {result.folder / shards.SKIPPED}", file=sys.stderr)


def _fail(status: int, message: str) -> int:
    print(f"kernelproof: {message}", file=sys.stderr)
    return status
