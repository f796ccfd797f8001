"""Assign each sharded matrix to an owner, and pack them into stages of bounded size. All ranks get one result."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache
from math import prod

import numpy as np

from .all_to_all import Transfer
from .param_handle import ParamHandle, WorkUnit
from .shard_layout import ShardGroup, ShardLayout
from .stage import AllToAllStage

# Small experts are assigned in units of about this many elements.
_UNIT_NUMEL = 2**24
# A rank receives this many elements in a stage, or one unit if that is larger, and sends slightly more.
_STAGE_NUMEL = 2**27
_SEND_SLACK = 1.1

Owners = Mapping[tuple[int, str], int]
"""Ranks, by a unit's parameter index and key suffix."""


def assign_owners(
    handles: list[ParamHandle], get_cost: Callable[[WorkUnit], int], fixed_owners: Owners
) -> list[AllToAllStage]:
    """`handles` are the sharded parameters that have hidden matrices."""
    units: dict[ShardGroup, list[WorkUnit]] = defaultdict(list)
    checked_layouts: set[ShardLayout] = set()
    for handle in handles:
        assert handle.layout is not None
        if handle.layout not in checked_layouts:
            handle.layout.check_coverage(handle.spec.name)
            checked_layouts.add(handle.layout)
        handle.layout.check_shard(handle.spec.name, handle.local_tensor)
        count = handle.spec.matrix_specs[0].matrix_count
        length = max(1, _UNIT_NUMEL * count // prod(handle.spec.shape))
        units[handle.layout.group] += [WorkUnit(handle, range(count)[i : i + length]) for i in range(0, count, length)]
    return [stage for group, members in units.items() for stage in _pack_stages(group, members, get_cost, fixed_owners)]


def _pack_stages(
    group: ShardGroup, units: list[WorkUnit], get_cost: Callable[[WorkUnit], int], fixed_owners: Owners
) -> list[AllToAllStage]:
    """In order of decreasing cost: each unit to the least loaded rank, and into the first stage that it fits."""

    @cache
    def count_elements(layout: ShardLayout, rows: range) -> np.ndarray:
        return np.array([layout.count_elements(rank, rows) for rank in range(group.size)])

    limit = max(_STAGE_NUMEL, *(prod(unit.shape) for unit in units))
    loads = np.zeros(group.size, dtype=np.int64)
    stages: list[tuple[list[WorkUnit], list[Transfer], np.ndarray, np.ndarray]] = []
    for unit in sorted(units, key=lambda unit: -get_cost(unit)):
        layout = unit.handle.layout
        assert layout is not None
        rows_per_matrix = layout.shape[0] // unit.handle.spec.matrix_specs[0].matrix_count
        rows = range(unit.matrix_range.start * rows_per_matrix, unit.matrix_range.stop * rows_per_matrix)
        shard_sizes, numel = count_elements(layout, rows), prod(unit.shape)
        # Among equally loaded ranks, the one that already holds most of the unit.
        owner = fixed_owners.get((unit.handle.param_index, unit.key_suffix), int(np.lexsort((-shard_sizes, loads))[0]))
        loads[owner] += get_cost(unit)
        for stage in stages:
            members, _, sent, received = stage
            fits = received[owner] + numel <= limit and (sent + shard_sizes).max() <= _SEND_SLACK * limit
            if fits and members[0].handle.partition_index == unit.handle.partition_index:
                break
        else:
            stages.append(stage := ([], [], np.zeros_like(loads), np.zeros_like(loads)))
        members, transfers, sent, received = stage
        members.append(unit)
        transfers.append(Transfer(layout, rows, owner))
        sent += shard_sizes
        received[owner] += numel
    return [AllToAllStage(members, transfers) for members, transfers, _, _ in stages]
