"""Batch the parameters that have no hidden matrices, for AdamW."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from ..checkpoint.schema import ParamState, get_moment_keys
from ..distributed.dtensor import to_local
from ..distributed.param_handle import ParamHandle
from ..kernels.backend import TORCH_BACKEND, Backend
from ..ops.adamw import AdamWOperands, step_sgd_
from .context import UNADDRESSABLE_BACKEND, PlanContext
from .step_inputs import StepInputs
from .step_ranges import get_role_index


def plan_groups(
    handles: list[ParamHandle], states: Mapping[int, ParamState], context: PlanContext
) -> list[tuple[Backend, list[ParamHandle]]]:
    groups: dict[tuple, list[ParamHandle]] = defaultdict(list)
    for handle in handles:
        index, state = handle.param_index, states[handle.param_index]
        candidates = context.params[index], context.gradients[index], context.compensations[index]
        tensors = [tensor for tensor in candidates if tensor is not None]
        tensors += [to_local(state[key]) for key in get_moment_keys(context.config)]
        device, is_aligned = tensors[0].device, False
        backend = TORCH_BACKEND if context.config.base_optimizer == "sgd" else context.get_backend(device)
        if backend.uses_kernels:
            from ..kernels import adamw as kernels

            backend = backend if kernels.can_step(tensors) else UNADDRESSABLE_BACKEND
            is_aligned = backend.uses_kernels and kernels.is_aligned(tensors)
        groups[backend, device, handle.partition_index, is_aligned, *(tensor.dtype for tensor in tensors)].append(
            handle
        )
    return [(backend, members) for (backend, *_), members in groups.items()]


class AdamWGroup:
    """Parameters of one dtype on one device."""

    def __init__(
        self,
        backend: Backend,
        handles: list[ParamHandle],
        states: Mapping[int, ParamState],
        inputs: StepInputs,
        context: PlanContext,
    ) -> None:
        indices, device = [handle.param_index for handle in handles], handles[0].local_tensor.device
        self.backend, self.launch, self._inputs = backend, context.get_launcher(device, backend), inputs
        self._slots, hyperparameters, grad_addresses = inputs.reserve(device, handles, indices)
        # A skipped step is known only on the device, so the step counts are there.
        steps = torch.stack([torch.as_tensor(states[index]["step"]).to(device, torch.float32) for index in indices])
        for index, step in zip(indices, steps.unbind(), strict=True):
            states[index]["step"] = step
        moments = [[to_local(states[i][key]).detach() for key in get_moment_keys(context.config)] for i in indices]
        compensations = [context.compensations[index] for index in indices]
        is_controlled = [get_role_index(handle.spec, context.config) is not None for handle in handles]
        self._operands = AdamWOperands(
            context.params,
            context.gradients,
            indices,
            [],
            compensations,
            moments,
            steps,
            hyperparameters,
            is_controlled,
        )
        self._bound_operands: Any = self._operands
        if backend.uses_kernels:
            from ..kernels.adamw import build_adamw_table

            self._bound_operands = build_adamw_table(self._operands, grad_addresses)
        self._step_ = step_sgd_ if context.config.base_optimizer == "sgd" else backend.step_adamw_
        self._grads_are_finite = context.get_finite_flag(device)
        self.sq_norm = steps.new_zeros(())

    def compute_sq_norm_(self) -> None:
        self.backend.compute_grad_sq_norm_(self._bound_operands, self.sq_norm)

    def step_(self) -> None:
        if not self.backend.uses_kernels:
            self._operands.settings[:] = self._inputs.get_adamw_settings(self._slots)
        self._step_(self._bound_operands, self._grads_are_finite)
