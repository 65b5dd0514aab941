"""The public sharded module."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from itertools import count
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist

from kernelproof._utils import torch_internals
from kernelproof._utils.arrays import Array
from kernelproof._utils.validation import check_choice, check_flag, check_integer
from kernelproof.gpu.ranks import Group, Ranks
from kernelproof.tbe.base import EmbeddingModule
from kernelproof.tbe.batch import Batch, validate_batch
from kernelproof.tbe.layout import validate_layout
from kernelproof.tbe.module import BOUNDS_CHECKS, TableBatchedEmbeddingBag
from kernelproof.tbe.sharded import checkpoint
from kernelproof.tbe.sharded.handshake import Handshake, require_agreement
from kernelproof.tbe.sharded.lookup import ShardedLookup
from kernelproof.tbe.sharded.placement import validate_placement
from kernelproof.tbe.sharded.routing import Router
from kernelproof.tbe.sharded.seeding import fill_uniform, rank_mask
from kernelproof.tbe.sharded.state import FORMAT_VERSION, ShardedState
from kernelproof.tbe.storage import DTYPES, Conversion
from kernelproof.tbe.training.proxy_gradient import attach

_SERIAL_NUMBERS = count()


class Shard(NamedTuple):
    """A rank's part of a table. Writing to its tensors changes the module."""

    table: int
    rows: range
    weights: torch.Tensor
    optimizer_state: dict[str, torch.Tensor]


class ShardedEmbeddingBag(EmbeddingModule):
    """A `TableBatchedEmbeddingBag` whose tables are sharded among ranks, each of which passes its own batch.

    Every rank builds it, and calls forward, backward, `save`, `load`, `load_state_dict` and `full_state_dict` in step.

    Parameters
    ----------
    tables, pooling, output_dtype, bounds_check, feature_table_map
        As for `TableBatchedEmbeddingBag`.
    sharding : {"auto", "table", "row"} or list, default="auto"
        "table" keeps each table whole on one rank, "row" cuts each among all ranks, and "auto" cuts only what an even
        load needs. A list has one of these, or a rank, for each table.
    process_group : torch.distributed.ProcessGroup, optional
        By default the world. A process outside `torchrun` that has no group is the only rank.
    average_gradients : bool, default=False
        Divide the tables' gradients by the number of ranks, as `DistributedDataParallel` does.
    seed : int, optional
        By default it is drawn from rank 0's generator.
    **options
        The other options of `TableBatchedEmbeddingBag`.

    Examples
    --------
    >>> from kernelproof import ShardedEmbeddingBag
    >>> bags = ShardedEmbeddingBag([(1000, 16), (50, 4)], sharding=["row", "table"])
    >>> bags([3, 7, 9], [0, 2, 3]).sum().backward()  # this is the step, on every rank
    """

    _version = FORMAT_VERSION

    @torch.inference_mode(False)
    def __init__(
        self,
        tables: Iterable[tuple[int, int]],
        pooling: str | None = "sum",
        *,
        sharding: str | Iterable[str | int] = "auto",
        process_group: Group = None,
        average_gradients: bool = False,
        output_dtype: torch.dtype = torch.float32,
        bounds_check: str = "raise",
        feature_table_map: Iterable[int] | None = None,
        seed: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        ranks = Ranks(_world() if process_group is None else process_group)
        with ranks.together():
            layout = validate_layout(tables, feature_table_map, pooling)
            placement = validate_placement(layout, sharding, ranks.size)
            check_flag("average_gradients", average_gradients)
            check_choice("output_dtype", output_dtype, DTYPES)
            check_choice("bounds_check", bounds_check, BOUNDS_CHECKS)
            own = placement.local_layouts[ranks.rank]
            # Not a submodule, or wrappers and checkpoints would take the ranks' shards for copies of each other.
            local = TableBatchedEmbeddingBag(
                own.shapes, own.pooling, bounds_check="warn", feature_table_map=own.feature_tables, seed=seed, **options
            )
            if not local._engine.sparse and ranks.size > 1:
                raise ValueError(
                    "sparse=False: torch would clip each rank's shards by that rank's own norm. "
                    'Use optimizer="adam" with an EmbeddingOptimizer'
                )
            router = Router(placement, local.state.steps.device)
        settings = {
            "the number of tables": len(layout.rows),
            **{f"tables[{table}]": shape for table, shape in enumerate(layout.shapes)},
            "feature_table_map": layout.feature_tables,
            "pooling": layout.pooling,
            "sharding": list(zip(placement.first_ranks, placement.blocks, strict=True)),
            **{f"the optimizer's {name}": value for name, value in asdict(local._engine.optimizer).items()},
            "lr": local.lr,
            "dtype": local.tables()[0].dtype,
            "output_dtype": output_dtype,
            "bounds_check": bounds_check,
            "average_gradients": bool(average_gradients),
            "seed": None if seed is None else int(seed),
        }
        require_agreement(ranks, settings)
        seed, serial_number = ranks.gather_objects((int(local.state.seed), next(_SERIAL_NUMBERS)))[0]

        handshake = Handshake(ranks, serial_number, lambda: local.state.steps.device)
        divisor = ranks.size if average_gradients else 1
        self._lookup = ShardedLookup(handshake, router, local, output_dtype, bounds_check, divisor)
        self._state = ShardedState(handshake, placement, local)
        self._ranks, self._placement, self._engine = ranks, placement, local._engine
        self._engine.ranks = ranks
        local.state.seed.fill_(seed ^ rank_mask(ranks.rank))
        for shard in self.shards():
            fill_uniform(shard.weights, seed, shard.table, shard.rows.start, layout.rows[shard.table])
        self._adopt_parameters()

    @torch.compiler.disable
    def forward(self, indices: Array, offsets: Array, per_sample_weights: Array = None) -> torch.Tensor:
        """Looks up and pools this rank's batch, which may be empty. Every rank calls it.

        Parameters
        ----------
        indices : int32 or int64 array of shape (lookups,)
            The rows to look up, bag after bag.
        offsets : int32 or int64 array of shape (features × samples + 1,)
            Where each bag starts in `indices`, feature after feature, and then where the last one ends.
        per_sample_weights : float array of shape (lookups,), optional
            Multiplies each row before pooling. It gets a gradient if it asks for one.

        Returns
        -------
        torch.Tensor
            (samples, the features' widths side by side), or without pooling (lookups, width).

        Examples
        --------
        >>> ShardedEmbeddingBag([(10, 8), (5, 4)])([3, 7, 3, 4], [0, 2, 3, 3, 4]).shape
        torch.Size([2, 12])
        """

        def validate() -> Batch:
            self._refuse_replicas()
            self._reclaim_gradient()
            device = self._lookup.router.device
            return validate_batch(self._placement.layout, device, indices, offsets, per_sample_weights)

        return self._lookup.forward(validate)

    def shards(self) -> list[Shard]:
        """This rank's parts of the tables.

        Returns
        -------
        list of Shard
            In the order of the tables, each with `table`, `rows`, and writable `weights` and `optimizer_state`.

        Examples
        --------
        >>> [(shard.table, shard.rows) for shard in ShardedEmbeddingBag([(10, 8), (5, 4)]).shards()]
        [(0, range(0, 10)), (1, range(0, 5))]
        """
        local, rank = self._lookup.local, self._ranks.rank
        held = zip(self._placement.tables[rank], local.tables(), local.optimizer_state(), strict=False)
        return [Shard(table, self._placement.rows(table, rank), weights, state) for table, weights, state in held]

    def placement(self) -> list[dict[int, range]]:
        """Which rank holds which rows.

        Returns
        -------
        list of dict
            For each table, {rank: range of rows}.

        Examples
        --------
        >>> ShardedEmbeddingBag([(10, 8), (5, 4)]).placement()
        [{0: range(0, 10)}, {0: range(0, 5)}]
        """
        rows, tables, ranks = self._placement.rows, range(len(self._placement.blocks)), range(self._ranks.size)
        return [{rank: rows(table, rank) for rank in ranks if rows(table, rank)} for table in tables]

    def save(self, folder: checkpoint.Folder) -> None:
        """Writes the tables and the optimizer's state to a folder, which appears only once it is complete.

        Parameters
        ----------
        folder : path
            New or empty, and the same on every rank.

        Examples
        --------
        >>> ShardedEmbeddingBag([(10, 8)]).save("step-100")
        """
        checkpoint.save(self._state, folder)

    def load(self, folder: checkpoint.Folder) -> None:
        """Reads what was saved with any sharding and number of ranks. If it fails, nothing has changed.

        Parameters
        ----------
        folder : path
            A checkpoint of the same tables and optimizer.

        Examples
        --------
        >>> ShardedEmbeddingBag([(10, 8)], lr=0.5).save("step-200")
        >>> bags = ShardedEmbeddingBag([(10, 8)])
        >>> bags.load("step-200")
        >>> bags.lr
        0.5
        """
        checkpoint.load(self._state, folder)

    def full_state_dict(self, rank: int = 0) -> dict[str, torch.Tensor] | None:
        """Gathers the unsharded state in one rank's host memory. Every rank calls it.

        Parameters
        ----------
        rank : int, default=0
            The rank that receives it.

        Returns
        -------
        dict or None
            A state dict for `TableBatchedEmbeddingBag`. The other ranks get None.

        Examples
        --------
        >>> TableBatchedEmbeddingBag([(10, 8)]).load_state_dict(ShardedEmbeddingBag([(10, 8)]).full_state_dict())
        <All keys matched successfully>
        """
        try:
            check_integer("rank", rank, 0, self._ranks.size - 1)
        except (TypeError, ValueError) as error:
            self._state.handshake.fail(error)
        self._state.handshake.perform("full_state_dict", {"rank": int(rank)})
        return self._state.gather(int(rank))

    @property
    def bounds_check(self) -> str:
        return self._lookup.bounds_check

    @bounds_check.setter
    def bounds_check(self, value: str) -> None:
        check_choice("bounds_check", value, BOUNDS_CHECKS)
        self._lookup.bounds_check = value

    def extra_repr(self) -> str:
        layout, shards = self._placement.layout, self.shards()
        return (
            f"{len(layout.rows)} tables, {len(layout.feature_tables)} features, pooling={layout.pooling!r}, "
            f"{sum(len(shard.rows) for shard in shards):,} of {sum(layout.rows):,} rows "
            f"on rank {self._ranks.rank} of {self._ranks.size}"
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError("a ShardedEmbeddingBag is tied to its ranks, and cannot be pickled or copied: use save()")

    def _adopt_parameters(self) -> None:
        """Shards are named by rank, so that a checkpoint of a torch optimizer keeps each one's state."""
        local = self._lookup.local
        if local.anchor is not None:
            self.anchor = local.anchor
            return
        names = [*self._placement.tables[self._ranks.rank], "spare"]
        for name, table in zip(names, local.weights.tensors(), strict=False):
            self.register_parameter(f"table_{name}_on_{self._ranks.rank}", table)

    def _refuse_replicas(self) -> None:
        wrapper = torch_internals.active_ddp_module()
        if wrapper is None or self._lookup.local.anchor is not None:
            return
        tables = set(self.parameters())
        for name, parameter in wrapper.module.named_parameters():
            if parameter in tables and name not in wrapper.parameters_to_ignore:
                raise RuntimeError(
                    "DistributedDataParallel has overwritten the shards of a ShardedEmbeddingBag with rank 0's: "
                    "with optimizer=None, wrap only the rest of the model"
                )

    def _reclaim_gradient(self) -> None:
        """When the wrapper rebuilds its buckets, just before a forward, it may put a view of one in place of ours."""
        anchor = self._lookup.local.anchor
        wrapped = torch_internals.active_ddp_module() is not None
        if wrapped and self._engine.gradient is not None and anchor is not None and anchor.grad is not None:
            attach(anchor, self._engine)

    def _apply(self, fn: Conversion, recurse: bool = True) -> Self:
        local = self._lookup.local._apply(fn)
        if local.state.steps.device != self._lookup.router.device:
            self._lookup.router = Router(self._placement, local.state.steps.device)
        self._adopt_parameters()
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + key: value for key, value in self._state.describe(self._state.held()).items()})

    def _load_from_state_dict(
        self, state_dict: Mapping[str, Any], prefix: str, local_metadata: Any, strict: bool, missing_keys: list[str],
        *rest: Any,
    ) -> None:  # fmt: skip
        own = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        if not self._state.load(own):
            missing_keys.extend(prefix + key for key in self._state.shapes)


def _world() -> Group:
    if dist.is_available() and dist.is_initialized():
        return dist.group.WORLD
    if os.environ.get("WORLD_SIZE", "1") != "1":  # each rank would quietly train tables of its own
        raise RuntimeError("process_group: this is one of several ranks, so call init_process_group first")
    return None
