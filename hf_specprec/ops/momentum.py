"""Nesterov momentum of normalized gradients."""

from typing import NamedTuple

import torch
from torch import Tensor

from . import quantization
from .batched import frobenius_norm, multiply_as
from .dtypes import get_workspace_dtype
from .grad_norm import GradScale, normalize_gradients
from .matrix_views import MatrixViews

MIN_MOMENTUM = 1e-15
"""A smaller element is flushed to zero, which stops its weight and avoids slow denormal arithmetic."""


class MomentumOutput(NamedTuple):
    nesterov: Tensor
    """β·M + (1 - β)·G, with the new M."""
    buffer: Tensor
    """The new M."""
    dot: Tensor
    """⟨G, M⟩ with the previous M. A kernel leaves partial sums along the second dimension."""
    previous_sq_norm: Tensor
    """‖M‖² of the previous M, likewise."""


def update_momentum_(buffer: Tensor, gradients: MatrixViews, grad: GradScale, beta: float) -> MomentumOutput:
    """M ← β·M + (1 - β)·G for the active matrices, where G is the normalized gradient."""
    return _update_buffer_(buffer, normalize_gradients(gradients, grad.scale, buffer), grad, beta)


def update_quantized_momentum_(
    codes: Tensor, absmax: Tensor, gradients: MatrixViews, grad: GradScale, beta: float
) -> MomentumOutput:
    """The same for an 8-bit M. The output has the new M before it is quantized."""
    buffer, dtype = quantization.dequantize(codes, absmax), get_workspace_dtype(codes.device)
    normalized = normalize_gradients(gradients, grad.scale, buffer)
    is_decaying = normalized == 0
    output = _update_buffer_(buffer, normalized, grad, beta)
    quantization.quantize_(codes, absmax, buffer, grad.is_active, is_decaying)
    return output._replace(nesterov=output.nesterov.to(dtype), buffer=buffer.to(dtype))


def _update_buffer_(buffer: Tensor, normalized: Tensor, grad: GradScale, beta: float) -> MomentumOutput:
    momentum = buffer.to(normalized.dtype)
    dot, sq_norm = (normalized * momentum).sum((1, 2), keepdim=True), frobenius_norm(momentum).float().square_()
    momentum.lerp_(normalized, multiply_as(momentum, grad.is_active.float(), 1 - beta))
    torch.hardshrink(momentum, MIN_MOMENTUM, out=momentum)
    buffer.copy_(momentum)
    return MomentumOutput(normalized.lerp_(momentum, beta), momentum, dot.float(), sq_norm)
