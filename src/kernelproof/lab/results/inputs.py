"""The files, folders and models that parameters name, and whether they have changed."""

import hashlib
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from huggingface_hub import constants as hub

from kernelproof.lab.datasets import file_and_options
from kernelproof.lab.parameters import TEXT_PARAMETERS, VECTORS_PARAMETER, is_path
from kernelproof.lab.vectors import file_and_choice

MOST_FILES = 100_000  # in a folder that a parameter names; a larger one always counts as changed
_NO_INPUTS = ("profile", "label", "device")


def file_and_suffix(name: str, value: str) -> tuple[str, str]:
    """The path, with `~` expanded, and what follows it in `reviews.csv:field=body` or `data.npz:train`."""
    if name in TEXT_PARAMETERS:
        file, options = file_and_options(value)
        return str(file), "".join(f":{key}={option}" for key, option in options.items())
    if name == VECTORS_PARAMETER:
        file, choice = file_and_choice(value)
        return str(file), f":{choice}" if choice else ""
    return os.path.expanduser(value), ""  # noqa: PTH111 (any text)


def named(values: Mapping[str, Any], *, only_paths: bool = False) -> list[str]:
    """The values that may name an input. Any text may, in a user's own notebook."""
    return [
        file_and_suffix(name, str(item))[0]
        for name, value in values.items()
        for item in (value if isinstance(value, list | tuple) else [value])
        if name not in _NO_INPUTS and isinstance(item, str | Path) and item and (is_path(name, item) or not only_paths)
    ]


def stamp(path: str, suffix: str = "") -> str | None:
    """Differs for another place, and once a file there has changed. None if there is no such place."""
    if not os.path.exists(place := str(Path(path).absolute())):  # noqa: PTH110 (any text)
        return None
    found = list(islice(_files(place, suffix, set()), MOST_FILES + 1))
    return digest([place, found]) if len(found) <= MOST_FILES else secrets.token_hex()


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


class Watch:
    """The inputs of one run, from its start."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._names = named(dict(sorted(values.items())))
        self._at_start = list(map(stamp, self._names))

    def sha256(self) -> str | None:
        """None if nothing is named. Files may have been read at any time so far, and models fetched."""
        now, revisions = list(map(stamp, self._names)), hub_revisions(self._names)
        return digest([self._at_start, now, revisions]) if any([*self._at_start, *now, revisions]) else None


def hub_revisions(names: list[str]) -> dict[str, str]:
    """The commit that the hub's cache holds, for those that are a model's name."""
    revisions = {}
    for name in names:
        with suppress(OSError, ValueError):
            revisions[name] = Path(hub.HF_HUB_CACHE, "--".join(["models", *name.split("/")]), "refs/main").read_text()
    return revisions


def _files(path: str, suffix: str, seen: set[tuple[int, int]]) -> Iterator[tuple[Any, ...]]:
    """Links are followed. The time of the last change also shows a file that was copied in with its old date.

    With a `suffix`, only such files count, and only those folders below that are Python packages.
    """
    with suppress(OSError, ValueError):
        status = Path(path).stat()
        inode = status.st_dev, status.st_ino
        if not Path(path).is_dir():
            if path.endswith(suffix):
                yield path, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        elif inode not in seen and (not suffix or not seen or Path(path, "__init__.py").is_file()):
            seen.add(inode)
            for child in sorted(Path(path).iterdir()):
                yield from _files(str(child), suffix, seen)
