"""Users' files: their paths and encodings, and writing one whole or not at all."""

import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


def absolute(path: str | os.PathLike[str]) -> Path:
    """With `~` and links followed. Unlike `Path`'s methods, it takes a name such as `~$draft.txt`, or a loop."""
    return Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111


def encoding_of(head: bytes, unmarked: str | None = "utf-8") -> str:
    """The codec for a file that starts with `head`, as in `data.decode(encoding_of(data))`. It drops a byte-order mark.

    A file without a mark is in `unmarked`. None is for JSON, whose first characters are ASCII and so show it.
    """
    found = json.detect_encoding(head)
    return found if found in ("utf-8-sig", "utf-16", "utf-32") else unmarked or found  # its names for a mark


@contextmanager
def atomic_write(path: Path, drafts: Path | None = None) -> Iterator[BinaryIO]:
    """A draft, beside `path` or in `drafts`, that takes its place once the block has ended and it is on disk."""
    draft = (drafts or path.parent) / f".{secrets.token_hex(8)}.draft"
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())  # some file systems report a full disk only here
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()
