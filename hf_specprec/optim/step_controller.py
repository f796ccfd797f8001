"""Connect the step-size controller to a plan: multipliers out to the slots, and alignments back from all ranks."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..distributed.param_handle import ParamHandle
from ..distributed.shard_layout import ShardGroup, all_reduce_sum
from ..ops.step_control import ControllerInputs, ControllerState
from .context import PlanContext
from .lr_scaling import LrScaling
from .step_inputs import StepInputs
from .step_ranges import MAX_GROWN_RMS, MAX_STEP_RATIO, ROLES, StepRange, get_role_index

# On pure noise the score averages 0, and the updates must shrink.
_SHRINK_THRESHOLD = 0.1
_WEIGHT_SHARING_ROLES = ("qk", "qkv", "attention", "conv")
# From scratch, a Transformer or a convolutional network ends best with updates too long for the next few steps.
_TOLERANT_SHRINK_THRESHOLD = -0.5
# A trained model's first gradients follow the change of task, and favour updates that are too long afterwards.
_TRAINED_DELAY_STEPS = 4


class _RoleLimits(NamedTuple):
    group_indices: set[int]
    shrink_threshold: float
    floor: float
    floor_below_peak: float
    ceiling: float
    delay_steps: int


def create_controller_state(values: Mapping[str, Sequence[float]] | None = None) -> Tensor:
    """One row for each field of `ControllerState`, and one column for each role."""
    rows = [(values or {}).get(field, [0.0] * len(ROLES)) for field in ControllerState._fields]
    return torch.tensor(rows, dtype=torch.float32, device="cpu")


def export_controller_state(state: Tensor) -> dict[str, list[float]]:
    return dict(zip(ControllerState._fields, state.tolist(), strict=True))


class StepController:
    def __init__(
        self, handles: list[ParamHandle], inputs: StepInputs, shard_groups: list[ShardGroup], context: PlanContext
    ) -> None:
        config = context.config
        self._inputs, self._update_rms, self._shard_groups = inputs, config.update_rms, shard_groups
        role_indices = {handle.param_index: get_role_index(handle.spec, config) for handle in handles}
        self._handles_by_role: dict[int, list[ParamHandle]] = defaultdict(list)
        for handle in handles:
            if (role_index := role_indices[handle.param_index]) is not None:
                self._handles_by_role[role_index].append(handle)
        # The first of these is for unsharded parameters, whose alignments are the same on every rank.
        masks = np.zeros((1 + len(shard_groups), len(ROLES), inputs.capacity), np.float32)
        for slot, handle in inputs.handles.items():
            if (role_index := role_indices[handle.param_index]) is not None:
                masks[1 + shard_groups.index(handle.layout.group) if handle.layout else 0, role_index, slot] = 1
        slot_roles = masks.sum(0).argmax(0)
        self._tables = {
            device: (torch.tensor(slot_roles, device=device), torch.tensor(masks, device=device))
            for device in inputs.device_fields
        }
        self.device = max(inputs.device_fields, key=lambda device: device.type != "cpu", default=torch.device("cpu"))
        self._backend = context.get_backend(self.device)
        self._limits: dict[int, _RoleLimits] = {}

    def set_ranges(self, ranges: Mapping[int, StepRange], peak_lrs: Sequence[float], lr_scaling: LrScaling) -> None:
        """Long updates harm trained weights for good. In new ones, a decaying schedule removes their noise."""
        hidden, is_from_scratch = self._handles_by_role.get(0, []), lr_scaling.is_from_scratch
        is_tolerant = is_from_scratch and any(handle.spec.role in _WEIGHT_SHARING_ROLES for handle in hidden)
        is_new = is_from_scratch or all(handle.spec.matrix_specs[0].adapter_factor_count > 1 for handle in hidden)
        first_rms = self._update_rms * max(
            (peak_lrs[h.group_index] * ranges[h.param_index].start for h in hidden), default=0
        )
        # A schedule can remove only so much noise, and a small batch has more of it.
        kept_rms = MAX_GROWN_RMS / MAX_STEP_RATIO, 2 * MAX_GROWN_RMS * lr_scaling.rank_fraction ** (1 / 3)
        kept_at_peak, kept_below_peak = (rms / max(first_rms, rms) for rms in kept_rms)
        for role_index, handles in self._handles_by_role.items():
            role_ranges = [ranges[handle.param_index] for handle in handles]
            floor = min(each.minimum / each.start for each in role_ranges)
            is_protected = is_tolerant or (is_new and handles is hidden)
            self._limits[role_index] = _RoleLimits(
                {handle.group_index for handle in handles},
                _TOLERANT_SHRINK_THRESHOLD if is_tolerant else _SHRINK_THRESHOLD,
                max(floor, kept_at_peak * is_protected),
                max(floor, kept_below_peak * is_protected),
                max(each.maximum / each.start for each in role_ranges),
                0 if is_new else _TRAINED_DELAY_STEPS,
            )

    def set_schedule(self, param_groups: list[dict[str, Any]], lr_ramp: float, step_count: int) -> None:
        """It precedes `StepInputs.upload`."""
        pairs = zip(param_groups, self._inputs.peak_lrs or (), strict=True)
        lr_fractions = [peak_lr and lr_ramp * float(group["lr"]) / peak_lr for group, peak_lr in pairs]
        for role_index, limits in self._limits.items():
            fraction = max(lr_fractions[index] for index in limits.group_indices)
            floor = limits.floor_below_peak if fraction < 1 else limits.floor
            weight = fraction**2 if step_count > limits.delay_steps else 0.0
            inputs = weight, limits.shrink_threshold, math.log(floor), math.log(limits.ceiling)
            self._inputs.host_controller_inputs[:, role_index] = inputs

    def scale_lrs_(self, state: Tensor, is_new_step: bool) -> None:
        """It follows `StepInputs.upload`. ZeRO's later partitions of one step keep the multipliers of the first."""
        if not self._handles_by_role:
            return
        fields = ControllerState(*state)
        if is_new_step:
            self._backend.update_multipliers_(fields, ControllerInputs(*self._inputs.controller_inputs[self.device]))
        multipliers = fields.log_multiplier.exp()
        for device, slots in self._inputs.device_fields.items():
            slots.lr.mul_(multipliers.to(device).index_select(0, self._tables[device][0])).clamp_(
                slots.min_lr, slots.max_lr
            )

    def collect_alignments_(self, state: Tensor) -> None:
        if not self._handles_by_role:
            return
        alignment = ControllerState(*state).alignment
        sums = [
            (self._tables[device][1] * slots.alignment).sum(-1).to(self.device)
            for device, slots in self._inputs.device_fields.items()
        ]
        local, *sharded = sum(sums[1:], sums[0])
        alignment.add_(local)
        for partial_sums, group in zip(sharded, self._shard_groups, strict=True):
            alignment.add_(all_reduce_sum(partial_sums, group))
