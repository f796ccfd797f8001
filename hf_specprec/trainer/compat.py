"""Uses of private APIs of transformers and accelerate, with checks that raise if those APIs change."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import wraps
from importlib import import_module
from typing import Any

import accelerate
import torch
import transformers
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor
from transformers import PreTrainedModel
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.training_args import OptimizerNames

from ..optim.optimizer import SpecPrec
from . import wrappers


def add_optimizer_name(name: str) -> None:
    """Add `name` to `OptimizerNames`, which defines the valid `optim` values for parsers and TrainingArguments."""
    if name in list(OptimizerNames):
        return
    member = str.__new__(OptimizerNames, name)
    member._name_, member._value_ = name.upper(), name
    setattr(OptimizerNames, member.name, member)
    OptimizerNames._member_map_[member.name] = OptimizerNames._value2member_map_[name] = member
    OptimizerNames._member_names_.append(member.name)


def disable_dtensor_check() -> None:
    """Trainer's `has_mixed_dtensor` imports DTensor unconditionally, which fails without torch.distributed."""
    vars(import_module("transformers.trainer"))["has_mixed_dtensor"] = lambda tensors: False


def wrap_method(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Patch `owner.name` to call `wrapper` with the original method, followed by the call's arguments."""
    original = getattr(owner, name, None)
    if original is None:
        raise _create_compatibility_error(f"{owner.__name__}.{name}")
    wrapped = wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))
    setattr(owner, name, staticmethod(wrapped) if isinstance(vars(owner).get(name), staticmethod) else wrapped)


@contextmanager
def override_attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Temporarily set an instance attribute of `owner`."""
    previous = {name: vars(owner)[name]} if name in vars(owner) else {}
    vars(owner)[name] = value
    try:
        yield
    finally:
        del vars(owner)[name]
        vars(owner).update(previous)


def convert_saved_weights(
    saved_tensors: dict[str, Tensor], model: PreTrainedModel, model_state: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Apply `from_pretrained`'s key renamings and weight conversions to `saved_tensors`, to match `model_state`."""
    default_transforms = get_model_conversion_mapping(model)
    default_patterns = [(transform.source_patterns, transform.target_patterns) for transform in default_transforms]
    # The transforms that loaded the model can include a user's `key_mapping`.
    loaded_transforms = getattr(model, "_weight_conversions", None) or []
    transforms = [
        transform
        for transform in loaded_transforms
        if (transform.source_patterns, transform.target_patterns) not in default_patterns
    ] + default_transforms
    renamings = [transform for transform in transforms if isinstance(transform, loading.WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, loading.WeightConverter)]
    converted_tensors, converters_by_key = {}, {}
    for old_key in sorted(saved_tensors, key=loading.dot_natural_key):
        new_key, pattern = loading.rename_source_key(
            old_key, renamings, converters, model.base_model_prefix, model_state
        )
        if pattern is None or new_key not in model_state:
            converted_tensors[new_key if new_key in model_state else old_key] = saved_tensors[old_key]
            continue
        if new_key not in converters_by_key:
            converters_by_key[new_key] = deepcopy(
                next(transform for transform in converters if pattern in transform.source_patterns)
            )
        converters_by_key[new_key].add_tensor(new_key, old_key, pattern, saved_tensors[old_key])  # type: ignore[arg-type]
    for new_key, converter in converters_by_key.items():
        converted = converter.convert(new_key, model=model, config=model.config)
        converted_tensors |= {
            name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in converted.items()
        }
    return converted_tensors


def unwrap_optimizer(optimizer: Any) -> Any:
    """Return the optimizer inside any wrappers. Of several, return the first SpecPrec, or else the first."""
    optimizers = wrappers.find_optimizers(optimizer) or [optimizer]
    return next((each for each in optimizers if isinstance(each, SpecPrec)), optimizers[0])


def get_zero_params(zero: Any) -> list[list[Tensor]]:
    """Return the model's parameters in each group of a ZeRO optimizer, whose own groups hold flat partitions."""
    if hasattr(zero, "bit16_groups"):
        return zero.bit16_groups
    params_by_group: list[list[Tensor]] = [[] for _ in zero.optimizer.param_groups]
    for index, params in enumerate(zero.fp16_groups):
        params_by_group[zero.sub_group_to_group_id[index]] += params
    return params_by_group


def replace_wrapped_optimizer(wrapper: Any, optimizer: torch.optim.Optimizer) -> None:
    """Put `optimizer` inside the wrapper that Trainer and the scheduler already hold.

    Assigning the attribute is not enough: with a GradScaler the wrapper keeps the old optimizer's bound `step`.
    """
    parameter_names = set(inspect.signature(AcceleratedOptimizer).parameters)
    has_expected_signature = parameter_names >= {"optimizer", "device_placement", "scaler"}
    if not isinstance(wrapper, AcceleratedOptimizer) or not has_expected_signature:
        raise _create_compatibility_error("accelerate's optimizer wrapper")
    old_optimizer = unwrap_optimizer(wrapper)
    AcceleratedOptimizer.__init__(wrapper, optimizer, device_placement=False, scaler=wrapper.scaler)
    if any(
        value is old_optimizer or getattr(value, "__self__", None) is old_optimizer for value in vars(wrapper).values()
    ):
        raise _create_compatibility_error("accelerate's optimizer wrapper")


def share_param_groups(old_optimizer: torch.optim.Optimizer, new_optimizer: torch.optim.Optimizer) -> None:
    """Share groups and hooks, so that a scheduler that references `old_optimizer` controls `new_optimizer`."""
    old_optimizer.param_groups = new_optimizer.param_groups
    old_optimizer.state.clear()
    for name, hooks in vars(old_optimizer).items():
        if name.endswith("_hooks"):
            # Share the dict, so that the handles of the user's hooks still remove them.
            hooks.update(vars(new_optimizer).get(name, {}))
            vars(new_optimizer)[name] = hooks
    # A scheduler warns if its own optimizer has not stepped.
    vars(old_optimizer)["_opt_called"] = True


def _create_compatibility_error(api_name: str) -> RuntimeError:
    return RuntimeError(
        f"hf_specprec relies on {api_name}, which has changed (transformers {transformers.__version__}, accelerate "
        f"{accelerate.__version__}). Upgrade hf_specprec, or install earlier versions of those two."
    )
