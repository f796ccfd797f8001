"""Connect a rule to the parameters of one `GroupLayout`: to their gradients, their weights and their state."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..algorithms.protocol import Bucket
from ..algorithms.state import NONZERO_SUFFIXES, State
from ..checkpoint.schema import ParamState
from ..distributed.param_handle import ParamHandle
from ..ops.batched import assign_where
from .bucket import BucketEntry, GroupLayout, create_views, split_into_buckets
from .context import PlanContext
from .step_inputs import StepInputs


class MatrixGroup:
    """A rule, connected to the parameters, their gradients and their state."""

    def __init__(self, layout: GroupLayout, states: Mapping[int, ParamState], inputs: StepInputs, context: PlanContext):
        device, self.step, rule_class, self.backend, entries_by_shape = layout
        self.launch = context.get_launcher(device, self.backend)
        entries = [entry for members in entries_by_shape for entry in members]
        slots = [entry for entry in entries for _ in range(entry.spec.matrix_count)]
        byte_offsets: list[int] | int = 0
        if self.backend.uses_kernels:
            from ..kernels.pointer_table import get_byte_offsets

            byte_offsets = get_byte_offsets(create_views(entries, context.gradients))
        self.slots, hyperparameters, grad_addresses = inputs.reserve(
            device, [entry.handle for entry in slots], [entry.tensor_index for entry in slots], byte_offsets
        )
        counts = [sum(entry.spec.matrix_count for entry in members) for members in entries_by_shape]
        specs = [replace(members[0].spec, matrix_count=n) for members, n in zip(entries_by_shape, counts, strict=True)]
        self.rule = rule_class(specs, context.config, self.backend, hyperparameters, context.get_finite_flag(device))

        self.entries_by_bucket: list[list[BucketEntry]] = []
        offset = 0
        for members, spec, shape_state in zip(entries_by_shape, specs, self.rule.states, strict=True):
            _adopt_state_(members, shape_state, states)
            for span, bucket_entries in split_into_buckets(members, spec, device):
                indices = slice(offset + span.start, offset + span.stop)
                state = {key: tensor[span] for key, tensor in shape_state.items()}
                self.rule.buckets.append(self._create_bucket(bucket_entries, indices, state, grad_addresses, context))
                self.entries_by_bucket.append(bucket_entries)
            offset += spec.matrix_count

    def _create_bucket(
        self, entries: list[BucketEntry], indices: slice, state: State, grad_addresses: Tensor, context: PlanContext
    ) -> Bucket:
        def bind(tensors: list[Tensor | None], addresses: Tensor | None = None) -> Any:
            if not self.backend.uses_kernels:
                return create_views(entries, tensors)
            from ..kernels.pointer_table import build_pointer_table

            is_absent = tensors[entries[0].tensor_index] is None
            return (
                None if is_absent else build_pointer_table(create_views(entries, tensors), self.rule.device, addresses)
            )

        hyperparameters, grad = self.rule.hyperparameters.select(indices), self.rule.grad.select(indices)
        gradients = bind(context.gradients, grad_addresses[indices])
        if entries[0].handle.layout:
            apply_update_ = partial(self.backend.store_matrix_update_, gradients, is_active=grad.is_active)
        else:
            targets, decay_factor = (bind(context.params), bind(context.compensations)), hyperparameters.decay_factor
            apply_update_ = partial(
                self.backend.apply_matrix_update_, *targets, decay_factor=decay_factor, is_active=grad.is_active
            )
        return Bucket(entries[0].spec, indices, state, hyperparameters, grad, gradients, apply_update_)


def _adopt_state_(entries: list[BucketEntry], shape_state: State, states: Mapping[int, ParamState]) -> None:
    """Copy what the parameters' states hold into `shape_state`, and replace it with views of that."""
    sizes = [entry.spec.matrix_count for entry in entries]
    views = {name: pool.split(sizes) for name, pool in shape_state.items()}
    for position, entry in enumerate(entries):
        state, suffix = states[entry.handle.param_index], entry.key_suffix
        existing = {name: state[name + suffix] for name in views if name + suffix in state}
        for name, tensor in existing.items():
            check_state_shape(entry.handle, name + suffix, tensor, views[name][position].shape)
        for name, pieces in views.items():
            state[name + suffix] = view = pieces[position]
            # Eigenvalues can be zero in training, so they are reinitialized only with their basis.
            witness = existing.get(name.replace("_eigenvalues", "_basis"))
            if name in existing and witness is not None and name.endswith((*NONZERO_SUFFIXES, "_eigenvalues")):
                assign_where(witness.any(tuple(range(1, witness.ndim))).to(view.device), view, existing[name].to(view))
            elif name in existing:
                view.copy_(existing[name])


def check_state_shape(handle: ParamHandle, key: str, tensor: Tensor, expected: torch.Size) -> None:
    if tensor.shape != expected:
        raise ValueError(
            f"The optimizer state {key!r} of {handle.spec.name} has shape {tuple(tensor.shape)}; "
            f"expected {tuple(expected)}. Delete the parameter's state to reinitialize it."
        )
