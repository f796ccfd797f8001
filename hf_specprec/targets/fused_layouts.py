"""Split a hidden weight into (out, in) matrices: fused projections, stacked experts and Conv1D."""

import re
from dataclasses import replace

from torch import nn
from transformers.pytorch_utils import Conv1D

from ..param_spec import MatrixSpec
from .parameter_info import ParameterInfo

_INTERLEAVED_BY_HEAD = ("query_key_value", "c_attn")
# These adapters are stored as (in, out).
_TRANSPOSED_ADAPTER_KEYS = ("hra_u", "miss_block")


def split_into_matrices(info: ParameterInfo, role: str) -> list[tuple[str, MatrixSpec]]:
    """Return the weight's matrix specs, each with its role: `qk`, `attention`, `mlp` or `conv`."""
    shape = info.shape
    stacked = role != "conv" and len(shape) == 3
    transposed = (
        isinstance(info.module, Conv1D)
        or (stacked and getattr(info.module, "is_transposed", False))
        or info.adapter_key in _TRANSPOSED_ADAPTER_KEYS
    )
    rows = shape[-1] if transposed else shape[int(stacked)]
    matrix_count = shape[0] if stacked else 1
    columns = shape.numel() // (matrix_count * rows)
    full_spec = MatrixSpec(
        matrix_count,
        rows,
        columns,
        stacked=stacked,
        transposed=transposed,
        adapter_factor_count=info.adapter_factor_count,
    )
    # Only an adapter's output factor has the same rows as the fused projection.
    is_splittable = not info.is_adapter or bool(re.search(r"\.(lora_B|hada_w\d_a)\b", info.name))

    if role == "qkv":
        layout = _get_qkv_layout(info, full_spec) if is_splittable else None
        if layout is None:
            return [("qk", full_spec)]
        groups, sections = layout
    elif role == "mlp" and "gate_up" in info.layer_name and is_splittable and rows % 2 == 0:
        interleaved = not getattr(info.module, "is_concatenated", True)
        groups, sections = (rows // 2, [("mlp", 1)] * 2) if interleaved else (1, [("mlp", rows // 2)] * 2)
    else:
        return [(role, full_spec)]

    specs, row_offset = [], 0
    for section_role, row_count in sections:
        specs.append((section_role, replace(full_spec, rows=groups * row_count, groups=groups, row_offset=row_offset)))
        row_offset += row_count
    return specs


def _get_qkv_layout(info: ParameterInfo, full_spec: MatrixSpec) -> tuple[int, list[tuple[str, int]]] | None:
    """Return the q, k, v pattern's repeat count and (role, row count) sections, or None if the sizes do not match."""
    attention = info.attention_module
    class_name = type(attention).__name__
    if getattr(attention, "is_cross_attention", False) and info.layer_name == "c_attn":
        return 1, [("qk", full_spec.rows // 2), ("attention", full_spec.rows // 2)]

    head_count = _get_int_attribute(attention, "num_heads", "num_attention_heads", "n_heads", "n_head") or 1
    kv_head_count = _get_int_attribute(attention, "num_kv_heads", "num_key_value_heads", "kv_heads") or head_count
    head_size, remainder = divmod(full_spec.rows, head_count + 2 * kv_head_count)
    if remainder:
        return None
    if "CodeGen" in class_name:
        row_count = full_spec.rows // 12
        return 4, [("qk", row_count), ("attention", row_count), ("qk", row_count)]
    # GPT-2's c_attn concatenates q, k and v; GPTBigCode's interleaves them by head.
    is_interleaved = info.layer_name in _INTERLEAVED_BY_HEAD and (
        info.layer_name != "c_attn" or "BigCode" in class_name
    )
    groups = kv_head_count if is_interleaved else 1
    query_rows, key_rows = head_count // groups * head_size, kv_head_count // groups * head_size
    return groups, [("qk", query_rows), ("qk", key_rows), ("attention", key_rows)]


def _get_int_attribute(attention: nn.Module | None, *names: str) -> int | None:
    for source in (attention, getattr(attention, "config", None)):
        for name in names:
            if isinstance(value := getattr(source, name, None), int):
                return value
    return None
