"""Counts the bytes of the tensors that torch makes on the CPU, and can act as a card that holds only so many."""

import math
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class CountedMemory(TorchDispatchMode):
    def __init__(self, limit=math.inf):
        super().__init__()
        self.limit, self.peak, self._held, self._known = limit, 0, 0, set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **(kwargs or {}))
        for tensor in tree_leaves(out):
            if isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided:
                self._add(tensor.untyped_storage())
        return out

    def _add(self, storage):
        if (address := storage.data_ptr()) not in self._known:
            if self._held + storage.nbytes() > self.limit:
                raise torch.OutOfMemoryError
            self._known.add(address)
            self._held += storage.nbytes()
            self.peak = max(self.peak, self._held)
            weakref.finalize(storage, self._free, address, storage.nbytes())

    def _free(self, address, size):
        self._known.discard(address)
        self._held -= size
