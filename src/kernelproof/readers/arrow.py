"""A block's records all at once, through Arrow, which lets other threads run.

Only clean blocks are taken. Given None, the caller goes record by record, which alone says what is broken.
"""

from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelproof.readers import records
from kernelproof.readers.records import Bytes, Column
from kernelproof.readers.streams import import_arrow

_JSON_MODULES = "pyarrow", "pyarrow.compute", "pyarrow.json"
_OLDEST_ARROW = 17
# In a field that it ignores, Arrow may accept `Inf`, any word that starts with n, or a bad escape in a key.
_STRING = r'"(?:[^"\\]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*"'
_STRICT_WORDS = rf'^(?:[^"nIN]|null[\s,\]}}]|{_STRING})*$'


def from_columns(columns: list[Any]) -> Column | None:
    """From Arrow's arrays of `large_binary` or `large_string`."""
    column = import_arrow("pyarrow").concat_arrays(columns)
    if column.null_count:
        return None
    _, offsets, values = column.buffers()
    starts = np.frombuffer(offsets, np.int64, len(column) + 1)
    if np.diff(starts).max(initial=0) > records.MAX_RECORD_BYTES:
        return None
    return Column(np.require(np.frombuffer(values, np.uint8, starts[-1]), requirements="W"), starts)


def load_json_reader() -> bool:
    """Whether there is one. Call it outside the pool: pyarrow 25 crashes once the thread that loaded it has ended."""
    try:
        arrow, *_ = map(import_module, _JSON_MODULES)
    except ImportError:
        return False
    return int(arrow.__version__.partition(".")[0]) >= _OLDEST_ARROW


def find_line_ends(data: Bytes) -> NDArray[np.intp]:
    return np.flatnonzero(data == ord("\n"))


def from_json_lines(data: Bytes, field: str, line_ends: NDArray[np.intp] | None = None) -> Column | None:
    if len(data) > records.MAX_RECORD_BYTES:
        return None
    if not (count := _count_objects(data, find_line_ends(data) if line_ends is None else line_ends)):
        return None
    arrow, compute, json = map(import_arrow, _JSON_MODULES)
    buffer = arrow.allocate_buffer(len(data))  # its own, since its threads would need the GIL to let go of ours
    np.frombuffer(buffer, np.uint8)[:] = data
    span = arrow.py_buffer(np.array([0, len(data)], np.int64))
    whole = arrow.Array.from_buffers(arrow.large_binary(), 1, [None, span, buffer])
    if not compute.match_substring_regex(whole, _STRICT_WORDS)[0].as_py():
        return None
    try:
        whole.cast(arrow.large_string())  # nor do all check the UTF-8 of such a field
        table = json.read_json(
            arrow.BufferReader(buffer),
            json.ReadOptions(use_threads=False, block_size=len(data)),
            json.ParseOptions(arrow.schema({field: arrow.large_string()}), unexpected_field_behavior="ignore"),
        )
    except (arrow.ArrowException, UnicodeError):
        return None
    return from_columns(table.column(0).chunks) if table.num_rows == count else None


def _count_objects(data: Bytes, breaks: NDArray[np.intp]) -> int:
    """The lines that are not empty, or 0 unless each runs from { to }.

    Arrow ignores line ends. JSON never has { straight after }, so no object spans such lines: if Arrow finds as many
    objects as there are lines, each line has one.
    """
    starts, ends = np.append(0, breaks + 1), np.append(breaks, len(data))
    starts, ends = starts[ends > starts], ends[ends > starts]
    ends -= data[ends - 1] == ord("\r")
    starts, ends = starts[ends > starts], ends[ends > starts]
    return len(starts) if (data[starts] == ord("{")).all() and (data[ends - 1] == ord("}")).all() else 0
