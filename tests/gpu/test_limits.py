"""The check that holds launches to a card's limits catches each kind of excess."""

import pytest
from card_limits import CARDS, DoesNotFit, Usage, check_launch
from triton_scripts import check_compile_script, require_compilers

from kernelproof.gpu.card import SHARED_LIMITS
from kernelproof.gpu.jit import HOPPER_ONLY, CompileError, Program

HOLDS_VALUES = """
extern "C" __global__ void BOUNDS hold(volatile float* x) {
  __shared__ float kept[STATIC_BYTES / 4];
  float values[VALUES];
  _Pragma("unroll") for (int i = 0; i < VALUES; ++i) values[i] = x[i];
  kept[threadIdx.x] = values[0];
  __syncthreads();
  _Pragma("unroll") for (int i = 0; i < VALUES; ++i) x[i] = values[i] + kept[blockIdx.x];
  EXTRA;
}
"""


@pytest.fixture
def launch(tmp_path):
    require_compilers()
    from compile_only import Card

    (path := tmp_path / "hold.cu").write_text(HOLDS_VALUES)

    def launch(architecture, blocks=1, threads=32, shared_bytes=0, options=(), **constants):
        card, constants = Card(architecture), {"BOUNDS": "", "STATIC_BYTES": 4096, "VALUES": 1, "EXTRA": ""} | constants
        card.launch(Program(path, constants, options), "hold", blocks, threads, shared_bytes=shared_bytes)
        return card.launches[-1]

    return launch


def test_the_library_knows_the_same_cards():
    assert {architecture: card.shared_per_block for architecture, card in CARDS.items()} == SHARED_LIMITS


@pytest.mark.parametrize("architecture", CARDS)
def test_static_and_dynamic_shared_memory_count_together(launch, architecture):
    room = CARDS[architecture].shared_per_block - 4096
    assert launch(architecture, shared_bytes=room).resident == 1
    with pytest.raises(DoesNotFit, match="shared memory"):
        launch(architecture, shared_bytes=room + 1)


@pytest.mark.parametrize(
    ("fits", "change", "excess"),
    [
        ({"VALUES": 100, "threads": 512}, {"threads": 1024}, "registers per block"),
        ({"VALUES": 100, "BOUNDS": "__launch_bounds__(512)"}, {"BOUNDS": "__launch_bounds__(1024)"}, "spills"),
        ({"threads": 1024}, {"threads": 1056}, "threads per block"),
        ({"BOUNDS": "__launch_bounds__(64)", "threads": 64}, {"threads": 96}, "threads per block"),
        ({"BOUNDS": "__launch_bounds__(512, 3)"}, {"architecture": 75}, "threads per SM"),
        ({"BOUNDS": "__launch_bounds__(32, 24)"}, {"architecture": 86}, "blocks per SM"),
        ({"blocks": 2**31 - 1}, {"blocks": 2**31}, "blocks along x"),
        ({"options": (HOPPER_ONLY,), "architecture": 90}, {"architecture": 100}, "sm_90a"),
    ],
)
def test_an_excess_in_cuda_is_caught(launch, fits, change, excess):
    fits = {"architecture": 89} | fits
    assert launch(**fits).resident >= 1
    with pytest.raises(DoesNotFit, match=excess):
        launch(**fits | change)


def test_an_instruction_that_the_card_lacks_is_caught(launch):
    launch(80, EXTRA='asm volatile("cp.async.commit_group;")')
    with pytest.raises(CompileError, match="sm_80"):
        launch(75, EXTRA='asm volatile("cp.async.commit_group;")')


def test_an_excess_in_triton_is_caught():
    check_compile_script("compile_excesses.py")


@pytest.mark.parametrize(
    ("change", "excess"), [({"registers": 256}, "registers per thread"), ({"tensor_memory": 1024}, "tensor memory")]
)
def test_an_excess_that_the_assembler_never_gives_is_caught_too(change, excess):
    with pytest.raises(DoesNotFit, match=excess):
        check_launch(100, Usage("kernel", 32, 0, 0)._replace(**change), (1,), 32, 0)


@pytest.mark.parametrize(
    ("architecture", "registers", "shared", "threads", "blocks"),
    [(75, 32, 0, 256, 4), (89, 32, 0, 256, 6), (90, 65, 0, 256, 3), (86, 32, 50 * 1024, 32, 1), (86, 32, 0, 32, 16)],
)
def test_resident_blocks(architecture, registers, shared, threads, blocks):
    assert check_launch(architecture, Usage("kernel", registers, 0, 0), (1,), threads, shared) == blocks
