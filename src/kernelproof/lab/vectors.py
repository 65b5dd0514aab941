"""Vectors from a user's files."""

import os
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray

VECTORS_PARAMETER = "vectors"  # the notebook parameter that names one such file, or a list of them
Paths = str | os.PathLike[str] | list[str] | tuple[str, ...] | None


def vector_files(paths: Paths) -> list[Path]:
    """The files that the parameter names. On the command line, commas separate them."""
    if paths is None:
        return []
    if isinstance(paths, str) and not os.path.exists(Path(paths).expanduser()):  # noqa: PTH110 (no length limit)
        paths = [part.strip() for part in paths.split(",") if part.strip()]
    listed = paths if isinstance(paths, list | tuple) else [paths]
    if not all(isinstance(path, str | os.PathLike) for path in listed):
        raise TypeError(f"{VECTORS_PARAMETER}: expected paths of .npy or .fvecs files, or None, got {paths!r}")
    files = [Path(path).expanduser() for path in listed]
    if len({file.name for file in files}) < len(files):
        raise ValueError(f"{VECTORS_PARAMETER}: results name a file by its last part, so those must differ")
    return files


def load_vectors(path: str | os.PathLike[str], rows: int | None = None) -> NDArray[Any]:
    """The first `rows` vectors of a .npy or .fvecs file, as [N, d] in the file's dtype. The rest is never read."""
    file = Path(path).expanduser()
    if not file.exists():
        raise FileNotFoundError(f"{VECTORS_PARAMETER}: there is no file {file.absolute()}")
    try:
        read = {".npy": _read_npy, ".fvecs": _read_fvecs}.get(file.suffix.lower())
        if read is None or file.is_dir():
            raise ValueError("is not a .npy or .fvecs file")
        vectors = read(file, rows)
        if not vectors.size:
            raise ValueError("holds no vectors")
        if len(bad := np.flatnonzero(~np.isfinite(vectors).all(axis=1))):
            raise ValueError(f"has NaN or infinity in row {bad[0]}")
    except ValueError as error:
        raise ValueError(f"{VECTORS_PARAMETER}: {file.name} {error}") from None
    return np.array(vectors, dtype=vectors.dtype.newbyteorder("="), order="C")


def _read_npy(file: Path, rows: int | None) -> NDArray[Any]:
    try:
        array = np.lib.format.open_memmap(file, mode="r")  # unlike np.load, this has no way to unpickle
    except (EOFError, SyntaxError, TokenError, ValueError) as error:
        raise ValueError(f"is not a whole .npy file of numbers ({error})") from None
    if array.ndim != 2:
        raise ValueError(f"has shape {array.shape}; expected [N, d]")
    if array.dtype.kind not in "fiu" or array.dtype.itemsize > 8:
        raise ValueError(f"has dtype {array.dtype}; expected integers or floats of up to 64 bits")
    return array[:rows]


def _read_fvecs(file: Path, rows: int | None) -> NDArray[Any]:
    """Each record is its dimension as a little-endian int32, then that many float32."""
    size = file.stat().st_size
    d = int(np.fromfile(file, "<i4", count=1)[0]) if size >= 4 else 0
    if d < 1 or size % (4 * d + 4):
        raise ValueError(f"is cut short or not .fvecs: {size:,} bytes are not whole vectors of dimension {d}")
    records = np.memmap(file, "<i4", mode="r").reshape(-1, d + 1)[:rows]
    if len(bad := np.flatnonzero(records[:, 0] != d)):
        raise ValueError(f"has dimension {d} in row 0 but {records[bad[0], 0]} in row {bad[0]}")
    return records[:, 1:].view("<f4")
