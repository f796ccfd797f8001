"""Load SpecPrec's state into AdamW: torch's, bitsandbytes' or DeepSpeed's."""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils import extract_model_from_parallel
from torch import Tensor, nn

from ..checkpoint.adamw_export import AdamWExport
from ..checkpoint.metadata import get_header
from ..checkpoint.quantized_adamw import BITSANDBYTES_BLOCK_SIZE
from ..checkpoint.schema import ADAMW_MOMENT_KEYS
from ..checkpoint.validation import GROUP_MISMATCH, RESTART_ADVICE
from ..config import SpecPrecConfig
from ..distributed.dtensor import copy_local_
from ..distributed.replicas import is_main_process
from ..distributed.zero import find_fragments
from ..optim.optimizer import SpecPrec
from ..param_spec import ParamSpec
from ..targets.builder import build_param_specs
from . import compat, wrappers

logger = logging.getLogger(__name__)

_DEEPSPEED_ADAMW_NAMES = ("FusedAdam", "DeepSpeedCPUAdam")

States = Iterator[tuple[Tensor, dict[str, Any]]]
"""The tensors of an optimizer's groups that have a state, each with that state."""


def wrap_load_state_dict(
    original: Callable[..., None], optimizer: torch.optim.Optimizer, state_dict: dict[str, Any]
) -> None:
    """Wrap the method of torch's Adam and AdamW."""
    _load_state_dict(partial(original, optimizer), optimizer, None, None, state_dict)


def wrap_deepspeed_load_checkpoint(original: Callable[..., None], engine: Any, *args: Any, **kwargs: Any) -> None:
    with convert_specprec_states(engine.optimizer, engine.module, engine.zero_optimization() and engine.optimizer):
        original(engine, *args, **kwargs)


@contextmanager
def convert_specprec_states(root: Any, model: nn.Module | None = None, zero: Any = None) -> Iterator[None]:
    """In this context, each other optimizer inside `root` converts a state dict of SpecPrec, or raises."""
    with ExitStack() as stack:
        for optimizer in wrappers.find_optimizers(root):
            if isinstance(optimizer, torch.optim.Optimizer) and not isinstance(optimizer, SpecPrec):
                load = partial(_load_state_dict, optimizer.load_state_dict, optimizer, model, zero)
                stack.enter_context(compat.override_attribute(optimizer, "load_state_dict", load))
        yield


def _load_state_dict(
    load: Callable[..., None], optimizer: Any, model: nn.Module | None, zero: Any, state_dict: dict[str, Any]
) -> None:
    if not (header := get_header(state_dict)):
        load(state_dict)
        return
    is_bitsandbytes = getattr(optimizer, "optimizer_name", None) == "adam"
    optimizer_name = type(optimizer).__name__
    if not (isinstance(optimizer, torch.optim.Adam) or is_bitsandbytes or optimizer_name in _DEEPSPEED_ADAMW_NAMES):
        raise ValueError(
            f"This checkpoint was written by SpecPrec, and {optimizer_name} cannot continue from its state. Resume it "
            f"with SpecPrec, or with the AdamW of torch, bitsandbytes or DeepSpeed. {RESTART_ADVICE}"
        )
    groups = optimizer.param_groups
    params_by_group = compat.get_zero_params(zero) if zero else [group["params"] for group in groups]
    needs_specs = model is not None and header["format_version"] <= 2
    export = AdamWExport(state_dict, _build_specs(model, header, params_by_group) if needs_specs else None)
    if [len(group["params"]) for group in export.param_groups] != list(map(len, params_by_group)):
        zero_advice = "" if zero else " A checkpoint of DeepSpeed ZeRO is converted only by Trainer under ZeRO."
        raise ValueError(f"This checkpoint was written by SpecPrec. {GROUP_MISMATCH}{zero_advice}")

    params = [param for group in groups for param in group["params"]]
    index_by_param = {param: index for index, param in enumerate(params)}
    new_groups = [
        group | saved_group | {"params": [index_by_param[param] for param in group["params"]]}
        for group, saved_group in zip(groups, export.param_groups, strict=True)
    ]
    states = _iter_zero_states(export, groups, params_by_group) if zero else _iter_states(export, params)
    with torch.no_grad():
        if is_bitsandbytes:
            load({"state": export.unassigned_state, "param_groups": new_groups})
            _fill_bitsandbytes_state_(optimizer, states)
        else:
            placed_states = {index_by_param[param]: _place_state(state, param) for param, state in states}
            load({"state": placed_states | export.unassigned_state, "param_groups": new_groups})
    if export.metadata.step_count and is_main_process():
        logger.warning(
            "This checkpoint is SpecPrec's. %s continues from its step %d, with moments estimated from its state.",
            optimizer_name,
            export.metadata.step_count,
        )


def _build_specs(model: Any, header: dict[str, Any], params_by_group: list[list[Tensor]]) -> list[list[ParamSpec]]:
    options = json.loads(header["description"])["options"]
    config = SpecPrecConfig(**{name: options[name] for name in ("preset", "oja_targets", "jacobi_targets")})
    params = {param for group in params_by_group for param in group}
    specs = build_param_specs(extract_model_from_parallel(model, keep_torch_compile=False), config, None, params)
    return [[specs.get(param) or _create_plain_spec(param) for param in group] for group in params_by_group]


def _create_plain_spec(param: Tensor) -> ParamSpec:
    return ParamSpec("a parameter", "other", tuple(getattr(param, "ds_shape", param.shape)), (), 1.0)


def _check_shape(state: dict[str, Any], index: int, expected: tuple[int, ...]) -> None:
    if (shape := tuple(state["exp_avg"].shape)) != expected:
        raise ValueError(
            f"This checkpoint of SpecPrec has shape {shape} for parameter {index}; expected {expected}. Resume with "
            f"the checkpoint's model and, under DeepSpeed, its ZeRO stage and world size. {RESTART_ADVICE}"
        )


def _iter_states(export: AdamWExport, params: list[Tensor]) -> States:
    for index, (param, (_, state)) in enumerate(zip(params, export.iter_states(), strict=True)):
        if "exp_avg" in state:
            _check_shape(state, index, tuple(param.shape))
            yield param, state


def _iter_zero_states(export: AdamWExport, groups: list[dict[str, Any]], params_by_group: list[list[Tensor]]) -> States:
    """AdamW has one state per flat partition. SpecPrec saved fragments, and each matrix's state on one rank."""
    params = [param for group in params_by_group for param in group]
    group_by_param = [group for group, members in zip(groups, params_by_group, strict=True) for _ in members]
    fragments = find_fragments(params, group_by_param, list(map(_create_plain_spec, params)))
    partition_states: dict[Tensor, dict[str, Any]] = {
        partition: {key: torch.zeros_like(partition) for key in ADAMW_MOMENT_KEYS}
        for group in groups
        for partition in group["params"]
    }
    for index, (fragment, (_, state)) in enumerate(zip(fragments, export.iter_states(), strict=True)):
        for key in ADAMW_MOMENT_KEYS if "exp_avg" in state else ():
            shard, layout = partition_states[fragment.partition][key][fragment.span], fragment.layout
            # A fragment is flat, and a hidden parameter's moments have its whole shape.
            if state[key].ndim == 1:
                _check_shape(state, index, tuple(shard.shape))
                shard.copy_(state[key])
            else:
                _check_shape(state, index, _create_plain_spec(params[index]).shape)
                dist.all_reduce(moment := state[key].to(layout.group.device), group=layout.group.process_group)
                layout.copy_to_shard_(shard, moment)
    for partition, state in partition_states.items():
        yield partition, state | {"step": export.metadata.step_count}


def _place_state(state: dict[str, Any], param: Tensor) -> dict[str, Any]:
    """DeepSpeed's AdamW needs an integer `step`, and torch's converts one."""
    state = state | {"step": int(state["step"])}
    return {
        key: copy_local_(torch.empty_like(param), value) if getattr(value, "shape", None) == param.shape else value
        for key, value in state.items()
    }


def _fill_bitsandbytes_state_(optimizer: Any, states: States) -> None:
    """The optimizer allocates each state, since it decides which are 8-bit or paged."""
    from bitsandbytes.functional import quantize_blockwise

    optimizer.check_overrides()
    locations = {
        param: (group, param, group_index, param_index)
        for group_index, group in enumerate(optimizer.param_groups)
        for param_index, param in enumerate(group["params"])
    }
    for param, saved_state in states:
        optimizer.init_state(*locations[param])
        state = optimizer.state[param]
        state["step"] = int(saved_state["step"])
        for order, key in enumerate(ADAMW_MOMENT_KEYS, 1):
            values = saved_state[key].to(param.device).contiguous()
            if f"qmap{order}" in state:
                values, scaling = quantize_blockwise(values, state[f"qmap{order}"], blocksize=BITSANDBYTES_BLOCK_SIZE)
                state[f"absmax{order}"].copy_(scaling.absmax)
            state[f"state{order}"].copy_(values)
