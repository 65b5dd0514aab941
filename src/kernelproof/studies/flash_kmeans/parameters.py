"""From the notebooks' parameters to their workloads, and to the departures from the paper's set-up."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from kernelproof.kmeans.inputs.points import MAX_CLUSTERS, MAX_DIMENSIONS, MAX_ROWS
from kernelproof.lab import Run, Unavailable
from kernelproof.lab.bench import sizing
from kernelproof.lab.bench.host import host_bytes
from kernelproof.lab.validation import DTYPES, one_of
from kernelproof.lab.vectors import vector_files
from kernelproof.studies.flash_kmeans import cards
from kernelproof.studies.flash_kmeans.vector_file import VectorFile
from kernelproof.studies.flash_kmeans.workloads import (
    CLUSTERED,
    END_TO_END,
    GAUSSIAN,
    KI,
    MI,
    OFFSET,
    PAPERS_DTYPE,
    POINTS_PER_CLUSTER,
    Case,
    Shape,
    short,
)

DATA = {"gaussian": GAUSSIAN, "offset": OFFSET, "clustered": CLUSTERED}
TILE_SIDES, WARPS, STAGES = (16, 32, 64, 128, 256), (1, 2, 4, 8, 16), range(1, 9)


class Tile(NamedTuple):
    """What one program of FlashAssign holds at a time. Without warps or stages, the kernel keeps its own."""

    points: int
    centroids: int
    warps: int | None = None
    stages: int | None = None

    def __str__(self) -> str:
        rest = [f"{count} {name}" for name, count in (("warps", self.warps), ("stages", self.stages)) if count]
        return ", ".join([f"{self.points} × {self.centroids}", *rest])

    def config(self) -> dict[str, int]:
        """As the keywords of a Triton launch."""
        names = "BLOCK_N", "BLOCK_K", "num_warps", "num_stages"
        return {name: count for name, count in zip(names, self, strict=True) if count}


class Choices:
    """`shape`, `dtype`, `data`, `tile` and `vectors`, checked. Each is None or empty unless it was given."""

    def __init__(self, run: Run) -> None:
        given = run.parameters
        self.shape, self.tile = parse_shape(given.get("shape")), parse_tile(given.get("tile"))
        self.dtype = one_of("dtype", given.get("dtype"), DTYPES)
        self.data = DATA.get(one_of("data", given.get("data"), DATA) or "")
        self.files = vector_files(given.get("vectors"))

    @property
    def tile_note(self) -> str:
        return f"the release's tile is set to {self.tile}, in place of its heuristic's" if self.tile else ""


class Setup(Choices):
    """The workloads of a notebook that times. Making it reads the file, and lists the departures.

    Parameters
    ----------
    run : Run
    default : Shape
        What is judged without `shape`, or as near to it as the file allows.
    paper : Shape, optional
        That of all the notebook's claims, if they share one.
    most_rows : int
        Those that any other workload could take from a file.
    tile_decides : bool
        False if the verdicts are about the release without `tile`.

    Attributes
    ----------
    case : Case
        The workload that is judged, if it fits.
    """

    def __init__(
        self,
        run: Run,
        default: Shape,
        *,
        paper: Shape | None = None,
        most_rows: int = 0,
        tile_decides: bool = True,
    ) -> None:
        super().__init__(run)
        if self.data and self.files:
            raise ValueError("data: it names generated points and `vectors` names a file, so give only one of them")
        wanted = self.shape or default
        self._device, self._given_points = run.device, run.parameters.get("map_points")
        self.room = sizing.room(run.device)  # now, since what a peer's pool holds later is given back on demand
        self._sets_k = "map_clusters" if run.parameters.get("map_clusters") else ""
        self.file = VectorFile.read(run, self.files[0], max(wanted.n, most_rows)) if self.files else None
        dtype, why = self._dtype(run)
        self._like = Case(wanted, dtype, self.file.name if self.file else self.data or GAUSSIAN, file=self.file)
        self.case = self._like if self.shape else self.near(default)
        if self.shape and not run.on_gpu and 2 * self.case.input_bytes > host_bytes():
            raise ValueError(f"shape: the points take {self.case.input_bytes / 1e9:,.1f} GB, too much for this host")
        notes = [f"the points are {self.data}, not {GAUSSIAN}"] if self.data not in (None, GAUSSIAN) else []
        notes += ["rounding can decide the release's labels on them"] * (self.data == OFFSET)
        if self.file:
            self._check(self.file, run.seed)
            notes = self._file_notes(self.file)
        notes.append(f"{dtype}, not {PAPERS_DTYPE}{why}" if dtype != PAPERS_DTYPE and (self.dtype or why) else "")
        notes += ["this card has no bf16 arithmetic"] * (dtype == "bf16" and cards.lacks_tensor_cores(run.device))
        notes.append(self.tile_note if tile_decides else "")
        notes += self.case.departure_from(paper) if paper and self.has_own_shape else []
        run.depart(*notes)

    @property
    def has_own_shape(self) -> bool:
        return bool(self.shape or self.file)

    @property
    def has_own_points(self) -> bool:
        return bool(self.dtype or self.data or self.file)

    def at(self, shape: Shape) -> Case:
        """The chosen points at just this shape."""
        return replace(self._like, shape=shape)

    def near(self, shape: Shape) -> Case:
        """The same, but a file gives its own d and is one problem. One with fewer rows gives N too.

        It then limits K, unless that was asked for.
        """
        if self.file:
            n, d = self.file.rows.shape
            k = shape.k if n >= shape.n or self._sets_k else max(2, min(shape.k, n // POINTS_PER_CLUSTER))
            shape = Shape(min(n, shape.n), k, d)
        return self.at(shape)

    def sizes(self, case: Case, footprint: Callable[[Case], float]) -> list[Case]:
        """For `Suite.largest`: the case and ever smaller ones, from the first whose footprint in bytes has room.

        A size that the reader gave stays as it is.
        """
        return [case] if self.gave(case) else sizing.fitting(self.ladder(case), footprint, self.room)

    def gave(self, case: Case) -> bool:
        return case.shape == self.shape or bool(self._given_points or (self.shape and self._sets_k))

    def ladder(self, case: Case) -> list[Case]:
        """Only the problems of a batch get fewer, or else the points: K and d decide the work for each byte."""
        n, k, _, batch = case.shape
        what, dimension, most, least = ("the batch", "batch", batch, 1) if batch > 1 else ("N", "n", n, 2 * k)
        shapes = {size: case.shape._replace(**{dimension: size}) for size in sizing.ladder(most, least)}
        notes = {size: sizing.departure(what, short(size), short(most), self._device) for size in shapes}
        return [replace(case, shape=shape, wanted=case.shape, shrunk=notes[size]) for size, shape in shapes.items()]

    def require_rows(self, parameter: str, n: int) -> None:
        if self.file and n > len(self.file.rows):
            have = f"{self.file.name} has, or this host has room for, only {len(self.file.rows):,}"
            raise ValueError(f"{parameter}: asks for {n:,} rows, but {have}. Rows are never repeated")

    def _dtype(self, run: Run) -> tuple[str, str]:
        """And why, if the points decide it. The release keeps squared norms in the points' dtype."""
        if self.dtype:
            return self.dtype, ""
        if not run.on_gpu:  # most CPUs only emulate fp16
            return "fp32", ""
        if self.data == OFFSET or (self.file and not self.file.norms_fit(DTYPES[PAPERS_DTYPE])):
            return "fp32", ", whose range is too small for these points' squared norms"
        return PAPERS_DTYPE, ""

    def _check(self, file: VectorFile, seed: int) -> None:
        n, k, d, _ = self.case.shape
        if d != file.rows.shape[1]:
            raise ValueError(f"shape: d is {d:,}, but {file.name} has {file.rows.shape[1]:,} dimensions")
        self.require_rows("shape", n)
        file.require_range("dtype", DTYPES[self.case.dtype], self.case.dtype)
        try:
            self.case.generate(torch.device("cpu"), seed)
        except Unavailable as error:
            parameter = "shape" if self.shape else self._sets_k
            advice = "" if parameter else f". Give a `shape` with a K below {k:,}"
            raise ValueError(f"{parameter or 'vectors'}: {file.name} {error}{advice}") from None

    def _file_notes(self, file: VectorFile) -> list[str]:
        dtype = self.case.dtype
        rounded = "" if file.is_exact_in(DTYPES[dtype]) else f", rounded to {dtype}"
        notes = [f"the points are from {file.name}{rounded}, not {GAUSSIAN}"]
        if len(self.files) > 1:
            notes.append(f"only the first of the {len(self.files)} files is timed")
        if self.dtype and not file.norms_fit(DTYPES[dtype]):
            notes.append(f"their squared norms are beyond the range of {dtype}")
        return notes


def iteration_map(run: Run) -> tuple[Setup, list[Case]]:
    """The grid over N and K, from `map_points` and `map_clusters`. The set-up's `case` is on it."""
    points, clusters = (counts(name, run.parameters.get(name)) for name in ("map_points", "map_clusters"))
    own = parse_shape(run.parameters.get("shape"))
    ns = run.pick(cpu=[2 * KI, 8 * KI], quick=[MI], lean=[2 * MI], full=[16 * KI, 128 * KI, MI, 8 * MI])
    ks = run.pick(cpu=[128], quick=[8192], lean=[END_TO_END.k], full=[1024, 8192])
    ns, ks = points or ([own.n] if own else ns), clusters or ([own.k] if own else ks)
    if own and not 2 <= own.k < own.n:
        raise ValueError(f"shape: expected a K of at least 2 and below N, got {list(own[:3])}")
    if not 2 <= min(ks) <= max(ks) <= MAX_CLUSTERS:
        raise ValueError(f"map_clusters: expected 2 to {MAX_CLUSTERS:,} in each, got {ks}")
    if max(ns) > MAX_ROWS:
        raise ValueError(f"map_points: expected at most {MAX_ROWS:,} in each, got {ns}")
    shapes = [Shape(n, k, own.d if own else 128) for k in ks for n in ns if k < n]
    if not (points or clusters or own):  # the paper has a large K only up to N = 1M, and it takes long
        shapes = [shape for shape in shapes if shape.operations <= END_TO_END.operations]
    if not shapes:
        raise ValueError(f"{'map_points' if points else 'map_clusters'}: expected some N above a K, got {ns} and {ks}")
    judged = END_TO_END if END_TO_END in shapes else max(shapes)  # the paper's headline shape, or the largest
    setup = Setup(run, judged, paper=END_TO_END, most_rows=max(ns))
    setup.require_rows("map_points", max(points or [0]))
    grid = [setup.near(shape) for shape in shapes]
    if any(case.shape.k >= case.shape.n for case in grid):
        raise ValueError(f"map_clusters: expected each below the file's number of rows, got {ks}")
    return setup, list(dict.fromkeys([*grid, setup.case]))


def counts(name: str, given: object) -> list[int] | None:
    """A notebook parameter that holds positive whole numbers, or None."""
    if given is None:
        return None
    listed: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    if not listed or not all(type(count) in (int, float) and count >= 1 and count % 1 == 0 for count in listed):
        raise ValueError(f"{name}: expected positive whole numbers, got {given!r}")
    return list(map(int, listed))


def parse_shape(given: object) -> Shape | None:
    if (sizes := counts("shape", given)) is None:
        return None
    if len(sizes) != 3 or sizes[1] > sizes[0] or sizes[2] > MAX_DIMENSIONS:
        raise ValueError(f"shape: expected [N, K, d] with K at most N and d at most {MAX_DIMENSIONS:,}, got {given!r}")
    if sizes[0] > MAX_ROWS or sizes[1] > MAX_CLUSTERS:
        raise ValueError(f"shape: expected N at most {MAX_ROWS:,} and K at most {MAX_CLUSTERS:,}, got {given!r}")
    return Shape(*sizes)


def parse_tile(given: object) -> Tile | None:
    if (sizes := counts("tile", given)) is None:
        return None
    allowed = TILE_SIDES, TILE_SIDES, WARPS, STAGES
    if not 2 <= len(sizes) <= 4 or any(size not in among for size, among in zip(sizes, allowed, strict=False)):
        sides = f"[points, centroids], each a power of two from {TILE_SIDES[0]} to {TILE_SIDES[-1]}"
        rest = f"warps (a power of two up to {WARPS[-1]}) and stages (up to {STAGES[-1]})"
        raise ValueError(f"tile: expected {sides}, and optionally {rest}, got {given!r}")
    return Tile(*sizes)
