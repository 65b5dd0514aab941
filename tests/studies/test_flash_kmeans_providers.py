"""The providers of libraries that need a GPU, on stand-ins for those libraries."""

import sys
from types import SimpleNamespace

import pytest
import torch
from triton_scripts import check_compile_script

from kernelproof.gpu import card
from kernelproof.lab import Process, Unavailable
from kernelproof.studies.flash_kmeans import cold_start, reference
from kernelproof.studies.flash_kmeans.providers import Autotuned, CuVS, FlashKMeans, FlashlibCute
from kernelproof.studies.flash_kmeans.workloads import Case, Shape

CPU = torch.device("cpu")
H100 = card.Card("NVIDIA H100", (9, 0), 132, 227 << 10, 228 << 10, 85 * 10**9)
CASE = Case(Shape(64, 4, 32))


@pytest.fixture
def modules(monkeypatch):
    def install(name, **attributes):
        monkeypatch.setitem(sys.modules, name, module := SimpleNamespace(**attributes))
        return module

    return install


def test_cuvs_gets_fp32_and_a_copy_of_the_start(modules):
    def fit(parameters, rows, centres, resources):
        assert (rows.dtype, parameters["init_method"], parameters["n_clusters"]) == (torch.float32, "Array", 4)
        centres.copy_(reference.lloyd(rows, centres, parameters["max_iter"])[-1])
        return centres, 0.0, parameters["max_iter"]

    modules("cuvs.cluster.kmeans", KMeansParams=dict, fit=fit)
    modules("rmm.mr", get_current_device_resource=list, set_current_device_resource=id, CudaAsyncMemoryResource=dict)
    modules("cuvs.common", Resources=lambda: SimpleNamespace(sync=lambda: None))
    (provider := CuVS()).load(CPU)
    lloyd = provider.lloyd(*CASE.generate(CPU, seed=0))
    first, later, again = lloyd(1), lloyd(3), lloyd(1)
    assert (
        later.iterations == 3 and torch.equal(first.centres, again.centres) and not first.centres.equal(later.centres)
    )


@pytest.fixture
def cute(modules, monkeypatch):
    def assign(x, c, **_):
        return module.euclid_assign_triton(x, c) if module.broken else module._dlpack_cache.setdefault("x", x)

    monkeypatch.setattr(card, "card_of", lambda _: H100)
    modules("flashlib._optional", has_cutedsl_sm90=lambda: True)
    modules("flashlib.primitives.kmeans")
    caches = {"_autotune_cache": {}, "_dlpack_cache": {}, "_pick_tile": lambda *_: (128, 64), "broken": False}
    name = "flashlib.primitives.kmeans.cutedsl.assign"
    return (module := modules(name, cutedsl_assign_euclid=assign, euclid_assign_triton=max, **caches))


@pytest.mark.parametrize(("tuned", "tiles"), [(None, []), ([CASE.shape], []), ([], [(128, 64, False)])])
def test_cute_is_spared_its_autotuner_only_when_asked(cute, tuned, tiles):
    (provider := FlashlibCute(tuned)).load(CPU)
    provider.lloyd(*CASE.generate(CPU, seed=0))
    assert list(cute._autotune_cache.values()) == tiles and not cute._dlpack_cache


def test_triton_is_not_timed_as_cute(cute):
    (provider := FlashlibCute()).load(CPU)
    cute.broken = True
    with pytest.raises(Unavailable, match="fell back"):
        provider.assign(*CASE.generate(CPU, seed=0))
    assert cute.euclid_assign_triton is max
    assert not provider.supports(Case(CASE.shape._replace(batch=2)))


@pytest.mark.parametrize("architecture", [75, 89, 100])
def test_cute_is_left_out_without_hopper_whatever_flashlib_sees(cute, monkeypatch, architecture):
    monkeypatch.setattr(card, "card_of", lambda _: card.emulate(H100, f"sm_{architecture}"))
    with pytest.raises(Unavailable, match=f"needs a Hopper card, sm_90, not sm_{architecture}"):
        FlashlibCute().load(CPU)


@pytest.mark.parametrize(("name", "untuned"), [("NVIDIA H100 80GB HBM3", False), ("NVIDIA L4", True)])
def test_a_card_that_the_release_does_not_know_is_a_departure(monkeypatch, name, untuned):
    pytest.importorskip("flash_kmeans")
    properties = SimpleNamespace(name=name, shared_memory_per_block_optin=H100.shared_limit)
    monkeypatch.setattr(card, "card_of", lambda _: H100)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    (release := FlashKMeans()).load(CPU)
    assert ["untuned" in note for note in release.departures] == [True] * untuned


@pytest.mark.thorough
@pytest.mark.parametrize("architecture", [75, 89])
def test_the_peers_tiles_fit_an_emulated_card(architecture):
    pytest.importorskip("flash_kmeans"), pytest.importorskip("flashlib")
    check_compile_script("compile_flash_kmeans_emulated.py", architecture)


@pytest.mark.parametrize(("stages", "same"), [(2, 1), (4, 0)])
def test_the_autotuners_choice_is_compared_with_the_heuristics(modules, monkeypatch, stages, same):
    best = SimpleNamespace(kwargs={"BLOCK_N": 64}, num_warps=4, num_stages=stages)
    modules("flash_kmeans.kmeans_triton_impl", batch_kmeans_Euclid=None)
    modules(
        "flash_kmeans.assign_euclid_triton",
        _need_split_d=lambda *_: False,
        _euclid_assign_kernel_autotuned=SimpleNamespace(configs=[best] * 5, best_config=best),
        _heuristic_euclid_config=lambda n, k, d, device, dtype: {"BLOCK_N": n, "num_warps": k, "num_stages": d // 16},
        euclid_assign_triton=lambda x, c, *_, **__: reference.nearest(x[0], c[0])[1][None],
    )
    monkeypatch.setattr(cold_start, "_inputs", [])
    cold_start.prepare(*CASE.shape[:3], torch.float16, CPU, 0)
    provider = Autotuned(most_configs=2, process=Process())
    report = cold_start.first_calls(provider.cold_import)
    assert (report["same_config"], report["configs"], report["wrong"], provider.process) == (same, 2, 0, Process())
