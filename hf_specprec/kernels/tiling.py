"""How the programs of a kernel divide a dense batch of matrices."""

from functools import cache
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..ops.batched import is_column_major


class Tiling(NamedTuple):
    """A kernel argument. The upper-case fields are compile-time constants."""

    rows: int
    columns: int
    COLUMN_MAJOR: Any
    BLOCK_M: Any
    BLOCK_N: Any

    @classmethod
    def create(cls, batch: Tensor, numel: int = 4096, max_contiguous: int = 256) -> "Tiling":
        """Tiles of up to `numel` elements, of which up to `max_contiguous` are consecutive in memory."""
        return _create_tiling(*batch.shape[1:], is_column_major(batch), numel, max_contiguous)

    @property
    def row_tile_count(self) -> int:
        return -(-self.rows // self.BLOCK_M.value)

    @property
    def column_tile_count(self) -> int:
        return -(-self.columns // self.BLOCK_N.value)

    @property
    def tile_count(self) -> int:
        return self.row_tile_count * self.column_tile_count


@cache
def _create_tiling(rows: int, columns: int, column_major: bool, numel: int, max_contiguous: int) -> Tiling:
    outer, inner = (columns, rows) if column_major else (rows, columns)
    width = min(max_contiguous, triton.next_power_of_2(inner))
    height = min(numel // width, triton.next_power_of_2(outer))
    block = (width, height) if column_major else (height, width)
    return Tiling(rows, columns, *map(tl.constexpr, (column_major, *block)))


@triton.jit
def split_program_id(programs_per_matrix):
    """This program's matrix, and its index among that matrix's programs."""
    return (tl.program_id(0) // programs_per_matrix).to(tl.int64), tl.program_id(0) % programs_per_matrix


@triton.jit
def get_tile_indices(tiling, tile):
    """A tile's rows and columns, shaped to broadcast against each other. Tiles are numbered in memory order."""
    if tiling.COLUMN_MAJOR:
        count = (tiling.rows + tiling.BLOCK_M - 1) // tiling.BLOCK_M
        row_tile, column_tile = tile % count, tile // count
    else:
        count = (tiling.columns + tiling.BLOCK_N - 1) // tiling.BLOCK_N
        row_tile, column_tile = tile // count, tile % count
    rows = row_tile * tiling.BLOCK_M + tl.arange(0, tiling.BLOCK_M)
    columns = column_tile * tiling.BLOCK_N + tl.arange(0, tiling.BLOCK_N)
    return rows[:, None], columns[None, :]


@triton.jit
def get_batch_offsets(tiling, matrix, rows, columns):
    """The offsets of a tile in a dense batch, and the mask of those inside the matrix."""
    offsets = rows + columns * tiling.rows if tiling.COLUMN_MAJOR else rows * tiling.columns + columns
    return matrix * tiling.rows * tiling.columns + offsets, (rows < tiling.rows) & (columns < tiling.columns)


@triton.jit
def reduce_sum(values, count):
    """The sum of `count` consecutive fp32 values."""
    sums = tl.zeros((2048,), tl.float32)
    for start in range(0, count, 2048):
        offsets = start + tl.arange(0, 2048)
        sums += tl.load(values + offsets, offsets < count, 0.0)
    return tl.sum(sums)
