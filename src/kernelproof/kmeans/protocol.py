"""What scikit-learn's base classes leave to an estimator that holds GPU arrays and a process group."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from kernelproof._utils.arrays import Array, Library, as_tensor, export, library_of

Class = TypeVar("Class", bound=type)

_LIVE = "process_group"  # its connections cannot be copied: a clone shares it, and a pickle leaves it out


class _GpuArray(NamedTuple):
    """A GPU array inside a pickle, in a form that loads without a GPU. Stored pickles name this class and module."""

    on_host: torch.Tensor
    library: Library
    gpu: int

    def restored(self) -> Array:
        if torch.cuda.is_available() and self.gpu < torch.cuda.device_count():
            return export(self.on_host, self.library, torch.device("cuda", self.gpu))
        return export(self.on_host, "torch" if self.library == "torch" else "numpy", torch.device("cpu"))


class Clusterer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, BaseEstimator):
    cluster_centers_: Array
    n_features_in_: int
    feature_names_in_: np.ndarray

    def __getstate__(self) -> dict[str, Any]:
        return {name: None if name == _LIVE else _portable(value) for name, value in vars(self).items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(self, name, value.restored() if isinstance(value, _GpuArray) else value)

    def __sklearn_clone__(self) -> Self:
        alone = object.__new__(type(self))
        alone.__dict__.update(vars(self), **{_LIVE: None})
        twin = BaseEstimator.__sklearn_clone__(alone)
        setattr(twin, _LIVE, getattr(self, _LIVE))
        return twin

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "cluster_centers_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    @property
    def _n_features_out(self) -> int:
        return int(self.cluster_centers_.shape[-2])

    def _require_fit(self) -> None:
        if not self.__sklearn_is_fitted__():  # `check_is_fitted` alone would cost a GPU's short call too much
            check_is_fitted(self)

    def _remember_features(self, columns: list[str], count: int) -> None:
        self.n_features_in_ = count
        self.__dict__.pop("feature_names_in_", None)
        if columns:
            self.feature_names_in_ = np.array(columns, dtype=object)

    def _require_same_features(self, x: Array, count: int) -> None:
        if hasattr(self, "feature_names_in_") or column_names(x):
            validate_data(self, x, reset=False, skip_check_array=True, ensure_2d=False)  # only the names
        expected = self.cluster_centers_.shape[-1]
        if count != expected:  # worded as scikit-learn's checks require
            raise ValueError(
                f"X has {count} features, but {type(self).__name__} is expecting {expected} features as input"
            )


def x_in_either_case(cls: Class) -> Class:
    """The methods name their data `X`, as scikit-learn does, and also take `x=`, as `assign` and `update` do.

    It decorates the class because scikit-learn wraps `transform` as the class is made, and that wrapper requires `X`.
    """

    def taking_both(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(self: Any, *arguments: Any, **keywords: Any) -> Any:
            if "x" in keywords and "X" not in keywords:
                keywords["X"] = keywords.pop("x")
            return method(self, *arguments, **keywords)

        return call

    for name, method in list(vars(cls).items()):
        if inspect.isfunction(method) and "X" in inspect.signature(method).parameters:
            setattr(cls, name, taking_both(method))
    return cls


# The warnings begin as scikit-learn's do, since programs filter them by their text. Each points at the call of `fit`.


def warn_of_idle_options(model: Any) -> None:
    if not isinstance(model.init, str) and not callable(model.init) and model.n_init not in (1, "auto"):
        message = f"Explicit initial center position passed: performing only one init, though n_init={model.n_init}"
        warnings.warn(message, RuntimeWarning, 4)
    if model.algorithm == "elkan" and model.n_clusters == 1:
        warnings.warn("algorithm='elkan' doesn't make sense for a single cluster", RuntimeWarning, 4)


def warn_of_unused_clusters(used: np.ndarray, k: int, batched: bool) -> None:
    """`used` is [B, K], and zero for a cluster without a row."""
    if not used.all():
        counts = np.count_nonzero(used, axis=1)
        message = (
            f"Number of distinct clusters ({counts.min()}) found smaller than n_clusters ({k}). "
            "Possibly due to duplicate points in X."
        )
        which = f" Problem {counts.argmin()} has the fewest." if batched else ""
        warnings.warn(message + which, ConvergenceWarning, 4)


def column_names(x: Array) -> list[str]:
    names = list(getattr(x, "columns", ()))
    return names if all(isinstance(name, str) for name in names) else []


def _portable(value: Any) -> Any:
    library = library_of(value)
    if library == "numpy" or (library == "torch" and not value.is_cuda):
        return value
    tensor = as_tensor(value, "an attribute")
    return _GpuArray(tensor.cpu(), library, tensor.device.index)
