"""A stage sends each of its gradients once, to its owner alone, and returns each update as shards."""

from collections.abc import Sequence
from itertools import accumulate
from math import prod

import torch
from torch import Tensor

from .all_to_all import AllToAll, Transfer
from .param_handle import ParamHandle, WorkUnit
from .shard_layout import Slices

# The momentum is stored in this dtype, and a rounding error of 0.2% is far below a gradient's noise.
COMM_DTYPE = torch.bfloat16
# Each unit starts at a multiple of this many elements of the buffer, so that kernels can use vector loads.
_ALIGNMENT = 64


class AllToAllStage:
    def __init__(self, units: list[WorkUnit], transfers: list[Transfer]) -> None:
        self.units, self.transfers, self.group = units, transfers, transfers[0].layout.group
        self.partition_index = units[0].handle.partition_index
        self._owned_indices = [index for index, each in enumerate(transfers) if each.owner == self.group.rank]
        self.owned_units = [units[index] for index in self._owned_indices]
        sizes = (-(-prod(unit.shape) // _ALIGNMENT) * _ALIGNMENT for unit in self.owned_units)
        *self._offsets, self.buffer_numel = accumulate(sizes, initial=0)
        self._all_to_all = AllToAll(self.group, transfers)

    def view_units(self, buffer: Tensor) -> list[Tensor]:
        """Where each of `owned_units` lies in a buffer of at least `buffer_numel` elements."""
        pairs = zip(self.owned_units, self._offsets, strict=True)
        return [buffer[offset : offset + prod(unit.shape)].view(unit.shape) for unit, offset in pairs]

    def gather(self, shards: Sequence[Tensor | None], buffer: Tensor) -> None:
        """Fill `buffer` from tensors that are sharded like the parameters. `shards` is indexed by `param_index`."""
        unit_shards = [shards[unit.handle.param_index] for unit in self.units]
        self._all_to_all.gather_to_owners(unit_shards, self._view_transfers(buffer), COMM_DTYPE)

    def scatter(self, buffer: Tensor) -> list[tuple[ParamHandle, Slices, Tensor]]:
        """This rank's pieces of the owners' buffers: each one's parameter, its slices of the shard, and its values."""
        pieces = self._all_to_all.scatter_from_owners(self._view_transfers(buffer), COMM_DTYPE)
        return [(self.units[index].handle, slices, values) for index, slices, values in pieces]

    def _view_transfers(self, buffer: Tensor) -> dict[int, Tensor]:
        pairs = zip(self._owned_indices, self.view_units(buffer), strict=True)
        return {index: view.view(self.transfers[index].shape) for index, view in pairs}
