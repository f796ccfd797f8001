"""Convert a state dict of format 1, which kept its tensors in the first group's header, to format 2."""

import json
import re
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from ..config import SpecPrecConfig
from ..ops import oja
from ..param_spec import MatrixSpec, ParamSpec
from .metadata import HEADER_KEY
from .validation import GROUP_MISMATCH

_DEFAULT_HEAD_LR_SCALE = 4
_LR_SCALE_OPTIONS = {
    "embedding": "embedding_lr_scale",
    "head": "head_lr_scale",
    "tied embedding": "head_lr_scale",
    "norm": "norm_lr_scale",
}
_RENAMED_KEYS = {
    r"(out|in)_root": r"\1puts/root",
    r"(out|in)_(\w+)": r"\1puts/blocks/\2",
    r"hessian_variance": "estimate/variance",
    r"(?:fisher|hessian)_(\w+)": r"estimate/blocks/\1",
    r"oja_(?:rows|flat)_(\w+)": r"spike/\1",
    r"variance": "adam/variance",
    r"adam_steps": "adam/steps",
}


def convert_to_format_2(state_dict: dict[str, Any], specs_by_group: list[list[ParamSpec]]) -> dict[str, Any]:
    """Format 1 left frozen parameters out, so parameters are matched by name."""
    header, saved_groups = state_dict["param_groups"][0][HEADER_KEY], state_dict["param_groups"]
    old = json.loads(header["description"])
    if old["steps"] and not header.get("tensors"):
        raise ValueError(
            "This checkpoint has SpecPrec format version 1, which torch's distributed loader cannot migrate. Load it "
            "with hf_specprec.load_optimizer(optimizer, path), or resume it with Trainer."
        )
    specs = [spec for group in specs_by_group for spec in group]
    names = old["names"] if len(old["names"]) == len(specs) else [spec.name for spec in specs]
    index_by_name = {name: index for index, name in enumerate(names)}
    if len(specs_by_group) != len(saved_groups) or not index_by_name.keys() >= set(old["names"]):
        raise ValueError(GROUP_MISMATCH)
    indices = [index_by_name[name] for name in old["names"]]
    options = {name: value for name, value in old["options"].items() if name != "adapter_update_rms"}
    options["oja_layout"] = options["oja_layout"].replace("both", "rows")

    tensors = dict(header.get("tensors", {}))
    skipped_counts = tensors.pop("skipped", torch.zeros(2, dtype=torch.int64)).tolist()
    tensors_by_position: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        tensors_by_position[int(key.partition(".")[0])][key.partition(".")[2]] = tensor
    group_indices = [index for index, group in enumerate(saved_groups) for _ in group["params"]]
    remaining: dict[Any, dict[str, Tensor]] = {}
    states = {
        index: _convert_state(tensors_by_position[position], specs[index], group_indices[position], remaining, options)
        for position, index in enumerate(indices if tensors else [])
    }
    lr_scales = {
        index: options[_LR_SCALE_OPTIONS[specs[index].role]] if is_untrained else 1.0
        for index, is_untrained in zip(indices, old["untrained"], strict=False)
        if specs[index].role in _LR_SCALE_OPTIONS
    }
    if options["head_lr_scale"] == _DEFAULT_HEAD_LR_SCALE:
        # The default has changed since, which must not read as the user changing the option.
        options["head_lr_scale"] = SpecPrecConfig().head_lr_scale
    fields = {"steps": old["steps"], "options": options, "settings": old["settings"], "scales": lr_scales}
    fields |= {"skipped": skipped_counts, "narrow": sum("remainder" in state for state in states.values())}
    header, counter = {"format_version": 2, "description": json.dumps(fields)}, iter(range(len(specs)))
    groups = [
        group | {HEADER_KEY: header, "params": [next(counter) for _ in group_specs]}
        for group, group_specs in zip(saved_groups, specs_by_group, strict=True)
    ]
    return {"state": states, "param_groups": groups}


def _convert_state(
    tensors: dict[str, Tensor],
    spec: ParamSpec,
    group_index: int,
    remaining: dict[Any, dict[str, Tensor]],
    options: dict,
) -> dict[str, Any]:
    """Under FSDP2 the first parameter of each bucket held the state of all. `remaining` has what is left of that."""
    state: dict[str, Any] = {name: tensor for name, tensor in tensors.items() if "." not in name}
    if "step" in state or "momentum_buffer" in state:
        # That includes a patch projection, whose moments now initialize a hidden matrix.
        return {"step": torch.zeros(())} | state
    state |= {"born": 0, "matrices": {}}
    for index, each in enumerate(spec.matrix_specs):
        has_oja = each.oja or options["oja_targets"] == "all"
        bucket_key = group_index, each.rows, each.columns, each.adapter_factor_count > 1, has_oja, each.jacobi
        own = {name.partition(".")[2]: tensor for name, tensor in tensors.items() if name.startswith(f"{index}.")}
        bucket = own or remaining.get(bucket_key, {})
        remaining[bucket_key] = {name: tensor[each.matrix_count :] for name, tensor in bucket.items()}
        selected = {name: tensor[: each.matrix_count] for name, tensor in bucket.items()}
        state["matrices"][str(index)] = _convert_matrix_state(selected, each, options) if selected else {}
    return state


def _convert_matrix_state(old: dict[str, Tensor], spec: MatrixSpec, options: dict[str, Any]) -> dict[str, Tensor]:
    """Oja's second side is dropped, and the gain starts at zero."""
    numel, grad_count = spec.rows * spec.columns, old["gradients_seen"]
    sq_norm_ema = (2 * old["log_usual_size"]).exp().mul(numel)
    new = {"usual/energy": sq_norm_ema, "usual/gradients": grad_count, "average": old["momentum"]}
    if "out_root" in old:
        new |= {"average": old["momentum"] / numel**0.5, "agreement": torch.zeros_like(grad_count)}
        new = {f"momentum/{name}": tensor for name, tensor in new.items()}
    for name, tensor in old.items():
        if pattern := next((pattern for pattern in _RENAMED_KEYS if re.fullmatch(pattern, name)), None):
            new[re.sub(pattern, _RENAMED_KEYS[pattern], name)] = tensor
    if "spike/ratio" in new:
        names = "window", "ratio", "measurements", "samples", "opening"
        gate_state = oja.GateState(*(new.get(f"spike/{name}", grad_count) for name in names))
        width = torch.full_like(grad_count, new["spike/direction"].shape[-1])
        new["spike/opening"] = oja.compute_gate(gate_state, width, options["oja_delta"], options["oja_tau"])
    return new
