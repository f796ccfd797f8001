"""A cheap check that everything a plan has recorded is still true."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, compress
from operator import attrgetter
from typing import Any

from torch import Tensor

from ..distributed.dtensor import DTensor, to_local

_get_version, _get_requires_grad = attrgetter("_version"), attrgetter("requires_grad")


class Signature:
    """Every list is indexed by parameter. `tensors` and `gradients` are this rank's shards."""

    def __init__(
        self,
        group_sizes: list[int],
        params: list[Tensor],
        tensors: list[Tensor],
        gradients: Sequence[Tensor | None],
        state: Mapping[Any, dict[str, Any]],
        guarded_tensors: list[Tensor],
        steps: Tensor,
        on_state_freed: Callable[[Any], None],
    ) -> None:
        """`gradients` has the layout planned for each parameter, and None for one that is not in the plan.

        A write to `guarded_tensors` or `steps` from outside the plan invalidates it.
        """
        self._is_planned = [gradient is not None for gradient in gradients]
        self._params = self._describe_params(group_sizes, params, tensors)
        self._gradients = [None if gradient is None else _describe_gradient(gradient) for gradient in gradients]
        values = _flatten(state)
        self._is_tensor = [isinstance(value, Tensor) for value in values]
        self._has_dtensors = DTensor in set(map(type, values))
        self._state_addresses = self._get_addresses(values)
        # The plan must let go of its memory as soon as the state is offloaded or deleted, not at the next step.
        self._references = [weakref.ref(tensor, on_state_freed) for tensor in compress(values, self._is_tensor)]
        self._guarded_tensors, self._steps = guarded_tensors, steps
        self.record_writes()

    def record_writes(self) -> None:
        """Accept the plan's own writes."""
        self._writes = self._describe_writes()

    def matches(
        self,
        group_sizes: list[int],
        params: list[Tensor],
        tensors: list[Tensor],
        gradients: Sequence[Tensor | None],
        state: Mapping[Any, dict[str, Any]],
    ) -> bool:
        if self._params != self._describe_params(group_sizes, params, tensors):
            return False
        pairs = zip(gradients, self._gradients, strict=True)
        if [True for gradient, layout in pairs if gradient is not None and _describe_gradient(gradient) != layout]:
            return False
        values = _flatten(state)
        return (
            len(values) == len(self._is_tensor)
            and self._state_addresses == self._get_addresses(values)
            and self._writes == self._describe_writes()
        )

    def _describe_params(self, group_sizes: list[int], params: list[Tensor], tensors: list[Tensor]) -> tuple:
        layouts = [
            (each.data_ptr(), each.dtype, each.shape, each.stride()) for each in compress(tensors, self._is_planned)
        ]
        return group_sizes, list(map(id, params)), list(map(_get_requires_grad, params)), layouts

    def _get_addresses(self, values: list[Any]) -> list[int] | None:
        tensors = compress(values, self._is_tensor)
        try:
            return list(map(Tensor.data_ptr, map(to_local, tensors) if self._has_dtensors else tensors))
        except TypeError:
            # A tensor was replaced by a Python number, as `state["step"] = 0` does.
            return None

    def _describe_writes(self) -> tuple:
        return list(map(_get_version, self._guarded_tensors)), self._steps.tolist()


def _flatten(state: Mapping[Any, dict[str, Any]]) -> list[Any]:
    return list(chain.from_iterable(map(dict.values, state.values())))


def _describe_gradient(gradient: Tensor) -> tuple:
    """Its address can change, but not its alignment, which selects a kernel."""
    return type(gradient), gradient.dtype, gradient.stride(), gradient.data_ptr() % 16
