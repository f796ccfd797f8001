"""The momentum of a bucket: `momentum_buffer`, which with `momentum_absmax` holds 8-bit codes."""

import torch
from torch import Tensor

from ..config import SpecPrecConfig
from ..kernels.backend import Backend
from ..ops import quantization
from ..ops.batched import assign_where
from ..ops.dtypes import TINY
from ..ops.matrix_views import MatrixViews
from ..ops.momentum import MomentumOutput
from ..param_spec import MatrixSpec
from .protocol import Bucket
from .state import State


def create_momentum_state(
    spec: MatrixSpec, rows: int, columns: int, config: SpecPrecConfig, device: torch.device
) -> State:
    """It is padded to `rows` and `columns`, and laid out as the weight is, so that no operator transposes."""
    count, state = spec.matrix_count, {}
    dtype = torch.bfloat16 if config.momentum <= 0.9 else torch.float32
    if config.momentum_bits == 8:
        dtype, block_count = torch.int8, quantization.get_block_count(rows * columns)
        state["momentum_absmax"] = torch.zeros(count, block_count, 1, dtype=torch.float32, device=device)
    buffer = torch.zeros(count, *(columns, rows) if spec.transposed else (rows, columns), dtype=dtype, device=device)
    return {"momentum_buffer": buffer.mT if spec.transposed else buffer} | state


def update_momentum_(bucket: Bucket, beta: float, backend: Backend) -> MomentumOutput:
    buffer, absmax = bucket.state["momentum_buffer"], bucket.state.get("momentum_absmax")
    if absmax is None:
        return backend.update_momentum_(buffer, bucket.gradients, bucket.grad, beta)
    return backend.update_quantized_momentum_(buffer, absmax, bucket.gradients, bucket.grad, beta)


def read_momentum(state: State, spec: MatrixSpec) -> Tensor:
    """In fp32, without its padding. `state` may come from a checkpoint."""
    buffer = state["momentum_buffer"]
    if "momentum_absmax" in state:
        # The blocks follow the weight's layout, which a checkpoint need not keep.
        codes = buffer.mT.contiguous().mT if spec.transposed else buffer.contiguous()
        buffer = quantization.dequantize(codes, state["momentum_absmax"])
    return buffer[:, : spec.rows, : spec.columns].float()


def init_from_adamw_(state: State, exp_avg: MatrixViews, sq_norm: Tensor, steps: Tensor) -> Tensor:
    """Start the momentum and the gradient's scale from AdamW's. Returns the mask of the matrices that have those."""
    buffer, is_known = state["momentum_buffer"], sq_norm > TINY
    assign_where(is_known, state["grad_sq_norm_ema"], sq_norm)
    assign_where(is_known, state["grad_count"], steps)
    momentum = exp_avg.gather(buffer, torch.float32).mul_(sq_norm.rsqrt())
    if "momentum_absmax" in state:
        quantization.quantize_(buffer, state["momentum_absmax"], momentum, is_known)
    else:
        assign_where(is_known, buffer, momentum)
    return is_known
