"""The step-size controller: one learning-rate multiplier for each role.

Its evidence is the role's alignment, the dot product of the new gradient with the recent updates. That is positive
while longer updates would have lowered the loss, and negative once they overshoot or only follow noise.
"""

from typing import NamedTuple

from torch import Tensor

from .batched import assign_where
from .dtypes import TINY

CONTROL_RATE = 0.5
"""The change of the multiplier's logarithm at the first step, for a score of 1."""
SCORE_DECAY = 0.9
GROWTH_THRESHOLD = 0.3
"""The score that holds a multiplier above 1. Noise averages 0, and must not lengthen the updates."""
# A finite gradient can give an alignment whose square is not, and the average would never recover.
MAX_ALIGNMENT = 1e18


class ControllerState(NamedTuple):
    """One value per role."""

    log_multiplier: Tensor
    alignment: Tensor
    """Of the last step. The next one consumes it."""
    sq_alignment_ema: Tensor
    bias_correction: Tensor
    weight_sum: Tensor


class ControllerInputs(NamedTuple):
    """One value per role."""

    weight: Tensor
    """(lr / peak lr)², so that the controller undoes neither a warm-up nor a decay."""
    shrink_threshold: Tensor
    """The score that holds a multiplier under 1."""
    log_floor: Tensor
    """The multiplier does not fall past this, but is not raised to it."""
    log_ceiling: Tensor


def update_multipliers_(state: ControllerState, inputs: ControllerInputs) -> None:
    """A role whose alignment is 0, as after a skipped step, is left as it is."""
    alignment = state.alignment.nan_to_num_(0.0).clamp_(-MAX_ALIGNMENT, MAX_ALIGNMENT)
    log_multiplier = state.log_multiplier
    has_evidence = alignment != 0
    ema_rate, weight = has_evidence.float() * (1 - SCORE_DECAY), has_evidence * inputs.weight
    state.sq_alignment_ema.lerp_(alignment.square(), ema_rate)
    state.bias_correction.addcmul_(ema_rate, 1 - state.bias_correction)
    score = alignment * (state.bias_correction / state.sq_alignment_ema.clamp(min=TINY)).sqrt_()
    rate = state.weight_sum.add_(weight).clamp(min=1).rsqrt_().mul_(weight).mul_(CONTROL_RATE)
    moved = log_multiplier.addcmul(rate, score)
    # A score between the two thresholds brings the multiplier to 1, and leaves it there.
    below = moved.addcmul(rate, inputs.shrink_threshold, value=-1).clamp_(max=0)
    moved = moved.sub_(rate, alpha=GROWTH_THRESHOLD).maximum(below)
    assign_where(
        has_evidence, log_multiplier, moved.clamp_(log_multiplier.minimum(inputs.log_floor), inputs.log_ceiling)
    )
    alignment.zero_()
