"""The estimator's parameters, checked and as plain values."""

import math
import os
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from kernelproof._utils.validation import check_choice, check_flag, check_integer
from kernelproof.kmeans.fitting.placement import Placement
from kernelproof.kmeans.init.initializer import METHODS, Init, Seed
from kernelproof.kmeans.inputs.points import MAX_CLUSTERS


class Options(NamedTuple):
    k: int
    init: Init
    n_init: int | str
    seed: Seed
    max_iter: int
    tol: float | None
    exact: bool
    prune: bool
    copy_x: bool
    progress: bool
    verbose: bool
    max_points_per_centroid: int | None
    checkpoint: str | os.PathLike[str] | None
    checkpoint_interval: float
    placement: Placement

    @property
    def plusplus(self) -> bool:
        return isinstance(self.init, str) and self.init == "k-means++"


def options_of(model: Any) -> Options:
    check_integer("n_clusters", model.n_clusters, 1, MAX_CLUSTERS)
    check_integer("max_iter", model.max_iter, 1)
    if model.n_init != "auto":
        check_integer("n_init", model.n_init, 1)
    if isinstance(model.init, str) and model.init not in METHODS:
        raise ValueError(f'init must be "k-means++", "random", an array of centres or a function, not {model.init!r}')
    if callable(model.init) and model.process_group is not None:
        raise ValueError("with a process_group no rank has all the rows, so init cannot be a function: pass centres")
    if model.tol is not None:
        _check_amount("tol", model.tol, "a number or None")
    _check_amount("checkpoint_interval", model.checkpoint_interval, "a number of seconds")
    if model.checkpoint is not None and not isinstance(model.checkpoint, str | os.PathLike):
        raise TypeError(f"checkpoint must be a path or None, not {model.checkpoint!r}")
    if (seed := model.random_state) is not None and not isinstance(seed, np.random.Generator | np.random.RandomState):
        check_integer("random_state", seed, 0)
    if (most := model.max_points_per_centroid) is not None:
        check_integer("max_points_per_centroid", most, 1)
    if not isinstance(model.verbose, bool | np.bool_):
        check_integer("verbose", model.verbose, 0)
    check_choice("algorithm", model.algorithm, ("lloyd", "elkan"))
    check_flag("copy_x", model.copy_x)
    check_flag("exact", model.exact)
    check_flag("prune", model.prune)
    check_flag("progress", model.progress)
    return Options(
        k=int(model.n_clusters),
        init=model.init,
        n_init=model.n_init,
        seed=seed,
        max_iter=int(model.max_iter),
        tol=None if model.tol is None else float(model.tol),
        exact=bool(model.exact),
        prune=bool(model.prune),
        copy_x=bool(model.copy_x),
        progress=bool(model.progress),
        verbose=bool(model.verbose),
        max_points_per_centroid=None if most is None else int(most),
        checkpoint=model.checkpoint,
        checkpoint_interval=float(model.checkpoint_interval),
        placement=Placement(model.device, model.metric, model.memory_limit),
    )


def _check_amount(name: str, value: Any, expected: str) -> None:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be {expected}, not {value!r}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and at least 0, not {value}")
