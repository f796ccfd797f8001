"""Parameters that DeepSpeed's ZeRO has split into fragments of flat fp32 partitions."""

from math import prod
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..param_spec import ParamSpec
from .shard_layout import ShardGroup, ShardLayout, all_gather_lists


class Fragment(NamedTuple):
    partition: Tensor
    """The flat tensor that DeepSpeed passes to the optimizer."""
    partition_index: int
    span: slice
    """This rank's elements of the parameter, within the partition."""
    layout: ShardLayout


class _Location(NamedTuple):
    process_group: Any
    partition: Tensor
    partition_offset: int
    elements: range
    """Which of the flattened parameter's elements this rank holds."""


def find_fragments(params: list[Tensor], groups: list[dict[str, Any]], specs: list[ParamSpec]) -> list[Fragment]:
    """The fragment of each of the model's `params`, whose groups are `groups`. Every rank must call it."""
    if not any(map(_is_partitioned, params)):
        raise ValueError("This SpecPrec was built for DeepSpeed ZeRO, which has not taken it: pass it to `prepare`.")
    from deepspeed.accelerator import get_accelerator

    # For each group, the parameter that starts its flat buffer under stages 1 and 2.
    first_params: dict[int, Tensor] = {}
    for param, group, spec in zip(params, groups, specs, strict=True):
        _check_param(param, spec)
        first_params[id(group)] = min(first_params.get(id(group), param), param, key=Tensor.storage_offset)
    locations = [
        _locate(param, group, spec, first_params[id(group)])
        for param, group, spec in zip(params, groups, specs, strict=True)
    ]
    device = torch.empty(0, device=get_accelerator().current_device_name()).device
    layouts = {}
    for process_group in dict.fromkeys(location.process_group for location in locations):
        shard_group = ShardGroup(process_group, process_group.size(), dist.get_rank(process_group), device)
        indices = [index for index, location in enumerate(locations) if location.process_group is process_group]
        elements_by_rank = all_gather_lists([[locations[index].elements for index in indices]], shard_group)
        for index, ranges in zip(indices, zip(*elements_by_rank, strict=True), strict=True):
            layouts[index] = ShardLayout(shard_group, (prod(specs[index].shape),), [[[each]] for each in ranges])
            layouts[index].check_coverage(specs[index].name)
    partition_ids = list(dict.fromkeys(id(location.partition) for location in locations))
    return [
        Fragment(partition, partition_ids.index(id(partition)), slice(offset, offset + len(elements)), layouts[index])
        for index, (_, partition, offset, elements) in enumerate(locations)
    ]


def _is_partitioned(param: Any) -> bool:
    if zero := getattr(param, "_z3_optimizer", None):
        return zero.get_param_id(param) in zero.grad_position
    return hasattr(param, "_hp_mapping")


def _check_param(param: Tensor, spec: ParamSpec) -> None:
    if not _is_partitioned(param):
        raise ValueError(
            f"DeepSpeed ZeRO has not partitioned {spec.name}: it was frozen or replaced after the optimizer was "
            "created. Freeze or replace parameters before create_optimizer."
        )
    if (shape := tuple(getattr(param, "ds_shape", param.shape))) != spec.shape:
        raise ValueError(
            f"{spec.name} had shape {spec.shape} when the optimizer was created, and has shape {shape} under "
            "DeepSpeed ZeRO. SpecPrec does not support resizing it, as DeepSpeed's tensor parallelism (AutoTP) does."
        )


def _locate(param: Any, group: dict[str, Any], spec: ParamSpec, first_param: Tensor) -> _Location:
    numel = prod(spec.shape)
    if zero := getattr(param, "_z3_optimizer", None):
        index, offset, length = zero.grad_position[zero.get_param_id(param)]
        process_group = param.ds_process_group or dist.group.WORLD
        start = dist.get_rank(process_group) * length
        elements = range(numel)[start : start + length]
        return _Location(process_group, zero.fp32_partitioned_groups_flat[index], offset, elements)
    # `_hp_mapping` ignores the order that round_robin_gradients gives an unpadded group. The storage offset does not.
    if param.untyped_storage().data_ptr() != first_param.untyped_storage().data_ptr():
        raise ValueError(
            f"{spec.name} does not share DeepSpeed ZeRO's flat buffer with the rest of its parameter group. "
            "Do not assign to a parameter's `data` after `prepare`."
        )
    (partition,), process_group = group["params"], param._dp_group or dist.group.WORLD
    offset = param.storage_offset() - first_param.storage_offset() - dist.get_rank(process_group) * len(partition)
    elements = range(max(0, -offset), min(numel, len(partition) - offset))
    if not elements:
        return _Location(process_group, partition, 0, range(0))
    return _Location(process_group, partition, max(0, offset), elements)
