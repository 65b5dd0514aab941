"""The shapes that are timed, and the synthetic data that fills them."""

from typing import Any, NamedTuple

import torch

KI, MI = 2**10, 2**20
GAUSSIAN, OFFSET, CLUSTERED = "Gaussian", "Gaussian + 100", "clustered"
CENTROIDS_PER_BLOB, BLOB_SPREAD = 8, 3.0
DTYPES = {"fp16": torch.float16, "fp32": torch.float32}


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


class Case(NamedTuple):
    shape: Shape
    dtype: str = "fp16"
    data: str = GAUSSIAN

    def __str__(self) -> str:
        return f"{self.shape}, {self.dtype} {self.data}"

    @property
    def input_bytes(self) -> int:
        return self.shape.batch * self.shape.n * self.shape.d * DTYPES[self.dtype].itemsize

    def columns(self) -> dict[str, Any]:
        """What names this case in a table."""
        return {"case": str(self), **self.shape._asdict(), "dtype": self.dtype, "data": self.data}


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


def generate(case: Case, device: torch.device, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Points [B, N, d] and a start [B, K, d]. The points are independent, so the first K are a fair draw."""
    n, k, d, batch = case.shape
    options: dict[str, Any] = {"generator": torch.Generator(device).manual_seed(seed), "device": device}
    x = torch.randn((batch, n, d), dtype=DTYPES[case.dtype], **options)
    if case.data == OFFSET:
        x += 100
    if case.data == CLUSTERED:  # several centroids compete inside each blob, far from the origin
        blobs = BLOB_SPREAD * torch.randn((max(2, k // CENTROIDS_PER_BLOB), d), dtype=x.dtype, **options)
        for rows in x.view(-1, d).split(MI):
            rows += blobs[torch.randint(len(blobs), (len(rows),), **options)]
    return x, x[:, :k].clone(memory_format=torch.contiguous_format)


def counts(name: str, given: object) -> list[int] | None:
    """A notebook parameter that holds positive whole numbers, or None."""
    if given is None:
        return None
    listed: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    if not listed or not all(type(count) in (int, float) and count >= 1 and count % 1 == 0 for count in listed):
        raise ValueError(f"{name}: expected positive whole numbers, got {given!r}")
    return list(map(int, listed))


def parse_shape(given: object) -> Shape | None:
    """The notebook parameter `shape`."""
    from kernelproof.kmeans.inputs.points import MAX_DIMENSIONS  # not at the top: `fresh_process` times this import

    if (sizes := counts("shape", given)) is None:
        return None
    if len(sizes) != 3 or sizes[1] > sizes[0] or sizes[2] > MAX_DIMENSIONS:
        raise ValueError(f"shape: expected [N, K, d] with K at most N and d at most {MAX_DIMENSIONS:,}, got {given!r}")
    return Shape(*sizes)
