"""Symmetric matrices stored as their lower triangle, row by row along the last dimension."""

import math
from functools import cache

import torch
from torch import Tensor

from .batched import expand_constant


def create_zero_triangles(shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    """Matrices of size `shape[-1]`. Their indices are created now, so that every step issues the same operators."""
    triangle_numel = len(_get_indices(shape[-1], device)[1])
    return expand_constant(0, (*shape[:-1], triangle_numel), device, dtype)


def unpack_triangle(packed: Tensor) -> Tensor:
    size = math.isqrt(2 * packed.shape[-1])
    unpacked = packed.flatten(0, -2).index_select(1, _get_indices(size, packed.device)[0])
    return unpacked.view(*packed.shape[:-1], size, size)


def pack_triangle_(packed: Tensor, matrices: Tensor) -> None:
    size = matrices.shape[-1]
    indices = _get_indices(size, packed.device)[1]
    torch.index_select(matrices.view(-1, size * size), 1, indices, out=packed.view(-1, len(indices)))


@cache
def _get_indices(size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each element's index in the triangle, and the reverse. They are never freed, as a CUDA graph may read them."""
    rows, columns = torch.tril_indices(size, size, dtype=torch.int32, device=device)
    indices = torch.arange(size, dtype=torch.int32, device=device)
    larger, smaller = indices.maximum(indices[:, None]), indices.minimum(indices[:, None])
    return (larger * (larger + 1) // 2 + smaller).flatten(), rows * size + columns
