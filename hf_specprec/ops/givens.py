"""Rational Givens rotations: their fixed-point half-angles, for one pair and for all pairs at once."""

from typing import Any

import torch
from torch import Tensor

from .batched import frobenius_norm
from .dtypes import upcast_to_fp32

MAX_ROW_NORM = 0.4
"""Simultaneous rotations interfere, so each row's half-angles are limited to this norm."""
MAX_TANGENT = 1e15
"""tan 2θ is limited to this, so that its square is finite."""
MAX_SPECTRAL_NORM = 0.8
"""The Cayley series converges for ‖T‖₂ < 1. T is scaled, in sixteenths, until a bound on that norm is below this."""


def compute_half_angle(off_diagonal: Tensor, gap: Tensor) -> Tensor:
    """t = tan(θ/2) of the smaller rotation that zeroes R_pq, given `gap` = R_qq - R_pp. |t| ≤ √2 - 1."""
    # With x = tan 2θ and c = cos 2θ, t = x·c / (1 + c + √(2 + 2c)).
    tangent = (off_diagonal / gap).mul_(2).nan_to_num_(0.0).clamp_(-MAX_TANGENT, MAX_TANGENT)
    cosine = tangent.square().add_(1).rsqrt_()
    tangent.mul_(cosine)
    return tangent.div_(cosine.add_(1).addcmul_(cosine.rsqrt(), cosine, value=2**0.5))


def quantize_(t: Tensor, bits: int | None) -> Tensor:
    """Round t to `bits` fractional bits."""
    return t if bits is None else t.mul_(2**bits).round_().div_(2**bits)


def compute_cosine_sine(t: Any) -> tuple[Any, Any]:
    """c and s with c² + s² = 1 for every t, so rounding t costs accuracy but never orthogonality."""
    return (1 - t * t) / (1 + t * t), 2 * t / (1 + t * t)


def compute_half_angles(rotated: Tensor, tolerance: float, damping: float, bits: int | None) -> tuple[Tensor, Tensor]:
    """The skew matrix T of half-angles for the pairs with a large R_pq, and the number of such pairs in each block."""
    dtype, rotated = rotated.dtype, upcast_to_fp32(rotated)
    diagonal = rotated.diagonal(dim1=-2, dim2=-1).unsqueeze(-1)
    scale = (diagonal.abs() + damping).rsqrt()
    is_selected = (rotated * scale).mul_(scale.mT).abs_().gt_(tolerance).triu_(1)
    upper = compute_half_angle(rotated, diagonal.mT - diagonal).mul_(is_selected)
    squares = upper.square()
    row_scale = MAX_ROW_NORM * (squares.sum(-1) + squares.sum(-2)).clamp(min=MAX_ROW_NORM**2).rsqrt().unsqueeze(-1)
    quantize_(upper.mul_(torch.minimum(row_scale, row_scale.mT)), bits)
    return (upper - upper.mT).to(dtype), upper.sign_().abs_().sum((-2, -1))


def compute_cayley_terms_(skew: Tensor, square: Tensor, fourth_power: Tensor) -> Tensor:
    """Scale T² and T⁴ in place so that the series converges, and return (I - T)² of the scaled T."""
    scale = (16 * MAX_SPECTRAL_NORM / frobenius_norm(fourth_power).pow(0.25)).floor().clamp(max=16) / 16
    fourth_power.mul_(scale**4)
    first_term = torch.addcmul(square.mul_(scale**2), skew, scale, value=-2)
    first_term.diagonal(dim1=-2, dim2=-1).add_(1)
    return first_term
