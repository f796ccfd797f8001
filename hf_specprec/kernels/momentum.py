"""One read of the gradient and of the momentum, and one write of the momentum and of its Nesterov form."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..ops import dtypes, momentum, quantization
from ..ops.grad_norm import GradScale
from ..ops.momentum import MomentumOutput
from .grad_norm import load_normalized_gradient
from .pointer_table import PointerTable
from .tiling import Tiling, get_batch_offsets, get_tile_indices, split_program_id

_MIN_MOMENTUM = tl.constexpr(momentum.MIN_MOMENTUM)
_TINY = tl.constexpr(dtypes.TINY)
_BLOCK_NUMEL, _MAX_CODE = tl.constexpr(quantization.BLOCK_NUMEL), tl.constexpr(float(quantization.MAX_CODE))
_DECAY_ROUNDING_OFFSET = tl.constexpr(quantization.DECAY_ROUNDING_OFFSET)
_BLOCKS_PER_TILE = tl.constexpr(8)


def update_momentum_(buffer: Tensor, gradients: PointerTable, grad: GradScale, beta: float) -> MomentumOutput:
    tiling, nesterov = Tiling.create(buffer), torch.empty_like(buffer)
    dot, sq_norm = (buffer.new_empty(len(buffer), tiling.tile_count, dtype=torch.float32) for _ in range(2))
    update_momentum_kernel[(len(buffer) * tiling.tile_count,)](
        gradients, tiling, buffer, nesterov, dot, sq_norm, grad.scale, grad.is_active, float(beta), tiling.tile_count
    )
    return MomentumOutput(nesterov, buffer, dot, sq_norm)


def update_quantized_momentum_(
    codes: Tensor, absmax: Tensor, gradients: PointerTable, grad: GradScale, beta: float
) -> MomentumOutput:
    tile_count = triton.cdiv(absmax.shape[1], _BLOCKS_PER_TILE.value)
    nesterov, buffer = (torch.empty_like(codes, dtype=torch.bfloat16) for _ in range(2))
    dot, sq_norm = (absmax.new_empty(len(codes), tile_count) for _ in range(2))
    update_quantized_momentum_kernel[(len(codes) * tile_count,)](
        gradients, Tiling.create(codes), codes, absmax, buffer, nesterov, dot, sq_norm, grad.scale, grad.is_active,
        float(beta), absmax.shape[1], tile_count,
    )  # fmt: skip
    return MomentumOutput(nesterov, buffer, dot, sq_norm)


@triton.jit(do_not_specialize=["scales", "is_actives", "tile_count"])
def update_momentum_kernel(gradients, tiling, buffer, nesterov, dots, sq_norms, scales, is_actives, beta, tile_count):
    matrix, tile = split_program_id(tile_count)
    rows, columns = get_tile_indices(tiling, tile)
    offsets, mask = get_batch_offsets(tiling, matrix, rows, columns)
    previous = tl.load(buffer + offsets, mask, 0.0).to(tl.float32)
    gradient = load_normalized_gradient(gradients, scales, matrix, rows, columns)
    update_tile(
        previous, gradient, buffer + offsets, nesterov + offsets, mask, dots, sq_norms, is_actives + matrix, beta
    )


@triton.jit(do_not_specialize=["absmaxes", "scales", "is_actives", "block_count", "tile_count"])
def update_quantized_momentum_kernel(
    gradients, tiling, codes, absmaxes, buffer, nesterov, dots, sq_norms, scales, is_actives, beta, block_count,
    tile_count,
):  # fmt: skip
    """Each row of a tile is one block of codes."""
    matrix, tile = split_program_id(tile_count)
    blocks = (tile * _BLOCKS_PER_TILE + tl.arange(0, _BLOCKS_PER_TILE))[:, None]
    indices = blocks * _BLOCK_NUMEL + tl.arange(0, _BLOCK_NUMEL)[None, :]
    if tiling.COLUMN_MAJOR:
        rows, columns = indices % tiling.rows, indices // tiling.rows
    else:
        rows, columns = indices // tiling.columns, indices % tiling.columns
    offsets, mask = matrix * tiling.rows * tiling.columns + indices, indices < tiling.rows * tiling.columns
    absmaxes += matrix * block_count + blocks
    code = tl.load(codes + offsets, mask, 0).to(tl.float32)
    previous = code * tl.abs(code) * (tl.load(absmaxes, blocks < block_count, 0.0) / (_MAX_CODE * _MAX_CODE))
    gradient = load_normalized_gradient(gradients, scales, matrix, rows, columns)
    updated = update_tile(
        previous, gradient, buffer + offsets, nesterov + offsets, mask, dots, sq_norms, is_actives + matrix, beta
    )
    absmax, is_active = tl.max(tl.abs(updated), 1, keep_dims=True), tl.load(is_actives + matrix)
    magnitude = tl.sqrt(tl.abs(updated) / tl.maximum(absmax, _TINY)) * _MAX_CODE
    magnitude += tl.where(gradient == 0, _DECAY_ROUNDING_OFFSET, 0.5)
    tl.store(codes + offsets, tl.where(updated < 0, -magnitude, magnitude).to(tl.int8), mask & is_active)
    tl.store(absmaxes, absmax, (blocks < block_count) & is_active)


@triton.jit
def update_tile(previous, gradient, buffer, nesterov, mask, dots, sq_norms, is_active, beta):
    """Store the fields of `MomentumOutput` through their pointers, and return the new momentum."""
    rate = tl.where(tl.load(is_active), 1 - beta, 0.0)
    # In a tile smaller than the block of threads, several threads hold the same element.
    tl.debug_barrier()
    updated = previous + rate * (gradient - previous)
    updated = tl.where(tl.abs(updated) > _MIN_MOMENTUM, updated, 0.0)
    tl.store(buffer, updated.to(buffer.dtype.element_ty), mask)
    tl.store(nesterov, (gradient + beta * (updated - gradient)).to(nesterov.dtype.element_ty), mask)
    tl.store(dots + tl.program_id(0), tl.sum(gradient * previous))
    tl.store(sq_norms + tl.program_id(0), tl.sum(previous * previous))
    return updated
