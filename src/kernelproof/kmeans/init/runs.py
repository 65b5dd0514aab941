"""Runs Lloyd's algorithm `n_init` times and keeps the best, resuming from a checkpoint if there is one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch

from kernelproof.kmeans.chunked.checkpoint import Checkpoint, State
from kernelproof.kmeans.chunked.dataset import ChunkedDataset
from kernelproof.kmeans.chunked.steps import ChunkedSteps
from kernelproof.kmeans.init.initializer import Initializer
from kernelproof.kmeans.inputs.dataset import InMemoryDataset
from kernelproof.kmeans.lloyd import Fit, LloydSteps, Progress, lloyd
from kernelproof.kmeans.steps import Steps


@dataclass
class Runs:
    data: InMemoryDataset | ChunkedDataset
    initializer: Initializer
    max_iter: int
    tol: float | None
    exact: bool
    show_progress: bool
    verbose: bool
    weight_factor: torch.Tensor | float  # that was taken out of the weights
    checkpoint: Checkpoint | None
    prune: bool = True

    def best_fit(self) -> Fit:
        saved = self.checkpoint.load() if self.checkpoint else None
        tolerance = self._tolerance()
        best, first = (self._resume(saved, tolerance), saved.run + 1) if saved else (None, 0)
        # No name holds a losing fit, so its labels are freed before the next run.
        for run in range(first, self.initializer.count):
            best = _better(best, self._run(run, self.initializer.draw(), None, best, tolerance))
        assert best is not None
        return best

    def _resume(self, saved: State, tolerance: torch.Tensor | None) -> Fit:
        """Finishes the run that was cut short. The earlier ones' labels were not stored, and take one pass to find."""
        data, best = self.data, None
        self.initializer.state = saved.generator
        if saved.best_centres is not None:
            centres = saved.best_centres.to(data.device, data.centre_dtype)
            if saved.best_n_iter is None:
                best = lloyd(self._steps(centres), max_iter=self.max_iter, tolerance=tolerance)
            else:
                best = Fit(centres, *self._steps(centres).labels_and_inertia(), saved.best_n_iter)
        initial = saved.centres.to(data.device, data.centre_dtype)
        return _better(best, self._run(saved.run, initial, saved.progress, best, tolerance))

    def _run(
        self, run: int, initial: torch.Tensor, resume: Progress | None, best: Fit | None, tolerance: torch.Tensor | None
    ) -> Fit:
        steps = self._steps(initial)

        def save(progress: Progress) -> None:
            if self.checkpoint:
                earlier = (best.centroids, best.n_iter) if best else (None, None)
                state = State(run, self.initializer.state, progress, steps.centroids, *earlier)
                self.checkpoint.save(state, now=progress.iterations in (0, self.max_iter) or all(progress.converged_at))

        if resume is None:
            save(Progress(0, [0] * len(initial)))
            if self.verbose:
                print("Initialization complete")
        with _progress_bar(self.show_progress, self.max_iter) as show:

            def on_iteration(progress: Progress, shift: float) -> None:
                save(progress)
                show(progress.iterations, shift)
                if self.verbose:
                    inertia = (steps.labels_and_inertia()[1] * self.weight_factor).sum().item()
                    _print_iteration(progress, inertia, shift, tolerance)

            return lloyd(steps, max_iter=self.max_iter, tolerance=tolerance, resume=resume, on_iteration=on_iteration)

    def _steps(self, initial: torch.Tensor) -> LloydSteps:
        data = self.data
        if isinstance(data, ChunkedDataset):
            return ChunkedSteps(data, initial, self.exact)
        if data.device.type != "cuda":
            return Steps(data.points, initial, self.exact)
        from kernelproof.kmeans.cuda.graphs import GraphedSteps  # the CPU path needs no Triton

        return GraphedSteps(data.points, initial, self.exact, self.prune, self.max_iter)

    def _tolerance(self) -> torch.Tensor | None:
        if self.tol is None:
            return None
        if self.tol == 0:
            return torch.zeros(self.data.shape[0], dtype=torch.float64, device="cpu")
        # A variance too large for float64 must not stop the fit at once.
        return (self.data.mean_variance().cpu() * self.tol).nan_to_num_(nan=0, posinf=0)


def _better(best: Fit | None, new: Fit) -> Fit:
    """For each problem, the fit of less inertia; the earlier on a tie."""
    if best is None:
        return new
    wins = new.inertia < best.inertia
    return Fit(
        new.centroids.where(wins[:, None, None], best.centroids),
        new.labels.where(wins[:, None].to(new.labels.device), best.labels),
        new.inertia.where(wins, best.inertia),
        np.where(wins.tolist(), new.n_iter, best.n_iter).tolist(),
    )


def _print_iteration(progress: Progress, inertia: float, shift: float, tolerance: torch.Tensor | None) -> None:
    """In scikit-learn's format, for programs that read its log. It counts from 0."""
    iteration = progress.iterations - 1
    print(f"Iteration {iteration}, inertia {inertia}.")
    if tolerance is not None and all(progress.converged_at):
        how = f"center shift {shift} within tolerance {tolerance.max().item()}" if shift else "strict convergence"
        print(f"Converged at iteration {iteration}: {how}.")


@contextmanager
def _progress_bar(wanted: bool, max_iter: int) -> Iterator[Callable[[int, float], None]]:
    if not wanted:
        yield lambda iteration, shift: None
        return
    from tqdm.auto import tqdm

    with tqdm(total=max_iter, desc="k-means") as bar:

        def show(iteration: int, shift: float) -> None:
            bar.set_postfix(shift=shift, refresh=False)
            bar.update(iteration - bar.n)

        yield show
        bar.total = bar.n  # a fit that converged early is complete
