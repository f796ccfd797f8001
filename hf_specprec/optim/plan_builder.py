"""Build a `StepPlan`: its buckets, pointer tables and communication stages, and the state that they update."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..checkpoint import schema
from ..checkpoint.schema import ParamState
from ..config import SpecPrecConfig
from ..distributed.dtensor import to_local
from ..distributed.param_handle import ParamHandle, WorkUnit
from . import adamw, bucket
from .adamw import AdamWGroup
from .context import PlanContext
from .matrix_group import MatrixGroup, check_state_shape
from .sharded_stage import ShardedStage, allocate_buffer, append_gathered
from .sharded_state import ShardedState
from .step_controller import StepController
from .step_inputs import StepInputs
from .step_plan import Partition, StepPlan


def build_plan(
    handles: list[ParamHandle],
    states: Mapping[int, ParamState],
    gradients: list[Tensor | None],
    sharded_state: ShardedState,
    context: PlanContext,
) -> StepPlan:
    """`gradients` has a tensor with the expected layout for each of `handles`. `states` get views of the plan's."""
    params: list[Tensor | None] = [None] * len(gradients)
    compensations: list[Tensor | None] = [None] * len(gradients)
    for handle in handles:
        state = _prepare_state_(handle, states[handle.param_index], context.config)
        params[handle.param_index] = handle.local_tensor
        compensations[handle.param_index] = (
            to_local(state["compensation"]).detach() if "compensation" in state else None
        )

    hidden = [handle for handle in handles if handle.spec.matrix_specs]
    steps = {handle.param_index: int(states[handle.param_index]["step"]) for handle in hidden}
    step_pool = torch.tensor(list(steps.values()), dtype=torch.float32, device="cpu")
    for index, step in zip(steps, step_pool.unbind(), strict=True):
        states[index]["step"] = step
    partitions = {
        index: Partition(
            step_pool.new_tensor([handle.partition_index == index for handle in hidden]),
            [handle.param_index for handle in hidden if handle.layout and handle.partition_index == index],
        )
        for index in dict.fromkeys(handle.partition_index for handle in handles)
    }
    stages, tensor_count = [], len(gradients)
    for communication in sharded_state.stages:
        stages.append(ShardedStage(communication, tensor_count))
        partitions[communication.partition_index].sharded_stages.append(stages[-1])
        tensor_count += len(communication.owned_units)
    context.bind(params, append_gathered(gradients, stages, allocate_buffer(stages), tensor_count), compensations)

    local_units = {
        handle.param_index: WorkUnit(handle, range(handle.spec.matrix_specs[0].matrix_count))
        for handle in hidden
        if not handle.layout
    }
    local_layouts = bucket.plan_groups(local_units, steps, context)
    stage_layouts = [
        bucket.plan_groups(dict(enumerate(stage.communication.owned_units, stage.first_tensor_index)), steps, context)
        for stage in stages
    ]
    adamw_layouts = adamw.plan_groups([handle for handle in handles if not handle.spec.matrix_specs], states, context)
    inputs = StepInputs(
        [layout.matrix_count for layouts in (local_layouts, *stage_layouts) for layout in layouts]
        + [len(members) for _, members in adamw_layouts]
        + [len(stage.communication.units) for stage in stages]
    )

    # ZeRO shards every parameter, so unsharded ones are all in partition 0.
    for layout in local_layouts:
        partitions[0].matrix_groups.append(MatrixGroup(layout, states, inputs, context))
    for backend, members in adamw_layouts:
        partitions[members[0].partition_index].adamw_groups.append(
            AdamWGroup(backend, members, states, inputs, context)
        )
    for stage, layouts, _ in zip(stages, stage_layouts, sharded_state.iter_unsharded_stages(states), strict=True):
        stage.groups = [MatrixGroup(layout, states, inputs, context) for layout in layouts]
        _reserve_decay_factors(stage, inputs, context)
    context.release()
    shard_groups = list(dict.fromkeys(handle.layout.group for handle in handles if handle.layout))
    controller = StepController(handles, inputs, shard_groups, context)
    return StepPlan(
        handles, partitions, shard_groups, step_pool, compensations, tensor_count, inputs, controller, context
    )


def _reserve_decay_factors(stage: ShardedStage, inputs: StepInputs, context: PlanContext) -> None:
    """Every rank decays its own shards, which under CPU offload are not on the owners' device."""
    handles = [unit.handle for unit in stage.communication.units]
    indices, device = [handle.param_index for handle in handles], handles[0].local_tensor.device
    decay_factors = inputs.reserve(device, handles, indices).hyperparameters.decay_factor.view(-1)
    stage.decay_factors = dict(zip(indices, decay_factors.unbind(), strict=True))
    context.get_finite_flag(device)


def _prepare_state_(handle: ParamHandle, state: ParamState, config: SpecPrecConfig) -> ParamState:
    """Complete the tensors that are shaped like the parameter, and move them to its device."""
    schema.init_state_(state, handle.tensor, handle.spec, config)
    check_state_shape(handle, "step", torch.as_tensor(state["step"]), torch.Size())
    dtypes = schema.get_moment_dtypes(handle.tensor.dtype, handle.spec, config)
    if "compensation" in state:
        dtypes["compensation"] = state["compensation"].dtype
    for key, dtype in dtypes.items():
        check_state_shape(handle, key, state[key], handle.tensor.shape)
        state[key] = state[key].to(handle.tensor.device, dtype)
    return state
