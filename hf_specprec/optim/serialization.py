"""Between the optimizer and a state dict: the header's metadata, and the checks and placement of a load."""

import logging
from copy import deepcopy
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..checkpoint import loading, migration, released_lean, schema, validation
from ..checkpoint.adamw_moments import convert_to_adamw_state
from ..checkpoint.metadata import HEADER_KEY, CheckpointMetadata, decode_layouts, encode_layouts, get_header
from ..checkpoint.schema import ParamState
from ..distributed.dtensor import to_local
from ..distributed.param_handle import ParamHandle
from ..distributed.replicas import is_main_process
from ..param_spec import SCALED_ROLES, ParamSpec
from .finite_check import FiniteCheck
from .lr_scaling import ADAMW_TRANSITION_STEPS, LrScaling, find_outdated_scales
from .state_budget import apply_block_ratios
from .step_controller import create_controller_state, export_controller_state

if TYPE_CHECKING:
    from .optimizer import SpecPrec

logger = logging.getLogger(__name__)


def create_metadata(optimizer: "SpecPrec") -> CheckpointMetadata:
    settings = {name: optimizer.defaults[name] for name in ("weight_decay", "betas", "eps")}
    return CheckpointMetadata(
        optimizer.step_count,
        optimizer.config.to_dict(),
        {"lr": float(optimizer.defaults["lr"])} | settings,
        optimizer.finite_check.counts.tolist(),
        sum("compensation" in state for state in optimizer.state.values()),
        lr_ceilings={
            index: spec.lr_scale for index, spec in enumerate(optimizer.param_specs) if spec.role in SCALED_ROLES
        },
        controller=export_controller_state(optimizer.controller_state),
        block_ratios={index: ratio for index, ratio in optimizer.block_ratios.items() if ratio is not None},
        layouts=encode_layouts(optimizer.param_specs),
        extra_state_keys=_find_extra_state_keys(optimizer),
        **deepcopy(vars(optimizer.lr_scaling)),
    )


def _find_extra_state_keys(optimizer: "SpecPrec") -> dict[int, list[str]]:
    extra_keys = {}
    for index, (param, spec) in enumerate(zip(optimizer.get_params(), optimizer.param_specs, strict=False)):
        if state := optimizer.state.get(param):
            stored_spec = spec.with_block_ratio(optimizer.block_ratios.get(index))
            own_keys = schema.create_meta_state(param.dtype, stored_spec, optimizer.config)
            if keys := [key for key in state if schema.remove_owner_suffix(key) not in own_keys]:
                extra_keys[index] = keys
    return extra_keys


def load_state(optimizer: "SpecPrec", state_dict: dict[str, Any]) -> dict[str, Any]:
    """Load the state, or raise before anything has changed. Returns what is left for torch: the groups."""
    version, specs = get_header(state_dict).get("format_version"), iter(optimizer.param_specs)
    state_dict, unassigned_state = migration.split_unassigned_state(state_dict)
    state_dict = migration.migrate(state_dict, [list(islice(specs, size)) for size in optimizer.get_group_sizes()])
    groups = state_dict["param_groups"]
    if [len(group["params"]) for group in groups] != optimizer.get_group_sizes():
        raise ValueError(validation.GROUP_MISMATCH)
    metadata = CheckpointMetadata.from_header(groups[0][HEADER_KEY])
    by_index = [state_dict["state"].get(key) for group in groups for key in group["params"]]
    config, param_specs = released_lean.adopt_saved_storage(optimizer.config, optimizer.param_specs, metadata.options)
    handles = optimizer.get_standard_handles() if any(by_index) else []
    handles = apply_block_ratios([h._replace(spec=param_specs[h.param_index]) for h in handles], metadata.block_ratios)
    extra_states = {}
    for index, keys in metadata.extra_state_keys.items():
        state = by_index[index] or {}
        extra_states[index] = {key: value for key, value in state.items() if key in keys}
        by_index[index] = {key: value for key, value in state.items() if key not in keys}
    saved = [(handle, state) for handle in handles if (state := by_index[handle.param_index])]
    saved_specs = decode_layouts(metadata.layouts)
    saved = [(h, _convert_former_matrix(optimizer, h, state, saved_specs.get(h.param_index))) for h, state in saved]
    if version in (1, 2):
        saved = [(handle, migration.drop_unused_oja_state(state, handle.spec)) for handle, state in saved]
    validation.check_states(metadata, saved, config)
    optimizer.config, optimizer.param_specs = config, param_specs
    validation.warn_of_changes(metadata, create_metadata(optimizer))

    optimizer.discard_plan()
    # The state keeps the layout that it was saved in. One that starts from AdamW's moments has none yet.
    indices = [handle.param_index for handle, _ in saved if version is not None]
    optimizer.block_ratios = {index: metadata.block_ratios.get(index) for index in indices}
    _load_metadata(optimizer, metadata, [handle for handle, _ in saved])
    current = dict(optimizer.state)
    optimizer.state.clear()
    optimizer.state.update(unassigned_state)
    for handle, state in saved:
        current_state = current.pop(handle.param, {})
        optimizer.state[handle.param] = loading.restore_state(handle, state, current_state, optimizer.config)
    for handle in handles:
        for key, value in extra_states.get(handle.param_index, {}).items():
            optimizer.state[handle.param][key] = loading.copy_extra_value(handle, value)
    hidden = {handle.param_index: state for handle, state in saved if handle.spec.matrix_specs}
    if adamw_states := {index: state for index, state in hidden.items() if schema.is_adamw_state(state)}:
        _init_from_adamw_(optimizer, adamw_states)
    if version is None and saved and is_main_process():
        logger.warning(
            "This checkpoint is AdamW's. SpecPrec continues from its step %d, starts from its moments, and reaches its "
            "own longer updates over the next %d steps.",
            optimizer.step_count,
            ADAMW_TRANSITION_STEPS,
        )
    return {"state": {}, "param_groups": groups}


def _convert_former_matrix(
    optimizer: "SpecPrec", handle: ParamHandle, state: ParamState, saved_spec: ParamSpec | None
) -> ParamState:
    """A head that is on AdamW now may have been saved as a matrix: by an earlier release, or before the body froze."""
    spec = handle.spec
    if (
        spec.role not in ("head", "tied embedding")
        or spec.matrix_specs
        or optimizer.config.base_optimizer != "adamw"
        or "exp_avg" in state
    ):
        return state
    if handle.tensor is not handle.param:
        # Under ZeRO only one rank has that state, so the head's moments restart.
        return schema.init_state_({}, handle.tensor, spec, optimizer.config)
    betas = optimizer.param_groups[handle.group_index]["betas"]
    compensation = {key: tensor for key, tensor in state.items() if key == "compensation"}
    return convert_to_adamw_state(state, saved_spec or spec, betas, int(state["step"])) | compensation


def _load_metadata(optimizer: "SpecPrec", metadata: CheckpointMetadata, loaded_handles: list[ParamHandle]) -> None:
    optimizer.step_count, optimizer.last_hessian_step, lr_scales = metadata.step_count, 0, metadata.lr_scales
    optimizer.finite_check = FiniteCheck(optimizer.config.max_skipped_steps, metadata.skipped_step_counts)
    if metadata.step_count not in (0, metadata.adamw_switch_step):
        # A parameter that had no multiplier, such as an embedding beside a frozen block, does not gain one now.
        lr_scales = {handle.param_index: 1.0 for handle in loaded_handles if handle.spec.lr_scale != 1} | lr_scales
    optimizer.lr_scaling = LrScaling(
        metadata.adamw_switch_step,
        lr_scales,
        metadata.new_param_indices,
        metadata.peak_lrs or [0.0] * len(optimizer.param_groups),
        metadata.constructor_lrs or optimizer.lr_scaling.constructor_lrs,
        metadata.is_from_scratch,
        metadata.gradient_rank,
    )
    optimizer.controller_state = create_controller_state(metadata.controller)
    changes = validation.describe_changes(metadata.options, optimizer.config.to_dict())
    optimizer.lr_scaling.discard_scales(outdated := find_outdated_scales(optimizer.param_specs, set(changes)))
    ceilings = {index: ceiling for index, ceiling in metadata.lr_ceilings.items() if index not in outdated}
    optimizer.param_specs = [
        replace(spec, lr_scale=ceilings[index]) if index in ceilings and spec.role in SCALED_ROLES else spec
        for index, spec in enumerate(optimizer.param_specs)
    ]


def _init_from_adamw_(optimizer: "SpecPrec", states: dict[int, ParamState]) -> None:
    """Start the hidden matrices' state from AdamW's moments. `states` is indexed by parameter."""

    def get_moment(handle: ParamHandle, order: int) -> Tensor | None:
        if (state := states.get(handle.param_index)) is None:
            return None
        correction = 1 - optimizer.param_groups[handle.group_index]["betas"][order] ** max(1, int(state["step"]))
        moment = loading.copy_like_param(handle, state[schema.ADAMW_MOMENT_KEYS[order]], torch.float32)
        return to_local(moment).div_(correction)

    buckets = optimizer.get_plan().iter_buckets(
        lambda handle: get_moment(handle, 0), lambda handle: get_moment(handle, 1)
    )
    for group, entries, bucket_state, (exp_avg, exp_avg_sq) in buckets:
        steps = [
            float(states.get(entry.handle.param_index, {}).get("step", 0))
            for entry in entries
            for _ in range(entry.spec.matrix_count)
        ]
        step_tensor = torch.tensor(steps, dtype=torch.float32, device=group.rule.device).view(-1, 1, 1)
        group.rule.init_from_adamw_(bucket_state, exp_avg, exp_avg_sq, step_tensor)
