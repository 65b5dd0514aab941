from types import SimpleNamespace

import pytest
import torch

from kernelproof.cli import main
from kernelproof.gpu import device
from kernelproof.gpu.card import Card, emulate
from kernelproof.gpu.device import GpuUnusableError, gpu_facts, resolve_device
from kernelproof.kmeans.inputs.validation import working_device
from kernelproof.lab.project import card_nickname


@pytest.fixture
def machine(monkeypatch):
    """Pretend that there is one GPU, with the given software around it."""

    def pretend(*, starts=True, torch_cuda="13.0", driver=(13, 0), cupy=13, capability=(9, 0)):
        def cupy_major():
            if cupy is None:
                raise ImportError("No module named 'cupy'")
            return cupy

        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        answers = {"name": ("NVIDIA GPU",), "compute_cap": ("{}.{}".format(*capability),)}
        monkeypatch.setattr(device, "_query_driver", lambda field: answers.get(field, ()))
        monkeypatch.setattr(device, "card_of", lambda chosen: Card("NVIDIA GPU", capability, 56, 49152, 65536, 2**34))
        monkeypatch.setattr(device, "_driver_cuda", lambda: driver)
        monkeypatch.setattr(device, "_cupy_cuda_major", cupy_major)
        monkeypatch.setattr(torch.version, "cuda", torch_cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: starts)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)

    return pretend


@pytest.mark.parametrize("asked", [None, "cuda", "cuda:0", 0, torch.device("cuda")])
def test_a_working_gpu_comes_back_with_its_index(machine, asked):
    machine()
    assert resolve_device(asked) == torch.device("cuda", 0)


@pytest.mark.parametrize(
    ("software", "remedy"),
    [
        ({"starts": False, "torch_cuda": None}, r"built without CUDA.*\[cuda13\]"),
        ({"starts": False, "driver": (12, 4)}, r"driver supports only 12\.4.*\[cuda12\]"),
        ({"starts": False, "driver": (11, 8)}, "Update it"),
        ({"starts": False, "driver": None}, "driver does not load"),
        ({"capability": (6, 0)}, r'capability 6\.0.*7\.5 or later.*device="cpu"'),
        ({"capability": (7, 0), "cupy": None}, r"capability 7\.0"),
        ({"capability": (6, 1), "starts": False, "torch_cuda": None}, r"capability 6\.1"),
        ({"capability": (12, 0), "torch_cuda": "12.6", "cupy": 12}, r"needs CUDA 12\.8"),
        ({"capability": (10, 3), "torch_cuda": "12.8", "cupy": 12}, r"needs CUDA 12\.9"),
        ({"cupy": None}, "pip install cupy-cuda13x`"),
        ({"cupy": 12}, "Uninstall cupy-cuda12x"),
    ],
)
def test_an_unusable_gpu_is_an_error_with_the_remedy(machine, software, remedy, capsys):
    machine(**software)
    with pytest.raises(GpuUnusableError, match=remedy):
        resolve_device()
    assert resolve_device("cpu") == torch.device("cpu")
    assert main(["doctor"]) == 1
    assert "UNUSABLE" in capsys.readouterr().out


@pytest.mark.parametrize("starts", [True, False])
def test_kaggles_p100_is_told_to_choose_the_t4(machine, monkeypatch, capsys, starts):
    machine(capability=(6, 0), torch_cuda="12.8", cupy=12, starts=starts)
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Interactive")
    assert main(["doctor"]) == 1
    said = capsys.readouterr().out
    assert "On Kaggle, choose the T4" in said and "ready" not in said


@pytest.mark.parametrize("setting", [None, "sm_75,15GB"])
def test_doctor_shows_the_cards_limits_and_says_when_it_is_emulated(machine, monkeypatch, capsys, setting):
    machine()
    card = Card("NVIDIA H100", (9, 0), 132, 227 * 1024, 228 * 1024, 85 * 10**9)
    card = emulate(card, setting) if setting else card
    for module in "kernelproof.gpu.device", "kernelproof.gpu.card":
        monkeypatch.setattr(f"{module}.card_of", lambda chosen: card)
    monkeypatch.setattr("kernelproof.gpu.card.free_memory", lambda chosen: 14e9)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda chosen: SimpleNamespace(L2_cache_size=2**25))
    assert main(["doctor"]) == 0
    said = capsys.readouterr().out
    limits = ["14.0 of 15.0 GB", "64 KB", "slow float64"] if setting else ["14.0 of 85.0 GB", "227 KB", "132 SMs"]
    assert all(limit in said for limit in limits)
    assert ("EMULATED" in said) == bool(setting)


def test_doctor_names_a_wrong_emulation_setting(machine, monkeypatch, capsys):
    machine()
    real = device.card_of(None)
    monkeypatch.setattr(device, "card_of", lambda chosen: emulate(real, "t4"))
    assert main(["doctor"]) == 1
    assert "KERNELPROOF_EMULATE: expected" in capsys.readouterr().out


def test_k_means_refuses_data_that_is_already_on_an_old_card(machine):
    machine(capability=(6, 0))
    with pytest.raises(GpuUnusableError, match=r"capability 6\.0"):
        working_device(None, SimpleNamespace(device=torch.device("cuda", 0)))


def test_an_amd_card_is_refused_before_it_is_asked_for_cuda_s_limits(machine, monkeypatch):
    machine(torch_cuda=None)
    monkeypatch.setattr(device, "card_of", None)
    with pytest.raises(GpuUnusableError, match="need an NVIDIA GPU"):
        resolve_device()


def test_hiding_the_gpu_chooses_the_cpu(machine, monkeypatch):
    machine(starts=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert resolve_device() == torch.device("cpu")
    with pytest.raises(GpuUnusableError, match="No NVIDIA GPU is visible"):
        resolve_device("cuda")


@pytest.mark.parametrize(
    ("asked", "error"),
    [("gpu", ValueError), ("meta", ValueError), (-1, ValueError), (3, ValueError), (True, TypeError)],
)
def test_bad_devices(machine, asked, error):
    machine()
    with pytest.raises(error, match=r"^device: "):
        resolve_device(asked)


@pytest.mark.parametrize(
    ("name", "nickname"),
    [
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA A100-SXM4-80GB", "a100"),
        ("NVIDIA GeForce RTX 4070 Ti", "rtx4070ti"),
        ("Tesla T4", "t4"),
        ("NVIDIA TITAN V", "gpu"),
        ("NVIDIA H100 80GB HBM3 emulating sm_89 with 7 GB", "h100-emulating-sm89-7gb"),
        ("NVIDIA TITAN RTX emulating 7.5 GB", "gpu-emulating-7.5gb"),
    ],
)
def test_card_nicknames(name, nickname):
    assert card_nickname(name) == nickname


@pytest.mark.gpu
def test_facts_of_the_real_gpu():
    facts = gpu_facts(resolve_device())
    assert facts["name"].startswith(torch.cuda.get_device_name())
    assert facts["memory_bytes"] > facts["l2_bytes"] > 0
    assert int(facts["driver_cuda"].split(".")[0]) >= 12
