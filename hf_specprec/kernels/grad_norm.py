"""Gradient norms from one read of each gradient, and the scalars that follow from them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..ops import dtypes, grad_norm
from ..ops.grad_norm import GradNormStats, GradScale
from ..ops.hyperparameters import Hyperparameters
from .pointer_table import PointerTable, get_tile_pointers
from .tiling import Tiling, get_batch_offsets, get_tile_indices, reduce_sum, split_program_id

PARTIAL_SUM_COUNT = 512
"""The most programs that share one matrix's norm."""
_TINY = tl.constexpr(dtypes.TINY)
_MAX_SQ_NORM_RATIO = tl.constexpr(grad_norm.MAX_SQ_NORM_RATIO)


def compute_sq_norms_(gradients: PointerTable, like: Tensor, partial_sums: Tensor) -> None:
    tiling = Tiling.create(like)
    program_count = min(PARTIAL_SUM_COUNT, triton.cdiv(tiling.tile_count, 4))
    sq_norm_kernel[(len(like) * program_count,)](
        gradients, tiling, partial_sums, tiling.tile_count, program_count, PARTIAL_SUM_COUNT
    )


def update_grad_scale_(
    stats: GradNormStats,
    partial_sums: Tensor,
    hyperparameters: Hyperparameters,
    grads_are_finite: Tensor,
    out: GradScale,
) -> None:
    inputs = hyperparameters.has_grad, hyperparameters.one_minus_beta2, grads_are_finite
    update_grad_scale_kernel[(len(partial_sums),)](*stats, partial_sums, *inputs, *out, PARTIAL_SUM_COUNT)


def normalize_gradients(gradients: PointerTable, scale: Tensor, like: Tensor) -> Tensor:
    tiling = Tiling.create(like)
    normalized = torch.empty_like(like, dtype=torch.promote_types(like.dtype, torch.bfloat16))
    normalize_kernel[(len(like) * tiling.tile_count,)](gradients, tiling, scale, normalized, tiling.tile_count)
    return normalized


@triton.jit
def load_normalized_gradient(gradients, scales, matrix, rows, columns):
    pointers, mask = get_tile_pointers(gradients, matrix, rows, columns)
    scale = tl.load(scales + matrix)
    return tl.load(pointers, mask & (scale > 0), 0.0).to(tl.float32) * scale


@triton.jit(do_not_specialize=["tile_count", "program_count"])
def sq_norm_kernel(gradients, tiling, partial_sums, tile_count, program_count, PARTIAL_SUM_COUNT: tl.constexpr):
    matrix, program = split_program_id(program_count)
    sums = tl.zeros((tiling.BLOCK_M, tiling.BLOCK_N), tl.float32)
    for tile in range(program, tile_count, program_count):
        rows, columns = get_tile_indices(tiling, tile)
        pointers, mask = get_tile_pointers(gradients, matrix, rows, columns)
        gradient = tl.load(pointers, mask, 0.0).to(tl.float32)
        sums += gradient * gradient
    tl.store(partial_sums + matrix * PARTIAL_SUM_COUNT + program, tl.sum(sums))


@triton.jit
def update_grad_scale_kernel(
    sq_norm_emas, grad_counts, partial_sums, has_grads, one_minus_beta2s, grads_are_finite,
    is_actives, has_nonzero_grads, scales, norms, PARTIAL_SUM_COUNT: tl.constexpr,
):  # fmt: skip
    matrix = tl.program_id(0).to(tl.int64)
    is_active = (tl.load(has_grads + matrix) > 0) & tl.load(grads_are_finite)
    sq_norm = tl.where(is_active, reduce_sum(partial_sums + matrix * PARTIAL_SUM_COUNT, PARTIAL_SUM_COUNT), 0.0)
    previous, count = tl.load(sq_norm_emas + matrix), tl.load(grad_counts + matrix) + 1
    # A thread must not read what another has already replaced.
    tl.debug_barrier()
    previous, is_nonzero = tl.where(previous > 0, previous, sq_norm), sq_norm > _TINY
    rate = tl.maximum(1 / count, tl.load(one_minus_beta2s + matrix))
    averaged = previous + rate * (tl.minimum(sq_norm / _MAX_SQ_NORM_RATIO, previous) * _MAX_SQ_NORM_RATIO - previous)
    ema = tl.where(count > 2, averaged, tl.minimum(sq_norm, previous))
    scale = tl.where(is_nonzero, 1 / tl.sqrt(tl.maximum(tl.maximum(sq_norm, ema), _TINY)), 0.0)
    tl.store(sq_norm_emas + matrix, ema, is_nonzero)
    tl.store(grad_counts + matrix, count, is_nonzero)
    tl.store(is_actives + matrix, is_active)
    tl.store(has_nonzero_grads + matrix, is_nonzero)
    tl.store(scales + matrix, scale)
    tl.store(norms + matrix, tl.sqrt(sq_norm) * scale)


@triton.jit(do_not_specialize=["scales", "tile_count"])
def normalize_kernel(gradients, tiling, scales, normalized, tile_count):
    matrix, tile = split_program_id(tile_count)
    rows, columns = get_tile_indices(tiling, tile)
    gradient = load_normalized_gradient(gradients, scales, matrix, rows, columns)
    offsets, mask = get_batch_offsets(tiling, matrix, rows, columns)
    tl.store(normalized + offsets, gradient.to(normalized.dtype.element_ty), mask)
