"""Infer each parameter's role from its module, its location in the model and its name."""

import re
from collections.abc import Collection

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from .heads import find_head_paths
from .parameter_info import CONVOLUTIONS, ParameterInfo, iter_parameter_info

HIDDEN_ROLES = ("qk", "qkv", "attention", "mlp", "conv")

_EMBEDDING_LAYERS = (nn.Embedding, nn.EmbeddingBag)
_MATRIX_NAME = re.compile(r"weight|[wW]\w{0,2}|\w+_proj|\w+_proj_weight|weight_[ih][hr]\w*")
# An adapter's tensors that hold coefficients or a lookup table.
_ADAPTER_TABLE_NAME = re.compile(r"\w+_(lambda|gamma|router|vector_bank)")
_GATE_NAME = re.compile(r"gate|wg|gating|\w*expert_gate")
_QUERY_KEY_NAME = re.compile(
    r"(to_|w_?|linear_)?(q|k|query|key)(_[ab])?(_?(proj|projection|lin|linear|attn|layer|net))?(_weight)?", re.I
)
_FUSED_NAME = re.compile(r"\w*qkv(_proj|_linear)?|query_key_value|c_attn|in_proj(_weight)?|w_pack|att_proj", re.I)


def assign_roles(model: nn.Module, extra_parameters: Collection[Tensor] = ()) -> list[tuple[ParameterInfo, str]]:
    """Return each parameter that is trainable or in `extra_parameters` with its role, in `named_parameters` order."""
    parameter_infos = list(iter_parameter_info(model))
    head_paths = find_head_paths([info for info in parameter_infos if is_matrix(info)])
    has_experts = any("expert" in (name + type(module).__name__).lower() for name, module in model.named_modules())
    roles: dict[nn.Parameter, tuple[ParameterInfo, str]] = {}
    for info in parameter_infos:
        role = _infer_role(info, head_paths, has_experts)
        first_info, first_role = roles.setdefault(info.parameter, (info, role))
        if first_role != role and {first_role, role} & {"embedding", "tied embedding"}:
            roles[info.parameter] = first_info, "tied embedding"
    return [entry for parameter, entry in roles.items() if parameter.requires_grad or parameter in extra_parameters]


def _is_embedding_layer(info: ParameterInfo) -> bool:
    return isinstance(info.adapted_layer or info.module, _EMBEDDING_LAYERS)


def _infer_role(info: ParameterInfo, head_paths: set[str], has_experts: bool) -> str:
    if "bias" in info.local_name:
        return "bias"
    if "Norm" in type(info.module).__name__:
        return "norm"
    if len(info.shape) < 2 or info.is_magnitude:
        return "other"
    if _is_embedding_layer(info) or "lora_embedding" in info.name:
        return "embedding"
    if info.layer_path in head_paths:
        return "head"
    if has_experts and _is_router(info):
        return "router"
    # A layer that multiplies its input is a matrix regardless of its name, as with a patch projection.
    name = info.layer_name if is_matrix(info) else info.layer_path
    has_embedding_name = re.search(r"embed|(^|\.)wte|(^|\.)wpe", name) or "Embed" in type(info.module).__name__
    if has_embedding_name and not info.is_adapter and not isinstance(info.module, (nn.Linear, Conv1D, *CONVOLUTIONS)):
        return "embedding"
    if not is_matrix(info):
        return "other"
    if isinstance(info.module, CONVOLUTIONS) or len(info.shape) > 3:
        return "conv"
    if _QUERY_KEY_NAME.fullmatch(info.layer_name):
        return "qk"
    if info.attention_module is None:
        return "mlp"
    return "qkv" if _FUSED_NAME.fullmatch(info.layer_name) else "attention"


def is_matrix(info: ParameterInfo) -> bool:
    """Whether the parameter multiplies activations, unlike position embeddings or decay coefficients."""
    if (
        len(info.shape) < 2
        or 0 in info.shape
        or _is_embedding_layer(info)
        or "bias" in info.local_name
        or info.is_magnitude
    ):
        return False
    if isinstance(info.module, CONVOLUTIONS):
        # A depthwise convolution consists of independent filters.
        return info.module.groups == 1 or info.shape[1] > 1
    if isinstance(info.module, nn.Linear | Conv1D):
        return True
    if len(info.shape) == 3:
        # MiSS's `bat` variant stacks one matrix for each block of the layer's outputs.
        return info.adapter_key == "miss_block" or "expert" in (info.layer_path + type(info.module).__name__).lower()
    if info.is_low_rank_factor:
        return True
    if info.adapter_key is not None:
        return len(info.shape) == 2 and min(info.shape) > 1 and not _ADAPTER_TABLE_NAME.fullmatch(info.adapter_key)
    return len(info.shape) == 2 and bool(_MATRIX_NAME.fullmatch(info.local_name))


def _is_router(info: ParameterInfo) -> bool:
    for module_name, module in zip(info.module_names[1:], info.modules[1:], strict=True):
        if re.search("Router|TopKGat|MoEGate", f"{module_name} {type(module).__name__}", re.I):
            # A module with more than two layers is not a router, regardless of its name.
            layer_paths = {
                child.layer_path
                for child in iter_parameter_info(module)
                if len(child.shape) > 1 and not child.is_adapter
            }
            if len(layer_paths) <= 2:
                return True
    if info.layer_name.endswith("router"):
        return True
    # `gate` is also a common name for the first layer of a gated MLP.
    has_expert_sibling = any("expert" in name for module in info.modules for name, _ in module.named_children())
    return has_expert_sibling and "experts" not in info.layer_path and bool(_GATE_NAME.fullmatch(info.layer_name))
