"""Collect the rules' metrics, and each parameter's effective step, by parameter."""

import math
from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..distributed.dtensor import to_local
from ..distributed.param_handle import ParamHandle
from ..distributed.shard_layout import all_gather_lists
from ..ops.step_control import ControllerState
from .step_plan import StepPlan
from .step_ranges import get_role_index

if TYPE_CHECKING:
    from .optimizer import SpecPrec

_MAX_SAMPLE_NUMEL = 2**16
_Row = tuple[ParamHandle, str, Tensor]
"""A metric's values for this rank's matrices or shard of a parameter."""


def compute_metrics(optimizer: "SpecPrec") -> dict[str, dict[str, float]]:
    """By parameter name, averaged over its matrices."""
    plan = optimizer.get_plan()
    role_indices = {handle.param_index: get_role_index(handle.spec, optimizer.config) for handle in plan.handles}
    controlled = [handle for handle in plan.handles if role_indices[handle.param_index] is not None]
    rows = [*_iter_matrix_rows(plan), *_iter_sampled_rows(optimizer, plan, controlled)]
    by_param = _gather_rows(rows, plan)
    multipliers = ControllerState(*optimizer.controller_state).log_multiplier.exp().tolist()
    for handle in controlled:
        metrics = by_param[handle.param_index]
        metrics["step_scale"] = multipliers[role_indices[handle.param_index] or 0]
        update_rms, weight_rms = (math.sqrt(metrics.pop(name, 0.0)) for name in ("update_square", "weight_square"))
        # Without a step since the plan was built, there is no update to describe.
        if lr := plan.inputs.group_lrs and plan.inputs.group_lrs[handle.group_index]:
            metrics["update_rms_over_lr"] = update_rms / lr
            metrics |= {"update_rms_over_weight_rms": update_rms / weight_rms} if weight_rms else {}
    for metrics in by_param.values():
        metrics.pop("update_square", None)
    return {handle.spec.name: by_param[handle.param_index] for handle in plan.handles if by_param[handle.param_index]}


def _iter_matrix_rows(plan: StepPlan) -> Iterator[_Row]:
    for group in plan.matrix_groups:
        for entries, bucket in zip(group.entries_by_bucket, group.rule.buckets, strict=True):
            metrics = group.rule.compute_metrics(bucket.state)
            if (update_rms := group.rule.compute_update_rms(bucket)) is not None:
                metrics["update_square"] = update_rms.square()
            counts = [entry.spec.matrix_count for entry in entries]
            for name, values in metrics.items():
                pairs = zip(entries, values.flatten().split(counts), strict=True)
                yield from ((entry.handle, name, piece) for entry, piece in pairs)


def _iter_sampled_rows(optimizer: "SpecPrec", plan: StepPlan, handles: list[ParamHandle]) -> Iterator[_Row]:
    """The mean square of each weight, and of AdamW's last update."""
    slots = {handle.param_index: slot for slot, handle in plan.inputs.handles.items()}
    for handle in handles:
        if not (weights := handle.local_tensor).numel():
            continue
        yield handle, "weight_square", _take_sample(weights).square().mean()
        state, group = optimizer.state[handle.param], optimizer.param_groups[handle.group_index]
        if not handle.spec.matrix_specs:
            step, lr = (
                state["step"].clamp(min=1),
                plan.inputs.device_fields[weights.device].lr[slots[handle.param_index]],
            )
            exp_avg, exp_avg_sq = (
                _take_sample(to_local(state[key])) / (1 - beta**step)
                for key, beta in zip(("exp_avg", "exp_avg_sq"), group["betas"], strict=True)
            )
            update = lr * exp_avg / (exp_avg_sq.sqrt() + group["eps"])
            yield handle, "update_square", update.nan_to_num_().square().mean()


def _take_sample(tensor: Tensor) -> Tensor:
    # An odd stride does not keep to a few columns.
    return tensor.detach().reshape(-1)[:: tensor.numel() // _MAX_SAMPLE_NUMEL | 1].abs().float()


def _gather_rows(rows: list[_Row], plan: StepPlan) -> dict[int, dict[str, float]]:
    """The mean of each metric over all ranks, by parameter index. The values reach the host in one copy."""
    pieces = [values.flatten().to(plan.controller.device, torch.float32) for _, _, values in rows]
    host_pieces = torch.cat(pieces).cpu().split(list(map(len, pieces))) if pieces else ()
    by_group: dict[Any, list[tuple[int, str, list[float]]]] = {group: [] for group in (None, *plan.shard_groups)}
    for (handle, name, _), piece in zip(rows, host_pieces, strict=True):
        by_group[handle.layout and handle.layout.group].append((handle.param_index, name, piece.tolist()))
    collected: dict[int, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for shard_group, items in by_group.items():
        for index, name, values in items if shard_group is None else all_gather_lists(items, shard_group):
            collected[index][name] += values
    means = {index: {name: fmean(values) for name, values in each.items()} for index, each in collected.items()}
    return defaultdict(dict, means)
