"""The signed, damped inverse of curvature blocks that may be indefinite."""

import torch
from torch import Tensor

from ...ops.dtypes import TINY

# Rounding pushes the null space of a positive block slightly below zero, which is not negative curvature.
_ROUNDING_TOLERANCE = 1e-4


def add_noise_margin(eigenvalues: Tensor, noise: Tensor) -> Tensor:
    """Add the estimation error to each eigenvalue's magnitude. Only one below -`noise` stays negative."""
    return torch.where(eigenvalues < -noise, eigenvalues - noise, eigenvalues.abs() + noise)


def apply_signed_inverse(
    vectors: Tensor, basis: Tensor, eigenvalues: Tensor, damping: float, trust_radius: float
) -> Tensor:
    """u = Q·diag(sign(d) / (|d| + λ))·Qᵀg for each block's vector g.

    The component of u along negative curvature is clipped to a norm of `trust_radius`·‖g‖.
    """
    step = (basis @ vectors.unsqueeze(-1)).squeeze(-1) / (eigenvalues.abs() + damping)
    is_negative = eigenvalues < -_ROUNDING_TOLERANCE * eigenvalues.abs().amax(-1, keepdim=True)
    max_norm = trust_radius * torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)
    negative_norm = torch.linalg.vector_norm(step * is_negative, dim=-1, keepdim=True).clamp(min=TINY)
    step = torch.where(is_negative, -step * (max_norm / negative_norm).clamp(max=1), step)
    return (step.unsqueeze(-2) @ basis).squeeze(-2)
