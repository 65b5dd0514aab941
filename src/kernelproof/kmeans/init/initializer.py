"""The initial centres of each run: the caller's, or rows drawn by one NumPy generator on the host."""

import hashlib
from typing import TypeAlias

import numpy as np
import torch

from kernelproof._utils.arrays import Array
from kernelproof.kmeans import reference
from kernelproof.kmeans.chunked.checkpoint import as_json
from kernelproof.kmeans.init.plusplus import kmeans_plus_plus
from kernelproof.kmeans.init.random_rows import random_rows
from kernelproof.kmeans.inputs import stats
from kernelproof.kmeans.inputs.dataset import Dataset
from kernelproof.kmeans.inputs.validation import ArrayKind, raise_for_rows, validate_centroids

Seed: TypeAlias = "int | np.random.Generator | np.random.RandomState | None"

METHODS = {"k-means++": kmeans_plus_plus, "random": random_rows}


class Initializer:
    def __init__(
        self, data: Dataset, kind: ArrayKind, k: int, init: str | Array, n_init: int | str, seed: Seed
    ) -> None:
        self._data, self._kind, self._k = data, kind, k
        self._init: str | torch.Tensor
        if isinstance(init, str):
            self._init, self._seed = init, seed
            self.count = (10 if init == "random" else 1) if n_init == "auto" else int(n_init)
        else:
            self._init, self._seed, self.count = validate_centroids(init, data.placeholder(), kind, "init"), None, 1
            if self._init.shape[1] != k:
                raise ValueError(f"init has {self._init.shape[1]} centres, but n_clusters={k}")
            seed = 0  # given centres leave the caller's generator alone
        self.rng = np.random.default_rng(
            seed.randint(2**31, size=4) if isinstance(seed, np.random.RandomState) else seed
        )

    def draw(self) -> torch.Tensor:
        """The next run's initial centres, [B, K, d]."""
        data, kind, init = self._data, self._kind, self._init
        if isinstance(init, str):
            initial = METHODS[init](data, self._k, self.rng)
            if initial.dtype == torch.float64 and not data.cosine and (init == "k-means++" or self.count > 1):
                _require_squares_in_range(data, initial)
            return initial
        if data.cosine:
            raise_for_rows((init == 0).all(2), kind, "the cosine metric needs a direction, but init is zero")
            init = reference.unit_rows(init)
        initial = init.to(data.centre_dtype, copy=True)
        stats.check_finite(initial, kind, f"init, as {data.centre_dtype},")
        return initial

    def options(self) -> dict[str, str | int]:
        """What decides the initial centres, as plain values. Call it before the first draw."""
        init, seed = self._init, str(self._seed)
        if not isinstance(init, str):
            init = f"centres {_digest(init.cpu().double().numpy().tobytes())}"
        if isinstance(self._seed, np.random.Generator | np.random.RandomState):
            seed = f"a generator in state {_digest(as_json(self.rng.bit_generator.state).encode())}"
        return {"n_clusters": self._k, "init": init, "n_init": self.count, "random_state": seed}


def _require_squares_in_range(data: Dataset, initial: torch.Tensor) -> None:
    """k-means++ and the choice among runs compare squared distances, and would otherwise be left to chance."""
    for problem, spread in enumerate((initial - initial[:, :1]).abs_().amax((1, 2)).tolist()):
        # A few close rows may have been drawn from ordinary data, which its variance shows.
        if spread > 1e150 or (0 < spread < 1e-150 and data.mean_variance()[problem] < 1e-300):
            raise ValueError(
                f"x has rows about {spread:.0e} apart, and float64 cannot hold the square of that: "
                "scale x so that its distances lie between 1e-150 and 1e150"
            )


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
