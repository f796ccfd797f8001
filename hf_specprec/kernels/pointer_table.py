"""Tables of addresses, through which one launch reaches matrices that lie in many tensors."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..ops.matrix_views import MatrixViews
from ..param_spec import MatrixSpec

TRITON_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.int8: tl.int8}
# A vector load takes 16 bytes, or 8 elements of an 8-bit tensor.
_ALIGNMENT_BYTES, _ALIGNMENT_ELEMENTS = 16, 8


class PointerTable(NamedTuple):
    """A kernel argument. The upper-case fields are compile-time constants."""

    addresses: Tensor
    """Of each matrix, or 0 for an absent one."""
    strides: Tensor
    """Of each matrix: between row groups, rows and columns."""
    rows: int
    columns: int
    rows_per_group: int
    DTYPE: Any
    GROUPED: Any
    UNIT_ROW_STRIDE: Any
    UNIT_COLUMN_STRIDE: Any
    ALIGNED: Any


def has_own_memory(tensor: Tensor) -> bool:
    """A wrapper subclass, such as torchao's float8 weight, has a null `data_ptr()`."""
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.dtype in TRITON_DTYPES


def can_address(tensor: Tensor, spec: MatrixSpec) -> bool:
    return has_own_memory(tensor) and _get_matrix_layout(spec, tensor.shape, tensor.stride()) is not None


def get_byte_offsets(views: MatrixViews) -> list[int]:
    """Where each matrix starts within its tensor."""
    offsets: list[int] = []
    for tensor, spec, (offset, matrix_stride, *_) in _iter_layouts(views):
        offsets += [tensor.element_size() * (offset + index * matrix_stride) for index in range(spec.matrix_count)]
    return offsets


def build_pointer_table(views: MatrixViews, device: torch.device, addresses: Tensor | None = None) -> PointerTable:
    """With `addresses`, which the caller refreshes at every step, the tensors of `views` only show the layout."""
    matrices = [(tensor, layout[2:]) for tensor, spec, layout in _iter_layouts(views) for _ in range(spec.matrix_count)]
    starts = [tensor.data_ptr() + offset for (tensor, _), offset in zip(matrices, get_byte_offsets(views), strict=True)]
    spec, strides = views.specs[0], [strides for _, strides in matrices]
    unit_columns = all(column_stride == 1 for _, _, column_stride in strides)
    unit_rows = not unit_columns and spec.groups == 1 and all(row_stride == 1 for _, row_stride, _ in strides)
    outer_strides = [stride for each in strides for stride in (each[2:] if unit_rows else each[:2])]
    is_aligned = not any(start % _ALIGNMENT_BYTES for start in starts)
    is_aligned &= (unit_rows or unit_columns) and not any(stride % _ALIGNMENT_ELEMENTS for stride in outer_strides)
    constants = TRITON_DTYPES[matrices[0][0].dtype], spec.groups > 1, unit_rows, unit_columns, is_aligned
    return PointerTable(
        torch.tensor(starts, dtype=torch.int64, device=device) if addresses is None else addresses,
        torch.tensor(strides, dtype=torch.int32, device=device),
        spec.rows,
        spec.columns,
        spec.rows // spec.groups,
        *map(tl.constexpr, constants),
    )


def _iter_layouts(views: MatrixViews):
    for index, spec in zip(views.indices, views.specs, strict=True):
        tensor = views.tensors[index]
        assert tensor is not None
        yield tensor, spec, _get_matrix_layout(spec, tensor.shape, tensor.stride())


@lru_cache(maxsize=4096)
def _get_matrix_layout(spec: MatrixSpec, shape: torch.Size, strides: tuple[int, ...]) -> tuple[int, ...] | None:
    """The offset, and the strides between matrices, groups, rows and columns. None if strides cannot describe them."""
    view = spec.view(torch.empty_strided(shape, strides, device="meta"))
    try:
        view = view.view(*view.shape[:3], spec.columns)
    except RuntimeError:
        return None
    view_strides = [stride * (size > 1) for size, stride in zip(view.shape, view.stride(), strict=True)]
    # Offsets within a matrix are 32-bit.
    extent = sum(size * stride for size, stride in zip(view.shape[1:], view_strides[1:], strict=True))
    return (int(view.storage_offset()), *view_strides) if extent < 2**31 else None


@triton.jit
def get_tile_pointers(table, matrix, rows, columns):
    """Pointers to a tile of one matrix, and the mask of the valid ones."""
    address = tl.load(table.addresses + matrix)
    start = address.to(tl.pointer_type(table.DTYPE))
    group_stride = tl.load(table.strides + 3 * matrix)
    row_stride = tl.load(table.strides + 3 * matrix + 1)
    column_stride = tl.load(table.strides + 3 * matrix + 2)
    if table.ALIGNED:
        start = tl.multiple_of(start, 16)
        group_stride = tl.multiple_of(group_stride, 8)
        if table.UNIT_ROW_STRIDE:
            column_stride = tl.multiple_of(column_stride, 8)
        else:
            row_stride = tl.multiple_of(row_stride, 8)
    if table.GROUPED:
        row_offsets = rows // table.rows_per_group * group_stride + rows % table.rows_per_group * row_stride
    else:
        row_offsets = rows if table.UNIT_ROW_STRIDE else rows * row_stride
    column_offsets = columns if table.UNIT_COLUMN_STRIDE else columns * column_stride
    return start + (row_offsets + column_offsets), (rows < table.rows) & (columns < table.columns) & (address != 0)
