"""States that pass between numbers of ranks, shardings and the unsharded module."""

import errno

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from sharded_bags import ON_GPU, TABLES, Trio, on_ranks, own_state, sharded
from tbe_oracles import assert_same, snapshot

from kernelproof.gpu.ranks import RankError
from kernelproof.tbe import TableBatchedEmbeddingBag
from kernelproof.tbe.sharded import state

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.mark.parametrize(("size", "backend", "device"), [(3, "gloo", "cpu"), *ON_GPU])
def test_training_resumes_on_other_ranks_with_another_sharding(size, backend, device, tmp_path):
    def save(group):
        state.PIECE_BYTES = 100
        trio = Trio(group, optimizer="adam", sharding=["row", "row", 0, "table"], device=device)
        for step in range(2):
            trio.check_step(trio.batches(seed=step))
        trio.module.lr = 0.25
        trio.module.save(tmp_path / "new" / "own")
        dcp.save({"model": torch.nn.ModuleDict({"bags": trio.module}).state_dict()}, checkpoint_id=tmp_path / "model")
        full = trio.module.full_state_dict(rank=size - 1)
        assert (full is None) == (trio.rank < size - 1)
        if full is not None:
            trio.whole.lr = 0.25
            torch.testing.assert_close(full, snapshot(trio.whole))
        return full

    saved = on_ranks(size, save, backend=backend, seconds=600)[-1]

    def resume(group):
        trio = Trio(group, optimizer="adam", sharding=[1, 0, "row", "row"], seed=9, lr=0.25, device=device)
        model = torch.nn.ModuleDict({"bags": sharded(optimizer="adam", sharding="row", device=device)})
        loaded = {"model": model.state_dict()}
        dcp.load(loaded, checkpoint_id=tmp_path / "model")
        model.load_state_dict(loaded["model"])
        trio.module.load(tmp_path / "new" / "own")
        for module in (trio.module, model.bags):
            assert_same(module.full_state_dict(), None if trio.rank else saved)
            assert module.lr == 0.25

        trio.whole.load_state_dict(saved)
        trio.oracle.steps = 2
        for number, (table, states) in enumerate(zip(trio.oracle.tables, trio.oracle.states, strict=True)):
            table.detach().copy_(saved[f"weights.{number}"])
            states.update({name: saved[f"state.{name}.{number}"].double() for name in states})
        trio.check_step(trio.batches((3, 2)))

    on_ranks(2, resume, seconds=600)
    unsharded = TableBatchedEmbeddingBag(TABLES, optimizer="adam", device="cpu")
    dcp.load(loaded := unsharded.state_dict(), checkpoint_id=tmp_path / "new" / "own")
    assert_same(loaded, saved)
    stored = dcp.FileSystemReader(tmp_path / "new" / "own").read_metadata().state_dict_metadata
    assert max(chunk.sizes.numel() for chunk in stored["weights.2"].chunks) * 4 <= 100


def test_a_subgroup_resumes_bit_for_bit_with_stochastic_rounding(tmp_path):
    def work(world):
        group = dist.new_group([1, 2])
        if world.rank() == 0:
            return
        trio = Trio(group, dtype=torch.bfloat16, sharding=["row", 1, "row", 1])
        resumed = sharded(dtype=torch.bfloat16, sharding=["row", 1, "row", 1], process_group=group, seed=77)
        batch = trio.batches((9, 9))[trio.rank]
        trio.module(*batch).sum().backward()
        trio.module.save(tmp_path)  # an empty folder will do
        resumed.load(tmp_path)
        for module in (trio.module, resumed):
            module(*batch).square().sum().backward()
        assert_same(own_state(resumed), own_state(trio.module))
        assert_same(resumed.full_state_dict(), trio.module.full_state_dict())

    on_ranks(3, work)


def test_a_process_on_its_own_saves_and_loads_the_unsharded_module_s_checkpoint(tmp_path):
    unsharded, module = TableBatchedEmbeddingBag(TABLES, optimizer=None, device="cpu"), sharded(optimizer=None)
    dcp.save(unsharded.state_dict(), checkpoint_id=tmp_path / "unsharded")
    module.load(tmp_path / "unsharded")
    module.save(tmp_path / "sharded")
    again = sharded(optimizer=None)
    again.load(str(tmp_path / "sharded"))
    assert_same(again.full_state_dict(), snapshot(unsharded))
    assert "weights.0" in again.load_state_dict({}, strict=False).missing_keys


def test_a_state_that_does_not_fit_is_refused_on_all_ranks_with_nothing_loaded(tmp_path):
    def work(group):
        rank, good = group.rank(), TableBatchedEmbeddingBag(TABLES, seed=1, device="cpu").state_dict()
        module = sharded(sharding=[0, "row", 1, 1])
        before = own_state(module)
        if rank == 1:  # a rank may look at its state alone
            assert module.state_dict()["weights.1"].shape == (2, 3)
        for change, kind, message in [
            ({"weights.3": torch.zeros(2, 5)}, ValueError, r"weights.3 must have shape \(1, 5\)"),
            ({"state.sum.2": None}, ValueError, "lacks state.sum.2"),
            ({"weights.4": torch.zeros(1, 5)}, ValueError, "has weights.4, which this module lacks"),
            ({"weights.3": [1.0]}, TypeError, "weights.3 must be a tensor"),
            ({"weights.3": torch.zeros(1, 5, device="meta")}, TypeError, "weights.3 must be a dense tensor"),
            ({"format_version": torch.tensor(2)}, ValueError, "is in format 2"),
            ({"weights.2": sharded(sharding="row").state_dict()["weights.2"]}, ValueError, "has other rows"),
        ]:
            spoilt = {key: value for key, value in {**good, **change}.items() if value is not None}
            with pytest.raises(kind if rank else RankError, match=message):
                module.load_state_dict(spoilt if rank else good)
        with pytest.raises(ValueError, match=r"disagree on state\.steps"):
            module.load_state_dict({**good, "state.steps": torch.tensor(rank)})

        sharded(seed=1, sharding=[0, 0, 1, 1]).save(tmp_path / "damaged")
        sharded(optimizer="adam").save(tmp_path / "adam")
        dcp.save({"format_version": torch.tensor(2)}, checkpoint_id=tmp_path / "future")
        if rank == 1:
            (file,) = (tmp_path / "damaged").glob("__1_*")
            file.write_bytes(file.read_bytes()[:-2000])
        for folder, kinds, message in [
            ("damaged", (OSError, RankError), "could not be read"),
            ("adam", ValueError, "lacks state.sum.0"),
            ("future", ValueError, "is in format 2"),
            ("nowhere", FileNotFoundError, "there is no checkpoint"),
            (f"rank {rank}", ValueError, "disagree on folder"),
        ]:
            with pytest.raises(kinds, match=message):
                module.load(tmp_path / folder)
        assert_same(own_state(module), before)

    on_ranks(2, work)


def test_a_save_that_fails_leaves_nothing(tmp_path):
    def full_disk(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    def work(group):
        module = sharded()
        module.save(tmp_path / "first")
        with pytest.raises(RankError if group.rank() else FileExistsError, match="never written over"):
            module.save(tmp_path / "first")
        if group.rank() == 1:
            torch.save = full_disk
        with pytest.raises(OSError, match="No space left"):
            module.save(tmp_path / "second")
        module.load(tmp_path / "first")

    on_ranks(2, work)
    assert [path.name for path in tmp_path.iterdir()] == ["first"]


def test_a_folder_may_be_a_link_or_start_at_home_and_damage_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to("empty")
    module = sharded(device="cpu")
    module.save("~/link")
    module.load(tmp_path / "empty")
    (tmp_path / "empty" / ".metadata").write_bytes(b"\x80")
    with pytest.raises(OSError, match=r"metadata of the checkpoint in .*empty"):
        module.load("~/link")
