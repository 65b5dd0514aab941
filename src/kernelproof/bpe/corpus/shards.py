"""The finished output: the names of its files, and a reader for it."""

import json
import os
from operator import index as as_integer
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelproof._utils.io import absolute

FORMAT, VERSION = "kernelproof-shards", 1
MANIFEST, OFFSETS, SKIPPED = "manifest.json", "offsets.npy", "skipped.jsonl"


class Shards:
    """The output of `tokenize_files`, memory-mapped. `shards[i]` is a NumPy array of the ids of document i.

    A pickle holds only the folder's path, so it is cheap to send to a data loader's workers.

    Parameters
    ----------
    folder : str or path
        A finished run's output. Its files' sizes are checked against its manifest.

    Attributes
    ----------
    files : list of Path
        The shards in order. Each holds ids and nothing else, so `numpy.memmap` opens it.
    dtype : numpy.dtype
        uint16 if the vocabulary fits, and otherwise uint32.
    offsets : numpy.ndarray
        Document i is `tokens(offsets[i], offsets[i + 1])`.
    manifest : dict
        The contents of `manifest.json`.

    Examples
    --------
    >>> from pathlib import Path
    >>> from kernelproof import Tokenizer
    >>> from kernelproof.bpe.corpus import Shards, tokenize_files
    >>> tok = Tokenizer.from_pretrained("openai-community/gpt2")
    >>> _ = Path("a.txt").write_text("Hello world")
    >>> _ = tokenize_files("a.txt", "shards", tok)
    >>> shards = Shards("shards")
    >>> len(shards), shards[0].tolist(), shards.tokens(1, 2).tolist()
    (1, [15496, 995], [995])
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = absolute(folder)
        if not (self.folder / MANIFEST).is_file():
            raise ValueError(f"{self.folder} holds no {MANIFEST}: it is not the output of a run that has finished")
        self.manifest = read_versioned(self.folder / MANIFEST)
        try:
            self.dtype = np.dtype(self.manifest["dtype"])
            self.files = [self.folder / shard["file"] for shard in self.manifest["shards"]]
            sizes = [shard["tokens"] for shard in self.manifest["shards"]]
            self.offsets: NDArray[np.int64] = np.load(self.folder / OFFSETS, mmap_mode="r")
            if len(self.offsets) != self.manifest["documents"] + 1 or self.offsets[-1] != sum(sizes):
                raise ValueError(f"{OFFSETS} does not match {MANIFEST}")
            for file, size in zip(self.files, sizes, strict=True):
                if file.stat().st_size != size * self.dtype.itemsize:
                    raise ValueError(f"{file.name} does not hold the {size:,} tokens that {MANIFEST} gives it")
        except (OSError, EOFError, LookupError, TypeError, ValueError) as error:
            problem = f"{MANIFEST} lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{self.folder} is damaged: {problem}") from error
        self._starts = np.cumsum([0, *sizes])

    def __reduce__(self) -> tuple[type["Shards"], tuple[Path]]:
        return type(self), (self.folder,)  # a data loader's worker maps the files again

    def __repr__(self) -> str:
        return f"<Shards: {len(self):,} documents of {self.n_tokens:,} tokens in {self.folder}>"

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, document: int) -> NDArray[Any]:
        if not -len(self) <= as_integer(document) < len(self):
            raise IndexError(f"there is no document {document} among {len(self):,}")
        document = as_integer(document) % len(self)
        return self.tokens(*self.offsets[document : document + 2].tolist())

    @property
    def n_tokens(self) -> int:
        """The number of ids in all the shards."""
        return int(self._starts[-1])

    def tokens(self, start: int, end: int) -> NDArray[Any]:
        """Read a range of ids, whatever documents and shards it crosses.

        Parameters
        ----------
        start, end : int
            Positions in all the shards, concatenated. `end` is excluded.

        Returns
        -------
        numpy.ndarray
            A copy, of type `dtype`.
        """
        if not 0 <= start <= end <= self.n_tokens:
            raise IndexError(f"the tokens {start:,} to {end:,} are not among the {self.n_tokens:,}")
        first, last = np.searchsorted(self._starts, start, "right") - 1, np.searchsorted(self._starts, end)
        pieces = [
            np.memmap(file, self.dtype, "r")[max(start - base, 0) : end - base]
            for file, base in zip(self.files[first:last], self._starts[first:last].tolist(), strict=True)
        ]
        return np.concatenate([np.empty(0, self.dtype), *pieces])


def read_versioned(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError:
        content = None
    if not isinstance(content, dict) or content.get("format") != FORMAT or type(content.get("version")) is not int:
        raise ValueError(f"{path} is damaged, or was not written by kernelproof")
    if content["version"] > VERSION:
        raise ValueError(f"{path} was written by a later release of kernelproof")
    return content
