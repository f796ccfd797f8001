"""Batch hidden matrices: by rule and device into groups, and within a group by shape into buckets."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor

from ..algorithms import get_rule_class
from ..algorithms.protocol import UpdateRule
from ..checkpoint.schema import get_spec_suffix
from ..distributed.param_handle import ParamHandle, WorkUnit
from ..kernels.backend import TORCH_BACKEND, Backend
from ..ops.matrix_views import MatrixViews
from ..param_spec import MatrixSpec
from .context import UNADDRESSABLE_BACKEND, PlanContext

# The elements of a bucket. On a CPU it should stay in cache. On an accelerator it bounds the workspace.
_CPU_BUCKET_NUMEL, _ACCELERATOR_BUCKET_NUMEL = 2**18, 2**26
# A group's state is allocated at once, so this bounds the extra memory that rebuilding a plan takes.
_BUCKETS_PER_GROUP = 4


class BucketEntry(NamedTuple):
    handle: ParamHandle
    tensor_index: int
    """Of its gradient in `PlanContext.gradients`."""
    spec: MatrixSpec
    key_suffix: str


class GroupLayout(NamedTuple):
    device: torch.device
    step: int
    rule_class: type[UpdateRule]
    backend: Backend
    entries_by_shape: list[list[BucketEntry]]

    @property
    def matrix_count(self) -> int:
        return sum(entry.spec.matrix_count for entries in self.entries_by_shape for entry in entries)


def plan_groups(units: Mapping[int, WorkUnit], steps: Mapping[int, int], context: PlanContext) -> list[GroupLayout]:
    """`units` is indexed as `context.gradients` is, and `steps` by parameter."""
    candidates: dict[tuple, dict[tuple, list[BucketEntry]]] = defaultdict(lambda: defaultdict(list))
    for tensor_index, unit in units.items():
        handle, gradient = unit.handle, context.gradients[tensor_index]
        assert gradient is not None
        # A sharded parameter's update is written over its gathered gradient.
        targets = [] if handle.layout else [context.params[tensor_index], context.compensations[tensor_index]]
        tensors = [tensor for tensor in (gradient, *targets) if tensor is not None]
        for spec_index, spec in enumerate(unit.matrix_specs):
            rule_class = get_rule_class(spec, context.config)
            backend = _select_backend(context.get_backend(gradient.device), rule_class, tensors, spec)
            group_key = gradient.device, steps[handle.param_index], rule_class, backend, spec.oja, spec.jacobi
            shape_key = replace(spec, matrix_count=0, row_offset=0), *(tensor.dtype for tensor in tensors)
            entry = BucketEntry(handle, tensor_index, spec, get_spec_suffix(spec_index) + unit.key_suffix)
            candidates[group_key][shape_key].append(entry)

    layouts: list[GroupLayout] = []
    for (device, step, rule_class, backend, *_), entries_by_shape in candidates.items():
        limit = numel = _BUCKETS_PER_GROUP * _get_bucket_numel(device)
        for entries in entries_by_shape.values():
            for entry in entries:
                entry_numel = entry.spec.matrix_count * entry.spec.rows * entry.spec.columns
                if (numel := numel + entry_numel) > limit:
                    layouts.append(GroupLayout(device, step, rule_class, backend, []))
                    numel = entry_numel
                if entry is entries[0] or not layouts[-1].entries_by_shape:
                    layouts[-1].entries_by_shape.append([])
                layouts[-1].entries_by_shape[-1].append(entry)
    return layouts


def create_views(entries: list[BucketEntry], tensors: list[Tensor | None]) -> MatrixViews:
    return MatrixViews(tensors, [entry.tensor_index for entry in entries], [entry.spec for entry in entries])


def _get_bucket_numel(device: torch.device) -> int:
    return _CPU_BUCKET_NUMEL if device.type == "cpu" else _ACCELERATOR_BUCKET_NUMEL


def _select_backend(backend: Backend, rule_class: type[UpdateRule], tensors: list[Tensor], spec: MatrixSpec) -> Backend:
    if not backend.uses_kernels:
        return backend
    if not rule_class.supports_kernels:
        return TORCH_BACKEND
    from ..kernels.pointer_table import can_address

    return backend if all(can_address(tensor, spec) for tensor in tensors) else UNADDRESSABLE_BACKEND


def split_into_buckets(
    entries: list[BucketEntry], spec: MatrixSpec, device: torch.device
) -> Iterator[tuple[slice, list[BucketEntry]]]:
    """Buckets of equal length. One parameter's experts can span several."""
    max_length = max(1, _get_bucket_numel(device) // (spec.rows * spec.columns))
    length = ceil(spec.matrix_count / ceil(spec.matrix_count / max_length))
    for start in range(0, spec.matrix_count, length):
        members, offset = [], 0
        for entry in entries:
            first, stop = max(0, start - offset), min(entry.spec.matrix_count, start + length - offset)
            if first < stop:
                members.append(entry._replace(spec=replace(entry.spec, matrix_offset=first, matrix_count=stop - first)))
            offset += entry.spec.matrix_count
        yield slice(start, min(start + length, spec.matrix_count)), members
