"""The step for sharded matrices: gather their gradients at the owners, compute the updates there, and scatter those."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..algorithms.schedule import StepPhase
from ..distributed.stage import COMM_DTYPE, AllToAllStage
from ..ops.weight_update import apply_update_
from .context import PlanContext
from .matrix_group import MatrixGroup


@dataclass
class ShardedStage:
    communication: AllToAllStage
    first_tensor_index: int
    """Where its gathered gradients start in `PlanContext.gradients`."""
    groups: list[MatrixGroup] = field(default_factory=list)
    decay_factors: dict[int, Tensor] = field(default_factory=dict)
    """By parameter index."""

    def step_(self, buffer: Tensor, phases: Mapping[int, StepPhase], context: PlanContext) -> None:
        self.communication.gather(context.gradients, buffer)
        for group in self.groups:
            group.launch(group.rule.compute_sq_norm_)
            group.rule.step(phases[group.step], group.launch)

        params, compensations, updates, decay_factors = [], [], [], []
        for handle, slices, update in self.communication.scatter(buffer):
            if (param := context.params[index := handle.param_index]) is not None:
                compensation = context.compensations[index]
                params.append(param[slices])
                compensations.append(None if compensation is None else compensation[slices])
                updates.append(update.to(param.device))
                decay_factors.append(self.decay_factors[index])
        if params:
            grads_are_finite = context.finite_flags[params[0].device]
            masked_factors = list(torch.stack(decay_factors).where(grads_are_finite, 1.0).unbind())
            apply_update_(params, compensations, updates, masked_factors, grads_are_finite)


def allocate_buffer(stages: Sequence[ShardedStage]) -> Any:
    """One buffer for the gathered gradients of each stage in turn, or None. It is freed between steps."""
    if not stages:
        return None
    numel = max(stage.communication.buffer_numel for stage in stages)
    return torch.empty(numel, dtype=COMM_DTYPE, device=stages[0].communication.group.device)


def append_gathered(
    shards: Sequence[Tensor | None], stages: Sequence[ShardedStage], buffer: Tensor, tensor_count: int
) -> list[Tensor | None]:
    """`shards`, followed by where in `buffer` the stages gather them: the layout of `PlanContext.gradients`."""
    tensors = [*shards, *[None] * (tensor_count - len(shards))]
    for stage in stages:
        pairs = zip(stage.communication.owned_units, stage.communication.view_units(buffer), strict=True)
        for index, (unit, view) in enumerate(pairs, stage.first_tensor_index):
            tensors[index] = None if shards[unit.handle.param_index] is None else view
    return tensors
