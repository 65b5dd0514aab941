"""The data on which whole fits are timed: sets like those that people cluster, noise, and hard cases."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.datasets import load_sample_images
from torch import Tensor

from kernelproof.lab import Run
from kernelproof.lab.validation import DTYPES, one_of
from kernelproof.studies.flash_kmeans import token_embeddings
from kernelproof.studies.flash_kmeans.parameters import Setup, counts
from kernelproof.studies.flash_kmeans.workloads import KI, MI, POINTS_PER_CLUSTER, Case, Shape

MakePoints = Callable[[Shape, torch.Generator], Tensor]  # [B, N, d] or, for one problem, [N, d]

LONGER = 4  # the long fit has this many times the iterations
PATCH_SIDE, SLICE_WIDTH = 8, 8
_FEWEST_ROWS = 16  # the quantizer takes a quarter, and needs more rows than its two clusters


@dataclass(frozen=True, order=True)
class FitCase(Case):
    iterations: int = 25
    make: MakePoints | None = field(default=None, compare=False, repr=False)  # None leaves the points to `Case`

    def __str__(self) -> str:
        return f"{self.data}: {self.shape}, {self.dtype}, {self.iterations} iterations"

    def generate(self, device: torch.device, seed: int, blobs_seed: int | None = None) -> tuple[Tensor, Tensor]:
        """The start is K rows drawn at random, of which some may be equal."""
        if not self.make:
            return super().generate(device, seed, blobs_seed)
        n, k, d, batch = self.shape
        generator = torch.Generator(device).manual_seed(seed)
        x = self.make(self.shape, generator).to(device, DTYPES[self.dtype]).reshape(batch, n, d).contiguous()
        return x, x[:, torch.randperm(n, generator=generator, device=device)[:k]].contiguous()


class Sets(NamedTuple):
    """The workloads of each of the notebook's tables."""

    usual: list[FitCase]
    long: list[FitCase]
    noise: list[FitCase]
    hard: list[FitCase]
    missing: dict[str, str]  # why, by the set's name


def _on(generator: torch.Generator) -> dict[str, Any]:
    return {"generator": generator, "device": generator.device}


def _noise(shape: Shape, generator: torch.Generator) -> Tensor:
    return torch.randn((shape.n, shape.d), **_on(generator))


def _map(shape: Shape, generator: torch.Generator) -> Tensor:
    """Latitudes and longitudes."""
    return 2 * torch.rand((shape.n, 2), **_on(generator)) + torch.tensor([48, 11], device=generator.device)


def _islands(levels: Iterable[tuple[int, float]], shape: Shape, generator: torch.Generator) -> Tensor:
    """Each level is a number of Gaussian offsets and their scale. A row is one offset of each, plus unit noise."""
    x = _noise(shape, generator)
    for count, scale in levels:
        offsets = scale * torch.randn((count, shape.d), **_on(generator))
        x += offsets[torch.randint(count, (shape.n,), **_on(generator))]
    return x


def _duplicates(shape: Shape, generator: torch.Generator) -> Tensor:
    """Every other row is the same one, and so is half of the start."""
    x = _noise(shape, generator)
    x[::2] = x[0].clone()
    return x


def _binary(shape: Shape, generator: torch.Generator) -> Tensor:
    return _noise(shape, generator) > 0


def _heavy_tails(shape: Shape, generator: torch.Generator) -> Tensor:
    scales = torch.empty((shape.n, 1), device=generator.device).cauchy_(generator=generator)
    return _noise(shape, generator).mul_(scales)


def _squares(photos: Tensor, side: int) -> Tensor:
    """A view [photo, top, left, side, side, colour]."""
    return photos.unfold(1, side, 1).unfold(2, side, 1).permute(0, 1, 2, 4, 5, 3)


def _patches(photos: Tensor, side: int, shape: Shape, generator: torch.Generator) -> Tensor:
    """In [0, 1], and evenly spaced if not all are wanted."""
    squares = _squares(photos.to(generator.device), side)
    chosen = torch.arange(shape.n, device=generator.device) * squares.shape[:3].numel() // shape.n
    return squares[torch.unravel_index(chosen, squares.shape[:3])] / 255


def _first_rows(vectors: Tensor, shape: Shape, generator: torch.Generator) -> Tensor:
    """A batch cuts them into slices, a problem for each."""
    rows = vectors[: shape.n, : shape.batch * shape.d].to(generator.device)
    return rows.view(shape.n, shape.batch, shape.d).transpose(0, 1)


EMBEDDED = {"tokens": "token embeddings", "tokens64": "token embeddings", "quantizer": "product quantizer"}
USUAL = (*EMBEDDED, "patches", "pixels", "map", "islands")
NOISE = (1024, "fp16"), (1024, "fp32"), (8192, "fp16")  # K and dtype
HARD: dict[str, tuple[str, MakePoints]] = {  # in fp16 where that holds them, since the peers are fastest there
    "two islands": ("fp32", partial(_islands, [(2, 100)])),
    "islands within islands": ("fp32", partial(_islands, [(4, 3000), (4, 50)])),
    "half the rows equal": ("fp16", _duplicates),
    "binary vectors": ("fp16", _binary),
    "a large offset": ("fp32", lambda shape, generator: _noise(shape, generator).add_(1000)),
    "heavy tails": ("fp32", _heavy_tails),
}
NAMES = (*USUAL, "long", "noise", "hard")


def load(run: Run) -> tuple[Setup, Sets]:
    """From the notebook's parameters. With `vectors`, `shape` or `data`, those points stand in for all the sets."""
    given = run.parameters
    (rows,) = counts("rows", given["rows"]) or [run.pick(cpu=KI, quick=128 * KI, full=MI)]
    if rows < _FEWEST_ROWS:
        raise ValueError(f"rows: expected at least {_FEWEST_ROWS}, got {rows}")
    if (iterations := given["iterations"]) < 2:
        raise ValueError(f"iterations: expected at least 2, got {iterations}")
    names = given["sets"] or run.pick(quick=NAMES, lean=("tokens", "patches", "map", "islands", "noise"), full=NAMES)
    for name in names:
        one_of("sets", name, NAMES)
    setup = Setup(run, _within(Shape(rows, 4096, 128), rows))

    def longer(cases: Iterable[FitCase]) -> list[FitCase]:
        return [replace(each, iterations=LONGER * iterations) for each in cases if "long" in names]

    if setup.has_own_shape or setup.data:
        own = FitCase(setup.case.shape, setup.case.dtype, setup.case.data, file=setup.file, iterations=iterations)
        return setup, Sets([own], longer([own]), [], [], {})

    def case(data: str, shape: Shape, dtype: str, make: MakePoints) -> FitCase:
        dtype = setup.dtype or (dtype if run.on_gpu else "fp32")  # most CPUs only emulate fp16
        return FitCase(_within(shape, rows), dtype, data, iterations=iterations, make=make)

    found, missing = {}, {}
    if {*EMBEDDED, "long"}.intersection(names):
        if (vectors := token_embeddings.embed(run, given["encoder"], given["corpus"], rows)) is None:
            missing = dict.fromkeys(EMBEDDED.values(), "needs the encoder, which could not be fetched")
        else:
            n, d = vectors.shape
            run.depart(f"the text gives only {n:,} token embeddings, not {rows:,}" * (n < rows))
            shapes = Shape(n, 4096, d), Shape(n, 64, d), Shape(n // 4, 256, SLICE_WIDTH, d // SLICE_WIDTH)
            for (name, data), shape in zip(EMBEDDED.items(), shapes, strict=True):
                found[name] = case(data, shape, "fp16", partial(_first_rows, vectors))
    photos = torch.from_numpy(np.stack(load_sample_images().images))
    for name, data, side, k in ("patches", "image patches", PATCH_SIDE, 1024), ("pixels", "pixels", 1, 64):
        shape = Shape(_squares(photos, side).shape[:3].numel(), k, 3 * side**2)
        found[name] = case(data, shape, "fp32", partial(_patches, photos, side))
    common = Shape(rows, 1024, 128)
    found["map"] = case("points on a map", Shape(rows, 4096, 2), "fp32", _map)
    found["islands"] = case("islands", common, "fp32", partial(_islands, [(16, 100)]))

    usual = [found[name] for name in USUAL if name in names and name in found]
    noise = [case("Gaussian noise", common._replace(k=k), dtype, _noise) for k, dtype in NOISE if "noise" in names]
    hard = [case(data, common, *recipe) for data, recipe in HARD.items() if "hard" in names]
    long = longer([found["tokens"]] if "tokens" in found else [])
    return setup, Sets(list(dict.fromkeys(usual)), long, list(dict.fromkeys(noise)), hard, missing)


def _within(shape: Shape, rows: int) -> Shape:
    n = min(shape.n, rows)
    return shape._replace(n=n, k=max(2, min(shape.k, n // POINTS_PER_CLUSTER)))
