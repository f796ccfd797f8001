"""A parameter's state, which is also how it is saved: one flat dict of tensors.

Every parameter has `step`, and a 16-bit one has `compensation`. One with hidden matrices has the tensors of
`algorithms/state.py`, and any other has AdamW's moments. Sharded or not, a saved tensor has one shape and one key, so a
checkpoint loads into any placement.
"""

from functools import lru_cache

import torch
from torch import Tensor

from ..algorithms import get_rule_class
from ..config import SpecPrecConfig
from ..ops.dtypes import get_accumulation_dtype, is_low_precision
from ..ops.weight_update import create_compensation
from ..param_spec import MatrixSpec, ParamSpec

ParamState = dict[str, Tensor]

ADAMW_MOMENT_KEYS = ("exp_avg", "exp_avg_sq")


def get_moment_keys(config: SpecPrecConfig) -> tuple[str, ...]:
    """The moments of a parameter without hidden matrices."""
    return ("momentum_buffer",) if config.base_optimizer == "sgd" else ADAMW_MOMENT_KEYS


def get_moment_dtypes(dtype: torch.dtype, spec: ParamSpec, config: SpecPrecConfig) -> dict[str, torch.dtype]:
    """For a parameter of `dtype`. In bf16 a second moment could not decay by 0.999."""
    dtypes = dict.fromkeys(() if spec.matrix_specs else get_moment_keys(config), get_accumulation_dtype(dtype))
    if "exp_avg" in dtypes and spec.is_compact and is_low_precision(dtype):
        # With the compensation, that makes 8 bytes for each weight of a matrix.
        dtypes["exp_avg"] = torch.bfloat16
    return dtypes


def get_spec_suffix(spec_index: int) -> str:
    """What the keys of a fused parameter's later matrices end in: a fused q/k/v has `_1` for k and `_2` for v."""
    return f"_{spec_index}" if spec_index else ""


def remove_owner_suffix(key: str) -> str:
    return key.partition("@")[0]


def is_adamw_state(state: ParamState) -> bool:
    return state.keys() >= {"step", *ADAMW_MOMENT_KEYS}


def update_compensation_(state: ParamState, tensor: Tensor, config: SpecPrecConfig) -> None:
    """Add or remove the compensation, since a parameter's dtype can change between steps."""
    if not is_low_precision(tensor.dtype):
        state.pop("compensation", None)
    elif "compensation" not in state:
        state["compensation"] = create_compensation(tensor, config.compensation_bits)


def init_state_(state: ParamState, tensor: Tensor, spec: ParamSpec, config: SpecPrecConfig) -> ParamState:
    """Add what `state` lacks, except for the tensors of hidden matrices, which their rule allocates."""
    if "step" not in state:
        state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
    update_compensation_(state, tensor, config)
    for key, dtype in get_moment_dtypes(tensor.dtype, spec, config).items():
        if key not in state:
            state[key] = torch.zeros_like(tensor, dtype=dtype)
    return state


@lru_cache(maxsize=256)
def create_meta_matrix_state(spec: MatrixSpec, config: SpecPrecConfig) -> ParamState:
    return get_rule_class(spec, config).create_state(spec, config, torch.device("meta"))


def create_matrix_templates(spec: ParamSpec, config: SpecPrecConfig) -> ParamState:
    """The state of a parameter's hidden matrices, as meta tensors."""
    return {
        key + get_spec_suffix(index): tensor
        for index, matrix_spec in enumerate(spec.matrix_specs)
        for key, tensor in create_meta_matrix_state(matrix_spec, config).items()
    }


def create_meta_state(dtype: torch.dtype, spec: ParamSpec, config: SpecPrecConfig) -> ParamState:
    """A parameter's whole state, with shapes and dtypes but no values."""
    state = init_state_({}, torch.empty(spec.shape, dtype=dtype, device="meta"), spec, config)
    return state | create_matrix_templates(spec, config)
