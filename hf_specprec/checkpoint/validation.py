"""Whether a checkpoint fits this run, and which settings differ."""

import json
import logging
from typing import Any

from ..config import SpecPrecConfig
from ..distributed.param_handle import ParamHandle
from ..distributed.replicas import is_main_process
from ..ops.dtypes import is_low_precision
from . import schema
from .metadata import CheckpointMetadata
from .schema import ParamState

logger = logging.getLogger(__name__)

# These change what a saved tensor means, even where its shape stays the same.
_FIXED_OPTIONS = ("base_optimizer", "curvature", "oja_layout", "oja_stage", "compensation_bits")
RESTART_ADVICE = "To keep the weights and start a new optimizer, load the checkpoint with from_pretrained instead."
GROUP_MISMATCH = "The checkpoint's trainable parameters, or those with weight decay, differ from this run's."


def check_states(
    saved: CheckpointMetadata, states: list[tuple[ParamHandle, ParamState]], config: SpecPrecConfig
) -> None:
    """Raise unless every saved state fits its parameter."""
    changes = describe_changes(saved.options, config.to_dict())
    mismatch = next((handle for handle, state in states if not _is_compatible(handle, state, config)), None)
    low_precision_count = sum(is_low_precision(handle.tensor.dtype) for handle, _ in states)
    has_other_dtype = saved.compensation_count not in (None, low_precision_count)
    if mismatch or has_other_dtype or any(name in changes for name in _FIXED_OPTIONS):
        cause = "; ".join(changes.values()) or "the model, its dtype or optim_target_modules differs"
        raise ValueError(
            f"The checkpoint's optimizer state{f' of {mismatch.spec.name}' if mismatch else ''} does not fit this "
            f"run: {cause}. Resume with the checkpoint's settings. {RESTART_ADVICE}"
        )


def warn_of_changes(saved: CheckpointMetadata, current: CheckpointMetadata) -> None:
    options = describe_changes(saved.options, current.options)
    settings = describe_changes(saved.settings, current.settings)
    if options and is_main_process():
        logger.warning("SpecPrec resumes with the new options: %s.", "; ".join(options.values()))
    if settings and is_main_process():
        logger.warning(
            "Resuming restores the checkpoint's learning rate and AdamW settings, as with any optimizer, so these "
            "changes have no effect: %s.",
            "; ".join(settings.values()),
        )


def describe_changes(old: dict[str, Any], new: dict[str, Any]) -> dict[str, str]:
    new = json.loads(json.dumps(new))
    return {name: f"{name} was {old[name]!r} and is now {new[name]!r}" for name in old if old[name] != new.get(name)}


def _is_compatible(handle: ParamHandle, state: ParamState, config: SpecPrecConfig) -> bool:
    if schema.is_adamw_state(state) and ("compensation" not in state or handle.spec.matrix_specs):
        # AdamW keeps no compensation, and its moments initialize a hidden matrix's state.
        return state["exp_avg"].shape == handle.tensor.shape
    expected = schema.create_meta_state(handle.tensor.dtype, handle.spec, config)
    if handle.tensor is handle.param:
        return _get_shapes(state) == _get_shapes(expected)
    # Under ZeRO each rank saves what it holds: its fragments, and the state of the matrices that it owns.
    if not handle.spec.matrix_specs:
        return state.keys() == expected.keys()
    templates = ((expected.get(schema.remove_owner_suffix(key)), shape) for key, shape in _get_shapes(state).items())
    return all(template is not None and shape[1:] == template.shape[1:] for template, shape in templates)


def _get_shapes(state: ParamState) -> dict[str, tuple[int, ...]]:
    # A user may have replaced `step` with a Python number.
    return {key: tuple(getattr(value, "shape", ())) for key, value in state.items()}
