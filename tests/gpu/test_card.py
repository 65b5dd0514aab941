"""The switch that makes a card act as a lesser one."""

import os
import subprocess
import sys

import pytest
import torch
from card_limits import CARDS

from kernelproof.gpu.card import SWITCH, Card, card_of, emulate
from kernelproof.gpu.device import resolve_device
from kernelproof.lab import project
from kernelproof.lab.results import provenance


def real(architecture, name="NVIDIA H100 80GB HBM3"):
    limits = CARDS[architecture]
    return Card(name, divmod(architecture, 10), 132, *limits[:2], 80 * 10**9)


@pytest.mark.parametrize("architecture", CARDS)
def test_hopper_takes_each_architecture_s_limits(architecture):
    card, limits = emulate(real(90), f"sm_{architecture}"), CARDS[architecture]
    assert (card.shared_limit, card.shared_per_multiprocessor) == limits[:2]
    assert (card.architecture, card.slow_float64, card.emulated) == (architecture, limits.slow_float64, True)


@pytest.mark.parametrize(
    ("setting", "architecture", "gigabytes"),
    [("7GB", 90, 7), ("sm_75,15GB", 75, 15), (" SM89, 7.5 gb ", 89, 7.5), ("sm_120", 120, 80)],
)
def test_settings(setting, architecture, gigabytes):
    card = emulate(real(90), setting)
    assert (card.architecture, card.memory_bytes) == (architecture, gigabytes * 10**9)
    assert card.emulated_architecture == (architecture != 90)


@pytest.mark.parametrize(
    ("architecture", "setting", "cause"),
    [
        *((90, setting, "expected an architecture") for setting in ["t4", "7", ",", "sm_897GB", "sm_89,sm_75"]),
        (90, "sm_70", "not one of"),
        (90, "81GB", "has 80.0 GB"),
        (90, "0GB", "has 80.0 GB"),
        *((own, f"sm_{other}", "cannot act") for own, other in [(75, 86), (89, 80), (80, 89), (100, 90), (120, 100)]),
    ],
)
def test_a_card_cannot_act_as_a_greater_one(architecture, setting, cause):
    with pytest.raises(ValueError, match=f"^{SWITCH}: .*{cause}"):
        emulate(real(architecture), setting)


def test_results_say_that_they_are_emulated(monkeypatch):
    card, device = emulate(real(90), "sm_89,7GB"), torch.device("cuda", 0)
    monkeypatch.setattr(project, "card_of", lambda device: card)
    assert project.resolve_label(None, "full", device) == "h100-emulating-sm89-7gb-full"
    assert provenance.card({"gpu": {"name": card.name}}) == "H100 emulating sm_89 with 7 GB"
    with pytest.raises(ValueError, match="real card's record"):
        project.resolve_label("reference-h100", "full", device)


UNDER_THE_SWITCH = """
import pytest, torch, triton, triton.language as tl
from kernelproof.gpu.card import free_memory
from kernelproof.gpu.device import gpu_facts, resolve_device

@triton.jit
def square(x, WIDTH: tl.constexpr):
    a = tl.load(x + tl.arange(0, 64)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :])
    b = tl.load(x + tl.arange(0, 64)[None, :] * WIDTH + tl.arange(0, WIDTH)[:, None])
    tl.store(x + tl.arange(0, 64)[:, None] * WIDTH + tl.arange(0, 64)[None, :], tl.dot(a, b))

device = resolve_device()
assert gpu_facts(device)["emulated"] and free_memory(device) <= 1e9
with pytest.raises(torch.OutOfMemoryError):
    torch.empty(11 * 10**8, dtype=torch.uint8, device=device)
x = torch.ones(64, 512, dtype=torch.float16, device=device)
ptx = square[(1,)](x, 64).asm["ptx"]
assert "mma.sync" in ptx and "wgmma" not in ptx and x[0, 0] == 64
with pytest.raises(triton.OutOfResources, match="101376"):
    square[(1,)](x, 512)
"""


@pytest.mark.gpu
def test_torch_and_triton_are_held_to_the_emulated_card(tmp_path):
    if card_of(resolve_device()).architecture < 86:
        pytest.skip("this card cannot act as sm_86")
    (script := tmp_path / "script.py").write_text(UNDER_THE_SWITCH)
    environment = {**os.environ, SWITCH: "sm_86,1GB"}
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
