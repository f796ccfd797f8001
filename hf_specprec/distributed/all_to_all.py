"""Many shards to their owners, or back from them, in one all-to-all whose splits are planned once."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .shard_layout import ShardGroup, ShardLayout, Slices, get_shape


class Transfer(NamedTuple):
    """A range of a sharded tensor's first dimension, and the rank that receives it in full."""

    layout: ShardLayout
    rows: range
    owner: int

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), *self.layout.shape[1:]


class _Packing:
    """The slices that one side of the collective packs into a flat buffer, in the order of the peers."""

    def __init__(self, slices_by_peer: list[list[tuple[int, Slices]]]) -> None:
        self.items = [item for items in slices_by_peer for item in items]
        self.peer_sizes = [sum(prod(get_shape(slices)) for _, slices in items) for items in slices_by_peer]
        self._shapes = [get_shape(slices) for _, slices in self.items]
        self._sizes = list(map(prod, self._shapes))

    def unpack(self, buffer: Tensor) -> list[Tensor]:
        pieces = buffer.split(self._sizes) if self.items else ()
        return [piece.view(shape) for piece, shape in zip(pieces, self._shapes, strict=True)]


class AllToAll:
    """Tensors are identified by their index in `transfers`."""

    def __init__(self, group: ShardGroup, transfers: Sequence[Transfer]) -> None:
        self.group = group
        shard_slices: list[list[tuple[int, Slices]]] = [[] for _ in range(group.size)]
        full_slices: list[list[tuple[int, Slices]]] = [[] for _ in range(group.size)]
        for index, (layout, rows, owner) in enumerate(transfers):
            shard_slices[owner] += [(index, slices) for _, slices in layout.get_slices(group.rank, rows)]
            for peer in range(group.size if owner == group.rank else 0):
                full_slices[peer] += [(index, slices) for slices, _ in layout.get_slices(peer, rows)]
        self._shards, self._full_tensors = _Packing(shard_slices), _Packing(full_slices)

    def gather_to_owners(
        self, shards: Sequence[Tensor | None], full_tensors: Mapping[int, Tensor], dtype: torch.dtype
    ) -> None:
        """Fill the `full_tensors` that this rank owns. Where a shard is None, their contents are undefined."""
        received = self._exchange(dict(enumerate(shards)), self._shards, self._full_tensors, dtype)
        if received:
            torch._foreach_copy_([full_tensors[index][slices] for index, slices in self._full_tensors.items], received)

    def scatter_from_owners(
        self, full_tensors: Mapping[int, Tensor], dtype: torch.dtype
    ) -> list[tuple[int, Slices, Tensor]]:
        """This rank's pieces of the owners' tensors: each one's index, its slices of the shard, and its values."""
        received = self._exchange(full_tensors, self._full_tensors, self._shards, dtype)
        return [(index, slices, values) for (index, slices), values in zip(self._shards.items, received, strict=True)]

    def _exchange(
        self, tensors: Mapping[int, Tensor | None], outgoing: _Packing, incoming: _Packing, dtype: torch.dtype
    ) -> list[Tensor]:
        packed = torch.empty(sum(outgoing.peer_sizes), dtype=dtype, device=self.group.device)
        targets, sources = [], []
        for (index, slices), target in zip(outgoing.items, outgoing.unpack(packed), strict=True):
            if (tensor := tensors[index]) is not None:
                targets.append(target)
                sources.append(tensor[slices])
        if sources:
            torch._foreach_copy_(targets, sources)
        received = packed.new_empty(sum(incoming.peer_sizes))
        dist.all_to_all_single(received, packed, incoming.peer_sizes, outgoing.peer_sizes, self.group.process_group)
        return incoming.unpack(received)
