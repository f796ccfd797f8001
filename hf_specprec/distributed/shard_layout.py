"""Which rank holds which elements of a sharded tensor."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate, product
from math import prod
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

Slices = tuple[slice, ...]


class ShardGroup(NamedTuple):
    """The ranks that hold one copy of a tensor between them."""

    process_group: "dist.ProcessGroup"
    size: int
    rank: int
    device: torch.device
    """The device of the process group's buffers."""


@dataclass(eq=False)
class ShardLayout:
    group: ShardGroup
    shape: tuple[int, ...]
    ranges: list[list[list[range]]]
    """For each rank and dimension: the indices that it holds, in the order of its shard."""
    _slices: dict[tuple[int, range], list[tuple[Slices, Slices]]] = field(default_factory=dict)

    def get_slices(self, rank: int, rows: range) -> list[tuple[Slices, Slices]]:
        """What `rank` holds of `rows`, a range of the first dimension: slices of those rows, and of its shard."""
        if (rank, rows) not in self._slices:
            spans = [rows, *map(range, self.shape[1:])]
            overlaps = [_find_overlaps(ranges, span) for ranges, span in zip(self.ranges[rank], spans, strict=True)]
            self._slices[rank, rows] = [
                (tuple(full for full, _ in pairs), tuple(shard for _, shard in pairs)) for pairs in product(*overlaps)
            ]
        return self._slices[rank, rows]

    def count_elements(self, rank: int, rows: range) -> int:
        return sum(prod(get_shape(slices)) for slices, _ in self.get_slices(rank, rows))

    def get_local_shape(self) -> tuple[int, ...]:
        return tuple(sum(map(len, ranges)) for ranges in self.ranges[self.group.rank])

    def check_coverage(self, name: str) -> None:
        """Raise unless each element of parameter `name` is in exactly one rank's shard."""
        regions = [region for ranges in self.ranges for region in product(*ranges) if all(region)]
        # Count on the grid of the shards' boundaries, so that the cost does not depend on the tensor's size.
        boundaries = [
            sorted({0, size}.union(*((region[dim].start, region[dim].stop) for region in regions)))
            for dim, size in enumerate(self.shape)
        ]
        prefix = f"The shards of {name} on {self.group.size} ranks do not cover its shape {self.shape} exactly once"
        if any(edges[0] < 0 or edges[-1] > size for edges, size in zip(boundaries, self.shape, strict=True)):
            raise ValueError(f"{prefix}: a shard is out of bounds.")
        counts = np.zeros([len(edges) - 1 for edges in boundaries], dtype=np.int32)
        for region in regions:
            pairs = zip(boundaries, region, strict=True)
            counts[tuple(slice(bisect_left(edges, r.start), bisect_left(edges, r.stop)) for edges, r in pairs)] += 1
        if (counts != 1).any():
            cell = tuple(np.argwhere(counts != 1)[0])
            index = tuple(edges[position] for edges, position in zip(boundaries, cell, strict=True))
            raise ValueError(f"{prefix}: element {index} is in {counts[cell]} shards.")

    def check_shard(self, name: str, shard: Tensor) -> None:
        """Raise unless this rank's `shard` of parameter `name` has the planned shape."""
        expected = self.get_local_shape()
        # An empty shard need not keep its other dimensions.
        if shard.shape != expected and (shard.numel() or prod(expected)):
            raise ValueError(
                f"The shard of {name} on rank {self.group.rank} has shape {tuple(shard.shape)}, but its placements "
                f"imply {expected}. SpecPrec requires shards that are split as torch's distribute_tensor splits them."
            )

    def copy_to_shard_(self, shard: Tensor, full_tensor: Tensor) -> None:
        for full_slices, shard_slices in self.get_slices(self.group.rank, range(self.shape[0])):
            shard[shard_slices].copy_(full_tensor.reshape(self.shape)[full_slices])

    def take(self, shard: Tensor, offsets: Tensor) -> Tensor:
        """`Tensor.take` of the full tensor, on every rank."""
        indices = torch.unravel_index(offsets.to(shard.device), self.shape)
        values = shard.new_zeros(offsets.shape, dtype=torch.promote_types(shard.dtype, torch.float32))
        for full_slices, shard_slices in self.get_slices(self.group.rank, range(self.shape[0])):
            pairs = list(zip(indices, full_slices, strict=True))
            mask = torch.stack([(index >= span.start) & (index < span.stop) for index, span in pairs]).all(0)
            values[mask] = shard[shard_slices][tuple(index[mask] - span.start for index, span in pairs)].to(
                values.dtype
            )
        dist.all_reduce(values := values.to(self.group.device), group=self.group.process_group)
        return values


def get_shape(slices: Slices) -> tuple[int, ...]:
    return tuple(span.stop - span.start for span in slices)


def _find_overlaps(ranges: list[range], span: range) -> list[tuple[slice, slice]]:
    overlaps = []
    for held, offset in zip(ranges, accumulate(map(len, ranges), initial=0), strict=False):
        start, stop, shift = max(held.start, span.start), min(held.stop, span.stop), offset - held.start
        if start < stop:
            overlaps.append((slice(start - span.start, stop - span.start), slice(start + shift, stop + shift)))
    return overlaps


def all_reduce_flag(flag: Tensor, groups: Iterable[ShardGroup]) -> Tensor:
    """Whether a boolean is true on every rank of the groups."""
    for group in groups:
        dist.all_reduce(reduced := flag.to(group.device, torch.int32), dist.ReduceOp.MIN, group.process_group)
        flag = reduced.to(flag)
    return flag


def all_reduce_sum(tensor: Tensor, group: ShardGroup) -> Tensor:
    dist.all_reduce(reduced := tensor.to(group.device, copy=True), group=group.process_group)
    return reduced.to(tensor.device)


def all_gather_lists(items: list, group: ShardGroup) -> list:
    """Every rank's list of Python objects, concatenated."""
    gathered: list[list] = [[] for _ in range(group.size)]
    dist.all_gather_object(gathered, items, group.process_group)
    return [item for rank_items in gathered for item in rank_items]
