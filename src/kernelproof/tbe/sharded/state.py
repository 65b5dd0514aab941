"""A rank's shards under the unsharded module's keys, so that a state does not depend on how it was sharded."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from kernelproof.tbe.module import TableBatchedEmbeddingBag
from kernelproof.tbe.sharded.handshake import Handshake, require_agreement
from kernelproof.tbe.sharded.placement import Placement
from kernelproof.tbe.sharded.seeding import rank_mask
from kernelproof.tbe.update_rule import STATE_NAMES, validate_number

FORMAT_VERSION = 1
VERSION_KEY = "format_version"
PIECE_BYTES = 2**26  # of a table that are gathered, written or read at a time
_SCALARS = ("state.lr", "state.steps", "state.seed")


@dataclass(eq=False)
class ShardedState:
    handshake: Handshake
    placement: Placement
    local: TableBatchedEmbeddingBag

    def __post_init__(self) -> None:
        self.ranks, layout, optimizer = self.handshake.ranks, self.placement.layout, self.local._engine.optimizer
        self._tables: dict[str, int] = {}  # by key
        self.shapes: dict[str, tuple[int, ...]] = {} if optimizer.name is None else {"anchor": (0,)}
        self.shapes |= dict.fromkeys(_SCALARS, ())
        for table, shape in enumerate(layout.shapes):
            states = {f"state.{name}.{table}": optimizer.state_shape(*shape) for name in STATE_NAMES[optimizer.name]}
            self.shapes |= {f"weights.{table}": shape, **states}
            self._tables |= dict.fromkeys([f"weights.{table}", *states], table)

    def held(self) -> dict[str, torch.Tensor]:
        """This rank's rows of every tensor, which may be none. All but the rate and the seed are the module's own."""
        local, rank = self.local.state_dict(), self.ranks.rank
        numbers = {table: number for number, table in enumerate(self.placement.tables[rank])}
        held = {key: local[key] for key in self.shapes if key not in self._tables}
        held |= {"state.lr": held["state.lr"].clone(), "state.seed": held["state.seed"] ^ rank_mask(rank)}
        for key, table in self._tables.items():
            family = key.rpartition(".")[0]
            if table in numbers:
                held[key] = local[f"{family}.{numbers[table]}"]
            else:
                held[key] = local[f"{family}.0"].new_empty(0, *self.shapes[key][1:])
        return held

    def describe(self, held: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """For `torch.distributed.checkpoint`: a cut table is a `DTensor`, and only its rank has a whole one."""
        state, mesh = {VERSION_KEY: torch.tensor(FORMAT_VERSION, device="cpu")}, None
        for key, tensor in held.items():
            if key in self._tables and self.placement.is_cut(self._tables[key]):
                mesh = mesh or DeviceMesh.from_group(self.ranks.group, tensor.device.type)  # type: ignore[arg-type]
                shape = torch.Size(self.shapes[key])
                state[key] = DTensor.from_local(tensor, mesh, [Shard(0)], shape=shape, stride=(*shape[1:], 1))
            elif key not in self._tables or len(tensor):
                state[key] = tensor
        return state

    def load(self, state: Mapping[str, Any]) -> bool:
        """All or nothing, on every rank. False if no rank's `state` has anything for this module."""
        self.handshake.perform("load_state_dict", {"whether state_dict has the module's keys": bool(state)})
        if not state:
            return False
        with self.ranks.together():
            check_version("state_dict", state.get(VERSION_KEY, FORMAT_VERSION))
            for key, value in state.items():
                if key != VERSION_KEY and not isinstance(value, torch.Tensor):
                    raise TypeError(f"state_dict: {key} must be a tensor, not {type(value).__name__}")
            wanted = {key: own for key, own in self.held().items() if key not in self._tables or len(own)}
            shapes = {key: tuple(value.shape) for key, value in state.items() if key != VERSION_KEY}
            self.check_shapes("state_dict", shapes, wanted)
            found = {key: self._own_rows(key, state[key]) for key in wanted}
            scalars = {key: found[key].item() for key in _SCALARS}
            lr = validate_number("state_dict: state.lr", scalars["state.lr"])
        require_agreement(self.ranks, scalars)
        with torch.no_grad():
            for key, own in wanted.items():
                own.copy_(found[key])
        self.local.state.set_lr(lr)
        self.local.state.seed.copy_(wanted["state.seed"] ^ rank_mask(self.ranks.rank))
        return True

    def check_shapes(self, name: str, shapes: Mapping[str, tuple[int, ...] | None], needed: Iterable[str]) -> None:
        if missing := [key for key in needed if key not in shapes]:
            raise ValueError(f"{name} lacks {missing[0]}: it is of other tables, another optimizer or another rank")
        for key, shape in shapes.items():
            if key not in self.shapes:
                raise ValueError(
                    f"{name} has {key}, which this module lacks: it is of other tables or another optimizer"
                )
            if shape != self.shapes[key]:
                raise ValueError(f"{name}: {key} must have shape {self.shapes[key]}, not {shape}")

    def gather(self, target: int) -> dict[str, torch.Tensor] | None:
        """The unsharded state in `target`'s host memory. It travels in pieces, so no GPU holds a whole table."""
        ranks, held, whole = self.ranks, self.held(), OrderedDict()
        with ranks.together():
            for key, own in held.items() if ranks.rank == target else ():
                whole[key] = own.new_empty(self.shapes[key], device="cpu")
                if key not in self._tables:
                    whole[key].copy_(own)
        for key, table in self._tables.items():
            shards = [self.placement.rows(table, rank) for rank in range(ranks.size)]
            step = rows_in_piece(held[key])
            for first in range(0, self.placement.blocks[table], step):
                piece, spans = held[key][first : first + step], [rows[first : first + step] for rows in shards]
                sent = [len(piece) * (rank == target) for rank in range(ranks.size)]
                received = [len(span) * (ranks.rank == target) for span in spans]
                parts = ranks.exchange(piece, sent, received).split(received)
                for span, part in zip(spans, parts, strict=True):
                    if len(part):
                        whole[key][span.start : span.stop].copy_(part)
        return whole if ranks.rank == target else None

    def _own_rows(self, key: str, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_meta or tensor.layout != torch.strided:
            raise TypeError(f"state_dict: {key} must be a dense tensor with values, not a sparse or meta one")
        if key not in self._tables:
            return tensor
        table, ranks = self._tables[key], self.ranks
        if not isinstance(tensor, DTensor):
            rows = self.placement.rows(table, ranks.rank)
            return tensor[rows.start : rows.stop]
        place = tensor.placements, tuple(tensor.device_mesh.shape), tuple(tensor.device_mesh.get_coordinate() or ())
        if not self.placement.is_cut(table) or place != ((Shard(0),), (ranks.size,), (ranks.rank,)):
            raise ValueError(
                f"state_dict: {key} has other rows than this rank's. To shard a state anew, "
                "pass it through torch.distributed.checkpoint or full_state_dict()"
            )
        return tensor.to_local()


def check_version(name: str, version: Any) -> None:
    if int(version) != FORMAT_VERSION:
        raise ValueError(f"{name} is in format {int(version)}, and this release reads format {FORMAT_VERSION}")


def rows_in_piece(tensor: torch.Tensor) -> int:
    return max(PIECE_BYTES // (tensor.shape[1:].numel() * tensor.element_size()), 1)
