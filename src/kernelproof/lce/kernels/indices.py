"""Tells the host whether any index is out of range."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["cand_to_user_ptr", "candidates", "users", "flag_ptr"])
def flag_out_of_range(
    cand_to_user_ptr: tl.tensor, candidates: tl.int64, users: tl.int64, flag_ptr: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Sets the flag, in pinned memory, if any of cand_to_user [candidates] is outside 0 to users - 1."""
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    owner = tl.load(cand_to_user_ptr + places, mask=places < candidates, other=0).to(tl.int64)
    outside = (places < candidates) & ((owner < 0) | (owner >= users))
    tl.store(flag_ptr, 1, mask=tl.max(outside.to(tl.int32), 0) > 0)
