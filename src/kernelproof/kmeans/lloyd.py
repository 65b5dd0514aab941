"""Lloyd's algorithm: when to stop, and what to do about empty clusters."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from kernelproof.kmeans.points import Points
from kernelproof.kmeans.steps import Steps


@dataclass(frozen=True)
class Fit:
    centroids: torch.Tensor  # [B, K, d]
    labels: torch.Tensor  # int32 [B, N], of the final centres
    inertia: torch.Tensor  # float64 [B]
    n_iter: list[int]


def lloyd(
    points: Points,
    start: torch.Tensor,
    *,
    max_iter: int,
    tolerance: torch.Tensor | None,
    exact: bool = True,
    on_iteration: Callable[[int, float], None] | None = None,
) -> Fit:
    """A problem stops once its centres' summed squared shift is within its tolerance; without one, at `max_iter`."""
    steps = _steps_for(points, start, exact)
    limits = [-1.0] * len(start) if tolerance is None else tolerance.tolist()
    n_iter = [max_iter] * len(start)
    running = list(range(len(start)))
    # The GPU assigns while the host reads the update's report. An empty cluster wastes that work, so one ends it.
    run_ahead = points.values.is_cuda

    steps.assign()
    for iteration in range(1, max_iter + 1):
        steps.update()
        if run_ahead:
            steps.assign()
        report = steps.report()
        if with_empties := [problem for problem in running if report[problem][1]]:
            steps.centroids.copy_(steps.previous)
            if run_ahead:
                steps.assign()
                run_ahead = False
            _fill_empty_clusters(steps, with_empties)
            steps.update()
            report = steps.report()
        if not run_ahead:
            steps.assign()

        if on_iteration:
            on_iteration(iteration, max(report[problem][0] for problem in running))
        if finished := {problem for problem in running if _settled(report[problem][0], limits[problem])}:
            for problem in finished:
                n_iter[problem] = iteration
            running = [problem for problem in running if problem not in finished]
            if not running:
                break
            steps.frozen[list(finished)] = True

    distances = steps.squared_distances()
    if points.weights is not None:
        distances.mul_(points.weights)
    return Fit(steps.centroids, steps.labels, distances.sum(1), n_iter)


def _steps_for(points: Points, start: torch.Tensor, exact: bool) -> Steps:
    if not points.values.is_cuda or points.cosine:
        return Steps(points, start, exact)
    from kernelproof.kmeans.gpu_steps import GraphedSteps

    return GraphedSteps(points, start, exact)


def _settled(shift: float, limit: float) -> bool:
    return shift <= limit and math.isfinite(shift)


def _fill_empty_clusters(steps: Steps, problems: list[int]) -> None:
    """Hands each empty cluster one of the points that lie farthest from their centres, as scikit-learn does."""
    distances = steps.squared_distances()
    if steps.points.weights is not None:
        distances.masked_fill_(steps.points.weights == 0, 0)
    for problem in problems:
        empty = (steps.totals[problem] == 0).nonzero()[:, 0]
        farthest = distances[problem].topk(min(len(empty), distances.shape[1]))
        # A point that sits on its centre has nothing to gain. A float64 mean of equal rows misses them by its rounding.
        centres = steps.centroids[problem, steps.labels[problem, farthest.indices]].double()
        rounding = centres.abs().amax(1) * (distances.shape[1] * 2.0**-53 * centres.shape[1] ** 0.5)
        rows = farthest.indices[farthest.values.sqrt() > rounding]
        steps.labels[problem, rows] = empty[: len(rows)].int()
