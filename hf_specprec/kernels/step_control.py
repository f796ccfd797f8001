"""The controller's multipliers in one launch, with one program per role."""

import torch
import triton
import triton.language as tl

from ..ops import dtypes, step_control
from ..ops.step_control import ControllerInputs, ControllerState

_TINY = tl.constexpr(dtypes.TINY)
_EMA_RATE = tl.constexpr(1 - step_control.SCORE_DECAY)
_GROWTH_THRESHOLD = tl.constexpr(step_control.GROWTH_THRESHOLD)
_MAX_ALIGNMENT = tl.constexpr(step_control.MAX_ALIGNMENT)


def update_multipliers_(state: ControllerState, inputs: ControllerInputs) -> None:
    # Triton launches on the current device, wherever the tensors are.
    with torch.cuda.device_of(state.alignment):
        update_multipliers_kernel[(len(state.alignment),)](*state, *inputs, step_control.CONTROL_RATE, num_warps=1)


@triton.jit
def update_multipliers_kernel(
    log_multipliers, alignments, sq_alignment_emas, bias_corrections, weight_sums,
    weights, shrink_thresholds, log_floors, log_ceilings, control_rate,
):  # fmt: skip
    role = tl.program_id(0)
    log_multiplier, alignment = tl.load(log_multipliers + role), tl.load(alignments + role)
    ema, bias_correction = tl.load(sq_alignment_emas + role), tl.load(bias_corrections + role)
    weight = tl.load(weights + role)
    weight_sum = tl.load(weight_sums + role) + weight
    # A thread must not read what another has already replaced.
    tl.debug_barrier()
    # The comparison is false for NaN too.
    has_evidence = tl.abs(alignment) > 0
    alignment = tl.minimum(tl.maximum(alignment, -_MAX_ALIGNMENT), _MAX_ALIGNMENT)
    ema += _EMA_RATE * (alignment * alignment - ema)
    bias_correction += _EMA_RATE * (1 - bias_correction)
    score = alignment * tl.sqrt(bias_correction / tl.maximum(ema, _TINY))
    rate = control_rate * weight / tl.sqrt(tl.maximum(weight_sum, 1.0))
    moved = log_multiplier + rate * score
    below = tl.minimum(moved - rate * tl.load(shrink_thresholds + role), 0.0)
    moved = tl.maximum(moved - rate * _GROWTH_THRESHOLD, below)
    floor = tl.minimum(log_multiplier, tl.load(log_floors + role))
    tl.store(log_multipliers + role, tl.minimum(tl.maximum(moved, floor), tl.load(log_ceilings + role)), has_evidence)
    tl.store(sq_alignment_emas + role, ema, has_evidence)
    tl.store(bias_corrections + role, bias_correction, has_evidence)
    tl.store(weight_sums + role, weight_sum, has_evidence)
    tl.store(alignments + role, 0.0)
