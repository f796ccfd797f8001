"""Norms, products and masked assignment on batches of matrices in either memory layout."""

import torch
from torch import Tensor


def is_column_major(matrices: Tensor) -> bool:
    return not matrices.is_contiguous() and matrices.mT.is_contiguous()


def frobenius_norm(matrices: Tensor) -> Tensor:
    return torch.linalg.vector_norm(matrices.mT if is_column_major(matrices) else matrices, dim=(-2, -1), keepdim=True)


def row_norms(matrices: Tensor) -> Tensor:
    if is_column_major(matrices):
        # On a CPU, a strided norm is ten times slower than a strided sum.
        return matrices.square().sum(-1, keepdim=True).sqrt()
    return torch.linalg.vector_norm(matrices, dim=-1, keepdim=True)


def matvec(matrices: Tensor, vectors: Tensor) -> Tensor:
    """X·v for column vectors v, without transposing X in memory."""
    return torch.bmm(vectors.mT, matrices.mT).mT if is_column_major(matrices) else torch.bmm(matrices, vectors)


def multiply_as(like: Tensor, first: Tensor, second: Tensor | float) -> Tensor:
    """first·second in the dtype of `like`, so that a later product with `like` does not upcast it."""
    return torch.mul(first, second, out=like.new_empty(0))


def assign_where(mask: Tensor, target: Tensor, value: Tensor) -> None:
    """Overwrite the indices of the first dimension that `mask` selects, without reading `mask` on the host."""
    mask = mask if mask.ndim == target.ndim else mask.view(-1, *[1] * (target.ndim - 1))
    torch.where(mask, value.to(target.dtype), target, out=target)


def is_known_to_equal(tensor: Tensor, value: float) -> bool:
    """Whether every element equals `value`. False on an accelerator, where reading would synchronize."""
    return type(tensor) is Tensor and tensor.is_cpu and set(tensor.flatten().tolist()) == {value}


def expand_constant(value: float, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    """A constant tensor that occupies one element of memory."""
    return torch.full((), value, dtype=dtype, device=device).expand(shape)
