"""Gated Oja: track the dominant direction v of a stream of samples, and shrink it once it is statistically significant.

Samples are shaped (count, r, d): r samples of dimension d for each matrix. The flat layout is the case r = 1.
Everything is measured in units of the noise variance σ̂², so the gradient's scale does not matter.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .batched import assign_where, frobenius_norm, matvec, multiply_as, row_norms
from .dtypes import TINY

MIN_SHRINK_FACTOR = 0.05
"""The update is rescaled after the shrink, so a direction with no noise beside it must not be removed entirely."""
RESTART_OFFSET = 1e-15
"""Added to v, where it is lost in rounding unless v was zeroed, from which the recursion could not recover."""
HISTORY_LENGTH = 16
"""How many recent measurements of ρ bound the next one."""


class GateState(NamedTuple):
    ratio_history: Tensor
    ratio: Tensor
    """λ̂ = θ̂² + 1, a moving average of ρ: the variance along v over σ̂²."""
    measurement_count: Tensor
    sample_count: Tensor
    gate: Tensor
    """α."""


class Projection(NamedTuple):
    coefficients: Tensor
    """Xv."""
    sq_norm: Tensor
    """‖Xv‖²."""
    residual_ratio: Tensor
    """(‖X‖² - ‖Xv‖²) / ‖Xv‖², which is (d - 1)/ρ."""


class Direction(NamedTuple):
    """matrices - coefficients·removed, whose rows have the norms `row_norms`. A kernel defers the subtraction."""

    matrices: Tensor
    row_norms: Any = None
    coefficients: Tensor | None = None
    removed: Tensor | None = None


def get_min_residual_ratio(dtype: torch.dtype) -> float:
    """The residual is a difference, and below this ratio it is rounding error."""
    return max(torch.finfo(dtype).eps, 1e-6)


def project(samples: Tensor, eigenvector: Tensor) -> Projection:
    coefficients = matvec(samples, eigenvector.to(samples.dtype).mT)
    sq_norm = coefficients.float().square().sum(1, keepdim=True).clamp_(min=TINY)
    ratio = frobenius_norm(samples).float().square_().div_(sq_norm).sub_(1)
    return Projection(coefficients, sq_norm, ratio.clamp_(min=get_min_residual_ratio(samples.dtype)))


def update_gate_stats_(
    state: GateState, residual_ratio: Tensor, mask: Tensor, rows: Tensor, width: Tensor, interval: Tensor | float
) -> None:
    """Update λ̂, and count the samples of `interval` steps. `rows` and `width` are each matrix's r and d.

    It needs the new gradient's projection on the previous v, or the gate opens on pure noise. Each ρ is limited to
    twice the history's 90th percentile, so one outlier cannot open the gate, but two can. λ̂ spans 100 samples.
    """
    ratio = (width - 1).clamp_(min=1) / residual_ratio
    history = torch.cat([state.ratio_history[..., 1:], ratio], dim=-1)
    assign_where(mask, state.ratio_history, history)
    rate = (rows / 100).clamp_(max=0.1)
    weight = rate / (1 - (1 - rate) ** state.measurement_count.add_(mask).clamp(min=1))
    state.ratio.lerp_(ratio.minimum(2 * history.topk(2).values[..., 1:]), mask * weight)
    state.sample_count.addcmul_(mask, rows * interval)


def compute_critical_sample_count(ratio: Tensor, width: Tensor, delta: float) -> Tensor:
    """n_crit = d·log d / (δ(2θ² - δ)). It is infinite where 2θ² ≤ δ, since Oja's recursion then never finds v."""
    margin = 2 * (ratio - 1) - delta
    return torch.where((margin > 0) & (width > 1), width * width.log() / (delta * margin), torch.inf)


def compute_gate(state: GateState, width: Tensor, delta: float, tau: float) -> Tensor:
    """α = sigmoid((n - n_crit) / (τ·n_crit)), and exactly 0 where n_crit is infinite."""
    critical_count = compute_critical_sample_count(state.ratio, width, delta)
    return torch.sigmoid((state.sample_count / critical_count - 1) / tau) * critical_count.isfinite()


def update_eigenvector_(
    eigenvector: Tensor, samples: Tensor, projection: Projection, mask: Tensor, delta: float
) -> None:
    """Oja's recursion: v ← normalize(v + (δ/d)·Xᵀ(Xv)/σ²)."""
    pull, residual = matvec(samples.mT, projection.coefficients).mT, projection.sq_norm * projection.residual_ratio
    moved = eigenvector.addcdiv(pull, residual, value=get_eigenvector_step(samples, delta)).add_(RESTART_OFFSET)
    assign_where(mask, eigenvector, moved.div_(frobenius_norm(moved)))


def get_eigenvector_step(samples: Tensor, delta: float) -> float:
    """δ/d, times the degrees of freedom that convert the residual into σ²."""
    rows, width = samples.shape[1:]
    return delta / width * rows * max(width - 1, 1)


def shrink_(samples: Tensor, eigenvector: Tensor, projection: Projection, gate: Tensor) -> None:
    """X ← X - α(1 - ρ^(-1/2))·(Xv)vᵀ: shrink the dominant direction towards the noise level."""
    degrees = max(samples.shape[-1] - 1, 1)
    scaled_factor = projection.residual_ratio.clamp(degrees * MIN_SHRINK_FACTOR**2, degrees).sqrt_()
    fraction = gate.addcmul(gate, scaled_factor, value=-(degrees**-0.5))
    samples.addcmul_(projection.coefficients, multiply_as(samples, eigenvector, fraction), value=-1)


def apply_oja_(samples: Tensor, eigenvector: Tensor, gate: Tensor, mask: Tensor, delta: float) -> Direction:
    """Shrink the samples along v, and update v for the next step."""
    previous, projection = eigenvector.clone(), project(samples, eigenvector)
    update_eigenvector_(eigenvector, samples, projection, mask, delta)
    shrink_(samples, previous, projection, gate)
    return Direction(samples, row_norms(samples))


def compute_metrics(state: GateState, width: Tensor, delta: float) -> dict[str, Tensor]:
    return {
        "gate": state.gate,
        "n_over_n_crit": state.sample_count / compute_critical_sample_count(state.ratio, width, delta),
        "theta_squared": (state.ratio - 1).clamp(min=0),
        "spike_share": state.ratio / (state.ratio + width - 1).clamp(min=TINY),
    }
