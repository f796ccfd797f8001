"""Curvature shared across a matrix's rows and columns: one block-diagonal factor for each side.

A factor is shaped (count, block_count, block_size, block_size), where block_count·block_size is the side's length.
"""

import math

import torch
from torch import Tensor

from .batched import is_column_major
from .dtypes import TINY, get_matmul_dtype, upcast_to_fp32

_THIN_ASPECT_RATIO = 4
_MIN_USEFUL_BLOCK_SIZE = 32
_MIN_SHRUNK_BLOCK_SIZE = 4


def partition_side(
    length: int, other_length: int, max_block_size: int, block_ratio: float | None = None
) -> tuple[int, int]:
    """The count and size of the equal blocks that cover one side. They pad it only if no divisor fits.

    Blocks take block_size / other_length elements per weight, which `block_ratio` limits.
    """
    if length > _THIN_ASPECT_RATIO * other_length:
        # A larger block on the long side of an adapter would have many times more elements than the adapter, and a
        # very small one costs many tiny products and captures little more than the diagonal does.
        limit = other_length if block_ratio is None else int(other_length * min(1, block_ratio))
        max_block_size = min(max_block_size, limit if limit >= _MIN_USEFUL_BLOCK_SIZE else 1)
    elif block_ratio is not None:
        max_block_size = min(max_block_size, max(_MIN_SHRUNK_BLOCK_SIZE, int(block_ratio * other_length)))
    min_count = math.ceil(length / max_block_size)
    block_count = next((count for count in range(min_count, 2 * min_count) if length % count == 0), min_count)
    return block_count, math.ceil(length / block_count)


def precondition(left: Tensor | None, matrices: Tensor, right: Tensor | None) -> Tensor:
    """left·X·right for symmetric block-diagonal factors, with the dtype and layout of X."""
    if is_column_major(matrices):
        return precondition(right, matrices.mT, left).mT
    result = matrices if right is None else _multiply_right(matrices, right)
    result = result if left is None else _multiply_left(left, result)
    return result.to(matrices.dtype).contiguous()


def _multiply_right(matrices: Tensor, factor: Tensor) -> Tensor:
    if factor.shape[-1] == 1:
        return matrices * factor[..., 0].mT.to(matrices.dtype)
    dtype = get_matmul_dtype(matrices.device)
    if factor.shape[1] == 1:
        return torch.bmm(matrices.to(dtype), factor[:, 0].to(dtype))
    product = _split_rows(matrices.mT, factor.shape[1]).mT @ factor.to(dtype)
    return product.transpose(1, 2).flatten(2)


def _multiply_left(factor: Tensor, matrices: Tensor) -> Tensor:
    if factor.shape[-1] == 1:
        return factor[..., 0].to(matrices.dtype) * matrices
    dtype, size = get_matmul_dtype(matrices.device), factor.shape[-1]
    row_blocks = matrices.to(dtype).reshape(-1, size, matrices.shape[-1])
    return torch.bmm(factor.flatten(0, 1).to(dtype), row_blocks).view(matrices.shape)


def _split_rows(matrices: Tensor, block_count: int) -> Tensor:
    """Each block's rows, ready for one batched product. At most one copy is made, and it transposes nothing."""
    row_blocks, dtype = matrices.unflatten(1, (block_count, -1)), get_matmul_dtype(matrices.device)
    if not is_column_major(matrices):
        return row_blocks.to(dtype)
    return row_blocks.mT.to(dtype, memory_format=torch.contiguous_format).contiguous().mT


def compute_row_covariance(matrices: Tensor, block_count: int) -> Tensor:
    """The diagonal blocks of X·Xᵀ."""
    if block_count == matrices.shape[1]:
        return matrices.square().sum(-1)[..., None, None]
    row_blocks = _split_rows(matrices, block_count)
    return row_blocks @ row_blocks.mT


def update_factor_(factor: Tensor, matrices: Tensor, rate: Tensor) -> None:
    """Move each factor by `rate` towards the diagonal blocks of X·Xᵀ, scaled to a mean diagonal of 1."""
    covariance = compute_row_covariance(matrices, factor.shape[1])
    mean_diagonal = upcast_to_fp32(covariance.diagonal(dim1=-2, dim2=-1)).mean((1, 2)).clamp_(min=TINY)
    scaled = torch.div(covariance, mean_diagonal.view(-1, 1, 1, 1), out=torch.empty_like(factor))
    factor.lerp_(scaled, rate.unsqueeze(-1).to(factor.dtype))


def compute_inverse_sqrt(basis: Tensor, eigenvalues: Tensor, damping: float) -> Tensor:
    """P = Q·diag(d + damping)^(-1/2)·Qᵀ. A covariance has a negative eigenvalue only through rounding."""
    scaled = basis * (eigenvalues.clamp(min=0) + damping).rsqrt().unsqueeze(-1).to(basis.dtype)
    return scaled if basis.shape[-1] == 1 else basis.mT @ scaled
