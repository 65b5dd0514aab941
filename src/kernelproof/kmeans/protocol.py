"""What scikit-learn and pickle expect of an estimator.

Inheriting from scikit-learn's base class would import SciPy and pandas, which takes longer than most fits.
"""

import copy
import inspect
import warnings
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from kernelproof._utils.arrays import Array, Library, as_tensor, export, library_of

_LIVE = "process_group"  # its connections cannot be copied: a clone shares it, and a pickle leaves it out


class NotFittedError(ValueError, AttributeError):
    """Stands in for scikit-learn's error of this name where that is not installed."""


class ConvergenceWarning(UserWarning):
    """Stands in for scikit-learn's warning of this name where that is not installed."""


class _GpuArray(NamedTuple):
    """A GPU array inside a pickle, in a form that loads without a GPU. Stored pickles name this class and module."""

    on_host: torch.Tensor
    library: Library
    gpu: int

    def restored(self) -> Array:
        if torch.cuda.is_available() and self.gpu < torch.cuda.device_count():
            return export(self.on_host, self.library, torch.device("cuda", self.gpu))
        return export(self.on_host, "torch" if self.library == "torch" else "numpy", torch.device("cpu"))


class Clusterer:
    """The parameters are the constructor's arguments, stored as they came and checked by `fit`."""

    cluster_centers_: Array
    n_features_in_: int
    feature_names_in_: np.ndarray

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The constructor's arguments.

        Parameters
        ----------
        deep : bool, default True
            Has no effect, since no parameter is an estimator.

        Returns
        -------
        dict
            Each parameter's value, by name.

        Examples
        --------
        >>> from kernelproof import KMeans
        >>> KMeans(3).get_params()["n_clusters"]
        3
        """
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}

    def set_params(self, **params: Any) -> Self:
        """Changes parameters. The next `fit` checks their values.

        Parameters
        ----------
        **params
            Any of the constructor's arguments. Another name raises `ValueError`.

        Returns
        -------
        self

        Examples
        --------
        >>> from kernelproof import KMeans
        >>> KMeans().set_params(n_clusters=3)
        KMeans(n_clusters=3)
        """
        known = self.get_params()
        if unknown := params.keys() - known.keys():
            raise ValueError(f"{type(self).__name__} has no parameter {min(unknown)!r}; it has {', '.join(known)}")
        vars(self).update(params)
        return self

    def get_feature_names_out(self, input_features: Array = None) -> np.ndarray:
        """Names for the columns of `transform`.

        Parameters
        ----------
        input_features : array-like, optional
            Ignored. scikit-learn's pipelines pass it.

        Returns
        -------
        ndarray of str objects, shape [K]

        Examples
        --------
        >>> from kernelproof import KMeans
        >>> KMeans(2).fit([[0], [1]]).get_feature_names_out().tolist()
        ['kmeans0', 'kmeans1']
        """
        self._require_fit()
        prefix = type(self).__name__.lower()
        return np.array([f"{prefix}{i}" for i in range(self.cluster_centers_.shape[-2])], dtype=object)

    def __repr__(self) -> str:
        defaults = inspect.signature(type(self)).parameters
        shown = {
            name: f"<array {list(value.shape)}>" if getattr(value, "ndim", 0) else repr(value)
            for name, value in self.get_params().items()
        }
        changed = (f"{name}={text}" for name, text in shown.items() if text != repr(defaults[name].default))
        return f"{type(self).__name__}({', '.join(changed)})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: None if name == _LIVE else _portable(value) for name, value in vars(self).items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(self, name, value.restored() if isinstance(value, _GpuArray) else value)

    def __sklearn_clone__(self) -> Self:
        params = self.get_params()
        return type(self)(**{name: value if name == _LIVE else copy.deepcopy(value) for name, value in params.items()})

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "cluster_centers_")

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import Tags, TargetTags, TransformerTags

        return Tags(
            estimator_type="clusterer",
            target_tags=TargetTags(required=False),
            transformer_tags=TransformerTags(preserves_dtype=["float64", "float32"]),
        )

    def _require_fit(self) -> None:
        if self.__sklearn_is_fitted__():
            return
        try:
            from sklearn.exceptions import NotFittedError as error
        except ImportError:
            error = NotFittedError
        raise error(f"this {type(self).__name__} is not fitted yet: call fit first")

    def _remember_features(self, x: Array, count: int) -> None:
        self.n_features_in_ = count
        vars(self).pop("feature_names_in_", None)
        if names := column_names(x):
            self.feature_names_in_ = np.array(names, dtype=object)

    def _require_same_features(self, x: Array, count: int) -> None:
        expected = self.cluster_centers_.shape[-1]
        if count != expected:  # worded as scikit-learn's checks require
            raise ValueError(
                f"X has {count} features, but {type(self).__name__} is expecting {expected} features as input"
            )
        for given, fitted in zip(column_names(x), getattr(self, "feature_names_in_", ()), strict=False):
            if given != fitted:
                raise ValueError(f"x has the column {given!r} where the fitted data had {fitted!r}")


def warn_of_unused_clusters(counts: list[int], k: int, batched: bool) -> None:
    """scikit-learn's warning, from the line that called `fit`. `counts` are each problem's clusters with a row."""
    if (fewest := min(counts)) == k:
        return
    try:
        from sklearn.exceptions import ConvergenceWarning as category
    except ImportError:
        category = ConvergenceWarning
    message = (
        f"Number of distinct clusters ({fewest}) found smaller than n_clusters ({k}). "
        "Possibly due to duplicate points in X."
    )
    warnings.warn(message + (f" Problem {counts.index(fewest)} has the fewest." if batched else ""), category, 3)


def column_names(x: Array) -> list[str]:
    names = list(getattr(x, "columns", ()))
    return names if all(isinstance(name, str) for name in names) else []


def _portable(value: Any) -> Any:
    library = library_of(value)
    if library == "numpy" or (library == "torch" and not value.is_cuda):
        return value
    tensor = as_tensor(value, "an attribute")
    return _GpuArray(tensor.cpu(), library, tensor.device.index)
