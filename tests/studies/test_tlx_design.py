import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from marks import thorough
from triton_scripts import check_compile_script

from kernelproof.gpu.card import card_of
from kernelproof.studies.tlx import design

GPU = torch.device("cuda")
NAMES = "w_user", "w_cand", "user", "cand", "cand_to_user"
# M, N, K of a user, K of a candidate
PUBLISHED = 433, 256, 1184, 872
RAGGED = 131, 136, 8, 72  # no side fills its last tile, and K is shorter than any pipeline

ALL_FUSED_SETTINGS = *design.FUSED_SETTINGS, *design.NARROW_FUSED_SETTINGS, *design.TURING_FUSED_SETTINGS

each_step = pytest.mark.parametrize("step", [design.fused, design.persistent], ids=["fused", "persistent"])


def draw(sizes, users, candidates, device, dtype=torch.float16, seed=0):
    """The mapping is unsorted, and may leave users idle."""
    m, n, k_user, k_cand = sizes
    generator = torch.Generator(device).manual_seed(seed)
    shapes = (m, k_user), (m, k_cand), (users, k_user, n), (candidates, k_cand, n)
    operands = [torch.randn(shape, generator=generator, device=device).to(dtype) for shape in shapes]
    return *operands, torch.randint(users, (candidates,), generator=generator, device=device, dtype=torch.int32)


def assert_right(out, w_user, w_cand, user, cand, cand_to_user):
    from_user = (w_user.double() @ user.double())[cand_to_user.long()]
    from_cand = w_cand.double() @ cand.double()
    assert out.shape == from_cand.shape and out.dtype == cand.dtype and out.is_contiguous()
    # Three roundings of half a unit each, and room for the sums in fp32 where they cancel.
    allowed = 1.5 * torch.finfo(cand.dtype).eps * (from_user.abs() + from_cand.abs()) + 0.005
    assert ((out - from_user - from_cand).abs() <= allowed).all()


def assert_bad_input_stays_in_its_candidate(step, device):
    *operands, cand_to_user = draw(RAGGED, 2, 4, device)
    cand_to_user[:2] = torch.tensor([0, 1])
    clean = step(*operands, cand_to_user)
    cand_to_user[:2] = torch.tensor([-1, 2**31 - 1])
    operands[-1][3] = torch.nan
    out = step(*operands, cand_to_user)
    assert torch.equal(out[:3], clean[:3]) and out[3].isnan().all()


def skip_unless_it_runs(step, settings=None):
    if settings in ALL_FUSED_SETTINGS and settings not in design.fused_settings(card_of(GPU)):
        pytest.skip("for another card")
    if step is design.persistent and (obstacle := design.persistent_obstacle(torch.empty(1, 8, 8, device=GPU))):
        pytest.skip(obstacle)


@pytest.fixture
def interpreter():
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("the real kernels run instead")
    return torch.device("cpu")


@pytest.mark.parametrize("settings", [design.FUSED_SETTINGS[0], *design.TURING_FUSED_SETTINGS], ids=str)
@pytest.mark.parametrize(
    ("sizes", "users", "candidates"), [(RAGGED, 3, 4), ((1, 1, 8, 8), 1, 1), ((128, 13, 72, 128), 5, 5)]
)
def test_the_fused_step_is_right(interpreter, sizes, users, candidates, settings):
    inputs = draw(sizes, users, candidates, interpreter)
    assert_right(design.fused(*inputs, settings), *inputs)


def test_the_fused_step_contains_a_nan_and_a_bad_index(interpreter):
    assert_bad_input_stays_in_its_candidate(design.fused, interpreter)


@each_step
@pytest.mark.parametrize("sizes", [(4, 8, 10, 8), (4, 8, 8, 10)])
def test_unpadded_k_is_refused(step, sizes):
    with pytest.raises(ValueError, match=r"K = 10.*multiple of 8"):
        step(*draw(sizes, 2, 3, "cpu"))


@each_step
@pytest.mark.parametrize(
    ("name", "spoil", "error"),
    [
        ("cand", torch.Tensor.float, TypeError),
        ("w_user", torch.Tensor.bfloat16, TypeError),
        ("cand_to_user", torch.Tensor.long, TypeError),
        ("cand_to_user", lambda tensor: tensor[1:], ValueError),
        ("w_user", lambda tensor: tensor[1:], ValueError),
        ("w_cand", lambda tensor: tensor.repeat(1, 2), ValueError),
        ("user", lambda tensor: tensor.repeat(1, 1, 2), ValueError),
        ("user", lambda tensor: tensor[0], ValueError),
        ("user", lambda tensor: tensor[:0], ValueError),
        ("cand", lambda tensor: tensor.mT, ValueError),
        ("cand", lambda tensor: tensor.new_zeros(tensor.numel() + 1)[1:].view_as(tensor), ValueError),
    ],
)
def test_bad_arguments_are_named(step, name, spoil, error):
    arguments = dict(zip(NAMES, draw((4, 8, 8, 8), 2, 3, "cpu"), strict=True))
    with pytest.raises(error, match=f"^{name} must"):
        step(**arguments | {name: spoil(arguments[name])})


@pytest.mark.parametrize(("n", "reason"), [(8, "Hopper"), (12, "N to be a multiple of 8")])
def test_the_persistent_step_says_why_it_cannot_run(n, reason):
    with pytest.raises(ValueError, match=reason):
        design.persistent(*draw((4, n, 8, 8), 2, 3, "cpu"))


def test_the_persistent_step_is_left_out_with_an_untested_triton(monkeypatch):
    monkeypatch.setattr(pytest.importorskip("triton"), "__version__", "3.6.0")
    monkeypatch.setattr(design, "card_of", lambda device: SimpleNamespace(capability=(9, 0)))
    cand = SimpleNamespace(shape=(1, 8, 8), is_cuda=True, device=None)
    assert design.persistent_obstacle(cand) is None
    monkeypatch.setattr("triton.__version__", "4.0.0")
    assert "not 4.0.0: it is written in Gluon" in design.persistent_obstacle(cand)


def test_the_launchers_import_without_triton():
    code = "import sys; sys.modules['triton'] = None; import kernelproof.studies.tlx.design"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("arguments", ["float16 0", thorough("float16 3 4"), thorough("bfloat16 0")])
def test_both_steps_compile_once_and_cleanly(arguments):
    check_compile_script("compile_tlx_design.py", *arguments.split())


@pytest.mark.parametrize("architecture", [*map(thorough, [75, 80, 86, 89, 90, 100, 120])])
def test_step_3_fits_every_card(architecture):
    check_compile_script("compile_tlx_cards.py", architecture)


@pytest.mark.thorough
def test_a_readers_settings_reach_the_compiled_kernels():
    settings = "bf16:64,256,32:4:2", "fp16:256,64,64:4:3", "fp16:64,16,16:4:8", "fp16:256,128,64:8:2"
    check_compile_script("compile_tlx_settings.py", *settings, "fp16:16,16,16:1:1", "fp16:64,64,256:2:3")


@pytest.mark.gpu
@pytest.mark.parametrize("tile", [(64, 256, 32), (256, 64, 64), (64, 16, 16), (64, 64, 256)], ids=str)
@each_step
def test_a_readers_tile_is_right_with_two_stages(step, tile):
    skip_unless_it_runs(step)
    if card_of(GPU).architecture == 75:
        pytest.skip("these tiles are for tensor cores")
    settings = design.FusedSettings(*tile, 2, 4) if step is design.fused else design.PersistentSettings(*tile, 2)
    inputs = draw(PUBLISHED, 15, 100, GPU)
    assert_right(step(*inputs, settings), *inputs)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("step", "settings"),
    [pytest.param(design.fused, each, id=f"fused {each}") for each in ALL_FUSED_SETTINGS]
    + [pytest.param(design.persistent, each, id=f"persistent {each}") for each in design.PERSISTENT_SETTINGS],
)
def test_every_setting_is_right_at_the_published_sizes(step, settings):
    skip_unless_it_runs(step, settings)
    for users, candidates in (1, 1), (15, 100), (70, 70):
        inputs = draw(PUBLISHED, users, candidates, GPU)
        assert_right(step(*inputs, settings), *inputs)


@pytest.mark.gpu
@each_step
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_any_batch_is_right(step, dtype):
    skip_unless_it_runs(step)
    for seed, (users, candidates) in enumerate([(1, 1), (2, 7), (33, 34), (67, 67), (1, 4096), (4096, 4096)]):
        inputs = draw(RAGGED, users, candidates, GPU, dtype, seed)
        assert_right(step(*inputs), *inputs)


@pytest.mark.gpu
@each_step
def test_a_nan_and_a_bad_index_are_contained(step):
    skip_unless_it_runs(step)
    assert_bad_input_stays_in_its_candidate(step, GPU)


@pytest.mark.gpu
@each_step
def test_two_streams_repeat_their_results_and_the_host_never_waits(step):
    skip_unless_it_runs(step)
    # Three batches on two streams: reused scratch holds another batch's user results, so an early read would show.
    batches = [draw(RAGGED, 40, 300, GPU, seed=seed) for seed in range(3)]
    expected = [step(*inputs) for inputs in batches]
    streams, differences = [torch.cuda.Stream(), torch.cuda.Stream()], []
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for launch in range(300):
            with torch.cuda.stream(streams[launch % 2]):
                differences.append((step(*batches[launch % 3]) != expected[launch % 3]).any())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert not torch.stack(differences).any()
