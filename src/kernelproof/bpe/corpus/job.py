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
from kernelproof.bpe.corpus.finalize import finalize
from kernelproof.bpe.corpus.folder import CommitMarker, Folder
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
_POLL_SECONDS = 0.2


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
    r"""Tokenize files of any size into shards, or resume a run that stopped.

    Each document gets the ids of `encode_ordinary`, with no template. The output does not depend on the number of
    threads or ranks.

    Parameters
    ----------
    files : path or iterable of paths
        Plain text, JSON Lines, JSON, CSV, TSV or Parquet. All but Parquet may be in gzip, zstd, bzip2 or xz.
    out : str or path
        The output folder. One that holds another job's output is refused.
    tokenizer : Tokenizer
    field : str, default "text"
        The JSON field or the column that holds the text.
    format : {"text", "jsonl", "json", "csv", "tsv", "tsv-unquoted", "parquet"}, optional
        By default each file's name and contents decide.
    encoding : str, optional
        For files without a byte-order mark. By default UTF-8.
    append_eot : bool, default False
        Whether to end each document with `tokenizer.eot_token`.
    allow_special : bool, default False
        Whether a special token in the text is one token.
    skip_broken : bool, default False
        Whether to skip broken records, and list them in `skipped.jsonl`.
    shard_bytes : int, default 256 MiB
        Roughly the bytes of text per shard.
    threads : int, optional
        By default 8 with a GPU, and 1 without.
    progress : bool, default False
        Whether to show a progress bar.
    process_group : torch.distributed.ProcessGroup, optional
        Its ranks all make the same call, and share the work. Prefer gloo: NCCL reports a dead rank only at its timeout.

    Returns
    -------
    Shards
        The finished output.

    Raises
    ------
    BrokenRecordError
        A ValueError with the `file`, `line` and `problem` of a broken record, unless `skip_broken` is set.

    Examples
    --------
    >>> from pathlib import Path
    >>> from kernelproof import Tokenizer
    >>> from kernelproof.bpe.corpus import tokenize_files
    >>> tok = Tokenizer.from_pretrained("openai-community/gpt2")
    >>> _ = Path("docs.jsonl").write_text('{"text": "Hello world"}\n{"text": "Hi"}\n')
    >>> shards = tokenize_files("docs.jsonl", "shards", tok, append_eot=True)
    >>> [ids.tolist() for ids in shards]
    [[15496, 995, 50256], [17250, 50256]]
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
                held.enter_context(folder.locked())
                done = folder.clean_up(skip_broken)
                held.callback(folder.release_if_unused)
        if (done := ranks.gather_objects(done)[0]) is not None:
            with ranks.together():
                if not folder.has_job():
                    raise ValueError(f"{folder.path} is not on a file system that all the ranks share")
            _write(Writer(folder, tokenizer, skip_broken), plan.tasks, done, ranks, threads, progress)
            with ranks.together():
                if ranks.rank == 0:
                    finalize(folder, {"name": tokenizer.name, "n_vocab": tokenizer.n_vocab})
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
    writer: Writer, tasks: Sequence[Task], done: list[list[CommitMarker]], ranks: Ranks, threads: int, progress: bool
) -> None:
    """The threads run freely. This one polls the other ranks, so that none outlives another's failure."""
    left = [task for task, markers in zip(tasks, done, strict=True) if not (markers and markers[-1].is_last)]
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
                    ended, running = wait(running, _POLL_SECONDS, FIRST_EXCEPTION)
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
