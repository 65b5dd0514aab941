"""Runs the tasks on threads and ranks."""

import os
import sys
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait
from contextlib import ExitStack

from tqdm import tqdm

from kernelproof._utils.io import absolute
from kernelproof._utils.validation import check_flag, check_integer
from kernelproof.bpe.corpus.finalize import finish
from kernelproof.bpe.corpus.folder import Folder, Receipt
from kernelproof.bpe.corpus.plan import Plan, Settings, Task
from kernelproof.bpe.corpus.shards import Shards
from kernelproof.bpe.corpus.writer import Writer
from kernelproof.bpe.decoding import UnknownTokenError
from kernelproof.bpe.tokenizer import Tokenizer
from kernelproof.gpu.ranks import Group, Ranks
from kernelproof.readers import sources
from kernelproof.readers.formats import DEFAULT_FIELD

SHARD_BYTES = 256 << 20
LEAST_SHARD_BYTES = 256
GPU_THREADS = 8  # reading and writing take far longer than the kernels, and release the GIL
_CHECK_IN_SECONDS = 0.2


def tokenize_files(
    files: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    out: str | os.PathLike[str],
    tokenizer: Tokenizer,
    *,
    field: str = DEFAULT_FIELD,
    format: str | None = None,
    encoding: str | None = None,
    append_eot: bool = False,
    allow_special: bool = False,
    skip_broken: bool = False,
    shard_bytes: int = SHARD_BYTES,
    threads: int | None = None,
    progress: bool = False,
    process_group: Group = None,
) -> Shards:
    """Writes the ids of `files` to the folder `out`, or goes on with a run that stopped there.

    With a `process_group`, each of its ranks makes the same call, and they share the work. Prefer a gloo group:
    NCCL reports a dead rank only at its timeout.
    """
    ranks = Ranks(process_group)
    with ranks.together():
        if not isinstance(tokenizer, Tokenizer):
            raise TypeError(f"tokenizer must be a kernelproof.Tokenizer, not {type(tokenizer).__name__}")
        check_flag("skip_broken", skip_broken)
        check_flag("progress", progress)
        threads = (GPU_THREADS if tokenizer.device.type == "cuda" else 1) if threads is None else threads
        check_integer("threads", threads, 1)
        settings = _settings(tokenizer, field, append_eot, allow_special, shard_bytes)
        plan = Plan(_inspected(files, format, encoding, field), settings, tokenizer.vocabulary, skip_broken)
        folder = Folder(absolute(out), plan)
    if len(set(ranks.gather_objects((plan.fingerprint, bool(skip_broken), folder.path)))) > 1:
        raise ValueError("the ranks differ in their files, output folder or settings, and must share all three")

    with ExitStack() as held:
        done = None
        with ranks.together():
            if ranks.rank == 0 and not folder.is_finished(skip_broken):
                held.enter_context(folder.claimed())
                done = folder.sweep(skip_broken)
                held.callback(folder.release_if_unused)
        if (done := ranks.gather_objects(done)[0]) is not None:
            with ranks.together():
                if not folder.is_claimed():
                    raise ValueError(f"{folder.path} is not on a file system that all the ranks share")
            _write(Writer(folder, tokenizer, skip_broken), plan.tasks, done, ranks, threads, progress)
            with ranks.together():
                if ranks.rank == 0:
                    finish(folder, {"name": tokenizer.name, "n_vocab": tokenizer.n_vocab})
    return Shards(folder.path)


def _settings(tokenizer: Tokenizer, field: str, append_eot: bool, allow_special: bool, shard_bytes: int) -> Settings:
    if not isinstance(field, str):
        raise TypeError(f"field must be a str, not {field!r}")
    check_flag("append_eot", append_eot)
    check_flag("allow_special", allow_special)
    check_integer("shard_bytes", shard_bytes, LEAST_SHARD_BYTES)
    try:
        end_token = tokenizer.eot_token if append_eot else None
    except UnknownTokenError:
        raise ValueError("no end token can be appended: the tokenizer has no <|endoftext|> or eos_token") from None
    dtype = "<u2" if tokenizer.max_token_value < 1 << 16 else "<u4"
    return Settings(tokenizer.vocabulary.digest.hex(), dtype, field, bool(allow_special), end_token, int(shard_bytes))


def _inspected(
    files: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    format: str | None,
    encoding: str | None,
    field: str,
) -> list[sources.Source]:
    names = [files] if isinstance(files, str | os.PathLike) else list(files)
    if not names:
        raise ValueError("files is empty")
    return sources.inspect_all(names, format, encoding, None if field == DEFAULT_FIELD else field)


def _write(
    writer: Writer, tasks: Sequence[Task], done: list[list[Receipt]], ranks: Ranks, threads: int, progress: bool
) -> None:
    """The threads run freely. This one checks in with the other ranks, so that none outlives another's failure."""
    left = [task for task, receipts in zip(tasks, done, strict=True) if not (receipts and receipts[-1].is_last)]
    total = sum(task.size for task in tasks)
    before = total - sum(task.size for task in left)
    read = dict.fromkeys((task.number for task in _share(left, ranks)), 0)
    stopped = threading.Event()

    def run(task: Task) -> None:
        def on_block(size: int) -> None:
            if stopped.is_set():
                raise CancelledError
            read[task.number] = size

        writer.write(task, done[task.number], on_block)

    pool = ThreadPoolExecutor(threads)
    try:
        with _progress_bar(total, before, progress and ranks.rank == 0) as bar:
            futures = [pool.submit(run, tasks[number]) for number in read]
            order, running, busy = {future: at for at, future in enumerate(futures)}, set(futures), True
            while busy:
                with ranks.together():
                    ended, running = wait(running, _CHECK_IN_SECONDS, FIRST_EXCEPTION)
                    for future in sorted(ended, key=order.__getitem__):
                        future.result()
                states = ranks.gather_objects((sum(read.values()), bool(running)))
                busy = any(is_busy for _, is_busy in states)
                bar.update((before + sum(size for size, _ in states) if busy else total) - bar.n)
    finally:
        stopped.set()
        pool.shutdown(cancel_futures=True)


def _share(tasks: list[Task], ranks: Ranks) -> list[Task]:
    """Each task goes to the rank with the least so far."""
    loads, mine = [0] * ranks.size, []
    for task in tasks:
        rank = loads.index(min(loads))
        loads[rank] += task.size + 1
        if rank == ranks.rank:
            mine.append(task)
    return mine


def _progress_bar(total: int, done: int, wanted: bool) -> tqdm:
    if not wanted:
        return tqdm(total=total, initial=done, disable=True)
    from tqdm import auto  # in a notebook without widgets, this import warns

    seconds = 0.1 if sys.stderr.isatty() or "ipykernel" in sys.modules else 10  # a log keeps every update
    options = {"unit": "B", "unit_scale": True, "mininterval": seconds}
    return auto.tqdm(desc="tokenize", total=total, initial=done, **options)
