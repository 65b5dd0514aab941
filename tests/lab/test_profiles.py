"""Which profile a card gets, and how long a run says that it will take."""

import ctypes
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from kernelproof.gpu import driver
from kernelproof.lab import Contender, Run, measure
from kernelproof.lab.project import Project, resolve_profile
from kernelproof.lab.runner import estimate

NOTEBOOKS = [path.stem for path in Project(Path(__file__).parents[2]).notebooks()]
GPU = torch.device("cuda", 0)


@pytest.fixture
def card(monkeypatch):
    """A driver that reports this memory clock and bus, under their numbers in cuda.h."""

    def install(megahertz, bits):
        def attribute(value, number, device):
            ctypes.cast(value, ctypes.POINTER(ctypes.c_int))[0] = {36: 1000 * megahertz, 37: bits}[number]

        fake = SimpleNamespace(cuInit=lambda _: 0, cuDeviceGet=lambda *_: 0, cuDeviceGetAttribute=attribute)
        monkeypatch.setattr(driver, "library", lambda: fake)
        driver.memory_bandwidth.cache_clear()

    yield install
    driver.memory_bandwidth.cache_clear()


@pytest.mark.parametrize(
    ("megahertz", "bits", "gigabytes", "profile"),
    [
        pytest.param(5001, 256, 320, "lean", id="T4"),
        pytest.param(7501, 192, 360, "lean", id="RTX 3060"),
        pytest.param(6251, 192, 300, "lean", id="L4"),
        pytest.param(10501, 384, 1008, "lean", id="RTX 4090"),
        pytest.param(1215, 5120, 1555, "full", id="A100"),
        pytest.param(1593, 5120, 2039, "full", id="H100 PCIe"),
        pytest.param(2619, 5120, 3352, "full", id="H100"),
        pytest.param(0, 0, 0, "lean", id="reports nothing"),
    ],
)
def test_the_default_follows_the_reported_bandwidth(card, megahertz, bits, gigabytes, profile):
    card(megahertz, bits)
    assert round(driver.memory_bandwidth(0) / 1e9) == gigabytes
    assert resolve_profile(None, GPU) == profile
    assert [resolve_profile(asked, GPU) for asked in ("quick", "lean", "full")] == ["quick", "lean", "full"]


@pytest.mark.gpu
def test_the_reported_bandwidth_is_near_the_measured():
    source = torch.rand(1 << 27, device=GPU)
    copy = torch.empty_like(source)
    seconds = measure({"copy": Contender(lambda: copy.copy_(source), "events")}, device=GPU)["seconds"].min()
    assert 0.5 < 2 * source.nbytes / seconds / driver.memory_bandwidth(0) < 1.1


def test_lean_is_quick_unless_it_has_a_value_and_a_gpu(project):
    run = Run("11_bpe_latency", device="cpu", profile="lean")
    assert (run.label, run.pick(quick=1, lean=2, full=3), run.pick(cpu=0, quick=1, lean=2, full=3)) == (
        "cpu-lean",
        1,
        0,
    )
    run.judge("gputok.speedup_hf", 12.0, departures=["first"])
    assert run.results().manifest["findings"]["gputok.speedup_hf"]["departures"][-2:] == [
        "first",
        "the lean profile, with fewer cases and samples",
    ]
    run.on_gpu = True
    assert (run.pick(quick=1, full=3), run.pick(quick=[1], lean=[], full=[3])) == (1, [])


def test_every_notebook_has_an_estimate_which_a_slower_machine_lengthens():
    for name in NOTEBOOKS:
        h100, t4 = (estimate.seconds(name, "full", *machine) for machine in [(3350e9, 16), (320e9, 2)])
        assert 0 < h100 < t4 and 0 < estimate.seconds(name, "lean", 320e9, 2) <= t4


def test_the_estimate_says_what_it_comes_from_and_what_it_leaves_out():
    line = estimate.describe([*NOTEBOOKS, "60_mine"], "lean", 320e9, 2)
    assert all(part in line for part in ("estimate", "H100", "320 GB/s and 2 cores", "not counting 60_mine"))
    assert "about 5 min" in estimate.describe(NOTEBOOKS, "quick", None, 2)
    for unknown in (["60_mine"], "lean", 320e9), (NOTEBOOKS, "full", None), (NOTEBOOKS, "lean", 0):
        assert estimate.describe(*unknown, 2) == ""


def test_the_lean_estimate_is_the_measured_time_with_two_cores_and_half_of_it_with_sixteen():
    def total(bandwidth, cores):
        timed = set(NOTEBOOKS) - {"00_scorecard", "26_kmeans_whole_fits"}
        return sum(estimate.seconds(name, "lean", bandwidth, cores) for name in timed)

    assert [total(float("inf"), cores) for cores in (2, 16, 64)] == pytest.approx([1047, 1047 / 2, 1047 / 2])
    assert total(335e9, 2) - 1047 == pytest.approx(10 * (total(3350e9, 2) - 1047)) and total(3350e9, 2) > 1047
    assert estimate.seconds("04_build_tbe", "full", float("inf"), 2) == 48
