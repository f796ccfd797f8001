"""The step, planned once. A gradient goes from `StepPlan.run` to `KroneckerUpdate.step`, and on to the weight."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..algorithms.schedule import StepPhase, get_phase
from ..algorithms.state import State
from ..distributed.param_handle import ParamHandle
from ..distributed.shard_layout import ShardGroup
from ..ops.grad_norm import compute_tensor_sq_norms
from ..ops.matrix_views import MatrixViews
from .adamw import AdamWGroup
from .bucket import BucketEntry, create_views
from .context import PlanContext
from .finite_check import FiniteCheck
from .matrix_group import MatrixGroup
from .sharded_stage import ShardedStage, allocate_buffer, append_gathered
from .step_controller import StepController
from .step_inputs import StepInputs


@dataclass
class Partition:
    """Parameters that have their gradients at the same time. Only ZeRO has more than one."""

    step_increments: Tensor
    """1 for its entries of `StepPlan.steps`."""
    sharded_indices: list[int]
    """Its sharded parameters that have hidden matrices."""
    matrix_groups: list[MatrixGroup] = field(default_factory=list)
    adamw_groups: list[AdamWGroup] = field(default_factory=list)
    sharded_stages: list[ShardedStage] = field(default_factory=list)

    @property
    def all_matrix_groups(self) -> list[MatrixGroup]:
        return self.matrix_groups + [group for stage in self.sharded_stages for group in stage.groups]


@dataclass
class StepPlan:
    """Built by `plan_builder.build_plan`."""

    handles: list[ParamHandle]
    partitions: dict[int, Partition]
    shard_groups: list[ShardGroup]
    steps: Tensor
    """The `step` of each parameter with hidden matrices. It selects the phase, so it stays on the host."""
    compensations: list[Tensor | None]
    tensor_count: int
    inputs: StepInputs
    controller: StepController
    context: PlanContext

    def run(
        self,
        param_groups: list[dict[str, Any]],
        params: list[Tensor],
        gradients: list[Tensor | None],
        partition_indices: Collection[int],
        step_count: int,
        lr_ramp: float,
        finite_check: FiniteCheck,
        controller_state: Tensor,
        is_new_step: bool,
    ) -> None:
        """`params` and `gradients` are this rank's shards, indexed by parameter."""
        partitions, context = [self.partitions[index] for index in partition_indices], self.context
        stages = [stage for partition in partitions for stage in partition.sharded_stages]
        with ExitStack() as stack:
            for device_type in {device.type for device in context.finite_flags}:
                if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
                    stack.enter_context(torch.autocast(device_type, enabled=False))
            buffer = allocate_buffer(stages)
            context.bind(params, append_gathered(gradients, stages, buffer, self.tensor_count), self.compensations)
            stack.callback(context.release)
            phases = self._advance_phases(partitions)
            self.controller.set_schedule(param_groups, lr_ramp, step_count)
            self.inputs.upload(param_groups, context.gradients, lr_ramp)
            self.controller.scale_lrs_(controller_state, is_new_step)

            grads_are_finite = finite_check.check_gradients(self._compute_sq_norms(partitions), self.shard_groups)
            for flag in context.finite_flags.values():
                flag.copy_(grads_are_finite)

            for partition in partitions:
                for group in partition.matrix_groups:
                    group.rule.step(phases[group.step], group.launch)
                for stage in partition.sharded_stages:
                    stage.step_(buffer, phases, context)
                for adamw_group in partition.adamw_groups:
                    adamw_group.launch(adamw_group.step_)
            self.controller.collect_alignments_(controller_state)

    def _advance_phases(self, partitions: list[Partition]) -> dict[int, StepPhase]:
        config, phases = self.context.config, {}
        for partition in partitions:
            self.steps.add_(partition.step_increments)
            for group in partition.all_matrix_groups:
                group.step += 1
                if group.step not in phases:
                    phases[group.step] = get_phase(group.step, config)
                self.inputs.set_phase(group.slots, phases[group.step], config.momentum)
        return phases

    def _compute_sq_norms(self, partitions: list[Partition]) -> list[Tensor]:
        """Sums that cover every local gradient between them. A rule reuses its own to normalize the gradients."""
        sq_norms, gradients = [], self.context.gradients
        for partition in partitions:
            for group in partition.matrix_groups:
                group.launch(group.rule.compute_sq_norm_)
                sq_norms.append(group.rule.sq_norm)
            for adamw_group in partition.adamw_groups:
                adamw_group.launch(adamw_group.compute_sq_norm_)
                sq_norms.append(adamw_group.sq_norm)
            if shards := [shard for index in partition.sharded_indices if (shard := gradients[index]) is not None]:
                sq_norms.append(compute_tensor_sq_norms(shards).sum())
        return sq_norms

    @property
    def matrix_groups(self) -> list[MatrixGroup]:
        return [group for partition in self.partitions.values() for group in partition.all_matrix_groups]

    def describe_backends(self) -> list[str]:
        backends = [group.backend for group in self.matrix_groups]
        backends += [group.backend for partition in self.partitions.values() for group in partition.adamw_groups]
        suffix = ", in CUDA graphs" * any(cache.is_enabled for cache in self.context.graph_caches.values())
        return list(dict.fromkeys(backend.name + suffix * backend.uses_kernels for backend in backends))

    def iter_buckets(
        self, *getters: Callable[[ParamHandle], Tensor | None]
    ) -> Iterator[tuple[MatrixGroup, list[BucketEntry], State, list[MatrixViews]]]:
        """Each bucket, with its matrices of the tensors that `getters` return, which are placed like the parameters."""

        def get_shards(handles: list[ParamHandle], get_tensor: Callable) -> list[Tensor | None]:
            tensors = {handle.param_index: get_tensor(handle) for handle in handles}
            return [tensors.get(index) for index in range(len(self.compensations))]

        for partition in self.partitions.values():
            for group in partition.matrix_groups:
                for entries, bucket in zip(group.entries_by_bucket, group.rule.buckets, strict=True):
                    sources = (get_shards([entry.handle for entry in entries], getter) for getter in getters)
                    yield group, entries, bucket.state, [create_views(entries, tensors) for tensors in sources]
            for stage in partition.sharded_stages:
                gathered = []
                for getter in getters:
                    shards = get_shards([unit.handle for unit in stage.communication.units], getter)
                    stage.communication.gather(shards, buffer := allocate_buffer([stage]))
                    gathered.append(append_gathered(shards, [stage], buffer, self.tensor_count))
                for group in stage.groups:
                    for entries, bucket in zip(group.entries_by_bucket, group.rule.buckets, strict=True):
                        yield group, entries, bucket.state, [create_views(entries, tensors) for tensors in gathered]
