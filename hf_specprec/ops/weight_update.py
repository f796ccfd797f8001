"""W ← decay·W - update. A 16-bit weight keeps its rounding error in a compensation tensor (Kahan summation)."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .batched import is_known_to_equal
from .dtypes import TINY_NORM
from .matrix_views import MatrixViews
from .oja import Direction

COMPENSATION_STEPS = 256
"""An 8-bit compensation counts this many steps to its weight's unit in the last place."""
EXPONENT_MASK = 0x7F800000


class Update(NamedTuple):
    """row_scale·direction + momentum_scale·momentum, and 0 wherever `momentum` is 0."""

    direction: Direction
    row_scale: Tensor
    momentum: Tensor
    momentum_scale: Tensor | None = None


def create_compensation(param: Tensor, bits: int) -> Tensor:
    # Norm weights are near 1, where even a bf16 compensation is coarse, and they are few.
    matrix_dtype = torch.int8 if bits == 8 else torch.bfloat16
    return torch.zeros_like(param, dtype=matrix_dtype if param.ndim > 1 else torch.float32)


def add_compensation(param: Tensor, compensation: Tensor) -> Tensor:
    """The weight's full value, in fp32."""
    if compensation.dtype == torch.int8:
        return param.float().addcmul_(compensation, _compute_compensation_step(param))
    return param.float().add_(compensation)


def _compute_compensation_step(param: Tensor) -> Tensor:
    power_of_two = param.float().view(torch.int32).bitwise_and_(EXPONENT_MASK).view(torch.float32)
    limits = torch.finfo(param.dtype)
    return power_of_two.clamp_(min=max(limits.tiny, TINY_NORM)).mul_(limits.eps / COMPENSATION_STEPS)


def apply_update_(
    params: list[Tensor],
    compensations: Sequence[Tensor | None],
    updates: list[Tensor],
    decay_factors: list[Tensor] | None,
    grads_are_finite: Tensor,
) -> None:
    """On a skipped step, `updates` must be 0 and `decay_factors` 1."""
    pairs = list(zip(params, compensations, strict=True))
    values = [param if each is None else add_compensation(param, each) for param, each in pairs]
    if decay_factors is not None:
        torch._foreach_mul_(values, decay_factors)
    torch._foreach_sub_(values, updates)
    for (param, compensation), value in zip(pairs, values, strict=True):
        if compensation is not None:
            # Even an unchanged value can round the other way at a tie, and a skipped step must change nothing.
            torch.where(grads_are_finite, value.to(param.dtype), param, out=param)
            error = value.sub_(param)
            if compensation.dtype == torch.int8:
                error.div_(_compute_compensation_step(param)).round_().clamp_(-127, 127)
            compensation.copy_(error)


def apply_matrix_update_(
    params: MatrixViews, compensations: MatrixViews, update: Update, decay_factor: Tensor, is_active: Tensor
) -> None:
    views, updates = params.pair_with(_materialize_(update))
    if not views:
        return
    decay_factors = None
    if not is_known_to_equal(decay_factor, 1):
        decay_factors = params.select_values(decay_factor.where(is_active, 1.0))
    present: list[Tensor | None] = [view for view in compensations.get_views() if view is not None]
    # Matrices without a gradient are absent from `params`, so the others are all active or all skipped.
    apply_update_(views, present or [None] * len(views), updates, decay_factors, is_active.any())


def store_matrix_update_(destination: MatrixViews, update: Update, is_active: Tensor) -> None:
    """Write the update itself, for other ranks to apply."""
    destination.scatter_(_materialize_(update))


def _materialize_(update: Update) -> Tensor:
    """The update as one dense batch, in the memory of its direction."""
    result = update.direction.matrices
    result.mul_(update.row_scale.to(result.dtype))
    if update.momentum_scale is not None:
        result.addcmul_(update.momentum, update.momentum_scale.to(result.dtype))
    # This operator zeroes its first argument wherever the second is 0, in one pass.
    return torch.ops.aten.hardshrink_backward.grad_input(result, update.momentum, 0, grad_input=result)
