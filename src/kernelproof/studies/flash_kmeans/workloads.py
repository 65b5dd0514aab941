"""The shapes that are timed, and the points that fill them."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelproof.lab import Workload
from kernelproof.lab.validation import DTYPES
from kernelproof.studies.flash_kmeans.vector_file import VectorFile

KI, MI = 2**10, 2**20
GAUSSIAN, OFFSET, CLUSTERED = "Gaussian", "Gaussian + 100", "clustered"
CENTROIDS_PER_BLOB, BLOB_SPREAD = 8, 3.0
POINTS_PER_CLUSTER = 32  # at least, where K follows from the number of rows
PAPERS_DTYPE = "fp16"


class Shape(NamedTuple):
    n: int
    k: int
    d: int
    batch: int = 1

    def __str__(self) -> str:
        return ("" if self.batch == 1 else f"{self.batch} of ") + f"{short(self.n)} × {self.k:,} × {self.d}"

    @property
    def operations(self) -> int:
        """Of one assignment: a multiplication and an addition for each point, centroid and dimension."""
        return 2 * self.batch * self.n * self.k * self.d


@dataclass(frozen=True, order=True)
class Case(Workload):
    shape: Shape
    dtype: str = PAPERS_DTYPE
    data: str = GAUSSIAN  # or the file's name
    purpose: str = ""  # tells two benchmarks of one case apart in the table of what was left out
    file: VectorFile | None = field(default=None, compare=False, repr=False)
    wanted: Shape | None = field(default=None, compare=False, repr=False, kw_only=True)  # if that does not fit
    shrunk: str = field(default="", compare=False, repr=False, kw_only=True)  # the departure that says so

    def __str__(self) -> str:
        return (self.purpose and f"{self.purpose}, ") + f"{self.shape}, {self.dtype} {self.data}"

    @property
    def input_bytes(self) -> int:
        return self.shape.batch * self.shape.n * self.shape.d * DTYPES[self.dtype].itemsize

    @property
    def matrix_bytes(self) -> int:
        """Of the N×K distances."""
        return self.input_bytes // self.shape.d * self.shape.k

    def columns(self) -> dict[str, Any]:
        return {"case": str(replace(self, purpose="")), **self.shape._asdict(), "dtype": self.dtype, "data": self.data}

    def departure_from(self, paper: Shape) -> list[str]:
        other = [] if paper in (self.shape, self.wanted) else [f"N × K × d is {self.shape}, not {paper}"]
        return [self.shrunk, *other] if self.shrunk else other

    def generate(self, device: torch.device, seed: int, blobs_seed: int | None = None) -> tuple[Tensor, Tensor]:
        """Points [B, N, d] and a start [B, K, d]. Generated points are independent, so the first K are a fair draw.

        Parts of one data set, each with its own seed, share a `blobs_seed`.
        """
        n, k, d, batch = self.shape
        if self.file:
            x = self.file.copy_to(torch.empty((n, d), dtype=DTYPES[self.dtype], device=device))
            return x[None], self.file.start(x, k, seed)[None]
        options: dict[str, Any] = {"generator": torch.Generator(device).manual_seed(seed), "device": device}
        x = torch.randn((batch, n, d), dtype=DTYPES[self.dtype], **options)
        if self.data == OFFSET:
            x += 100
        if self.data == CLUSTERED:  # several centroids compete inside each blob, far from the origin
            shared = options.copy()
            if blobs_seed is not None:
                shared["generator"] = torch.Generator(device).manual_seed(blobs_seed)
            blobs = BLOB_SPREAD * torch.randn((max(2, k // CENTROIDS_PER_BLOB), d), dtype=x.dtype, **shared)
            for rows in x.view(-1, d).split(MI):
                rows += blobs[torch.randint(len(blobs), (len(rows),), **options)]
        return x, x[:, :k].clone(memory_format=torch.contiguous_format)


ASSIGN = Shape(MI, 8192, 128)
END_TO_END = Shape(8 * MI, 1024, 128)
BATCHED = Shape(64 * KI, 1024, 128, batch=32)
WIDE = Shape(MI, 65_536, 512)
UPDATE = Shape(32 * MI, 4096, 128)
SMALL = Shape(16 * KI, 1024, 128)
ON_A_CPU = Shape(4 * KI, 256, 128)


def short(count: int) -> str:
    """1M for 2^20, and 16K for 2^14."""
    if count % MI == 0:
        return f"{count // MI}M"
    if count % KI == 0 and count < 100 * MI:  # 400,000,000 is not best known as 390625K
        return f"{count // KI}K"
    return f"{count:,}"
