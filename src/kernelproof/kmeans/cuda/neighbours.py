"""The nearest k centroids on a GPU: search around the centroids' median, and then again around each crowd.

A crowd is more centroids than fp16 can tell apart from where the origin is, as in a tight cluster far from the others.
"""

import math
from typing import NamedTuple

import torch

from kernelproof.gpu.jit import ceil_div
from kernelproof.kmeans.cuda.shortlists import SLICE, TILE, Frame, Plan
from kernelproof.kmeans.inputs.points import Points
from kernelproof.kmeans.inputs.stats import blocks
from kernelproof.kmeans.reference import spare_copies

ROWS_AT_ONCE = 2**21  # whose crowds are gathered
FRAME_COST = 2**28  # a further search's launches take about as long as this many elements of direct differences
DEPTH = 3  # of crowds within crowds


class _Task(NamedTuple):
    """Some problems, and where their results go."""

    plan: Plan
    order: torch.Tensor
    points: Points
    centroids: torch.Tensor
    indices: torch.Tensor
    distances: torch.Tensor
    spare_slots: torch.Tensor | None = None

    def part(self, problems: slice, span: slice = slice(None)) -> "_Task":
        norms = self.points.inverse_norms
        return self._replace(
            points=Points(self.points.values[problems, span], None, None if norms is None else norms[problems, span]),
            centroids=self.centroids[problems],
            indices=self.indices[problems, span],
            distances=self.distances[problems, span],
        )


def nearest(points: Points, centroids: torch.Tensor, indices: torch.Tensor, distances: torch.Tensor) -> None:
    """Fills indices and distances, which are [B, N, k]."""
    batch, n, d = points.values.shape
    count = centroids.shape[1]
    stored = torch.promote_types(distances.dtype, centroids.dtype)
    plan = Plan(count, ceil_div(d, SLICE) * SLICE, indices.shape[2], stored, distances.dtype)
    order = _scattered(count, centroids.device)
    whole = _Task(plan, order, points, centroids, indices, distances)
    patient = n * count < _worth_a_frame(plan)
    together = max(plan.chunk_rows(patient) // (ceil_div(max(n, count), TILE) * TILE), 1)
    for problems, span in blocks(batch, n, 1, min(together * n, ROWS_AT_ONCE)):
        task = whole.part(problems, span)
        task = task._replace(centroids=torch.nn.functional.pad(task.centroids.to(stored), (0, plan.dims - d)))
        sample = task.centroids[:, order[:63]].nan_to_num_(0, 0, 0)
        origins = sample.sort(1).values[:, sample.shape[1] // 2]
        crowds = _search(task, origins, None, patient)
        for problem in [] if patient else crowds[..., 1].any(1).nonzero()[:, 0].tolist():
            one, rows = slice(problem, problem + 1), crowds[problem, :, 1].nonzero()[:, 0]
            crowded = task.part(one)._replace(spare_slots=spare_copies(task.centroids[problem], plan.k)[order])
            _search_crowds(crowded, origins[one], rows, crowds[problem, rows], DEPTH)


def _scattered(count: int, device: torch.device) -> torch.Tensor:
    """A permutation whose every beginning is spread evenly, so that it is a fair sample even of sorted centroids."""
    stride = round(count * (math.sqrt(5) - 1) / 2)
    while math.gcd(stride, count) > 1:
        stride += 1
    return (torch.arange(0, count * stride, stride, device=device) % count).int()


def _worth_a_frame(plan: Plan) -> float:
    """The number of candidates that cost as much to settle as a frame does to make."""
    return FRAME_COST / (plan.dims + 64) + 4 * plan.centroids


def _search(task: _Task, origins: torch.Tensor, rows: torch.Tensor | None, patient: bool) -> torch.Tensor:
    """Writes the results of these rows, or of all, and returns their crowds."""
    frame, step = Frame(task.plan, task.centroids, task.order, origins), task.plan.chunk_rows(patient)
    if task.spare_slots is not None:
        frame.leave_out(task.spare_slots)
    n = task.indices.shape[1] if rows is None else len(rows)
    crowds = task.indices.new_empty((len(origins), n, 2))
    for first in range(0, n, step):
        span = slice(first, first + step)
        chunk = span if rows is None else rows[span]
        task.indices[:, chunk], task.distances[:, chunk], crowds[:, span] = frame.search(task.points, chunk, patient)
    return crowds


def _search_crowds(task: _Task, origins: torch.Tensor, rows: torch.Tensor, crowds: torch.Tensor, depth: int) -> None:
    """Finishes the rows of one problem that were given up: around their crowd where that pays, or else patiently."""
    slots, by_slot = crowds[:, 0].sort(stable=True)
    slots, sizes = slots.unique_consecutive(return_counts=True)
    candidates = crowds[by_slot, 1].cumsum(0)[sizes.cumsum(0) - 1].diff(prepend=sizes.new_zeros(1))
    pays = (candidates >= _worth_a_frame(task.plan)) & (depth > 0)
    rows, in_frames = rows[by_slot], pays.repeat_interleave(sizes)
    anchors = task.centroids[0, task.order[slots[pays]], None]
    for anchor, members in zip(anchors, rows[in_frames].split(sizes[pays].tolist()), strict=False):
        inner = _search(task, anchor, members, patient=False)[0]
        if len(crowded := inner[:, 1].nonzero()[:, 0]):
            _search_crowds(task, anchor, members[crowded], inner[crowded], depth - 1)
    if len(rest := rows[~in_frames]):
        _search(task, origins, rest, patient=True)
