"""Gradient norms, and the scale that makes a gradient independent of its magnitude."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from .batched import assign_where
from .dtypes import TINY, get_workspace_dtype
from .hyperparameters import Hyperparameters
from .matrix_views import MatrixViews

MAX_SQ_NORM_RATIO = 9.0
"""A gradient's squared norm enters its moving average as at most this many times that average."""


class GradNormStats(NamedTuple):
    sq_norm_ema: Tensor
    grad_count: Tensor


class GradScale(NamedTuple):
    """The result of `update_grad_scale_`, one value per matrix."""

    is_active: Tensor
    """Whether the matrix has a gradient and the step is not skipped."""
    has_nonzero_grad: Tensor
    """Whether it is active and its gradient is not zero."""
    scale: Tensor
    """What the gradient is multiplied by. 0 unless `has_nonzero_grad`."""
    norm: Tensor
    """The norm of the scaled gradient, which is at most 1."""

    @classmethod
    def allocate(cls, count: int, device: torch.device) -> "GradScale":
        dtypes = torch.bool, torch.bool, torch.float32, torch.float32
        return cls(*(torch.zeros(count, 1, 1, dtype=dtype, device=device) for dtype in dtypes))

    def select(self, indices: slice) -> "GradScale":
        return GradScale(*(field[indices] for field in self))


def compute_tensor_sq_norms(tensors: Sequence[Tensor], upcast_bf16: bool = False) -> Tensor:
    """The squared norm of each tensor, in fp32. A CPU upcasts by copying, which a check for NaN does not need."""
    dtypes = {tensor.dtype for tensor in tensors}
    # An fp16 norm overflows long before its elements do, and a bf16 norm has only 8 significant bits.
    needs_upcast = torch.float16 in dtypes or (upcast_bf16 and torch.bfloat16 in dtypes)
    dtype = reduce(torch.promote_types, dtypes, torch.float32) if needs_upcast else None
    return torch.stack(torch._foreach_norm(list(tensors), 2, dtype)).float().square_()


def compute_sq_norms_(gradients: MatrixViews, like: Tensor, partial_sums: Tensor) -> None:
    """Write ‖G‖² of each matrix as a row of `partial_sums`. This backend needs only the first column."""
    matrices: list[Tensor] = []
    for view, spec in zip(gradients.get_views(), gradients.specs, strict=True):
        if view is None:
            matrices += [partial_sums.new_zeros(1)] * spec.matrix_count
        else:
            matrices += view.unbind() if spec.matrix_count > 1 else [view]
    partial_sums[:, 0] = compute_tensor_sq_norms(matrices, upcast_bf16=True)


def update_grad_scale_(
    stats: GradNormStats,
    partial_sums: Tensor,
    hyperparameters: Hyperparameters,
    grads_are_finite: Tensor,
    out: GradScale,
) -> None:
    """Scale each gradient by 1 / max(‖G‖, its moving average), so an outlier counts once and an easy batch less."""
    torch.logical_and(hyperparameters.has_grad, grads_are_finite, out=out.is_active)
    sq_norm = partial_sums.sum(1).view(-1, 1, 1).where(out.is_active, 0.0)
    torch.gt(sq_norm, TINY, out=out.has_nonzero_grad)
    count = stats.grad_count.add_(out.has_nonzero_grad)
    previous = stats.sq_norm_ema.where(stats.sq_norm_ema > 0, sq_norm)
    rate = count.reciprocal().maximum(hyperparameters.one_minus_beta2)
    averaged = previous.lerp(sq_norm.minimum(MAX_SQ_NORM_RATIO * previous), rate)
    # The average starts from the smaller of the first two gradients, since either may be an outlier.
    assign_where(out.has_nonzero_grad, stats.sq_norm_ema, averaged.where(count > 2, sq_norm.minimum(previous)))
    torch.mul(sq_norm.maximum(stats.sq_norm_ema).clamp_(min=TINY).rsqrt_(), out.has_nonzero_grad, out=out.scale)
    torch.mul(sq_norm.sqrt_(), out.scale, out=out.norm)


def normalize_gradients(gradients: MatrixViews, scale: Tensor, like: Tensor) -> Tensor:
    """The scaled gradients as one batch with the layout of `like`. A scale of 0 gives zeros, even for NaN."""
    batch = gradients.gather(like, torch.promote_types(like.dtype, get_workspace_dtype(like.device)))
    return batch.mul_(scale.to(batch.dtype)).nan_to_num_(0.0)
