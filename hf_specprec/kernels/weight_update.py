"""Oja's shrink, the row scales, the plain momentum, weight decay and compensation, in one write to the weight."""

import triton
import triton.language as tl
from torch import Tensor

from ..ops import dtypes, weight_update
from ..ops.weight_update import Update
from .pointer_table import PointerTable, get_tile_pointers
from .tiling import Tiling, get_batch_offsets, get_tile_indices, split_program_id

_EXPONENT_MASK = tl.constexpr(weight_update.EXPONENT_MASK)
_COMPENSATION_STEPS = tl.constexpr(weight_update.COMPENSATION_STEPS)
_TINY_NORM = tl.constexpr(dtypes.TINY_NORM)


def apply_matrix_update_(
    params: PointerTable,
    compensations: PointerTable | None,
    update: Update,
    decay_factor: Tensor | None,
    is_active: Tensor,
) -> None:
    direction, tiling = update.direction, Tiling.create(update.momentum, 2048)
    matrix_update_kernel[(len(is_active) * tiling.tile_count,)](
        params, compensations, tiling, direction.matrices, direction.coefficients, direction.removed, update.row_scale,
        update.momentum, update.momentum_scale, decay_factor, is_active, tiling.tile_count,
    )  # fmt: skip


def store_matrix_update_(destination: PointerTable, update: Update, is_active: Tensor) -> None:
    apply_matrix_update_(destination, None, update, None, is_active)


@triton.jit
def compute_compensation_step(weight):
    power_of_two = (weight.to(tl.float32).to(tl.int32, bitcast=True) & _EXPONENT_MASK).to(tl.float32, bitcast=True)
    if weight.dtype == tl.float16:
        ulp = tl.maximum(power_of_two, 2.0**-14) * 2.0**-10
    else:
        ulp = tl.maximum(power_of_two, _TINY_NORM) * 2.0**-7
    return ulp / _COMPENSATION_STEPS


@triton.jit
def apply_update(weights, compensations, mask, update, decay_factor):
    """W ← decay_factor·W - update, through pointers. `compensations` is None for fp32 weights."""
    weight = tl.load(weights, mask, 0.0)
    value = weight.to(tl.float32)
    if compensations is not None:
        compensation = tl.load(compensations, mask, 0.0).to(tl.float32)
        if compensations.dtype.element_ty == tl.int8:
            compensation *= compute_compensation_step(weight)
        value += compensation
    value = value * decay_factor - update
    rounded = value.to(weights.dtype.element_ty)
    # In a tile smaller than the block of threads, several threads hold the same element.
    tl.debug_barrier()
    tl.store(weights, rounded, mask)
    if compensations is not None:
        error = value - rounded.to(tl.float32)
        if compensations.dtype.element_ty == tl.int8:
            error = tl.clamp(tl.floor(error / compute_compensation_step(rounded) + 0.5), -127.0, 127.0)
        tl.store(compensations, error.to(compensations.dtype.element_ty), mask)


@triton.jit
def load_update(tiling, directions, coefficients, removed, row_scales, momentums, matrix, rows, columns):
    """The whitened part of an `Update`, and its momentum."""
    offsets, mask = get_batch_offsets(tiling, matrix, rows, columns)
    row_offsets, row_mask = matrix * tiling.rows + rows, rows < tiling.rows
    direction = tl.load(directions + offsets, mask, 0.0).to(tl.float32)
    momentum = tl.load(momentums + offsets, mask, 0.0).to(tl.float32)
    if coefficients is not None:
        removed_row = tl.load(removed + matrix * tiling.columns + columns, columns < tiling.columns, 0.0)
        direction -= tl.load(coefficients + row_offsets, row_mask, 0.0) * removed_row
    return tl.where(momentum != 0, tl.load(row_scales + row_offsets, row_mask, 0.0) * direction, 0.0), momentum


@triton.jit(do_not_specialize=["is_actives", "tile_count"], do_not_specialize_on_alignment=["decay_factors"])
def matrix_update_kernel(
    targets, compensations, tiling, directions, coefficients, removed, row_scales, momentums, momentum_scales,
    decay_factors, is_actives, tile_count,
):  # fmt: skip
    """Without `decay_factors`, it stores the update in `targets` instead of applying it."""
    matrix, tile = split_program_id(tile_count)
    rows, columns = get_tile_indices(tiling, tile)
    update, momentum = load_update(
        tiling, directions, coefficients, removed, row_scales, momentums, matrix, rows, columns
    )
    if momentum_scales is not None:
        update += tl.load(momentum_scales + matrix) * momentum

    weights, weight_mask = get_tile_pointers(targets, matrix, rows, columns)
    if decay_factors is None:
        tl.store(weights, update.to(weights.dtype.element_ty), weight_mask)
    else:
        compensation_pointers = None
        if compensations is not None:
            compensation_pointers, _ = get_tile_pointers(compensations, matrix, rows, columns)
        weight_mask = weight_mask & tl.load(is_actives + matrix)
        apply_update(weights, compensation_pointers, weight_mask, update, tl.load(decay_factors + matrix))
