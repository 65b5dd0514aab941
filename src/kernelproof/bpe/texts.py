"""The forms that a text arrives in, and the errors that both encoders raise about it."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from kernelproof.bpe.cuda.string_memory import all_code_points

if TYPE_CHECKING:

    class DeviceArray(Protocol):
        def __dlpack__(self, *, stream: Any = ...) -> Any: ...


Bytes: TypeAlias = NDArray[np.uint8]
TextLike: TypeAlias = "str | bytes | bytearray | memoryview | Bytes | torch.Tensor | DeviceArray"
# A tensor is on a GPU; an array is flat and contiguous.
Text: TypeAlias = str | bytes | bytearray | Bytes | torch.Tensor

MAX_BYTES = 4_000_000_000  # in one call: the kernels count in 32 bits
FEW_TEXTS, FEW_CHARACTERS = 16, 4096  # a batch within both is encoded sooner than NumPy could measure it


class Packed(Sequence[Any]):
    """Texts that lie end to end in one array of UTF-8, so that a batch of them takes no Python for each."""

    def __init__(self, data: Bytes | torch.Tensor, starts: NDArray[np.int64]) -> None:
        self.data, self.starts = data, starts  # from 0, and ending with the data's length

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, index: Any) -> Any:
        return self.data[self.starts[:-1][index] : self.starts[1:][index]]


class TextError(ValueError):
    """An error in the text with this `index` of a batch, at the byte `offset` of its UTF-8."""

    def __init__(self, problem: str, offset: int, index: int | None = None, remedy: str = "") -> None:
        super().__init__(problem, offset, index, remedy)
        self.offset, self.index = offset, index

    def __str__(self) -> str:
        problem, offset, index, remedy = self.args
        return f"{argument_name(index)} {problem} at byte offset {offset}{remedy}"


def argument_name(index: int | None) -> str:
    return "text" if index is None else f"texts[{index}]"


def not_utf8(offset: int, index: int | None) -> TextError:
    return TextError("is not valid UTF-8", offset, index)


def disallowed(token: str, offset: int, index: int | None) -> TextError:
    remedy = (
        f". Pass allowed_special={{{token!r}}} to encode it as a special token, "
        "or disallowed_special=() to encode it as ordinary text"
    )
    return TextError(f"holds the disallowed special token {token!r}", offset, index, remedy)


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"the text has {size:,} bytes or more, and one call takes {MAX_BYTES:,}: pass it in parts")


def accept(text: TextLike, index: int | None = None) -> Text:
    """Checks the type. Contiguous arrays are not copied."""
    if isinstance(text, str | bytes | bytearray):
        return text  # a view of a bytearray would live on in an error's traceback, and stop the caller resizing it
    array: Any = np.asarray(text) if isinstance(text, memoryview) else text
    if not isinstance(array, np.ndarray | torch.Tensor):
        if not hasattr(array, "__dlpack__"):
            raise TypeError(f"{argument_name(index)} must be a str, bytes or a uint8 tensor, not {type(text).__name__}")
        array = torch.from_dlpack(array)
    if array.dtype != (np.uint8 if isinstance(array, np.ndarray) else torch.uint8):
        raise TypeError(f"{argument_name(index)} must hold UTF-8 bytes as uint8, not {array.dtype}")
    if array.ndim != 1:
        raise ValueError(f"{argument_name(index)} must have one dimension, not the shape {tuple(array.shape)}")
    check_size(len(array))
    if isinstance(array, torch.Tensor) and array.is_cuda:
        return array.contiguous()
    return np.ascontiguousarray(array.cpu() if isinstance(array, torch.Tensor) else array)


def accept_batch(texts: Iterable[TextLike]) -> Sequence[Text]:
    if isinstance(texts, Packed):
        return texts
    if isinstance(texts, str | bytes | bytearray) or not isinstance(texts, Iterable):
        raise TypeError(f"texts must be a list of texts, not {type(texts).__name__}")
    batch: Sequence[Any] = texts if isinstance(texts, list | tuple) else list(texts)
    is_large = len(batch) > FEW_TEXTS or any(type(text) is str and len(text) > FEW_CHARACTERS for text in batch)
    if is_large and (strings := all_code_points(batch)):
        return strings
    return [accept(text, index) for index, text in enumerate(batch)]


def accept_rows(text: Any, text_pair: Any) -> tuple[Sequence[Text], bool, bool]:
    """transformers' forms: all first texts and then any second ones; whether it is a batch; whether it has pairs."""

    def is_one(given: object) -> bool:
        if isinstance(given, np.ndarray):
            return given.dtype.kind not in "OUST"
        return isinstance(given, str | bytes | bytearray | memoryview) or hasattr(given, "__dlpack__")

    def listed(given: Any, argument: str) -> list[Any]:
        if is_one(given):
            return [given]
        if not isinstance(given, Iterable) or isinstance(given, Mapping):
            raise TypeError(f"{argument} must be a text or a list of texts, not {type(given).__name__}")
        return given if isinstance(given, list) else list(given)

    if is_one(text) and (text_pair is None or (isinstance(text_pair, str) and not text_pair)):
        return [accept(text)], False, False
    firsts = listed(text, "text")
    if text_pair is not None:
        seconds = listed(text_pair, "text_pair")
        if len(seconds) != len(firsts) or is_one(text) != is_one(text_pair):
            raise ValueError(f"text and text_pair must match, but they hold {len(firsts)} and {len(seconds)} texts")
        return accept_batch(firsts + seconds), not is_one(text), True
    if firsts and all(isinstance(row, tuple | list) and len(row) == 2 for row in firsts):
        return accept_batch([row[side] for side in (0, 1) for row in firsts]), True, True
    return accept_batch(firsts), True, False


def utf8(text: str) -> bytes:
    """As tiktoken does, this joins surrogate pairs and turns lone surrogates into U+FFFD."""
    try:
        return text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace").encode()


def on_host(text: Text) -> bytes:
    if isinstance(text, str):
        return utf8(text)
    if isinstance(text, bytes | bytearray):
        return bytes(text)
    return (text.cpu().numpy() if isinstance(text, torch.Tensor) else text).tobytes()


def refuse_any_of(tokens: Collection[str], data: bytes, index: int | None) -> None:
    found = [(offset, token) for token in tokens if (offset := data.find(utf8(token))) >= 0]
    if found:
        offset, token = min(found)
        raise disallowed(token, offset, index)
