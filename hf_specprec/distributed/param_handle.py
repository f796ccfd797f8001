"""A parameter as this rank holds it."""

from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from ..param_spec import MatrixSpec, ParamSpec
from .dtensor import to_local
from .shard_layout import ShardLayout


class ParamHandle(NamedTuple):
    param_index: int
    """Its position among all the optimizer's parameters."""
    group_index: int
    param: Tensor
    spec: ParamSpec
    tensor: Tensor
    """What a step changes: the parameter itself, or ZeRO's fp32 fragment of it."""
    layout: ShardLayout | None
    """None if this rank holds all of it."""
    partition_index: int = 0
    """ZeRO steps one partition after another. Parameters of one partition have their gradients at the same time."""

    @property
    def local_tensor(self) -> Tensor:
        return to_local(self.tensor)

    def take(self, offsets: Tensor) -> Tensor:
        """Elements of the full parameter, by their offsets when it is flattened."""
        if self.layout is None:
            return self.local_tensor.take(offsets.to(self.local_tensor.device))
        return self.layout.take(self.local_tensor, offsets)


class WorkUnit(NamedTuple):
    """What one rank preconditions: a whole parameter, or some of the stacked matrices in it."""

    handle: ParamHandle
    matrix_range: range

    @property
    def matrix_specs(self) -> list[MatrixSpec]:
        """For a tensor of this unit's shape."""
        return [replace(spec, matrix_count=len(self.matrix_range)) for spec in self.handle.spec.matrix_specs]

    @property
    def shape(self) -> tuple[int, ...]:
        spec = self.handle.spec
        return spec.shape[0] // spec.matrix_specs[0].matrix_count * len(self.matrix_range), *spec.shape[1:]

    @property
    def key_suffix(self) -> str:
        """Added to the state's keys while the unit's owner holds the state."""
        return "" if self.handle.layout is None else f"@{self.matrix_range.start}"
