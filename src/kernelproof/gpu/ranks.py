"""A process group's collectives, for tensors on any device, with errors that say what became of the other ranks."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar

import torch
import torch.distributed as dist

Group: TypeAlias = "dist.ProcessGroup | None"
Value = TypeVar("Value")


class RankError(RuntimeError):
    """Another rank failed, died, or did not answer within the process group's timeout."""


class Ranks:
    """Every rank of `group` makes the same calls in the same order. Without a group, this process is the only rank.

    NCCL carries only GPU memory and gloo in general only the host's, so a tensor on the other side is copied. That is
    how two ranks share one card, which NCCL refuses.
    """

    def __init__(self, group: Group = None) -> None:
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"process_group must be one that this rank is in, such as group.WORLD, not {group!r}")
        self.group = group
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """In place."""
        if self.group is not None:
            carried = self._carried(tensor)
            with self._explained():
                dist.all_reduce(carried, group=self.group)
            tensor.copy_(carried)
        return tensor

    def broadcast(self, tensor: torch.Tensor, source: int = 0) -> torch.Tensor:
        """In place. `source` is a rank of the group."""
        if self.group is not None:
            carried = self._carried(tensor)
            with self._explained():
                dist.broadcast(carried, group=self.group, group_src=source)
            tensor.copy_(carried)
        return tensor

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """Each rank's tensor, all of one shape, stacked on every rank."""
        if self.group is None:
            return tensor[None]
        carried = self._carried(tensor)
        stacked = carried.new_empty((self.size, *carried.shape))
        with self._explained():
            dist.all_gather(list(stacked.unbind()), carried, group=self.group)
        return stacked.to(tensor.device)

    def gather_objects(self, value: Value) -> list[Value]:
        if self.group is None:
            return [value]
        values: list[Any] = [None] * self.size
        with self._explained():
            dist.all_gather_object(values, value, group=self.group)
        return values

    def exchange(self, tensor: torch.Tensor, sent: Sequence[int], received: Sequence[int]) -> torch.Tensor:
        """All to all, along the first dimension: `sent[r]` rows go to rank r, and `received[r]` come from it."""
        if self.group is None:
            return tensor
        carried = self._carried(tensor)
        result = carried.new_empty((sum(received), *carried.shape[1:]))
        with self._explained():
            dist.all_to_all_single(result, carried, list(received), list(sent), group=self.group)
        return result.to(tensor.device)

    @contextmanager
    def together(self) -> Iterator[None]:
        """A block without collectives. If it raises on one rank, the others raise `RankError` with its message."""
        try:
            yield
        except Exception as error:
            self.gather_objects(f"{type(error).__name__}: {error}")
            raise
        for rank, problem in enumerate(self.gather_objects("")):
            if problem:
                raise RankError(f"rank {rank} failed with {problem}")

    def _carried(self, tensor: torch.Tensor) -> torch.Tensor:
        backend = dist.get_backend_config(self.group)
        if "nccl" in backend and (tensor.is_cuda or "cpu" not in backend):
            return (tensor if tensor.is_cuda else tensor.cuda()).contiguous()
        return tensor.cpu().contiguous()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            said = str(error).partition("\n")[0][:300]  # it may have another cause, such as two NCCL ranks on one card
            raise RankError(
                f"rank {self.rank} of {self.size} lost touch with another rank, which has died or has not answered "
                f"within the process group's timeout (torch says: {said})"
            ) from error


def require_same(by_rank: Mapping[int, Mapping[str, object]]) -> None:
    """Names the first setting in which a rank differs from the lowest one."""
    first = min(by_rank)
    for name, value in by_rank[first].items():
        for rank, theirs in by_rank.items():
            if theirs.get(name) != value:
                raise ValueError(
                    f"the ranks disagree on {name}: rank {first} has {value}, and rank {rank} has {theirs.get(name)}"
                )
