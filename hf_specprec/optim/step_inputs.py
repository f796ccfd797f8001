"""Everything that changes between steps, in one buffer that reaches each device in one copy."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..algorithms.schedule import StepPhase
from ..distributed.param_handle import ParamHandle
from ..ops.adamw import AdamWSettings
from ..ops.hyperparameters import Hyperparameters
from ..ops.step_control import ControllerInputs
from .step_ranges import ROLES, StepRange

# Each reservation starts at a multiple of 16 bytes, so that its position does not select another compiled kernel.
_SLOT_ALIGNMENT = 4
_ADDRESS_BYTES, _FIELD_BYTES = 8, 4


class Reservation(NamedTuple):
    slots: slice
    hyperparameters: Hyperparameters
    grad_addresses: Tensor


class StepInputs:
    """A slot holds the hyperparameters and the gradient address of one matrix, or of one whole parameter."""

    def __init__(self, reservation_sizes: Iterable[int]) -> None:
        self.capacity = capacity = sum(map(_align, reservation_sizes))
        sizes = _ADDRESS_BYTES * capacity, _FIELD_BYTES * len(Hyperparameters._fields) * capacity
        self._section_sizes = [*sizes, _FIELD_BYTES * len(ControllerInputs._fields) * len(ROLES)]
        self._host = np.zeros(sum(self._section_sizes), np.uint8)
        addresses, fields, controller_inputs = np.split(self._host, np.cumsum(sizes))
        self._host_addresses = addresses.view(np.int64)
        self._host_fields: Any = Hyperparameters(*fields.view(np.float32).reshape(len(Hyperparameters._fields), -1))
        self.host_controller_inputs = controller_inputs.view(np.float32).reshape(-1, len(ROLES))
        self._device_buffers: dict[torch.device, Tensor] = {}
        self.device_fields: dict[torch.device, Hyperparameters] = {}
        """Of all slots. Only a device's own slots are used on it."""
        self.controller_inputs: dict[torch.device, Tensor] = {}
        self.peak_lrs: Sequence[float] | None = None
        self.group_lrs: list[float] = []
        """Of the last upload."""
        self._next_slot = 0
        self.handles: dict[int, ParamHandle] = {}
        """By slot."""
        self._tensor_indices, self._byte_offsets, self._group_indices = np.zeros((3, capacity), np.int64)
        self._has_matrices, self._ranges = np.zeros(capacity, bool), np.ones((len(StepRange._fields), capacity))

    def reserve(
        self,
        device: torch.device,
        handles: list[ParamHandle],
        tensor_indices: list[int],
        byte_offsets: list[int] | int = 0,
    ) -> Reservation:
        """One slot for each of `handles`. Its gradient starts at `byte_offsets` in the tensor of that index."""
        slots = slice(self._next_slot, self._next_slot + len(handles))
        self._next_slot += _align(len(handles))
        self.handles.update(enumerate(handles, slots.start))
        self._tensor_indices[slots], self._byte_offsets[slots] = tensor_indices, byte_offsets
        self._group_indices[slots] = [handle.group_index for handle in handles]
        self._has_matrices[slots] = [bool(handle.spec.matrix_specs) for handle in handles]
        if device not in self._device_buffers:
            self._device_buffers[device] = torch.zeros(len(self._host), dtype=torch.uint8, device=device)
        addresses, fields, controller_inputs = self._device_buffers[device].split(self._section_sizes)
        self.device_fields[device] = Hyperparameters(*fields.view(torch.float32).view(-1, self.capacity))
        self.controller_inputs[device] = controller_inputs.view(torch.float32).view(-1, len(ROLES))
        hyperparameters = Hyperparameters(*(field[slots, None, None] for field in self.device_fields[device]))
        return Reservation(slots, hyperparameters, addresses.view(torch.int64)[slots])

    def set_ranges(self, ranges: Mapping[int, StepRange], peak_lrs: Sequence[float]) -> None:
        """`ranges` is indexed by parameter, and `peak_lrs` by group."""
        self.peak_lrs = peak_lrs
        for slot, handle in self.handles.items():
            self._ranges[:, slot] = ranges[handle.param_index]

    def set_phase(self, slots: slice, phase: StepPhase, momentum: float) -> None:
        self._host_fields.momentum_correction[slots] = 1 / (1 - momentum**phase.step)
        self._host_fields.factor_interval[slots] = phase.factor_interval
        self._host_fields.factor_rate[slots] = phase.factor_rate
        self._host_fields.long_factor_rate[slots] = 2 * phase.factor_interval / phase.step

    def upload(self, param_groups: list[dict[str, Any]], gradients: Sequence[Tensor | None], lr_ramp: float) -> None:
        """`lr_ramp` goes from 0 to 1 in the steps after a switch from AdamW."""
        has_grad = np.array([gradient is not None for gradient in gradients])[self._tensor_indices]
        addresses = np.array([0 if gradient is None else gradient.data_ptr() for gradient in gradients], np.int64)
        self._host_addresses[:] = (addresses[self._tensor_indices] + self._byte_offsets) * has_grad

        rows = [(group["lr"], group["weight_decay"], *group["betas"], group["eps"]) for group in param_groups]
        table = np.array([list(map(float, row)) for row in rows])
        self.group_lrs = table[:, 0].tolist()
        lr, weight_decay, beta1, beta2, eps = table[self._group_indices].T
        # A matrix's update grows from 0, and AdamW's from the length that it had.
        multipliers, fields = self._ranges[:3], self._host_fields
        lrs = lr * np.where(self._has_matrices, multipliers * lr_ramp, multipliers**lr_ramp)
        self._settings = lrs[0], (decay := lr * weight_decay), beta1, beta2, eps
        fields.lr[:], fields.min_lr[:], fields.max_lr[:] = lrs
        fields.start_lr[:], fields.group_lr[:], fields.max_gain[:] = lrs[0], lr * lr_ramp, self._ranges[3]
        fields.has_grad[:], fields.decay_factor[:] = has_grad, 1 - decay * has_grad
        fields.one_minus_beta1[:], fields.one_minus_beta2[:], fields.eps[:] = 1 - beta1, 1 - beta2, eps
        fields.log_beta1[:], fields.log_beta2[:] = np.log(np.maximum([beta1, beta2], 1e-30))

        host = torch.from_numpy(self._host)
        for device, buffer in self._device_buffers.items():
            # The host can run steps ahead of this copy. Torch reuses a pinned block only after its copy has finished.
            is_cuda = device.type == "cuda"
            buffer.copy_(host.pin_memory() if is_cuda else host, non_blocking=is_cuda)

    def get_adamw_settings(self, slots: slice) -> list[AdamWSettings]:
        """The last upload's values, in double precision."""
        return list(map(AdamWSettings, *(column[slots].tolist() for column in self._settings)))


def _align(slot_count: int) -> int:
    return -(-slot_count // _SLOT_ALIGNMENT) * _SLOT_ALIGNMENT
