"""A sample of each matrix's recent updates, and whether the new gradient still points along them."""

from typing import NamedTuple

import torch
from torch import Tensor

from .batched import assign_where, frobenius_norm
from .dtypes import TINY
from .momentum import MomentumOutput
from .weight_update import Update

TRACE_DECAY = 0.98
_SAMPLE_STRIDE = 32


class TraceOutput(NamedTuple):
    """Partial sums along the second dimension, with one index of the first per matrix."""

    alignment: Tensor
    """⟨G, D⟩ over the sample, for the normalized gradient G and the trace D before this update."""
    update_sq_norm: Tensor
    """Of the sample of this update."""

    def select(self, indices: slice) -> "TraceOutput":
        return TraceOutput(*(field[indices] for field in self))


def get_sample_strides(rows: int, columns: int) -> tuple[int, int]:
    """Whole rows are the cheapest to read, but an adapter's wide factor has too few of them."""
    return (_SAMPLE_STRIDE, 1) if rows >= min(columns, 4 * _SAMPLE_STRIDE) else (1, _SAMPLE_STRIDE)


def get_sample(matrices: Tensor) -> Tensor:
    row_stride, column_stride = get_sample_strides(*matrices.shape[1:])
    return matrices[:, ::row_stride, ::column_stride]


def create_trace(shape: torch.Size, device: torch.device) -> Tensor:
    """For a batch of matrices of this shape."""
    return torch.zeros(get_sample(torch.empty(shape, device="meta")).shape, dtype=torch.bfloat16, device=device)


def update_trace_(
    trace: Tensor, update: Update, momentum: MomentumOutput, beta: float, lr: Tensor, mask: Tensor, out: TraceOutput
) -> None:
    """D ← TRACE_DECAY·D + U for the matrices in `mask`, where U is the whitened part of the update over `lr`."""
    buffer, previous = get_sample(momentum.buffer).float(), trace.float()
    # The Nesterov momentum is β·M + (1 - β)·G, which saves reading the gradient again.
    gradient = torch.sub(get_sample(momentum.nesterov).float(), buffer, alpha=beta)
    row_stride = get_sample_strides(*momentum.buffer.shape[1:])[0]
    whitened = get_sample(update.direction.matrices) * update.row_scale[:, ::row_stride].float()
    whitened.mul_(buffer != 0)
    whole = whitened if update.momentum_scale is None else whitened.addcmul(buffer, update.momentum_scale)
    out.alignment[:, 0] = gradient.mul_(previous).sum((1, 2)).mul_(mask.view(-1)).div_(1 - beta)
    out.update_sq_norm[:, 0] = frobenius_norm(whole).view(-1).square_()
    assign_where(mask, trace, whitened.div_(lr.clamp(min=TINY)).add_(previous, alpha=TRACE_DECAY))
