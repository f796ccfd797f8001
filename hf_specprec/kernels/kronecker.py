"""Products with block-diagonal factors, for the layouts that a batched matmul cannot take without copies."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..ops import dtypes, kronecker
from ..ops.batched import is_column_major
from .tiling import split_program_id

_TINY = tl.constexpr(dtypes.TINY)


def precondition(left: Tensor | None, matrices: Tensor, right: Tensor | None) -> Tensor:
    if is_column_major(matrices):
        return precondition(right, matrices.mT, left).mT
    if right is None or 1 in right.shape[1:3]:
        return kronecker.precondition(left, matrices, right)
    (count, rows, columns), block_size = matrices.shape, right.shape[-1]
    height, width, product = _get_tile_side(rows), _get_tile_side(block_size), torch.empty_like(matrices)
    tile_count = triton.cdiv(rows, height) * right.shape[1] * triton.cdiv(block_size, width)
    block_diag_matmul_kernel[(count * tile_count,)](
        matrices.to(right.dtype), right, product, rows, columns, tile_count, block_size, height, width, min(64, width)
    )
    return kronecker.precondition(left, product, None)


def update_factor_(factor: Tensor, matrices: Tensor, rate: Tensor) -> None:
    count, block_count, block_size, _ = factor.shape
    if block_size > 1 and block_count > 1 and is_column_major(matrices):
        covariance, side = torch.empty_like(factor, dtype=torch.bfloat16), _get_tile_side(block_size)
        column_covariance_kernel[(count * block_count * triton.cdiv(block_size, side) ** 2,)](
            matrices.bfloat16(), covariance, matrices.shape[2], matrices.shape[1], block_count, block_size, side, 64
        )
    else:
        covariance = kronecker.compute_row_covariance(matrices, block_count).contiguous()
    trace, numel = covariance.diagonal(dim1=-2, dim2=-1).sum((1, 2), dtype=torch.float32), factor[0].numel()
    tile_count = triton.cdiv(numel, 4096)
    update_factor_kernel[(count * tile_count,)](
        factor, covariance, trace, rate, numel, float(block_count * block_size), tile_count, 4096
    )


def _get_tile_side(length: int) -> int:
    return max(16, min(128, triton.next_power_of_2(length)))


@triton.jit(do_not_specialize=["tile_count"])
def block_diag_matmul_kernel(
    matrices, factor, product, row_count, column_count, tile_count,
    BLOCK_SIZE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """X·P for a row-major X."""
    TILES_PER_BLOCK: tl.constexpr = (BLOCK_SIZE + BLOCK_N - 1) // BLOCK_N
    matrix, tile = split_program_id(tile_count)
    tiles_per_row = column_count // BLOCK_SIZE * TILES_PER_BLOCK
    block_start = tile % tiles_per_row // TILES_PER_BLOCK * BLOCK_SIZE
    rows = (tile // tiles_per_row * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    columns = (tile % TILES_PER_BLOCK * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    offsets = matrix * row_count * column_count + (rows * column_count + block_start)
    block = factor + (matrix * column_count + block_start) * BLOCK_SIZE
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, BLOCK_SIZE, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        x = tl.load(matrices + offsets + k[None, :], (rows < row_count) & (k[None, :] < BLOCK_SIZE), 0.0)
        p = tl.load(
            block + (k[:, None] * BLOCK_SIZE + columns), (k[:, None] < BLOCK_SIZE) & (columns < BLOCK_SIZE), 0.0
        )
        sums = tl.dot(x, p, sums)
    tl.store(
        product + offsets + columns, sums.to(product.dtype.element_ty), (rows < row_count) & (columns < BLOCK_SIZE)
    )


@triton.jit(do_not_specialize=["block_count"])
def column_covariance_kernel(
    matrices, covariance, row_count, column_count, block_count,
    BLOCK_SIZE: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """The diagonal blocks of Xᵀ·X for a row-major X."""
    TILES_PER_SIDE: tl.constexpr = (BLOCK_SIZE + BLOCK_N - 1) // BLOCK_N
    block, tile = split_program_id(TILES_PER_SIDE * TILES_PER_SIDE)
    source = matrices + (block // block_count * row_count * column_count + block % block_count * BLOCK_SIZE)
    p = (tile // TILES_PER_SIDE * BLOCK_N + tl.arange(0, BLOCK_N))[:, None]
    q = (tile % TILES_PER_SIDE * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    sums = tl.zeros((BLOCK_N, BLOCK_N), tl.float32)
    for start in range(0, row_count, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        first = tl.load(source + (k[None, :] * column_count + p), (k[None, :] < row_count) & (p < BLOCK_SIZE), 0.0)
        second = tl.load(source + (k[:, None] * column_count + q), (k[:, None] < row_count) & (q < BLOCK_SIZE), 0.0)
        sums = tl.dot(first, second, sums)
    pointers = covariance + block * BLOCK_SIZE * BLOCK_SIZE + (p * BLOCK_SIZE + q)
    tl.store(pointers, sums.to(covariance.dtype.element_ty), (p < BLOCK_SIZE) & (q < BLOCK_SIZE))


@triton.jit(do_not_specialize=["rates", "tile_count"])
def update_factor_kernel(factor, covariance, traces, rates, numel, side_length, tile_count, BLOCK: tl.constexpr):
    matrix, tile = split_program_id(tile_count)
    indices = tile * BLOCK + tl.arange(0, BLOCK)
    offsets, mask = matrix * numel + indices, indices < numel
    mean_diagonal = tl.maximum(tl.load(traces + matrix) / side_length, _TINY)
    target = tl.load(covariance + offsets, mask, 0.0).to(tl.float32) / mean_diagonal
    previous = tl.load(factor + offsets, mask, 0.0).to(tl.float32)
    updated = previous + tl.load(rates + matrix) * (target - previous)
    tl.store(factor + offsets, updated.to(factor.dtype.element_ty), mask)
