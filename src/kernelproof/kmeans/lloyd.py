"""Lloyd's algorithm: when to stop, and what to do about empty clusters."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from kernelproof.kmeans.steps import BaseSteps


@dataclass(frozen=True)
class Fit:
    centroids: torch.Tensor  # [B, K, d]
    labels: torch.Tensor  # int32 [B, N], of the final centres
    inertia: torch.Tensor  # float64 [B]
    n_iter: list[int]


class Progress(NamedTuple):
    """With the centres, all that a run needs to go on."""

    iterations: int
    converged_at: list[int]  # for each problem; 0 while it is running


def lloyd(
    steps: BaseSteps,
    *,
    max_iter: int,
    tolerance: torch.Tensor | None,
    resume: Progress | None = None,
    on_iteration: Callable[[Progress, float], None] | None = None,
) -> Fit:
    """A problem stops once its centres' summed squared shift is within its tolerance; without one, at `max_iter`."""
    batch = len(steps.centroids)
    limits = [-1.0] * batch if tolerance is None else tolerance.tolist()
    iteration, converged_at = resume or Progress(0, [0] * batch)
    running = [problem for problem in range(batch) if not converged_at[problem]]
    if any(converged_at):
        steps.frozen[[problem for problem in range(batch) if converged_at[problem]]] = True
    # The GPU assigns while the host reads the update's report. An empty cluster wastes that work, so one ends it.
    run_ahead = steps.assigns_asynchronously

    steps.assign()
    while running and iteration < max_iter:
        iteration += 1
        steps.update()
        if run_ahead:
            steps.assign()
        report = steps.report()
        if with_empties := [problem for problem in running if report[problem][1]]:
            steps.centroids.copy_(steps.previous)
            if run_ahead:
                steps.assign()
                run_ahead = False
            steps.relocate_empty_clusters(with_empties)
            steps.update()
            report = steps.report()
        if not run_ahead:
            steps.assign()

        shifts = {problem: report[problem][0] for problem in running}
        if finished := {problem for problem in running if _converged(shifts[problem], limits[problem])}:
            converged_at = [iteration if problem in finished else at for problem, at in enumerate(converged_at)]
            running = [problem for problem in running if problem not in finished]
            if running:
                steps.frozen[list(finished)] = True
        if on_iteration:
            on_iteration(Progress(iteration, converged_at), max(shifts.values()))

    return Fit(steps.centroids, *steps.labels_and_inertia(), [at or max_iter for at in converged_at])


def _converged(shift: float, limit: float) -> bool:
    return shift <= limit and math.isfinite(shift)
