"""Runs a function in real processes that form a process group."""

import multiprocessing
import os
import pickle
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import cloudpickle
import torch
import torch.distributed as dist

# Forks of one process that has imported torch start in a fraction of the time.
_CONTEXT = multiprocessing.get_context("forkserver")
_LATE = [] if torch.cuda.is_available() else ["torch._dynamo"]  # its import might start CUDA before the fork
_CONTEXT.set_forkserver_preload(["torch", "torch.distributed.checkpoint", "pytest", "sklearn.base", *_LATE])


class Died:
    def __init__(self, exit_code):
        self.exit_code = exit_code

    def __repr__(self):
        return f"Died({self.exit_code})"


def outcomes(size, work, *arguments, backend="gloo", seconds=120):
    """For each rank, what `work(group, *arguments)` returned or raised, or `Died`. A rank that hangs fails the test.

    `work` is a nested function, or one of a module in tests/support: the ranks cannot import a test module.
    """
    with tempfile.TemporaryDirectory() as scratch:
        job = cloudpickle.dumps((work, arguments)), dict(os.environ)
        ranks = [_CONTEXT.Process(target=_rank, args=(rank, size, backend, scratch, *job)) for rank in range(size)]
        deadline = time.monotonic() + seconds
        try:
            for process in ranks:
                process.start()
            for rank, process in enumerate(ranks):
                process.join(max(deadline - time.monotonic(), 0))
                assert not process.is_alive(), f"rank {rank} hangs"
        finally:
            for process in filter(_CONTEXT.Process.is_alive, ranks):
                process.kill()
        files = [Path(scratch, str(rank)) for rank in range(size)]
        return [
            pickle.loads(file.read_bytes()) if file.exists() else Died(process.exitcode)
            for file, process in zip(files, ranks, strict=True)
        ]


def results(size, work, *arguments, **options):
    """As `outcomes`, where every rank must succeed."""
    found = outcomes(size, work, *arguments, **options)
    failures = [outcome for outcome in found if isinstance(outcome, BaseException | Died)]
    assert not failures, found
    return found


def _rank(rank, size, backend, scratch, job, environment):
    os.environ.clear()
    os.environ.update({"GLOO_SOCKET_IFNAME": "lo", **environment})
    torch.set_num_threads(1)
    store = dist.FileStore(str(Path(scratch, "store")), size)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timedelta(minutes=10))
    dist.barrier()  # a rank that ends at once must not cut off one that is still connecting
    work, arguments = pickle.loads(job)
    try:
        outcome = work(dist.group.WORLD, *arguments)
    except Exception as error:
        outcome = error
    Path(scratch, str(rank)).write_bytes(cloudpickle.dumps(outcome))
    dist.destroy_process_group()
