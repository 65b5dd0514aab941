"""A fit's state on disk: a .npz of the centres and a JSON header. Only the first rank touches the file."""

import json
import tempfile
import time
import warnings
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from kernelproof._utils.io import atomic_write
from kernelproof.gpu.ranks import Ranks
from kernelproof.kmeans.lloyd import Progress

FORMAT, VERSION = "kernelproof.kmeans checkpoint", 2


class State(NamedTuple):
    """The names of these fields are part of the file format."""

    run: int  # of the n_init
    generator: dict[str, Any]  # after that run's initial centres were drawn
    progress: Progress
    centres: torch.Tensor
    best_centres: torch.Tensor | None  # of the earlier runs
    best_n_iter: list[int] | None  # None beside `best_centres` if those have yet to converge


class Checkpoint:
    """`identity` holds whatever must be the same for a fit to go on from the file. Both methods are collectives."""

    def __init__(self, path: Path, interval: float, identity: dict[str, Any], ranks: Ranks) -> None:
        self._path, self._interval, self._identity, self._ranks = path, interval, identity, ranks
        self._saved_at = time.monotonic()

    def load(self) -> State | None:
        state = None
        with self._ranks.together():
            if self._ranks.rank == 0:
                self._require_writable()
                state = self._read() if self._path.exists() else None
        return self._ranks.gather_objects(state)[0]

    def save(self, state: State, *, now: bool) -> None:
        """If `now`, or if the interval has passed."""
        with self._ranks.together():
            if self._ranks.rank == 0 and (now or time.monotonic() - self._saved_at >= self._interval):
                self._write(state)
                self._saved_at = time.monotonic()

    def _require_writable(self) -> None:
        """Better found now than after the initialization."""
        if self._path.is_dir():
            raise IsADirectoryError(f"checkpoint must name a file, but {self._path} is a folder")
        try:
            tempfile.TemporaryFile(dir=self._path.parent).close()
        except OSError as error:
            raise self._cannot_write(error) from None

    def _write(self, state: State) -> None:
        fields = state._asdict()
        tensors = {name: fields.pop(name) for name in ("centres", "best_centres")}
        arrays = {name: tensor.cpu().double().numpy() for name, tensor in tensors.items() if tensor is not None}
        header = {"format": FORMAT, "version": VERSION, "identity": self._identity, "state": fields}
        try:
            with atomic_write(self._path) as file:
                np.savez(file, allow_pickle=False, header=np.frombuffer(as_json(header).encode(), np.uint8), **arrays)
        except OSError as error:
            raise self._cannot_write(error) from None

    def _read(self) -> State:
        with self._path.open("rb") as file:
            try:
                if zipfile.ZipFile(file).testzip():
                    raise ValueError("a checksum is wrong")
                file.seek(0)
                arrays = dict(np.load(file, allow_pickle=False))
                header = json.loads(arrays["header"].tobytes())
                if header["format"] != FORMAT:
                    raise ValueError("it has another format")
                if (version := header["version"]) in (1, VERSION):
                    identity, state = dict(header["identity"]), _state(header["state"], arrays)
            except Exception as error:  # a damaged archive can raise nearly anything
                raise self._refusal(f"is damaged, or is not a k-means checkpoint ({error})") from error
        if version not in (1, VERSION):
            raise self._refusal(f"has format version {version}, and this release reads versions 1 and {VERSION}")
        for name, value in self._identity.items():
            if identity.get(name) != value:
                raise self._refusal(f"is from another fit: {name} was {identity.get(name)}, and is now {value}")
        return self._from_version_1(state) if version == 1 else state

    def _from_version_1(self, state: State) -> State:
        """It rounded centres to the data's dtype. In half precision that stalls a run, so they only initialize it."""
        if self._identity["the dtype of x"] not in ("torch.float16", "torch.bfloat16"):
            return state
        warnings.warn(
            f"checkpoint {self._path} has centres that were rounded to half precision, which stalls a fit. "
            "This one goes on from them in float32, and counts its iterations from 0",
            stacklevel=1,
        )
        return state._replace(progress=Progress(0, [0] * len(state.centres)), best_n_iter=None)

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(f"checkpoint {self._path} {reason}. To start afresh, delete it or give another path")

    def _cannot_write(self, error: OSError) -> OSError:
        return OSError(error.errno, f"checkpoint {self._path} cannot be written: {error.strerror}")


def as_json(value: object) -> str:
    """Some generators keep arrays in their state."""
    return json.dumps(value, default=lambda array: array.tolist())


def _state(fields: dict[str, Any], arrays: dict[str, np.ndarray]) -> State:
    best = None if fields["best_n_iter"] is None else torch.from_numpy(arrays["best_centres"])
    fields = {**fields, "progress": Progress(*fields["progress"])}
    return State(**fields, centres=torch.from_numpy(arrays["centres"]), best_centres=best)
