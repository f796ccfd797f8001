"""Diagonalize a batch of symmetric blocks A by rational rotations, starting from the previous basis.

A basis is stored as Qᵀ, with one eigenvector per row. R = QᵀAQ is the block in that basis.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from . import givens
from .batched import frobenius_norm
from .dtypes import TINY_NORM, upcast_to_fp32

_ROUNDS_PER_SWEEP = 3


@dataclass(frozen=True)
class Pivoting:
    """Which pairs are rotated, and at what precision."""

    bits: int | None
    tolerance: float
    damping: float
    greedy_rotations: int | None = None
    """Rotate the largest entry this many times per sweep, instead of every pair above the tolerance."""
    compute_half_angles: Callable[..., tuple[Tensor, Tensor]] = givens.compute_half_angles
    compute_cayley_terms_: Callable[..., Tensor] = givens.compute_cayley_terms_


def diagonalize(blocks: Tensor, basis: Tensor, pivoting: Pivoting, sweeps: int = 1) -> tuple[Tensor, Tensor, Tensor]:
    """The improved basis, the diagonal of R, and the last round's rotation count, for blocks (count, size, size).

    The products use the dtype of `blocks`.
    """
    rotation_count = blocks.new_zeros(len(blocks), dtype=torch.float32)
    if blocks.shape[-1] == 1:
        return basis, upcast_to_fp32(blocks[..., 0]), rotation_count
    is_greedy = pivoting.greedy_rotations is not None
    for _ in range(sweeps * (1 if is_greedy else _ROUNDS_PER_SWEEP)):
        basis, rotation_count = (_rotate_greedily if is_greedy else _rotate_all_pairs)(blocks, basis, pivoting)
        basis = reorthogonalize(basis)
    return basis, upcast_to_fp32((basis @ blocks @ basis.mT).diagonal(dim1=-2, dim2=-1)), rotation_count


def reorthogonalize(basis: Tensor) -> Tensor:
    """One Newton step towards the nearest orthogonal matrix, which corrects rounding and the truncated series."""
    error = basis @ basis.mT
    error.diagonal(dim1=-2, dim2=-1).sub_(1)
    return torch.baddbmm(basis, error, basis, alpha=-0.5)


def compute_residual(blocks: Tensor, basis: Tensor) -> Tensor:
    """‖offdiag(R)‖ / ‖offdiag(A)‖ of each block."""
    basis = basis.to(blocks.dtype)
    rotated = basis @ blocks @ basis.mT
    return (frobenius_norm(rotated.triu(1)) / frobenius_norm(blocks.triu(1)).clamp(min=TINY_NORM))[..., 0, 0]


def _rotate_all_pairs(blocks: Tensor, basis: Tensor, pivoting: Pivoting) -> tuple[Tensor, Tensor]:
    """Rotate every pair above the tolerance at once, by the Cayley transform (I + T)⁻¹(I - T) of the half-angles.

    The transform is orthogonal and rational for any skew T, and for one pair it is that pair's rotation. It is computed
    as (I - T)²(I + T²)(I + T⁴), which is the transform times I - T⁸: that shortens some directions and rotates none.
    """
    settings = pivoting.tolerance, pivoting.damping, pivoting.bits
    skew, rotation_count = pivoting.compute_half_angles(basis @ blocks @ basis.mT, *settings)
    square = skew @ skew
    fourth_power = square @ square
    rotation = pivoting.compute_cayley_terms_(skew, square, fourth_power)
    del skew
    for power in (square, fourth_power):
        rotation = torch.baddbmm(rotation, rotation, power)
    return rotation @ basis, rotation_count


def _rotate_greedily(blocks: Tensor, basis: Tensor, pivoting: Pivoting) -> tuple[Tensor, Tensor]:
    """Classical Jacobi: each block repeatedly rotates its own largest off-diagonal entry."""
    size = basis.shape[-1]
    block = torch.arange(len(basis), device=basis.device)
    rotation_count = torch.zeros_like(block, dtype=torch.float32)
    basis, projected = basis.clone(memory_format=torch.contiguous_format), basis @ blocks
    for _ in range(pivoting.greedy_rotations or 0):
        rotated = upcast_to_fp32(projected @ basis.mT)
        upper = rotated.triu(1)
        largest = upper.abs().flatten(1).argmax(1)
        p, q = largest // size, largest % size
        gap = rotated[block, q, q] - rotated[block, p, p]
        t = givens.quantize_(givens.compute_half_angle(upper[block, p, q], gap), pivoting.bits)
        c, s = givens.compute_cosine_sine(t.unsqueeze(-1).to(basis.dtype))
        for rows in (basis, projected):
            first, second = rows[block, p], rows[block, q]
            rows[block, p], rows[block, q] = c * first - s * second, s * first + c * second
        rotation_count += t != 0
    return basis, rotation_count
