"""Convert a state dict of AdamW, or of an earlier format, to the present format."""

import json
import re
from typing import Any

import torch
from torch import Tensor

from ..distributed.dtensor import to_local
from ..ops.update_trace import create_trace
from ..param_spec import ParamSpec
from . import format_1
from .metadata import FORMAT_VERSION, HEADER_KEY, CheckpointMetadata
from .quantized_adamw import dequantize_state
from .released_lean import STORAGE_OPTIONS
from .schema import ADAMW_MOMENT_KEYS, ParamState, get_spec_suffix, is_adamw_state
from .validation import RESTART_ADVICE

_ADAMW_KEYS = ("step", *ADAMW_MOMENT_KEYS, "max_exp_avg_sq", "compensation")
_BLOCK_KEYS = {"curvature": "factor", "basis": "basis", "diagonal": "eigenvalues", "rotations": "rotation_count"}
_BLOCK_PREFIXES = {"outputs": "left", "inputs": "right", "estimate": "block"}
_FORMAT_2_KEYS: dict[str, str | None] = {
    "momentum/average": "momentum_buffer",
    # The momentum's norm is now computed from the momentum, and the two sides' bias corrections were always equal.
    "momentum/length": None,
    "inputs/blocks/weight": None,
    "momentum/agreement": "cosine_sum",
    "momentum/usual/energy": "grad_sq_norm_ema",
    "momentum/usual/gradients": "grad_count",
    "outputs/blocks/weight": "factor_bias_correction",
    "outputs/root": "left_inverse_sqrt",
    "inputs/root": "right_inverse_sqrt",
    "spike/direction": "oja_eigenvector",
    "spike/window": "oja_ratio_history",
    "spike/ratio": "oja_ratio",
    "spike/measurements": "oja_measurement_count",
    "spike/samples": "oja_sample_count",
    "spike/opening": "oja_gate",
    "average": "momentum_buffer",
    "usual/energy": "grad_sq_norm_ema",
    "usual/gradients": "grad_count",
    "adam/variance": "second_moment",
    "adam/steps": "update_count",
    "estimate/blocks/weight": "factor_bias_correction",
    "estimate/variance": "hessian_variance",
    **{
        f"{old_prefix}/blocks/{old}": f"{prefix}_{new}"
        for old_prefix, prefix in _BLOCK_PREFIXES.items()
        for old, new in _BLOCK_KEYS.items()
    },
}
_FORMAT_2_FIELDS = {
    "steps": "step_count",
    "scales": "lr_scales",
    "skipped": "skipped_step_counts",
    "narrow": "compensation_count",
    "switched": "adamw_switch_step",
}


def split_unassigned_state(state_dict: dict[str, Any]) -> tuple[dict[str, Any], dict[Any, Any]]:
    """Take out the entries of `state` that belong to no parameter. A wrapper may keep some, which torch loads as is."""
    states, param_keys = state_dict["state"], {key for group in state_dict["param_groups"] for key in group["params"]}
    if not (unassigned := {key: states[key] for key in states if key not in param_keys}):
        return state_dict, {}
    return state_dict | {"state": {key: states[key] for key in states if key in param_keys}}, unassigned


def migrate(state_dict: dict[str, Any], specs_by_group: list[list[ParamSpec]]) -> dict[str, Any]:
    header = state_dict["param_groups"][0].get(HEADER_KEY)
    if header is None:
        return _convert_adamw(state_dict)
    if (version := header["format_version"]) > FORMAT_VERSION:
        raise ValueError(
            f"This checkpoint has SpecPrec format version {version}, and the installed hf_specprec reads up to "
            f"version {FORMAT_VERSION}. Upgrade hf_specprec."
        )
    if version == 1:
        state_dict = format_1.convert_to_format_2(state_dict, specs_by_group)
    return _convert_format_2(state_dict) if version <= 2 else state_dict


def drop_unused_oja_state(state: ParamState, spec: ParamSpec) -> ParamState:
    """Formats 1 and 2 were written when every hidden matrix had Oja by default."""
    suffixes = "|".join(get_spec_suffix(index) for index, matrix in enumerate(spec.matrix_specs) if not matrix.oja)
    if all(matrix.oja for matrix in spec.matrix_specs):
        return state
    return {key: tensor for key, tensor in state.items() if not re.fullmatch(rf"oja_\D+({suffixes})(@\d+)?", key)}


def _convert_adamw(state_dict: dict[str, Any]) -> dict[str, Any]:
    """The states keep AdamW's moments, since loading initializes the hidden matrices from them."""
    states = {key: dequantize_state(state) for key, state in state_dict["state"].items() if state}
    groups = state_dict["param_groups"]
    # AdEMAMix has a third beta.
    has_other_settings = any(group.get("maximize") or len(group.get("betas", ())) > 2 for group in groups)
    if has_other_settings or not all(map(is_adamw_state, states.values())):
        raise ValueError(
            "This checkpoint was written by an optimizer other than SpecPrec or AdamW, and SpecPrec cannot continue "
            f"from its state. Resume it with that optimizer. {RESTART_ADVICE}"
        )
    step_count = max((int(state["step"]) for state in states.values()), default=0)
    metadata = CheckpointMetadata(step_count, adamw_switch_step=step_count or None)
    for index, key in enumerate(key for group in groups for key in group["params"]):
        if extra_keys := [name for name in states.get(key, ()) if name not in _ADAMW_KEYS]:
            metadata.extra_state_keys[index] = extra_keys
    return _replace_header(state_dict | {"state": states}, metadata.to_header())


def _convert_format_2(state_dict: dict[str, Any]) -> dict[str, Any]:
    old_fields = json.loads(state_dict["param_groups"][0][HEADER_KEY]["description"])
    fields = {_FORMAT_2_FIELDS.get(name, name): value for name, value in old_fields.items()}
    fields["options"] = STORAGE_OPTIONS | fields["options"]
    states = {key: _flatten_state(state, fields["step_count"]) for key, state in state_dict["state"].items()}
    header = {"format_version": FORMAT_VERSION, "description": json.dumps(fields)}
    return _replace_header(state_dict | {"state": states}, header)


def _flatten_state(old: dict[str, Any], step_count: int) -> ParamState:
    if "grad_count" in old and "matrices" not in old:
        # A loader filled in a template of the present format, and skipped the keys that it did not find.
        raise ValueError(
            "This checkpoint has SpecPrec format version 2, which torch's distributed loader cannot migrate. Load it "
            "with hf_specprec.load_optimizer(optimizer, path), or resume it with Trainer."
        )
    state = {key: value for key, value in old.items() if key not in ("born", "matrices", "remainder")}
    if "remainder" in old:
        state["compensation"] = old["remainder"]
    if "born" in old:
        state["step"] = torch.tensor(step_count - old["born"], dtype=torch.float32, device="cpu")
    for matrix_key, tensors in old.get("matrices", {}).items():
        spec_index, separator, matrix_offset = matrix_key.partition("@")
        suffix = get_spec_suffix(int(spec_index)) + separator + matrix_offset
        state |= {key + suffix: tensor for key, tensor in _convert_matrix_state(tensors).items()}
    return state


def _convert_matrix_state(old: dict[str, Tensor]) -> ParamState:
    state = {key: tensor for name, tensor in old.items() if (key := _FORMAT_2_KEYS.get(name, name))}
    # One value per matrix is never sharded, so `to_local` gives the full tensor.
    if "grad_count" in state:
        state["grad_sq_norm_ema"] = to_local(state["grad_sq_norm_ema"]).where(to_local(state["grad_count"]) > 0, 0.0)
    if "cosine_sum" in state:
        state["update_trace"] = create_trace(state["momentum_buffer"].shape, torch.device("cpu"))
    for side in ("left", "right"):
        if f"{side}_factor" in state and state[f"{side}_factor"].shape[-1] == 1:
            # The basis of a diagonal is 1, and its eigenvalues are in its inverse square root.
            for field in ("basis", "eigenvalues", "rotation_count"):
                del state[f"{side}_{field}"]
    for prefix in _BLOCK_PREFIXES.values():
        if (key := f"{prefix}_rotation_count") in state:
            block_count = state[f"{prefix}_eigenvalues"].shape[1]
            state[key] = (to_local(state[key]).view(-1, 1) / block_count).expand(-1, block_count)
    return state


def _replace_header(state_dict: dict[str, Any], header: dict[str, Any]) -> dict[str, Any]:
    return state_dict | {"param_groups": [group | {HEADER_KEY: header} for group in state_dict["param_groups"]]}
