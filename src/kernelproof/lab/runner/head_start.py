"""Before anything is timed, a large machine does the untimed work side by side.

That is the notebooks which time nothing, and rehearsals: calls that only fill the caches of kernels and tables.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from kernelproof.gpu.device import resolve_device
from kernelproof.lab.bench.host import host_bytes
from kernelproof.lab.bench.processes import run_in_subprocess
from kernelproof.lab.results import provenance
from kernelproof.lab.runner import notebooks
from kernelproof.lab.runner.jobs import Job, Outcome, Plan, run_job

Rehearsal = Callable[[], object]
Rehearsals = Callable[[Mapping[str, Mapping[str, Any]]], Sequence[Rehearsal]]  # from each notebook's parameters

_FEWEST_CORES = 8
_LEAST_HOST_BYTES, _LEAST_GPU_BYTES = 64e9, 64e9  # for about twenty processes, each with a CUDA context
_REHEARSAL_SECONDS = 120


def has_room(plan: Plan) -> bool:
    asked = [job.parameters["device"] for job in plan.jobs if "device" in job.parameters]
    machine = provenance.machine(resolve_device(*asked[:1]))
    gpu_bytes = machine["gpu"]["memory_bytes"] if machine["gpu"] else 0
    return (
        machine["cpu"]["cores"] >= _FEWEST_CORES and gpu_bytes >= _LEAST_GPU_BYTES and host_bytes() >= _LEAST_HOST_BYTES
    )


def times_nothing(job: Job) -> bool:
    """The notebook says so in its metadata."""
    return notebooks.read(job.path).metadata.get("kernelproof", {}).get("timed") is False


def run(plan: Plan, untimed: Sequence[Job], rehearsals: Sequence[Rehearsal]) -> dict[str, Outcome]:
    """The notebooks that succeeded, by name. No process is left when this returns.

    A failure may be a neighbour's fault, so it is not reported: the work is done again in its turn, alone.
    """
    deadline = time.monotonic() + _REHEARSAL_SECONDS
    with ExitStack() as stack:
        running = [stack.enter_context(run_in_subprocess(partial(run_job, plan, job))) for job in untimed]
        rehearsing = [stack.enter_context(run_in_subprocess(call, background=True)) for call in rehearsals]
        outcomes = [result() for result in running]
        for result in rehearsing:
            result(max(0.0, deadline - time.monotonic()))
    return {outcome.notebook: outcome for outcome in outcomes if outcome and not outcome.error}
