"""Users' files: their paths and byte-order marks, and writing one whole or not at all."""

import codecs
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_MARKS = {  # UTF-32 first: its little-endian mark starts with UTF-16's
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8": (codecs.BOM_UTF8,),
}


def absolute(path: str | os.PathLike[str]) -> Path:
    """With `~` and links followed. Unlike `Path`'s methods, it takes a name such as `~$draft.txt`, or a loop."""
    return Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111


def marked_encoding(head: bytes) -> str | None:
    return next((encoding for encoding, marks in _MARKS.items() if head.startswith(marks)), None)


@contextmanager
def written_whole(path: Path, drafts: Path | None = None) -> Iterator[BinaryIO]:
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
