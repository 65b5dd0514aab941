"""Users' paths, and files that are written whole or not at all."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

DRAFT_SUFFIX = ".draft"


def absolute(path: str | os.PathLike[str]) -> Path:
    """With `~` and links followed. Unlike `Path`'s methods, it takes a name such as `~$draft.txt`, or a loop."""
    return Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111


@contextmanager
def written_whole(path: Path, drafts: Path | None = None) -> Iterator[BinaryIO]:
    """A draft, beside `path` or in `drafts`, that takes its place once the block has ended and it is on disk."""
    draft = (drafts or path.parent) / f".{secrets.token_hex(8)}{DRAFT_SUFFIX}"
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())  # some file systems report a full disk only here
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()
