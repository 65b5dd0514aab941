"""Step 3 of the published design: a batched GEMM in plain Triton, whose epilogue adds the user's result."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelproof.gpu.jit import ceil_div


@triton.jit(do_not_specialize=["users"], do_not_specialize_on_alignment=["cand_to_user_ptr"])
def multiply_and_add_user(
    weights_ptr: tl.tensor,  # [M, K]
    cand_ptr: tl.tensor,  # [B, K, N]
    user_results_ptr: tl.tensor,  # [U, M, N]
    cand_to_user_ptr: tl.tensor,  # [B]
    out_ptr: tl.tensor,  # [B, M, N]
    users: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """out[b] = weights @ cand[b] + user_results[cand_to_user[b]]. A program computes one ROWS × COLUMNS tile."""
    # Neighbouring programs go down the rows, so they find each other's features in L2.
    strip, row_tile = tl.program_id(0) // tl.cdiv(M, ROWS), tl.program_id(0) % tl.cdiv(M, ROWS)
    candidate, column_tile = (strip // tl.cdiv(N, COLUMNS)).to(tl.int64), strip % tl.cdiv(N, COLUMNS)
    rows = row_tile * ROWS + tl.arange(0, ROWS)[:, None]
    columns = column_tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    depths = tl.arange(0, DEPTH)

    # Rows and columns past the edge wrap round, which spares the loop two masks. They are never stored.
    weight_ptrs = weights_ptr + (rows % M * K + depths[None, :])
    feature_ptrs = cand_ptr + candidate * (K * N) + (depths[:, None] * N + columns % N)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for done in range(0, K, DEPTH):
        live = depths < K - done
        total = tl.dot(tl.load(weight_ptrs, live[None, :], 0.0), tl.load(feature_ptrs, live[:, None], 0.0), total)
        weight_ptrs += DEPTH
        feature_ptrs += DEPTH * N

    owner = tl.minimum(tl.maximum(tl.load(cand_to_user_ptr + candidate), 0), users - 1).to(tl.int64)
    places, inside = rows * N + columns, (rows < M) & (columns < N)
    shared = tl.load(user_results_ptr + owner * (M * N) + places, inside, eviction_policy="evict_last")
    tl.store(out_ptr + candidate * (M * N) + places, total.to(shared.dtype) + shared, inside)


def launch(
    w_cand: Tensor,
    cand: Tensor,
    user_results: Tensor,
    cand_to_user: Tensor,
    rows: int,
    columns: int,
    depth: int,
    stages: int,
    warps: int,
) -> Tensor:
    (users, m, n), (candidates, k, _) = user_results.shape, cand.shape
    out = cand.new_empty(candidates, m, n)
    with torch.cuda.device_of(cand):
        multiply_and_add_user[(candidates * ceil_div(m, rows) * ceil_div(n, columns),)](
            w_cand, cand, user_results, cand_to_user, out, users, m, n, k, rows, columns, depth,
            num_stages=stages, num_warps=warps, enable_fp_fusion=True,
        )  # fmt: skip
    return out
