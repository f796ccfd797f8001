"""SpecPrec under DeepSpeed's ZeRO, which fills the groups with flat partitions and steps them one at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..checkpoint.metadata import HEADER_KEY
from ..checkpoint.quantized_adamw import dequantize_state
from ..checkpoint.schema import ADAMW_MOMENT_KEYS, is_adamw_state
from ..distributed.param_handle import ParamHandle
from ..distributed.zero import Fragment, find_fragments
from .optimizer import SpecPrec
from .sharded_state import ShardedState, gather_owners


class ZeroSpecPrec(SpecPrec):
    def __init__(self, *args: Any, **keywords: Any) -> None:
        self._model_params: list[list[Tensor]] = []
        """Each group's parameters, before ZeRO replaces them with its partitions."""
        super().__init__(*args, **keywords)
        self._all_groups = self.param_groups
        self._stepped_partitions: set[int] = set()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.param_specs:
            raise ValueError("SpecPrec does not support add_param_group under ZeRO: pass all groups as param_groups.")
        super().add_param_group(param_group)
        self._model_params.append(list(param_group["params"]))

    def get_params(self) -> list[Tensor]:
        return [param for params in self._model_params for param in params]

    def get_group_sizes(self) -> list[int]:
        return list(map(len, self._model_params))

    @cached_property
    def _group_indices(self) -> list[int]:
        return [index for index, params in enumerate(self._model_params) for _ in params]

    @cached_property
    def _fragments(self) -> list[Fragment]:
        groups = [self._all_groups[index] for index in self._group_indices]
        return find_fragments(self.get_params(), groups, self.param_specs)

    def get_local_tensors(self) -> list[Tensor]:
        return [fragment.partition.detach()[fragment.span] for fragment in self._fragments]

    def get_standard_handles(self) -> list[ParamHandle]:
        columns = self._group_indices, self.get_params(), self.param_specs, self.get_local_tensors(), self._fragments
        return [
            ParamHandle(index, group_index, param, spec, tensor, fragment.layout, fragment.partition_index)
            for index, (group_index, param, spec, tensor, fragment) in enumerate(zip(*columns, strict=True))
        ]

    def get_active_handles(self) -> list[ParamHandle]:
        """Includes those frozen after `prepare`, since a change to this list would assign matrices to other ranks."""
        return self.get_handles()

    @torch.compiler.disable
    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> None:
        # ZeRO 1 and 2 replace `param_groups` with a list of the one group to step.
        active_groups, self.param_groups = self.param_groups, self._all_groups
        try:
            self._step_partitions({id(partition) for group in active_groups for partition in group["params"]})
        finally:
            self.param_groups = active_groups

    def _step_partitions(self, partition_ids: set[int]) -> None:
        params, partition_indices = self.get_params(), set()
        gradients: list[Tensor | None] = [None] * len(params)
        for index, (partition, partition_index, span, _) in enumerate(self._fragments):
            # ZeRO fills in zeros for a parameter that was frozen after `prepare`.
            if id(partition) in partition_ids and partition.grad is not None and params[index].requires_grad:
                gradients[index] = partition.grad[span]
                partition_indices.add(partition_index)
        if not partition_indices:
            return
        is_new_step = not self._stepped_partitions or not self._stepped_partitions.isdisjoint(partition_indices)
        self._stepped_partitions = partition_indices | (set() if is_new_step else self._stepped_partitions)
        self._apply_step(
            params, self.get_local_tensors(), gradients, sorted(partition_indices), self.step_count + is_new_step
        )

    def state_dict(self) -> dict[str, Any]:
        with self._use_model_params():
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if has_state := any(state_dict["state"].values()):
            # The fragments can only be found while the groups hold ZeRO's partitions.
            fragments = self._fragments
            if HEADER_KEY not in state_dict["param_groups"][0]:
                state_dict = self._split_adamw_state(state_dict, fragments)
        with self._use_model_params():
            super().load_state_dict(state_dict)
        self._stepped_partitions = set()
        if has_state:
            # Each rank loaded the matrices that it saved. Another release may have assigned them differently.
            handles = self.get_handles()
            self.discard_plan()
            self._sharded_state = ShardedState(handles, self.config, gather_owners(handles, self.state))

    @contextmanager
    def _use_model_params(self) -> Iterator[None]:
        """Put the model's parameters back into the groups, and drop ZeRO's empty states."""
        partitions = [group["params"] for group in self.param_groups]
        for key in [key for key, state in self.state.items() if not state]:
            del self.state[key]
        try:
            for group, params in zip(self.param_groups, self._model_params, strict=True):
                group["params"] = list(params)
            yield
        finally:
            for group, group_partitions in zip(self.param_groups, partitions, strict=True):
                group["params"] = group_partitions

    def _split_adamw_state(self, state_dict: dict[str, Any], fragments: list[Fragment]) -> dict[str, Any]:
        """AdamW under ZeRO has one state per partition."""
        saved_groups = state_dict["param_groups"]
        # DeepSpeed's own AdamW can keep its step in the group.
        saved = [
            {"step": group.get("step"), **dequantize_state(state_dict["state"].get(key, {}))}
            for group in saved_groups
            for key in group["params"]
        ]
        partition_ids = [id(partition) for group in self.param_groups for partition in group["params"]]
        by_partition, states = dict(zip(partition_ids, saved, strict=False)), {}
        for index, fragment in enumerate(fragments):
            state = by_partition.get(id(fragment.partition), {})
            if is_adamw_state(state):
                state = {"step": state["step"]} | {key: state[key][fragment.span] for key in ADAMW_MOMENT_KEYS}
            states[index] = state
        groups = [
            group | {"params": [index for index, owner in enumerate(self._group_indices) if owner == group_index]}
            for group_index, group in enumerate(saved_groups[: len(self.param_groups)])
        ]
        return {"state": states, "param_groups": groups}
