"""Move the owners' state into evenly sharded DTensors, which is how it is saved, and back.

It moves one stage at a time, so that a checkpoint needs little memory beyond the state itself.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from .all_to_all import AllToAll, Transfer
from .dtensor import empty_sharded_like, get_layout, to_local
from .stage import AllToAllStage

ParamState = dict[str, Tensor]


class _Item(NamedTuple):
    state: ParamState
    owner_key: str
    shard: Tensor
    transfer: Transfer


def shard_state_(stage: AllToAllStage, states: Mapping[int, ParamState], templates: Mapping[int, ParamState]) -> None:
    """`templates` has the keys, shapes and dtypes to move for each `param_index`. What an owner lacks becomes zeros."""
    for unit in stage.units:
        for key, template in templates.get(index := unit.handle.param_index, {}).items():
            if key not in states[index]:
                states[index][key] = empty_sharded_like(template, unit.handle.tensor)
    for dtype, items in _group_by_dtype(stage, states, templates).items():
        full_tensors = {
            index: item.state.pop(item.owner_key, item.shard.new_zeros(()).expand(item.transfer.shape))
            for index, item in enumerate(items)
            if item.transfer.owner == stage.group.rank
        }
        all_to_all = AllToAll(stage.group, [item.transfer for item in items])
        for index, slices, values in all_to_all.scatter_from_owners(full_tensors, dtype):
            items[index].shard[slices].copy_(values)


def unshard_state_(stage: AllToAllStage, states: Mapping[int, ParamState], templates: Mapping[int, ParamState]) -> None:
    """Give the owners their state. The caller deletes a parameter's DTensors after its last stage."""
    for dtype, items in _group_by_dtype(stage, states, templates).items():
        full_tensors = {
            index: torch.empty(item.transfer.shape, dtype=dtype, device=stage.group.device)
            for index, item in enumerate(items)
            if item.transfer.owner == stage.group.rank
        }
        all_to_all = AllToAll(stage.group, [item.transfer for item in items])
        all_to_all.gather_to_owners([item.shard for item in items], full_tensors, dtype)
        for index, tensor in full_tensors.items():
            items[index].state[items[index].owner_key] = tensor


def _group_by_dtype(
    stage: AllToAllStage, states: Mapping[int, ParamState], templates: Mapping[int, ParamState]
) -> dict[torch.dtype, list[_Item]]:
    items = defaultdict(list)
    for unit, transfer in zip(stage.units, stage.transfers, strict=True):
        state = states[unit.handle.param_index]
        for key in templates.get(unit.handle.param_index, ()):
            if key in state:
                layout = get_layout(state[key], unit.handle.tensor)
                assert layout is not None
                state_transfer = Transfer(layout, unit.matrix_range, transfer.owner)
                items[state[key].dtype].append(
                    _Item(state, key + unit.key_suffix, to_local(state[key]), state_transfer)
                )
    return items
