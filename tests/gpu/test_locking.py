import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from host_stream import HostStream
from kmeans_fits import assert_same_bits, chunks_of

from kernelproof import KMeans
from kernelproof.gpu import host_register as locking
from kernelproof.kmeans import dispatch
from kernelproof.kmeans.inputs.source import ArraySource

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux says whose memory is")
SIZE = locking.LEAST_BYTES


class Driver(HostStream):
    def __init__(self, willing=True):
        super().__init__()
        self.willing, self.locked = willing, set()

    def host_register(self, address, size):
        self.locked.update([address] * self.willing)
        return self.willing

    def host_unregister(self, address):
        self.locked.remove(address)


def is_taken(array, driver):
    with locking.locked_in_place(driver, torch.from_numpy(array)) as is_locked:
        return is_locked


def test_only_what_costs_no_memory_is_locked(tmp_path):
    array, driver = np.ones(SIZE + 999, np.uint8), Driver()
    array.tofile(tmp_path / "x")
    assert is_taken(array, driver) and is_taken(array[999:], driver)
    assert not is_taken(array[1000:], driver) and not is_taken(array, Driver(willing=False))
    for mode in "r+", "c":
        mapped = np.memmap(tmp_path / "x", mode=mode)
        assert mapped.all() and not is_taken(np.asarray(mapped), driver)
    assert not is_taken(np.zeros(1 << 33, np.uint8), driver)  # never touched
    assert not driver.locked


def test_a_slice_is_not_offered_for_locking():
    array, tensor = np.ones((8, 4), "f4"), torch.ones(8, 4)
    for whole in array, array.reshape(4, 8), tensor, tensor.numpy():
        assert ArraySource(whole).whole_allocation().nbytes == 128
    for other in array[1:], tensor[:7], tensor.numpy()[:7], tensor[1:].numpy(), array.T, array.astype(">f4"):
        assert ArraySource(other).whole_allocation() is None


def test_another_call_s_lock_is_not_relied_on(monkeypatch):
    array, driver = np.ones(2 * SIZE, np.uint8), Driver()
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda tensor: bool(driver.locked))
    with pytest.raises(KeyError), locking.locked_in_place(driver, torch.from_numpy(array[SIZE:])) as is_locked:
        assert is_locked and not is_taken(array, driver) and not locking.stays_pinned(torch.from_numpy(array))
        raise KeyError
    assert not driver.locked and is_taken(array, driver)


def test_an_interrupt_leaves_nothing_locked():
    class Interrupted(Driver):
        def host_register(self, address, size):
            super().host_register(address, size)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        is_taken(np.ones(SIZE, np.uint8), driver := Interrupted())
    assert not driver.locked


@pytest.fixture
def x():
    return torch.randint(50, (2**19, 128), dtype=torch.float16, generator=torch.Generator().manual_seed(0))


def fit(x):
    return KMeans(16, "random", max_iter=3, random_state=0).fit(x)


@pytest.mark.gpu
def test_a_fit_locks_an_array_until_it_ends(x, tmp_path, monkeypatch):
    expected, seen, assign = fit(x), [], dispatch.assign
    np.save(tmp_path / "x.npy", x.numpy())
    monkeypatch.setattr(dispatch, "assign", lambda *given: seen.append(x.is_pinned()) or assign(*given))
    with chunks_of(100_000):
        found = fit(x)
        assert all(seen) and seen and not x.is_pinned()
        assert found.cluster_centers_.equal(expected.cluster_centers_) and found.labels_.equal(expected.labels_)
        assert_same_bits(fit(np.load(tmp_path / "x.npy", mmap_mode="r")), fit(x.numpy()))
        x[-1] = torch.nan
        with pytest.raises(ValueError, match="NaN"):
            fit(x)
    assert not x.is_pinned()


@pytest.mark.gpu
def test_threads_fit_overlapping_rows(x):
    parts, together = [x, x[:300_000], x[200_000:], x], threading.Barrier(4)

    def repeated(rows):
        together.wait()
        return [fit(rows) for _ in range(3) if rows.cuda().cpu().equal(rows)]

    with chunks_of(70_000), ThreadPoolExecutor(4) as pool:
        for expected, fits in zip(list(map(fit, parts)), pool.map(repeated, parts), strict=True):
            assert len(fits) == 3
            for found in fits:
                assert_same_bits(found, expected)


@pytest.mark.gpu
def test_a_refusal_by_the_driver_leaves_no_error_behind(x):
    runtime = torch.cuda.cudart()
    with chunks_of(100_000):
        expected = fit(x)
        assert int(runtime.cudaHostRegister(x[1000:].data_ptr(), 1 << 20, 0)) == 0
        try:
            assert_same_bits(fit(x), expected)
        finally:
            runtime.cudaHostUnregister(x[1000:].data_ptr())
