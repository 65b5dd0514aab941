"""One optimizer step on a block of rows, in fp32. reference.py has the formulas.

Reading is apart from stepping, so that the rows travel while their gradients are summed. A row is used once and a
gradient many times, so rows leave the cache first.
"""

import triton
import triton.language as tl

from kernelproof.tbe.kernels.rounding import mix, round_stochastically
from kernelproof.tbe.kernels.rows import load_address, locate
from kernelproof.tbe.kernels.structs import FIRST_STATE, SECOND_STATE, WEIGHTS

LARGEST_ORDER = tl.constexpr(2.0**30)  # beyond it, a norm is the maximum to fp32's precision


@triton.jit
def prepare(
    table_ptr: tl.tensor, number: tl.tensor, settings: tl.tuple, RULE: tl.constexpr
) -> tuple[tl.tuple, tl.tuple]:
    """A table's addresses, and this step's coefficients."""
    factor_ptr, lr_ptr, steps_ptr, seed_ptr, eps, decay, one_minus_beta1, one_minus_beta2 = settings
    correction1, correction2, key = 1.0, 1.0, 0
    if RULE.optimizer == "adam":
        correction1, correction2 = (
            _bias_correction(one_minus_beta1, tl.load(steps_ptr) + 1, RULE),
            _bias_correction(one_minus_beta2, tl.load(steps_ptr) + 1, RULE),
        )
    if RULE.stochastic:
        bits = tl.load(seed_ptr)
        key = mix(mix(bits.to(tl.uint32)) + (bits >> 32).to(tl.uint32))
        key = mix(mix(key + tl.load(steps_ptr).to(tl.uint32)) + number.to(tl.uint32))
    ptrs = (
        load_address(table_ptr + WEIGHTS, RULE.dtype),
        load_address(table_ptr + FIRST_STATE, tl.float32),
        load_address(table_ptr + SECOND_STATE, tl.float32),
    )
    rate = tl.load(lr_ptr).to(tl.float32)
    return ptrs, (
        tl.load(factor_ptr),
        rate,
        eps,
        decay,
        one_minus_beta1,
        one_minus_beta2,
        correction1,
        correction2,
        key,
    )


@triton.jit
def _bias_correction(one_minus_beta: tl.tensor, steps: tl.tensor, RULE: tl.constexpr) -> tl.tensor:
    """1 - beta^steps, which cancels in fp32. Every program works it out."""
    if RULE.slow_float64:  # by squaring, with each power of beta held as its distance from 1
        correction, power = tl.zeros([], tl.float32), tl.cast(one_minus_beta, tl.float32)
        while steps > 0:
            correction += tl.where(steps % 2 == 1, power * (1 - correction), 0.0)
            power *= 2 - power
            steps >>= 1
    else:
        exponent = steps.to(tl.float64) * tl.log(1 - tl.cast(one_minus_beta, tl.float64))
        correction = (1 - tl.exp(exponent)).to(tl.float32)
    return correction


@triton.jit
def read_rows(
    ptrs: tl.tuple,
    rows: tl.tensor,
    live: tl.tensor,
    width: tl.tensor,
    dims: tl.tensor,
    RULE: tl.constexpr,
) -> tl.tuple:
    """The weights, then whatever state the optimizer keeps."""
    mask = live[:, None] & (dims < width)[None, :]
    found: tl.tuple = (
        tl.load(locate(ptrs[0], rows, width, dims), mask=mask, other=0.0, eviction_policy="evict_first"),
    )
    if RULE.optimizer == "rowwise_adagrad":
        found += (tl.load(ptrs[1] + rows, mask=live, other=0.0),)
    elif RULE.optimizer != "sgd":
        found += (tl.load(locate(ptrs[1], rows, width, dims), mask=mask, other=0.0),)
    if RULE.optimizer == "adam":
        found += (tl.load(locate(ptrs[2], rows, width, dims), mask=mask, other=0.0),)
    return found


@triton.jit
def step_rows(
    ptrs: tl.tuple, coefficients: tl.tuple, found: tl.tuple, grads: tl.tensor, rows: tl.tensor, live: tl.tensor,
    width: tl.tensor, dims: tl.tensor, RULE: tl.constexpr
) -> None:  # fmt: skip
    factor, lr, eps, decay, one_minus_beta1, one_minus_beta2, correction1, correction2, key = coefficients
    grads *= factor
    mask = live[:, None] & (dims < width)[None, :]
    weights = found[0].to(tl.float32)
    if RULE.decay == "l2":
        grads += decay * weights
    elif RULE.decay == "decoupled":
        weights *= 1 - lr * decay

    if RULE.optimizer == "sgd":
        weights -= lr * grads
    elif RULE.optimizer == "rowwise_adagrad":
        squares = found[1] + tl.sum(grads * grads, 1) / width
        tl.store(ptrs[1] + rows, squares, mask=live)
        weights -= _rate(lr, squares, eps)[:, None] * grads
    elif RULE.optimizer == "adagrad":
        squares = found[1] + grads * grads
        tl.store(locate(ptrs[1], rows, width, dims), squares, mask=mask)
        weights -= _rate(lr, squares, eps) * grads
    else:
        means = found[1] + one_minus_beta1 * (grads - found[1])
        squares = found[2] + one_minus_beta2 * (grads * grads - found[2])
        tl.store(locate(ptrs[1], rows, width, dims), means, mask=mask)
        tl.store(locate(ptrs[2], rows, width, dims), squares, mask=mask)
        weights -= _rate(lr / correction1, squares / correction2, eps) * means

    if RULE.stochastic:
        weights = round_stochastically(weights, key, rows, dims, RULE.dtype)
    tl.store(locate(ptrs[0], rows, width, dims), weights, mask=mask, eviction_policy="evict_first")


@triton.jit
def row_norms(grads: tl.tensor, RULE: tl.constexpr) -> tl.tensor:
    if RULE.order == 2:
        norms = tl.sqrt(tl.sum(grads * grads, 1))
    else:  # relative to the largest, so that no power overflows
        norms = tl.max(tl.abs(grads), 1)
        if RULE.order < LARGEST_ORDER:
            shares = tl.abs(grads) / tl.where(norms == 0, 1.0, norms)[:, None]
            powers = tl.where(shares == 0, 0.0, tl.exp2(tl.log2(tl.where(shares == 0, 1.0, shares)) * RULE.order))
            norms *= tl.exp2(tl.log2(tl.maximum(tl.sum(powers, 1), 1.0)) / RULE.order)
    return norms


@triton.jit
def _rate(lr: tl.tensor, squares: tl.tensor, eps: tl.tensor) -> tl.tensor:
    scale = tl.sqrt(squares) + eps
    return tl.where(scale == 0, 0.0, lr / tl.where(scale == 0, 1.0, scale))
