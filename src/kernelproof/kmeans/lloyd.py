"""Lloyd's algorithm: the loop, and when to stop."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch


class LloydSteps(Protocol):
    """What the loop sees, wherever the points are."""

    centroids: torch.Tensor  # [B, K, d]
    frozen: torch.Tensor  # bool [B]: problems that have stopped

    def assign(self) -> None: ...

    def iterate(self, running: list[int]) -> list[float]:
        """Updates the centres, relocating empty clusters, and assigns. Returns these problems' summed squared shifts.

        A shift is zero only if nothing moved, even where its square would underflow.
        """

    def labels_and_inertia(self) -> tuple[torch.Tensor, torch.Tensor]: ...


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
    steps: LloydSteps,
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

    steps.assign()
    while running and iteration < max_iter:
        iteration += 1
        shifts = dict(zip(running, steps.iterate(running), strict=True))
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
