"""Oja's step in two reads of the samples: Xv with the row norms, and Xᵀ(Xv). The weight update applies the shrink."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..ops import dtypes, oja
from ..ops.batched import is_column_major
from ..ops.oja import Direction, Projection
from .tiling import Tiling, get_batch_offsets, split_program_id

# Xᵀ(Xv) is summed in strips of this many rows, so that a single matrix still fills the device.
_STRIP_ROWS = 512
_TINY = tl.constexpr(dtypes.TINY)
_MIN_SHRINK_FACTOR = tl.constexpr(oja.MIN_SHRINK_FACTOR)
_RESTART_OFFSET = tl.constexpr(oja.RESTART_OFFSET)
_CHUNK = tl.constexpr(4096)


def project(samples: Tensor, eigenvector: Tensor) -> Projection:
    coefficients, row_sq_norms = _project_rows(samples, eigenvector)
    sq_norm, residual_ratio = (coefficients.new_empty(len(samples), 1, 1) for _ in range(2))
    residual_ratio_kernel[(len(samples),)](
        coefficients, row_sq_norms, sq_norm, residual_ratio, samples.shape[1], oja.get_min_residual_ratio(samples.dtype)
    )
    return Projection(coefficients, sq_norm, residual_ratio)


def apply_oja_(samples: Tensor, eigenvector: Tensor, gate: Tensor, mask: Tensor, delta: float) -> Direction:
    count, rows, columns = samples.shape
    coefficients, row_norms = _project_rows(samples, eigenvector)
    tiling = Tiling.create(samples, max_contiguous=256 if is_column_major(samples) else 128)
    strip_count = triton.cdiv(rows, _STRIP_ROWS)
    partial_pulls, removed = coefficients.new_empty(count, strip_count, columns), torch.empty_like(eigenvector)
    transposed_matvec_kernel[(count * strip_count * tiling.column_tile_count,)](
        samples, tiling, coefficients, partial_pulls, tiling.column_tile_count, strip_count, _STRIP_ROWS
    )
    update_eigenvector_kernel[(count,)](
        eigenvector, gate, mask, coefficients, row_norms, partial_pulls, removed, rows, columns, strip_count,
        oja.get_eigenvector_step(samples, delta), oja.get_min_residual_ratio(samples.dtype), num_warps=16,
    )  # fmt: skip
    return Direction(samples, row_norms, coefficients, removed)


def _project_rows(samples: Tensor, eigenvector: Tensor) -> tuple[Tensor, Tensor]:
    """Xv, and the squared norm of each row."""
    tiling = Tiling.create(samples, max_contiguous=64 if is_column_major(samples) else 256)
    coefficients, row_sq_norms = (samples.new_empty(*samples.shape[:2], 1, dtype=torch.float32) for _ in range(2))
    project_kernel[(len(samples) * tiling.row_tile_count,)](
        samples, tiling, eigenvector, coefficients, row_sq_norms, tiling.row_tile_count
    )
    return coefficients, row_sq_norms


@triton.jit(do_not_specialize=["row_tile_count"])
def project_kernel(samples, tiling, eigenvectors, coefficients, row_sq_norms, row_tile_count):
    matrix, tile = split_program_id(row_tile_count)
    rows = tile * tiling.BLOCK_M + tl.arange(0, tiling.BLOCK_M)
    dots = tl.zeros((tiling.BLOCK_M, tiling.BLOCK_N), tl.float32)
    squares = tl.zeros((tiling.BLOCK_M, tiling.BLOCK_N), tl.float32)
    for start in range(0, tiling.columns, tiling.BLOCK_N):
        columns = (start + tl.arange(0, tiling.BLOCK_N))[None, :]
        offsets, mask = get_batch_offsets(tiling, matrix, rows[:, None], columns)
        x = tl.load(samples + offsets, mask, 0.0).to(tl.float32)
        dots += x * tl.load(eigenvectors + matrix * tiling.columns + columns, columns < tiling.columns, 0.0)
        squares += x * x
    tl.store(coefficients + matrix * tiling.rows + rows, tl.sum(dots, 1), rows < tiling.rows)
    tl.store(row_sq_norms + matrix * tiling.rows + rows, tl.sum(squares, 1), rows < tiling.rows)


@triton.jit(do_not_specialize=["column_tile_count", "strip_count"])
def transposed_matvec_kernel(
    samples, tiling, coefficients, partial_pulls, column_tile_count, strip_count, STRIP_ROWS: tl.constexpr
):
    strip, tile = split_program_id(column_tile_count)
    matrix, first_row = strip // strip_count, (strip % strip_count * STRIP_ROWS).to(tl.int32)
    columns = tile * tiling.BLOCK_N + tl.arange(0, tiling.BLOCK_N)
    dots = tl.zeros((tiling.BLOCK_M, tiling.BLOCK_N), tl.float32)
    for start in range(0, tl.minimum(tiling.rows - first_row, STRIP_ROWS), tiling.BLOCK_M):
        rows = (first_row + start + tl.arange(0, tiling.BLOCK_M))[:, None]
        offsets, mask = get_batch_offsets(tiling, matrix, rows, columns[None, :])
        x = tl.load(samples + offsets, mask & (rows < first_row + STRIP_ROWS), 0.0).to(tl.float32)
        dots += x * tl.load(coefficients + matrix * tiling.rows + rows, rows < tiling.rows, 0.0)
    tl.store(partial_pulls + strip * tiling.columns + columns, tl.sum(dots, 0), columns < tiling.columns)


@triton.jit
def reduce_projection(coefficients, row_sq_norms, row_count, min_residual_ratio):
    """‖Xv‖² and the residual ratio of one matrix."""
    projected, total = tl.zeros((_CHUNK,), tl.float32), tl.zeros((_CHUNK,), tl.float32)
    for start in range(0, row_count, _CHUNK):
        rows = start + tl.arange(0, _CHUNK)
        coefficient = tl.load(coefficients + rows, rows < row_count, 0.0)
        projected += coefficient * coefficient
        total += tl.load(row_sq_norms + rows, rows < row_count, 0.0)
    sq_norm = tl.maximum(tl.sum(projected), _TINY)
    return sq_norm, tl.maximum(tl.sum(total) / sq_norm - 1, min_residual_ratio)


@triton.jit
def residual_ratio_kernel(coefficients, row_sq_norms, sq_norms, residual_ratios, row_count, min_residual_ratio):
    matrix = tl.program_id(0).to(tl.int64)
    offset = matrix * row_count
    sq_norm, ratio = reduce_projection(coefficients + offset, row_sq_norms + offset, row_count, min_residual_ratio)
    tl.store(sq_norms + matrix, sq_norm)
    tl.store(residual_ratios + matrix, ratio)


@triton.jit(do_not_specialize=["gates", "masks", "strip_count"])
def update_eigenvector_kernel(
    eigenvectors, gates, masks, coefficients, row_norms, partial_pulls, removed, row_count, column_count, strip_count,
    step, min_residual_ratio,
):  # fmt: skip
    """For one matrix: what the shrink removes, the row norms after it, and the next eigenvector.

    `row_norms` comes in squared.
    """
    matrix = tl.program_id(0).to(tl.int64)
    coefficients += matrix * row_count
    row_norms += matrix * row_count
    eigenvectors += matrix * column_count
    removed += matrix * column_count
    partial_pulls += matrix * strip_count * column_count
    sq_norm, ratio = reduce_projection(coefficients, row_norms, row_count, min_residual_ratio)
    factor = tl.minimum(tl.maximum(tl.sqrt(ratio / tl.maximum(column_count - 1.0, 1.0)), _MIN_SHRINK_FACTOR), 1.0)
    fraction, residual = tl.load(gates + matrix) * (1 - factor), tl.maximum(sq_norm * ratio, _TINY)
    tl.debug_barrier()
    for start in range(0, row_count, _CHUNK):
        rows = start + tl.arange(0, _CHUNK)
        coefficient = tl.load(coefficients + rows, rows < row_count, 0.0)
        row_sq_norm = tl.load(row_norms + rows, rows < row_count, 0.0)
        row_sq_norm -= fraction * (2 - fraction) * coefficient * coefficient
        tl.store(row_norms + rows, tl.sqrt(tl.maximum(row_sq_norm, 0.0)), rows < row_count)

    # The first strip of `partial_pulls` holds the new eigenvector until its norm is known.
    squares = tl.zeros((_CHUNK,), tl.float32)
    for start in range(0, column_count, _CHUNK):
        columns = start + tl.arange(0, _CHUNK)
        mask = columns < column_count
        pull = tl.zeros((_CHUNK,), tl.float32)
        for strip in range(strip_count):
            pull += tl.load(partial_pulls + strip * column_count + columns, mask, 0.0)
        previous = tl.load(eigenvectors + columns, mask, 0.0)
        moved = tl.where(mask, previous + step * (pull / residual) + _RESTART_OFFSET, 0.0)
        squares += moved * moved
        tl.debug_barrier()
        tl.store(removed + columns, fraction * previous, mask)
        tl.store(partial_pulls + columns, moved, mask)
    norm, is_updated = tl.sqrt(tl.sum(squares)), tl.load(masks + matrix)
    tl.debug_barrier()
    for start in range(0, column_count, _CHUNK):
        columns = start + tl.arange(0, _CHUNK)
        mask = (columns < column_count) & is_updated
        tl.store(eigenvectors + columns, tl.load(partial_pulls + columns, mask, 0.0) / norm, mask)
