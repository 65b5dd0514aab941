"""Notebook 25 on the CPU at a tiny size, and its arithmetic on times that are made up."""

import pandas as pd
import pytest
import torch

from kernelproof.kmeans import dispatch
from kernelproof.kmeans.chunked import pipeline
from kernelproof.lab import Run, Suite, Unavailable, style
from kernelproof.studies.flash_kmeans.experiments import out_of_core, projections
from kernelproof.studies.flash_kmeans.experiments.out_of_core import COMPUTE, LINK, STAGING
from kernelproof.studies.flash_kmeans.providers import FastKMeans, FlashKMeans, Ours, gpu_peers
from kernelproof.studies.flash_kmeans.workloads import MI, Case, Shape

DESIGN = FlashKMeans.name
NOTEBOOK = "25_kmeans_out_of_core"
PINNED, PAGEABLE, MAPPED = (
    f"{style.OURS}, {memory}" for memory in (out_of_core.PINNED, out_of_core.PAGEABLE, out_of_core.MAPPED)
)


@pytest.fixture(autouse=True)
def tiny(monkeypatch):
    monkeypatch.setattr(out_of_core, "ON_A_CPU", out_of_core.Sizes(512, [4], [4]))


def samples(k, seconds, n=8 * MI):
    rows = pd.DataFrame([*seconds.items()] * 3, columns=["contender", "seconds"])
    return rows.assign(**Case(Shape(n, k, 128)).columns())


def test_the_notebook(execute, monkeypatch):
    chunks, run = [], pipeline.run
    monkeypatch.setattr(pipeline, "run", lambda *given: chunks.append(len(given[1])) or run(*given))
    tables = execute(NOTEBOOK, seconds=1e-3).tables
    assert min(chunks) > 1
    assert tables["pilot"]["drift"].max() < 1e-5  # fastkmeans too, if it is installed: all have the same start
    assert set(tables["race"]["contender"]) == set(tables["pilot"]["contender"]) >= {style.OURS}
    assert len(tables["call_checks"]) == len(tables["pilot"]) == tables["calls"]["contender"].nunique()
    assert tables["call_checks"]["drift"].max() < 1e-5 and not tables["call_checks"]["wrong"].any()
    assert set(tables["overlap"]["contender"]) == {MAPPED, STAGING, COMPUTE}


def test_it_stops_when_ours_is_wrong(execute, monkeypatch):
    monkeypatch.setattr(dispatch, "sums", lambda *given, sums=dispatch.sums: sums(*given) + 1)
    with pytest.raises(AssertionError, match="fit differs from our assignment"):
        execute(NOTEBOOK)


def test_the_size_follows_the_time_and_the_host(project, shown, monkeypatch):
    # Four short fits and three long ones take 13 s.
    pilot = pd.DataFrame({"seconds_short": [0.25, 0.75], "seconds_long": [1, 2]})

    def rows(free, seconds):
        monkeypatch.setattr(out_of_core, "host_bytes", lambda: free)
        return out_of_core.Budget(Run(NOTEBOOK, device="cpu"), seconds).rows(pilot, share=1)

    assert [rows(2**40, 130), rows(2**23, 130), rows(2**40, 1)] == [5120, 2048, 512]
    with pytest.raises(ValueError, match="seconds: expected a positive number"):
        rows(2**40, -1)


def test_an_iteration_is_compared_with_its_slowest_part():
    overlap = samples(1024, {PINNED: 2.6, PAGEABLE: 2.2, MAPPED: 3.3, LINK: 2, STAGING: 3, COMPUTE: 1})
    overheads = out_of_core.overheads(overlap)
    assert overheads["slowest part"].tolist() == [LINK, LINK, STAGING]
    assert overheads["times that"].tolist() == pytest.approx([1.3, 1.1, 1.1])


def test_a_peer_that_failed_the_pilot_is_not_timed(project, shown):
    suite, case = (
        Suite(Run(NOTEBOOK, device="cpu"), [Ours(), Ours(name="peer"), Ours(name="idle")]),
        Case(Shape(1024, 4, 128)),
    )
    assert out_of_core.passed(suite, samples(4, {style.OURS: 1}, n=512), case, [style.OURS, "peer"]) == {style.OURS}
    assert suite.reason(case, "peer", "idle") == f"peer did not pass the pilot at {case}"


def test_fastkmeans_gets_its_quickest_setting_that_runs(monkeypatch):
    def seconds(settings):
        if settings["chunk_size_data"] == MI:
            raise RuntimeError("cannot compile")
        return (1 if settings["use_triton"] else 9) / settings["chunk_size_data"]

    monkeypatch.setattr(
        gpu_peers, "measure", lambda calls, **_: pd.DataFrame({"seconds": [c() for c in calls.values()]})
    )
    chosen, (failure,) = FastKMeans()._tune(seconds, torch.device("cuda"))
    assert chosen == {"use_triton": True, "chunk_size_data": MI // 4} and "cannot compile" in failure
    assert not FastKMeans(triton=False)._tune(seconds, torch.device("cuda"))[0]["use_triton"]
    with pytest.raises(Unavailable, match="none of its settings"):
        FastKMeans()._tune(lambda _: 1 / 0, torch.device("cpu"))


def test_projections():
    assert projections.extrapolated(samples(8, {DESIGN: 2}, n=10**7))["extrapolated seconds"].tolist() == [200]
    model = projections.modelled(samples(1000, {LINK: 2, STAGING: 3, COMPUTE: 8}, n=10**7), gpus=(1, 2, 4))
    exchange = (1000 * 129 * 8 + 1000 * 128 * 2) / 1.28e9  # bytes, over the link's bytes a second
    array, mapped = model["modelled seconds, array"], model["modelled seconds, mapped file"]
    assert array[:2].tolist() == mapped[:2].tolist() == pytest.approx([800, 400 + exchange], rel=1e-12)
    assert mapped[2] - array[2] == pytest.approx(300 - 200)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("k", "d"), [(16, 32), (128, 32), (128, 40), (192, 64), (64, 400)])
def test_fastkmeans_gets_its_triton_kernel_only_where_that_is_right(kernel_device, k, d):
    kernels = pytest.importorskip("fastkmeans.triton_kernels")
    values = torch.randn(129 + k + 1, d, generator=torch.Generator().manual_seed(0)).half().float().to(kernel_device)
    x, c, labels = values[:128], values[129:-1], torch.zeros(128, dtype=torch.long, device=kernel_device)
    kernels.triton_kmeans(x, x.square().sum(1), c, c.square().sum(1), labels)
    assert torch.equal(labels, torch.cdist(x.double(), c.double()).argmin(1)) == gpu_peers.fills_fastkmeans_tiles(k, d)
