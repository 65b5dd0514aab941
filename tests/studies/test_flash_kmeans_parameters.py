"""What the k-means notebooks' parameters do to the points, the launches and the verdicts."""

import hashlib
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from marks import thorough
from triton_scripts import check_compile_script

from kernelproof.lab import Run, Unavailable
from kernelproof.studies.flash_kmeans import vector_file, vector_sets
from kernelproof.studies.flash_kmeans.experiments import out_of_core
from kernelproof.studies.flash_kmeans.parameters import Choices, Setup, iteration_map
from kernelproof.studies.flash_kmeans.providers import FastKMeansWhole, FlashlibCute
from kernelproof.studies.flash_kmeans.workloads import ASSIGN, CLUSTERED, OFFSET, Case, Shape

CPU = torch.device("cpu")
POINTS = np.random.default_rng(0).normal(size=(320, 6)).astype(np.float32)

pytestmark = pytest.mark.usefixtures("project", "shown")


@pytest.fixture
def saved(tmp_path):
    def save(array=POINTS, name="mine.npy"):
        np.save(tmp_path / name, array)
        return str(tmp_path / name)

    return save


def run_with(on_gpu=False, **parameters):
    run = Run("21_kmeans_assign", device="cpu", profile="full", **parameters)
    run.on_gpu = on_gpu
    if on_gpu:
        run.machine["gpu"] = {"name": "NVIDIA H100", "capability": "9.0", "memory_bytes": 80 * 10**9}
    return run


def departures(run):
    return run.results().manifest.get("departures", [])


def test_the_defaults_are_the_papers_set_up():
    assert Setup(run := run_with(on_gpu=True), ASSIGN, paper=Shape(1, 1, 1)).case == Case(ASSIGN)
    assert not departures(run)


def test_each_choice_reaches_the_points_and_is_listed():
    run = run_with(shape=[500, 4, 3], dtype="bf16", data="offset", tile=[32, 64, 8])
    setup = Setup(run, ASSIGN, paper=ASSIGN)
    x, start = setup.case.generate(CPU, 0)
    assert (x.shape, start.shape, x.dtype, round(float(x.double().mean()))) == (
        (1, 500, 3),
        (1, 4, 3),
        torch.bfloat16,
        100,
    )
    assert setup.tile.config() == {"BLOCK_N": 32, "BLOCK_K": 64, "num_warps": 8}
    assert departures(run) == [
        "the points are Gaussian + 100, not Gaussian",
        "rounding can decide the release's labels on them",
        "bf16, not fp16",
        "the release's tile is set to 32 × 64, 8 warps, in place of its heuristic's",
        "N × K × d is 500 × 4 × 3, not 1M × 8,192 × 128",
    ]


@pytest.mark.parametrize(
    ("default", "shape", "expected"),
    [(ASSIGN, None, (320, 10, 6)), (Shape(100, 50, 128), None, (100, 50, 6)), (ASSIGN, [200, 90, 6], (200, 90, 6))],
)
def test_a_files_first_rows_are_the_points(saved, default, shape, expected):
    case = Setup(run := run_with(vectors=[saved()], shape=shape), default).case
    (x,), (start,) = case.generate(CPU, 0)
    rows = POINTS[: expected[0]]
    assert case.shape[:3] == expected and "mine.npy" in str(case) and np.array_equal(x, rows)
    assert len(drawn := set(map(tuple, start.tolist()))) == expected[1] and drawn <= set(map(tuple, rows.tolist()))
    assert run.results().manifest["data"]["mine.npy"]["sha256"] == hashlib.sha256(rows).hexdigest()


@pytest.mark.parametrize(
    ("array", "dtype", "rounded"),
    [
        (POINTS, "fp16", True),
        (POINTS.astype(np.float16), "fp16", False),
        ((POINTS * 9).astype(np.int8), "fp16", False),
        ((POINTS * 60).astype(np.uint8), "fp32", False),  # fp16 holds the values, but not their squared norms
        ((POINTS * 1e8).astype(np.int64) + 1, "fp32", True),
        (POINTS * np.float32(1e-5), "fp32", False),
    ],
)
def test_a_gpu_gets_fp16_unless_the_points_need_more_range(saved, array, dtype, rounded):
    run = run_with(on_gpu=True, vectors=[saved(array)])
    assert Setup(run, ASSIGN).case.dtype == dtype
    source, *others = departures(run)
    assert "mine.npy" in source and ("rounded" in source) == rounded and len(others) == (dtype == "fp32")


def test_offset_points_get_fp32_too():
    assert Setup(run_with(on_gpu=True, data="offset"), ASSIGN).case == Case(ASSIGN, "fp32", OFFSET)


def test_of_several_files_the_first_is_timed_and_that_is_said(saved):
    assert Setup(run := run_with(vectors=[saved(), saved(name="other.npy")]), ASSIGN).case.data == "mine.npy"
    assert "only the first of the 2 files is timed" in departures(run)


def test_a_start_is_found_among_mostly_equal_rows(saved):
    array = np.zeros((3000, 2), np.float32)
    array[[5, 2999], 0] = 1, 2
    _, start = Setup(run_with(vectors=[saved(array)], shape=[3000, 3, 2]), ASSIGN).case.generate(CPU, 0)
    assert sorted(start[0, :, 0].tolist()) == [0, 1, 2]


@pytest.mark.parametrize(
    ("array", "parameters", "message"),
    [
        (None, {"dtype": "half"}, "dtype: expected one of fp16, bf16, fp32"),
        (None, {"data": "sift"}, "data: expected one of"),
        (None, {"tile": [64]}, "tile: expected"),
        (None, {"tile": [64, 100]}, "tile: expected"),
        (None, {"tile": [64, 64, 3]}, "tile: expected"),
        (None, {"shape": [2**31, 2, 2]}, "shape: expected N at most"),
        (None, {"shape": [2**30, 2, 4096]}, "shape: the points take"),
        (POINTS, {"data": "clustered"}, "data: .* only one"),
        (POINTS, {"shape": [321, 2, 6]}, "shape: asks for 321 rows"),
        (POINTS, {"shape": [100, 2, 7]}, "shape: d is 7"),
        (POINTS * 1e5, {"dtype": "fp16"}, "dtype: mine.npy has values beyond the range of fp16"),
        (POINTS.astype(float) * 1e40, {}, "vectors: mine.npy has values beyond the range of fp32"),
        (POINTS[:2], {}, "vectors: mine.npy needs at least three rows"),
        (POINTS[:, :1] > 0.0, {}, "vectors: mine.npy has dtype bool"),
        (np.sign(POINTS[:, :1]), {}, "vectors: mine.npy has only 2 different rows"),
        (np.ones((3, 4097)), {}, "vectors: mine.npy has 4,097 dimensions"),
    ],
)
def test_bad_parameters(saved, array, parameters, message):
    with pytest.raises(ValueError, match=f"^{message}[^\n]*$"):
        Setup(run_with(vectors=None if array is None else [saved(array)], **parameters), ASSIGN)


def test_the_map_follows_the_shape_and_the_file(saved):
    def shapes(**parameters):
        setup, grid = iteration_map(run_with(on_gpu=True, **parameters))
        assert setup.case in grid
        return [case.shape[:3] for case in grid]

    assert shapes(shape=[900, 8, 5]) == [(900, 8, 5)]
    assert shapes(shape=[900, 8, 5], map_points=[100]) == [(100, 8, 5), (900, 8, 5)]
    assert shapes(vectors=[saved()]) == [(320, 10, 6)]
    assert shapes(vectors=[saved()], map_points=[100, 300], map_clusters=[40]) == [(100, 40, 6), (300, 40, 6)]
    assert shapes(vectors=[saved()], map_clusters=[4, 40]) == [(320, 4, 6), (320, 40, 6)]
    for name, value in {"map_points": [9000], "map_clusters": [320], "shape": [9, 1, 6]}.items():
        with pytest.raises(ValueError, match=f"^{name}: "):
            shapes(vectors=[saved()], **{name: value})


def test_out_of_core_takes_what_the_host_has_room_for(saved, monkeypatch):
    monkeypatch.setattr(vector_file, "host_bytes", lambda: 200 * vector_file.COPIES * POINTS[0].nbytes)
    budget = out_of_core.Budget(run_with(on_gpu=True, vectors=[saved()]), None)
    assert (budget.pilot_rows, budget.race_clusters, budget.overlap_clusters) == (200, [6], [6])
    assert np.array_equal(out_of_core.Streamed(budget.whole_call(6), CPU, 0).x, POINTS[:200])
    with pytest.raises(ValueError, match=r"^shape: asks for 300 rows, .* room for, only 200"):
        out_of_core.Budget(run_with(vectors=[saved()], shape=[300, 4, 6]), None)


def test_streamed_parts_share_their_blobs(monkeypatch):
    monkeypatch.setattr(out_of_core, "MI", 200)
    first, second = out_of_core.Streamed(Case(Shape(400, 16, 64), "fp32", CLUSTERED), CPU, 0).x.split(200)
    assert 0 < torch.cdist(first, second).amin(1).max() < 2 * 64**0.5  # other blobs would be twice as far


def test_exactness_takes_every_choice(saved, monkeypatch):
    monkeypatch.setattr(vector_sets, "fetch_from_hub", lambda *_: None)
    run = run_with(shape=[50, 4, 3], dtype="bf16", data="clustered", vectors=[saved()], tile=[16, 16])
    sets, _ = vector_sets.load(run, Choices(run), vector_sets.GPT2_ON_HUB, 64)
    assert (sets[0].name, sets[0].x.shape, sets[-1].name) == ("clustered, bf16", (1, 50, 3), "mine.npy, bf16")
    assert {each.x.dtype for each in sets} == {torch.bfloat16} and len(departures(run)) == 5


def test_a_peer_that_cannot_take_a_dtype_says_so():
    x, start = (case := Case(Shape(64, 4, 32), "bf16")).generate(CPU, 0)
    assert FlashlibCute(judged=case).supports(case) and not FlashlibCute().supports(case)
    with pytest.raises(Unavailable, match="only on fp16"):
        FlashlibCute().assign(x, start)
    with pytest.raises(Unavailable, match="no bf16"):
        FastKMeansWhole().stream(x[0], start[0], 0)


@pytest.mark.skipif(not find_spec("flash_kmeans"), reason="needs flash-kmeans")
@pytest.mark.parametrize("arguments", [thorough((128, 256, 128, 8, 2)), thorough((768, 32, 32))])
def test_the_release_is_launched_at_the_tile(arguments):
    check_compile_script("compile_flash_kmeans_tile.py", *arguments)
