"""Vectors from a user's files."""

import os
import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelproof.lab import parameters
from kernelproof.lab.parameters import VECTORS_PARAMETER
from kernelproof.lab.vectors import arrays, delimited, parquet

Paths = str | os.PathLike[str] | list[str] | tuple[str, ...] | None

_OF_ONE_ARRAY = {".npy": arrays.read_npy, ".fvecs": arrays.read_vecs, ".bvecs": arrays.read_vecs}
_WITH_A_CHOICE = {
    ".npz": arrays.read_npz,
    ".safetensors": arrays.read_safetensors,
    ".pt": arrays.read_pt,
    ".pth": arrays.read_pt,
    ".csv": delimited.read_csv,
    ".tsv": delimited.read_csv,
    ".parquet": parquet.read_parquet,
}
_SUFFIXES = (*_OF_ONE_ARRAY, *_WITH_A_CHOICE)


def vector_files(paths: Paths) -> list[Path]:
    """The files that the parameter names, each with its `:choice` if any. Commas outside quotes separate them."""
    if paths is None:
        return []
    if isinstance(paths, str):
        paths = [str(part) for part in parameters.split(paths) if part]
    listed = paths if isinstance(paths, list | tuple) else [paths]
    if not all(isinstance(path, str | os.PathLike) for path in listed):
        raise TypeError(f"{VECTORS_PARAMETER}: expected paths of files, or None, got {paths!r}")
    files = [Path(path).expanduser() for path in listed]
    if len({file.name for file in files}) < len(files):
        raise ValueError(f"{VECTORS_PARAMETER}: results name a file by its last part, so those must differ")
    return files


def file_and_choice(path: str | os.PathLike[str]) -> tuple[Path, str | None]:
    """Splits `data.npz:train`."""
    whole = Path(os.path.expanduser(path))  # noqa: PTH111 (any text)
    found = re.fullmatch(rf"(.+?(?:{'|'.join(map(re.escape, _SUFFIXES))})):([^,]+)", str(whole), re.IGNORECASE)
    return (Path(found[1]), found[2]) if found else (whole, None)


def load_vectors(path: str | os.PathLike[str], rows: int | None = None) -> NDArray[Any]:
    """Read vectors from a NumPy, torch, safetensors, .fvecs, .bvecs, CSV, TSV or Parquet file.

    Parameters
    ----------
    path : str or path
        `FILE:NAME` chooses one of several arrays or a column of vectors, and `FILE:FIRST..LAST` a table's columns.
        `+` joins several such choices of columns.
    rows : int, optional
        Read only the first so many.

    Returns
    -------
    numpy.ndarray of shape [N, d]
        In the file's dtype, or in float32 if NumPy lacks that.

    Examples
    --------
    >>> load_vectors("reviews.csv:stars..votes").tolist()
    [[5.0, 12.0], [1.0, 3.0]]
    """
    file, choice = file_and_choice(path)
    if not file.exists():
        raise FileNotFoundError(f"{VECTORS_PARAMETER}: there is no file {file.absolute()}")
    try:
        vectors = _read(file, choice, rows)
        if vectors.ndim != 2:
            raise ValueError(f"has shape {vectors.shape}; expected [N, d]")
        if vectors.dtype.kind not in "fiu" or vectors.dtype.itemsize > 8:
            raise ValueError(f"has dtype {vectors.dtype}; expected integers or floats of up to 64 bits")
        if not (vectors := vectors[:rows]).size:
            raise ValueError("holds no vectors")
        if len(bad := np.flatnonzero(~np.isfinite(vectors).all(axis=1))):
            raise ValueError(f"has NaN or infinity in row {bad[0]}")
    except ValueError as error:
        raise ValueError(f"{VECTORS_PARAMETER}: {file.name} {error}") from None
    return np.array(vectors, dtype=vectors.dtype.newbyteorder("="), order="C")


def _read(file: Path, choice: str | None, rows: int | None) -> NDArray[Any]:
    """At least the first `rows`."""
    suffix = file.suffix.lower()
    if suffix not in _SUFFIXES or file.is_dir():
        raise ValueError(f"is not a file of a known kind: {', '.join(_SUFFIXES)}")
    if suffix in _WITH_A_CHOICE:
        return _WITH_A_CHOICE[suffix](file, choice, rows)
    if choice is not None:
        raise ValueError(f"holds one array without a name, so leave out :{choice}")
    return _OF_ONE_ARRAY[suffix](file, rows)
