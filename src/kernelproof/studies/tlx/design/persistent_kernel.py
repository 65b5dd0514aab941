"""Step 4 of the published design, in Gluon: both GEMMs in one persistent, warp-specialized kernel for Hopper.

Each block has a list of jobs, one tile each: its share of the users' tiles, then its share of the candidates'. A
producer warp loads their operands with TMA, in order, into one mbarrier pipeline. Two consumer warpgroups take
alternate jobs in a ping-pong schedule: an ordered barrier lets one issue WGMMA while the other is in its epilogue.

A finished user tile raises a flag in global memory, for which the epilogues of its candidates wait. That cannot
deadlock: the launch is cooperative, so every block is running, and no user tile comes after a wait for a flag.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from kernelproof.gpu import streams
from kernelproof.gpu.jit import ceil_div

GROUP_WARPS = gl.constexpr(4)
# Per thread. The three warpgroups have 504 between them, and the first consumer gets what the other two leave.
CONSUMER_REGISTERS, PRODUCER_REGISTERS = gl.constexpr(232), gl.constexpr(40)

if hasattr(tma, "async_load"):  # from Triton 3.8; 3.9 refuses the older names
    _async_load, _async_store = tma.async_load, tma.async_store
else:
    _async_load, _async_store = tma.async_copy_global_to_shared, tma.async_copy_shared_to_global


class Sizes(NamedTuple):
    """What is compiled in."""

    m: gl.constexpr
    n: gl.constexpr
    rows: gl.constexpr
    columns: gl.constexpr
    row_tiles: gl.constexpr
    tiles: gl.constexpr  # of one user or candidate
    user_steps: gl.constexpr  # buffers that a tile takes
    cand_steps: gl.constexpr


class Pipeline(NamedTuple):
    """Step `i` of a block, counted over all its jobs, uses stage `i % stages` on lap `i // stages`."""

    weights: gl.shared_memory_descriptor
    features: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor  # an mbarrier for each stage, which completes a phase each lap
    empty: gl.shared_memory_descriptor


class Jobs(NamedTuple):
    """A block's jobs. The first `for_users` are user tiles."""

    for_users: gl.tensor
    count: gl.tensor


class UserResults(NamedTuple):
    matrices: gl.tensor  # [U, M, N]
    flags: gl.tensor  # [U, tiles]
    cand_to_user: gl.tensor  # [B]
    users: gl.tensor


@gluon.jit
def _first_cand_tile() -> gl.tensor:
    """Candidate tiles are dealt from the last block down, to even out the users', which go from the first up."""
    return gl.num_programs(0) - 1 - gl.program_id(0)


@gluon.jit
def _locate(job: gl.tensor, jobs: Jobs, sizes: Sizes) -> tuple[gl.tensor, gl.tensor, gl.tensor, gl.tensor]:
    """A job's user or candidate, its tile's number within that, and the tile's first row and column."""
    if job < jobs.for_users:
        number = gl.program_id(0) + job * gl.num_programs(0)
    else:
        number = _first_cand_tile() + (job - jobs.for_users) * gl.num_programs(0)
    tile = number % sizes.tiles
    return number // sizes.tiles, tile, tile % sizes.row_tiles * sizes.rows, tile // sizes.row_tiles * sizes.columns


@gluon.jit
def _load_operands(
    pipe: Pipeline,
    operands: gl.tuple,
    item: gl.tensor,
    row: gl.tensor,
    column: gl.tensor,
    first: gl.tensor,
    steps: gl.tensor,
) -> None:
    weights, features = operands
    STAGES: gl.constexpr = pipe.weights.shape[0]
    for step in range(first, first + steps):
        stage, k = step % STAGES, (step - first) * weights.block_shape[1]
        mbarrier.wait(pipe.empty.index(stage), (step // STAGES + 1) & 1)  # the lap before; a new barrier lets 1 pass
        loaded = pipe.full.index(stage)
        mbarrier.expect(loaded, weights.block_type.nbytes + features.block_type.nbytes)
        _async_load(weights, [row, k], loaded, pipe.weights.index(stage))
        _async_load(features, [item, k, column], loaded, pipe.features.index(stage))


@gluon.jit
def _first_step(job: gl.tensor, jobs: Jobs, sizes: Sizes) -> gl.tensor:
    user_jobs = gl.minimum(job, jobs.for_users)
    return user_jobs * sizes.user_steps + (job - user_jobs) * sizes.cand_steps


@gluon.jit
def _produce(pipe: Pipeline, user_operands: gl.tuple, cand_operands: gl.tuple, jobs: Jobs, sizes: Sizes) -> None:
    for job in range(jobs.count):
        item, _, row, column = _locate(job, jobs, sizes)
        first = _first_step(job, jobs, sizes)
        if job < jobs.for_users:
            _load_operands(pipe, user_operands, item, row, column, first, sizes.user_steps)
        else:
            _load_operands(pipe, cand_operands, item, row, column, first, sizes.cand_steps)


@gluon.jit
def _multiply(
    pipe: Pipeline, order: gl.shared_memory_descriptor, job: gl.tensor, jobs: Jobs, sizes: Sizes
) -> gl.tensor:
    """A job's product, rounded to the operands' type."""
    STAGES: gl.constexpr = pipe.weights.shape[0]
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [GROUP_WARPS, 1], [16, sizes.columns, 16])
    first, end = _first_step(job, jobs, sizes), _first_step(job + 1, jobs, sizes)
    total = hopper.warpgroup_mma_init(gl.zeros([sizes.rows, sizes.columns], gl.float32, layout))

    # Job j ends phase j // 2 of the next one's barrier. The order also stops a consumer waiting on a stage two laps
    # early, which one bit of phase could not tell from the right lap.
    mbarrier.wait(order.index(job & 1), ((job - 1) >> 1) & 1)
    for step in range(first, end):
        stage = step % STAGES
        mbarrier.wait(pipe.full.index(stage), (step // STAGES) & 1)
        features = pipe.features.index(stage).reshape([pipe.weights.shape[2], sizes.columns])
        total = hopper.warpgroup_mma(pipe.weights.index(stage), features, total, is_async=True)
        total = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, [total]))
        mbarrier.arrive(pipe.empty.index((step + STAGES - 1) % STAGES), pred=step > first)
    mbarrier.arrive(order.index((job + 1) & 1))
    product = hopper.warpgroup_mma_wait(0, [total])
    mbarrier.arrive(pipe.empty.index((end - 1) % STAGES))
    return product.to(pipe.weights.dtype)


@gluon.jit
def _halves(tile: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The left and the right. Half-width staging leaves shared memory for one more pipeline stage."""
    return gl.split(tile.reshape([tile.shape[0], 2, tile.shape[1] // 2]).permute(0, 2, 1))


@gluon.jit
def _places(row: gl.tensor, column: gl.tensor, sizes: Sizes) -> tuple[gl.tensor, gl.tensor]:
    """Half a tile's offsets in an [M, N] matrix, 16 bytes to a thread, and which of them lie inside it."""
    WIDTH: gl.constexpr = sizes.columns // 2
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [32 * 8 // WIDTH, WIDTH // 8], [GROUP_WARPS, 1], [1, 0])
    rows = row + gl.arange(0, sizes.rows, gl.SliceLayout(1, layout))[:, None]
    columns = column + gl.arange(0, WIDTH, gl.SliceLayout(0, layout))[None, :]
    return rows * sizes.n + columns, (rows < sizes.m) & (columns < sizes.n)


@gluon.jit
def _load_half(matrix: gl.tensor, row: gl.tensor, column: gl.tensor, sizes: Sizes) -> gl.tensor:
    places, inside = _places(row, column, sizes)
    return gl.load(matrix + places, inside, eviction_policy="evict_last")  # the user's other candidates want it too


@gluon.jit
def _rearrange(half: gl.tensor, like: gl.tensor, staging: gl.shared_memory_descriptor) -> gl.tensor:
    """As `convert_layout`, whose own scratch would not fit beside the pipeline."""
    tma.store_wait(0)
    tl.debug_barrier()  # only the thread that began the last store knows that it has left the staging buffer
    staging.store(half)
    return staging.load(like.type.layout)


@gluon.jit
def _consume(
    first_job: gl.constexpr,
    pipe: Pipeline,
    order: gl.shared_memory_descriptor,
    outgoing: gl.shared_memory_descriptor,
    results: UserResults,
    out: tma.tensor_descriptor,
    jobs: Jobs,
    sizes: Sizes,
) -> None:
    WIDTH: gl.constexpr = sizes.columns // 2
    staging = outgoing.reshape([sizes.rows, WIDTH])
    for job in range(first_job, jobs.count, 2):
        item, tile, row, column = _locate(job, jobs, sizes)
        halves = _halves(_multiply(pipe, order, job, jobs, sizes))
        if job < jobs.for_users:
            matrix = results.matrices + item.to(gl.int64) * (sizes.m * sizes.n)
            for side in gl.static_range(2):
                places, inside = _places(row, column + side * WIDTH, sizes)
                gl.store(matrix + places, _rearrange(halves[side], places, staging), inside)
            tl.debug_barrier()  # one thread raises the flag, for the stores of all
            gl.atomic_xchg(results.flags + item * sizes.tiles + tile, 1, sem="release", scope="gpu")
        else:
            # Clamped, because nobody would raise the flag of a user who does not exist.
            owner = gl.minimum(gl.maximum(gl.load(results.cand_to_user + item), 0), results.users - 1)
            # Adding zero compiles to one thread's acquiring load, which a barrier passes on to the others.
            while gl.atomic_add(results.flags + owner * sizes.tiles + tile, 0, sem="acquire", scope="gpu") == 0:
                pass
            matrix = results.matrices + owner.to(gl.int64) * (sizes.m * sizes.n)
            shared = _load_half(matrix, row, column, sizes), _load_half(matrix, row, column + WIDTH, sizes)
            for side in gl.static_range(2):
                staging.store(_rearrange(halves[side], shared[side], staging) + shared[side])
                hopper.fence_async_shared()
                tl.debug_barrier()  # one thread begins the store, once all have fenced their part
                _async_store(out, [item, row, column + side * WIDTH], outgoing)
    tma.store_wait(0)


@gluon.jit
def _buffers(count: gl.constexpr, source: tma.tensor_descriptor) -> gl.shared_memory_descriptor:
    shape: gl.constexpr = [count] + source.block_shape  # noqa: RUF005  # Gluon cannot unpack into a list
    return gl.allocate_shared_memory(source.dtype, shape, source.layout)


@gluon.jit
def _barriers(count: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [count, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(count):
        mbarrier.init(barriers.index(index), 1)
    return barriers


@gluon.jit(do_not_specialize=["users", "candidates"], do_not_specialize_on_alignment=["cand_to_user_ptr"])
def multiply_users_then_candidates(
    w_user: tma.tensor_descriptor,
    user: tma.tensor_descriptor,
    w_cand: tma.tensor_descriptor,
    cand: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    user_results_ptr: gl.tensor,
    flags_ptr: gl.tensor,
    cand_to_user_ptr: gl.tensor,
    users: gl.tensor,
    candidates: gl.tensor,
    M: gl.constexpr,
    N: gl.constexpr,
    ROW_TILES: gl.constexpr,
    TILES: gl.constexpr,
    USER_STEPS: gl.constexpr,
    CAND_STEPS: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    sizes: gl.constexpr = Sizes(M, N, out.block_shape[1], cand.block_shape[2], ROW_TILES, TILES, USER_STEPS, CAND_STEPS)
    user_jobs = gl.cdiv(users * sizes.tiles - gl.program_id(0), gl.num_programs(0))
    jobs = Jobs(user_jobs, user_jobs + gl.cdiv(candidates * sizes.tiles - _first_cand_tile(), gl.num_programs(0)))
    results = UserResults(user_results_ptr, flags_ptr, cand_to_user_ptr, users)
    pipe = Pipeline(_buffers(STAGES, w_cand), _buffers(STAGES, cand), _barriers(STAGES), _barriers(STAGES))
    order, outgoing = _barriers(2), _buffers(2, out)
    hopper.fence_async_shared()
    gl.warp_specialize(
        [
            (_consume, (0, pipe, order, outgoing.index(0), results, out, jobs, sizes)),
            (_consume, (1, pipe, order, outgoing.index(1), results, out, jobs, sizes)),
            (_produce, (pipe, (w_user, user), (w_cand, cand), jobs, sizes)),
        ],
        [GROUP_WARPS, 1],
        [CONSUMER_REGISTERS, PRODUCER_REGISTERS],
    )


@cache
def _shared_layout(block: tuple[int, ...]) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout.get_default_for(list(block), gl.float16)  # only the type's width matters


def _in_blocks(tensor: Tensor, *block: int) -> TensorDescriptor:
    """TMA reads zeros past the end of each dimension, and drops writes there."""
    return TensorDescriptor.from_tensor(tensor, list(block), _shared_layout(block))


def launch(
    w_user: Tensor,
    w_cand: Tensor,
    user: Tensor,
    cand: Tensor,
    cand_to_user: Tensor,
    rows: int,
    columns: int,
    depth: int,
    stages: int,
) -> Tensor:
    m, (users, k_user, n), (candidates, k_cand, _) = w_cand.shape[0], user.shape, cand.shape
    row_tiles = ceil_div(m, rows)
    tiles = row_tiles * ceil_div(n, columns)
    blocks = min(streams.current_stream(cand.device).multiprocessors, (users + candidates) * tiles)

    out, user_results = cand.new_empty(candidates, m, n), cand.new_empty(users, m, n)
    flags = cand_to_user.new_zeros(users, tiles)
    with torch.cuda.device_of(cand):
        multiply_users_then_candidates[(blocks,)](
            _in_blocks(w_user, rows, depth), _in_blocks(user, 1, depth, columns),
            _in_blocks(w_cand, rows, depth), _in_blocks(cand, 1, depth, columns),
            _in_blocks(out, 1, rows, columns // 2), user_results, flags, cand_to_user, users, candidates,
            m, n, row_tiles, tiles, ceil_div(k_user, depth), ceil_div(k_cand, depth), stages,
            num_warps=GROUP_WARPS.value, launch_cooperative_grid=True, enable_fp_fusion=True,
        )  # fmt: skip
    return out
