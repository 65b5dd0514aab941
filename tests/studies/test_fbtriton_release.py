"""The provider for torchrec's Triton TBE: on a stand-in, and on the real code if a folder is named."""

import os
import sys
from dataclasses import replace

import pytest
import torch
from torchrec_stand_in import write_release

from kernelproof.gpu.card import Card
from kernelproof.lab import Run, Suite, Unavailable
from kernelproof.studies.fbtriton import providers, release
from kernelproof.studies.fbtriton.experiments.passes import Step
from kernelproof.studies.fbtriton.providers import (
    BACKWARD,
    FIXED_THRESHOLD,
    LAYERS,
    RELEASE,
    RELEASE_EARLY_SORT,
    with_threshold,
)
from kernelproof.studies.fbtriton.release import Release
from kernelproof.studies.fbtriton.workloads import Bags

fbgemm, fbgemm_config = map(pytest.importorskip, ["fbgemm_gpu", "fbgemm_gpu.config"])

CPU = torch.device("cpu")
MIXED = Bags("mixed", rows=(500, 40, 9), widths=(4, 64, 132), bags=(9, 70, 2), batch=48, ragged=True)

pytestmark = pytest.mark.usefixtures("project", "shown")


@pytest.fixture
def suite_of(monkeypatch):
    monkeypatch.setattr(fbgemm, "__variant__", "cuda")
    monkeypatch.setattr(Release, "needs_gpu", False)
    yield lambda *chosen: Suite(Run("34_tbe_step", device="cpu"), chosen)
    LAYERS.keep_only((), CPU)


def test_fbgemm_is_left_out_on_a_card_that_its_build_has_no_kernels_for(monkeypatch):
    def launch(_):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    gpu, ones = torch.device("cuda", 0), torch.ones
    monkeypatch.setattr(fbgemm, "__variant__", "cuda")
    monkeypatch.setattr(providers, "card_of", lambda device: Card("Tesla T4", (7, 5), 40, 2**16, 2**16, 2**34))
    monkeypatch.setattr(torch, "ones", lambda size, dtype, device: ones(size, dtype=dtype))
    providers.require_fbgemm_cuda(gpu)  # a build from source
    monkeypatch.setattr(torch.ops.fbgemm, "asynchronous_complete_cumsum", launch)
    with pytest.raises(Unavailable, match="kernels for sm_75"):
        providers.require_fbgemm_cuda(gpu)


def test_it_runs_without_the_rest_of_torchrec_and_its_stand_ins_do_not_leak(suite_of, tmp_path):
    gates = list(fbgemm_config.FeatureGateName)
    suite = suite_of(Release(write_release(tmp_path / "authors")))
    assert set(suite.measure(Step, [MIXED]).samples["contender"]) == {RELEASE}
    assert suite.providers[RELEASE].code.startswith("authors' code (torchrec sha256:")
    assert list(fbgemm_config.FeatureGateName) == gates
    assert not [name for name in sys.modules if name == "torchrec" or name.startswith("ads_mkl")]

    module = LAYERS.get(suite.providers[RELEASE], MIXED, CPU).module
    assert module.optimized and module.others["bag_size_hints"] == [9, 70, 2]
    assert module.gates[0] is False and module.gates[1] in gates


def test_each_candidate_reaches_the_backward_config_and_is_taken_back(suite_of, tmp_path):
    provider = suite_of(Release(write_release(tmp_path / "authors"))).providers[RELEASE]
    call, seen = Step(MIXED, CPU, seed=0).prepare(provider), []
    for settings in *provider.candidates(MIXED, BACKWARD).values(), {}:
        call.layer.configure(settings)
        call.step()
        seen.append(tuple(vars(call.layer.module.config).values())[:3])
    large = release.BLACKWELL_GRID
    assert seen == [(1, 2, True), (large, 2, True), (1, 2, False), (large, 2, False), (1, 2, True)]
    assert len(provider.candidates(replace(MIXED, widths=(4, 32, 8)), BACKWARD)) == 2  # one bucket


def test_the_threshold_and_the_dtype_reach_it_with_every_candidate(suite_of, tmp_path):
    provider = suite_of(*with_threshold([Release(write_release(tmp_path / "authors"))], 16)).providers[RELEASE]
    call = Step(replace(MIXED, dtype=torch.float32), CPU, seed=0).prepare(provider)
    call.configure()
    call.step()
    assert call.tuned and call.layer.module.config.long_run_threshold == 16
    assert call.layer.tables[0].dtype == torch.float32
    assert provider.code.endswith("changed to a threshold of 16")


@pytest.mark.parametrize(("threshold", "loaded"), [(16, []), (256, [RELEASE])])
def test_a_version_with_a_fixed_threshold_runs_with_no_other(suite_of, tmp_path, threshold, loaded):
    suite = suite_of(*with_threshold([Release(write_release(tmp_path / "authors", threshold=""))], threshold))
    assert list(suite.providers) == loaded


def test_a_wrong_release_is_left_out(suite_of, tmp_path):
    suite = suite_of(Release(write_release(tmp_path / "authors", error=1.1)))
    assert suite.measure(Step, [MIXED]).samples.empty
    assert "in its weights" in suite.reason(MIXED, RELEASE)


def test_an_installed_torchrec_is_used_and_a_missing_one_is_explained(suite_of, tmp_path, monkeypatch):
    assert "see authors_code" in suite_of(Release(tmp_path)).reason("", RELEASE)
    monkeypatch.syspath_prepend(write_release(tmp_path / "site") / "checkout")
    assert list(suite_of(Release()).providers) == [RELEASE]


@pytest.mark.gpu
@pytest.mark.parametrize("threshold", [None, 16])
@pytest.mark.parametrize("weighted", [False, True])
def test_the_real_release_passes_the_check(weighted, threshold):
    folder = os.environ.get("KERNELPROOF_TEST_AUTHORS_CODE")
    if not folder or not Release(folder).folder or fbgemm.__variant__ != "cuda":
        pytest.skip("needs torchrec's triton_tbe in $KERNELPROOF_TEST_AUTHORS_CODE, and FBGEMM's CUDA build")
    providers = [Release(folder), Release(folder, RELEASE_EARLY_SORT, hoist_transpose_to_forward=True)]
    suite = Suite(Run("34_tbe_step"), with_threshold(providers, threshold))
    if any(reason == FIXED_THRESHOLD for reason in suite.left_out.values()):
        pytest.skip("this version's threshold is fixed")
    samples, _ = suite.measure(Step, [replace(MIXED, weighted=weighted)], samples=1)
    assert set(samples["contender"]) == {RELEASE, RELEASE_EARLY_SORT}, suite.left_out
