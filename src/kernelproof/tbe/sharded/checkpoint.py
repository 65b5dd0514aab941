"""Saves and loads a folder with `torch.distributed.checkpoint`, either wholly or not at all."""

import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
from torch.distributed.checkpoint.planner import SavePlan, WriteItem, WriteItemType

from kernelproof._utils.io import absolute
from kernelproof.tbe.sharded.state import VERSION_KEY, ShardedState, check_version, rows_in_piece

Folder = str | os.PathLike[str]


def save(state: ShardedState, folder: Folder) -> None:
    ranks, path, draft = state.ranks, _agreed_path(state, "save", folder), None
    try:
        with ranks.together():
            if ranks.rank == 0:
                if path.exists() and not (path.is_dir() and not any(path.iterdir())):
                    raise FileExistsError(f"folder: {path} exists, and a checkpoint is never written over anything")
                path.parent.mkdir(parents=True, exist_ok=True)
                draft = Path(tempfile.mkdtemp(".partial", f"{path.name}.", path.parent))
        # `mkdtemp` keeps its own folder from other users.
        written = ranks.gather_objects(draft and draft / "checkpoint")[0]
        with ranks.together():
            if written is None or not written.parent.is_dir():
                raise FileNotFoundError(f"folder: every rank must see the same files at {path.parent}")
        with ranks.together(), _plain_errors():
            dcp.save(
                state.describe(state.held()),
                # Copying ahead waits only for the current GPU, which need not be the tables'.
                storage_writer=dcp.FileSystemWriter(written, per_thread_copy_ahead=0),
                planner=_PiecePlanner(),
                process_group=ranks.group,
                no_dist=ranks.group is None,
            )
        with ranks.together():
            if ranks.rank == 0:
                written.replace(path)
    finally:
        if draft is not None:
            shutil.rmtree(draft, ignore_errors=True)


def load(state: ShardedState, folder: Folder) -> None:
    """Each rank reads its own rows into host memory first, since a damaged file shows only when it is read."""
    path = _agreed_path(state, "load", folder)
    with state.ranks.together(), _plain_errors():
        if not (path / ".metadata").is_file():
            raise FileNotFoundError(f"folder: there is no checkpoint in {path}")
        name = f"the checkpoint in {path}"
        try:
            saved = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
        except Exception as error:  # a damaged pickle can raise anything
            raise OSError(f"the metadata of {name} could not be read: {type(error).__name__}: {error}") from error
        if VERSION_KEY in saved:  # the unsharded module's has none
            check_version(name, _read(path, {VERSION_KEY: torch.tensor(0, device="cpu")})[VERSION_KEY])
        shapes = {key: tuple(getattr(entry, "size", ())) for key, entry in saved.items() if key != VERSION_KEY}
        state.check_shapes(name, shapes, state.shapes)
        staged = state.describe({key: torch.empty_like(own, device="cpu") for key, own in state.held().items()})
        del staged[VERSION_KEY]
        _read(path, staged)
    state.load(staged)


def _agreed_path(state: ShardedState, call: str, folder: Folder) -> Path:
    if not isinstance(folder, str | os.PathLike):
        state.handshake.fail(TypeError(f"folder must be a path, not {folder!r}"))
    path = absolute(folder)
    state.handshake.perform(call, {"folder": str(path)})
    return path


def _read(path: Path, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    dcp.load(tensors, storage_reader=dcp.FileSystemReader(path), no_dist=True)
    return tensors


@contextmanager
def _plain_errors() -> Iterator[None]:
    """torch's own exception is no `Exception`, and it warns whenever a process works alone."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield
    except dcp.CheckpointException as error:
        cause, _ = error.failures[min(error.failures)]
        raise OSError(
            f"the checkpoint's files could not be read or written: {type(cause).__name__}: {cause}"
        ) from error


class _PiecePlanner(dcp.DefaultSavePlanner):
    """A reader takes in the whole of each stored piece that it needs a row of, so shards are stored in small ones."""

    def create_local_plan(self) -> SavePlan:
        self._pieces: dict[MetadataIndex, torch.Tensor] = {}
        plan = super().create_local_plan()
        self.plan = replace(plan, items=[piece for item in plan.items for piece in self._cut(item)])
        return self.plan

    def lookup_object(self, index: MetadataIndex) -> Any:
        return self._pieces[index] if index in self._pieces else super().lookup_object(index)

    def _cut(self, item: WriteItem) -> Iterator[WriteItem]:
        shard = super().lookup_object(item.index)
        if item.tensor_data is None or not shard.dim() or not len(shard):
            yield item
            return
        first, *others = item.tensor_data.chunk.offsets
        for piece in shard.split(rows_in_piece(shard)):
            index = MetadataIndex(item.index.fqn, [first, *others])
            self._pieces[index] = piece
            chunk = ChunkStorageMetadata(torch.Size([first, *others]), piece.shape)
            yield WriteItem(index, WriteItemType.SHARD, tensor_data=replace(item.tensor_data, chunk=chunk))
            first += len(piece)
