"""Place saved tensors where this rank needs them."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from ..config import SpecPrecConfig
from ..distributed.dtensor import DTensor, copy_local_, empty_sharded_like
from ..distributed.param_handle import ParamHandle
from . import schema
from .schema import ParamState


def restore_state(handle: ParamHandle, saved: ParamState, current: ParamState, config: SpecPrecConfig) -> ParamState:
    """A copy of `saved`, on this rank's device and cut to its shard. Tensors that a loader filled in place are kept."""
    current_ids = set(map(id, current.values()))
    templates = schema.create_meta_state(handle.tensor.dtype, handle.spec, config)

    def restore_tensor(key: str, source: Any, template: Tensor) -> Tensor:
        if key == "step":
            return torch.as_tensor(source).to("cpu", torch.float32, copy=True)
        if id(source) in current_ids or (isinstance(source, DTensor) and source.dtype == template.dtype):
            return source
        if key == "compensation" or not handle.spec.matrix_specs:
            return copy_like_param(handle, source, template.dtype)
        if isinstance(handle.tensor, DTensor) and handle.layout:
            return copy_local_(empty_sharded_like(template, handle.tensor), source, handle.tensor)
        device = handle.layout.group.device if handle.layout else handle.local_tensor.device
        return source.to(device, template.dtype, copy=True)

    if handle.spec.matrix_specs and schema.is_adamw_state(saved):
        # The matrices' own schedule starts now. The caller initializes their state from the moments.
        saved = {key: saved[key] for key in saved if key == "compensation"}
    pairs = ((key, templates.get(schema.remove_owner_suffix(key))) for key in saved)
    return {key: restore_tensor(key, saved[key], template) for key, template in pairs if template is not None}


def copy_extra_value(handle: ParamHandle, value: Any) -> Any:
    """A copy of a value that a wrapper keeps in a parameter's state, placed as torch would place it."""
    if not isinstance(value, Tensor):
        return deepcopy(value)
    if value.shape == handle.tensor.shape:
        return copy_like_param(handle, value, value.dtype)
    return value.to(handle.local_tensor.device, copy=True)


def copy_like_param(handle: ParamHandle, source: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy of a tensor that is shaped like the full parameter or like its shard, placed as the parameter is."""
    return copy_local_(torch.empty_like(handle.tensor, dtype=dtype), source)
