"""The initial centres of each run: the caller's, its function's, or rows drawn by one NumPy generator on the host."""

import hashlib
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import torch

from kernelproof._utils.arrays import Array
from kernelproof.kmeans import reference
from kernelproof.kmeans.chunked.checkpoint import as_json
from kernelproof.kmeans.init.plusplus import kmeans_plus_plus
from kernelproof.kmeans.init.random_rows import random_rows
from kernelproof.kmeans.inputs import stats
from kernelproof.kmeans.inputs.dataset import Dataset
from kernelproof.kmeans.inputs.source import Source
from kernelproof.kmeans.inputs.validation import ArrayKind, raise_for_rows, validate_centroids

Seed: TypeAlias = "int | np.random.Generator | np.random.RandomState | None"
Init: TypeAlias = "str | Array | Callable[..., Array]"

METHODS = {"k-means++": kmeans_plus_plus, "random": random_rows}


class Initializer:
    def __init__(
        self, data: Dataset, source: Source, k: int, init: Init, n_init: int | str, seed: Seed, copy_x: bool
    ) -> None:
        self._data, self._source, self._k, self._copy_x = data, source, k, copy_x
        if isinstance(init, str) or callable(init):
            self._init, self._seed = init, seed
            self.count = (1 if init == "k-means++" else 10) if n_init == "auto" else int(n_init)
        else:  # given centres leave the caller's generator alone
            self._init, self._seed, self.count = self._validated(init, data.placeholder(), source.kind), None, 1

    @cached_property
    def _rng(self) -> Any:
        """A callable gets what scikit-learn would give it, and so makes the same draws."""
        seed = self._seed
        if not callable(self._init):
            return generator(seed if isinstance(self._init, str) else 0)
        if isinstance(seed, np.random.RandomState):
            return seed
        return np.random.RandomState(seed.bit_generator if isinstance(seed, np.random.Generator) else seed)

    @property
    def state(self) -> dict[str, Any]:
        """Of the generator."""
        return self._rng.get_state(legacy=False) if callable(self._init) else self._rng.bit_generator.state

    @state.setter
    def state(self, state: dict[str, Any]) -> None:
        if callable(self._init):
            self._rng.set_state(state)
        else:
            self._rng.bit_generator.state = state

    def draw(self) -> torch.Tensor:
        """The next run's initial centres, [B, K, d]. They may be the caller's own memory."""
        data, kind, init = self._data, self._source.kind.numbered(), self._init
        if isinstance(init, str):
            initial = METHODS[init](data, self._k, self._rng)
        else:
            given = torch.cat([self._call(problem) for problem in range(data.shape[0])]) if callable(init) else init
            if data.cosine:
                raise_for_rows((given == 0).all(2), kind, "the cosine metric needs a direction, but init is zero")
                given = reference.unit_rows(given)
            initial = given.to(data.centre_dtype)
            stats.check_finite(initial, kind, f"init, as {data.centre_dtype},")
        compares_squares = self.count > 1 or (isinstance(init, str) and init == "k-means++")
        if compares_squares and initial.dtype == torch.float64 and not data.cosine:
            _require_squares_in_range(data, initial)
        return initial

    def options(self) -> dict[str, str | int]:
        """What decides the initial centres, as plain values. Call it before the first draw."""
        init, seed = self._init, str(self._seed)
        if callable(init):
            init = f"the function {getattr(init, '__qualname__', type(init).__qualname__)}"
        elif not isinstance(init, str):
            init = f"centres {_digest(init.cpu().double().numpy().tobytes())}"
        if isinstance(self._seed, np.random.Generator | np.random.RandomState):
            seed = f"a generator in state {_digest(as_json(self.state).encode())}"
        return {"n_clusters": self._k, "init": init, "n_init": self.count, "random_state": seed}

    def _call(self, problem: int) -> torch.Tensor:
        assert callable(self._init)
        centres = self._init(self._source.indexable(problem, self._copy_x), self._k, random_state=self._rng)
        # Rows of a sparse matrix are sparse themselves.
        centres = centres.toarray() if hasattr(centres, "toarray") else centres
        centres = self._validated(centres, self._data.placeholder()[:1], self._source.kind._replace(batched=False))
        return centres.clone()  # a view would keep the whole copy of the rows

    def _validated(self, centres: Array, like: torch.Tensor, kind: ArrayKind) -> torch.Tensor:
        tensor = validate_centroids(centres, like, kind.numbered(), "init")
        if tensor.shape[1] != self._k:
            raise ValueError(f"init has {tensor.shape[1]} centres, but n_clusters={self._k}")
        return tensor


def generator(seed: Seed) -> np.random.Generator:
    return np.random.default_rng(seed.randint(2**31, size=4) if isinstance(seed, np.random.RandomState) else seed)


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
