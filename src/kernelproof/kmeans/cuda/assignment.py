"""The assignment on a GPU: rank in fp16, then settle in finer tiers whatever the error bound leaves open."""

import warnings
from functools import cache, cached_property
from typing import NamedTuple

import torch

from kernelproof.gpu import streams
from kernelproof.gpu.jit import Program, ceil_div
from kernelproof.kmeans.cuda import addressing, one_launch, rank_programs
from kernelproof.kmeans.cuda.rank_programs import Problem
from kernelproof.kmeans.cuda.workspace import Shape, Workspace
from kernelproof.kmeans.inputs.points import Points
from kernelproof.kmeans.kernels.assign import layout

THREADS, WARPS = 256, 8
LEAST_CROWD_PAIRINGS = 128  # a crowd with fewer costs `refine` less than a tile would
# A row's level leaves it this many times the drift that it skips, and is at most this many of the 32.
SLACK_PER_DRIFT, LONGEST_PREFIX = 1.5, 13
LEAST_PRUNED_PRODUCTS = 2**36  # below this, a plan's four launches are over a twentieth of the ranking


class Programs(NamedTuple):
    prepare: Program
    prune: Program
    crowds: Program
    refine: Program


class Assigner:
    """Owns its working memory, so that `run` allocates nothing. Each run reads `centroids` afresh.

    With `prune`, a run scores only what the bounds from the runs before leave open. It needs `labels` as it left them.
    """

    def __init__(self, points: Points, centroids: torch.Tensor, exact: bool, prune: bool = False) -> None:
        self._stream = stream = streams.current_stream(points.values.device)
        self._rows, vector = addressing.describe(points)
        batch, n, d = points.values.shape
        problem = Problem(d, points.values.dtype, vector, points.cosine, exact, prune and exact)
        self._kernel = kernel = _cuda_kernel(problem, stream)
        self._problem = problem if kernel else problem._replace(prune=False)
        self._centroids = centroids  # which must outlive the address in `params`
        self._programs = _programs(self._problem, centroids.dtype, stream.capability < (8, 0))
        self._shape = Shape(batch, n, centroids.shape[1], kernel.rows if kernel else n)
        instruction = kernel.instruction if kernel else "triton"
        self._workspace = Workspace(stream, self._problem, self._shape, self._rows, centroids, instruction)
        self.labels = self._workspace.labels

    @cached_property
    def spare(self) -> tuple[torch.Tensor, torch.Tensor]:
        """An int32 and an int64 for each row, which are free between runs."""
        return self._workspace.list, self._workspace.pending[: self.labels.numel()]

    def run(self) -> torch.Tensor:
        stream = streams.current_stream(self.labels.device)  # another while a graph is recorded
        with stream.selected():
            self._prepare(stream)
            self._rank(stream)
            self._settle(stream)
        return self.labels

    def pending_share(self) -> float:
        """The fraction of rows that the last run's ranking left with several candidates."""
        words = layout.COUNTERS_BYTES // 4
        counts = self._workspace.part("counters", torch.int32)[::words][: self._shape.batch]
        return int(counts.sum()) / self.labels.numel()

    def scored_share(self) -> float:
        """The fraction of all scores that the last run's ranking computed."""
        if not self._problem.prune:
            return 1.0
        extents = self._workspace.part("extents", torch.int32)[: self._shape.batch * self._shape.row_tiles]
        return float((extents & (2**30 - 1)).double().mean()) / self._shape.tiles

    def _prepare(self, stream: streams.Stream) -> None:
        launch, params, shape = stream.launch_with_params, self._workspace.params[0], self._shape
        prepare, prune = self._programs.prepare, self._programs.prune
        if self._problem.prune:
            launch(prune, "measure_drifts", shape.batch * ceil_div(shape.k, WARPS), THREADS, params)
        clearing_blocks = min(self._workspace.cleared_bytes >> 15, stream.multiprocessors)
        launch(prepare, "choose_affine", max(shape.batch, clearing_blocks), 512, params)
        if self._problem.prune:
            launch(prune, "order_centroids", shape.batch, 1024, params)
            launch(prune, "choose_levels", self._blocks(THREADS, per_multiprocessor=8), THREADS, params)
            launch(prune, "list_rows", self._blocks(8 * THREADS, per_multiprocessor=4), THREADS, params)
        launch(prepare, "pack_centroids", shape.batch * shape.tiles * layout.TILE // WARPS, THREADS, params)

    def _rank(self, stream: streams.Stream) -> None:
        if not (kernel := self._kernel):
            from kernelproof.kmeans.cuda import triton_ranking  # importing Triton takes longer than most calls

            triton_ranking.launch(self._problem, self._shape, self._rows, self._workspace)
            return
        blocks = self._shape.batch * self._shape.row_tiles
        if kernel.instruction == "wgmma":  # persistent
            blocks = min(blocks, stream.multiprocessors)
        params = self._workspace.params[0]
        stream.launch_with_params(kernel.program, "rank", blocks, kernel.threads, params, kernel.shared_bytes)

    def _settle(self, stream: streams.Stream) -> None:
        """The host does not learn how many rows are left, so every tier is launched, and most end at once."""
        launch, shape, crowds = stream.launch_with_params, self._shape, self._programs.crowds
        for params in self._workspace.params if self._problem.exact else ():
            launch(crowds, "plan_crowds", shape.batch * ceil_div(shape.k, THREADS), THREADS, params)
            launch(crowds, "gather_crowds", self._blocks(8 * THREADS, per_multiprocessor=4), THREADS, params)
            blocks = min(shape.batch * shape.most_crowd_tiles, 2 * stream.multiprocessors)
            launch(crowds, "rank_crowds", blocks, THREADS, params)
        blocks = self._blocks(WARPS, per_multiprocessor=6)
        launch(self._programs.refine, "refine", blocks, THREADS, self._workspace.params[0])

    def _blocks(self, rows_per_block: int, per_multiprocessor: int) -> int:
        """As many for each problem, which then stride over its rows."""
        batch, most = self._shape.batch, per_multiprocessor * self._stream.multiprocessors
        return batch * min(ceil_div(self._shape.n, rows_per_block), ceil_div(most, batch))


def _cuda_kernel(problem: Problem, stream: streams.Stream) -> rank_programs.Kernel | None:
    kernel = rank_programs.choose(problem, stream)
    if kernel is None or kernel.instruction != "wgmma":
        return kernel
    with stream.selected():
        error = stream.compile_error(kernel.program)
    if error:
        warnings.warn(
            f"k-means uses its slower portable kernel, as the Hopper one did not compile: {error}", stacklevel=1
        )
    return None if error else kernel


@cache
def _programs(problem: Problem, centroid_dtype: torch.dtype, turing: bool) -> Programs:
    constants = rank_programs.assignment_constants(problem, centroid_dtype) | {"BLOCK_THREADS": THREADS}
    own: dict[str, dict[str, int | str]] = {
        "prepare.cu": {},
        "prune.cu": {"SLACK_PER_DRIFT": f"{SLACK_PER_DRIFT}f", "LONGEST_PREFIX": LONGEST_PREFIX},
        "crowds.cu": {"TURING": int(turing), "LEAST_CROWD_PAIRINGS": LEAST_CROWD_PAIRINGS},
        "refine.cu": {},
    }
    return Programs(
        *(Program(rank_programs.KERNELS / name, constants | more, rank_programs.OPTIONS) for name, more in own.items())
    )


def make_assigner(
    points: Points, centroids: torch.Tensor, exact: bool, prune: bool = False
) -> Assigner | one_launch.OneLaunch:
    """With `prune`, a run may skip the scores that the runs before it rule out."""
    if kind := one_launch.choose(points, centroids):
        return kind(points, centroids)
    batch, n, d = points.values.shape
    products = batch * n * max(centroids.shape[1], layout.TILE) * max(d, layout.CHUNK)
    return Assigner(points, centroids, exact, prune and products >= LEAST_PRUNED_PRODUCTS)


def rechecked_share(points: Points, centroids: torch.Tensor) -> float:
    """The fraction of rows whose fp16 ranking was inside the error bound, and went on to a finer tier."""
    assigner = Assigner(points, centroids.contiguous(), exact=True)
    assigner.run()
    return assigner.pending_share()
