"""The gain and every row's scale, in one program per matrix."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..ops import dtypes, step_size
from ..ops.grad_norm import GradScale
from ..ops.hyperparameters import Hyperparameters
from ..ops.momentum import MomentumOutput
from ..ops.oja import Direction
from ..ops.weight_update import Update
from ..param_spec import MatrixSpec
from .tiling import reduce_sum

_TINY_NORM = tl.constexpr(dtypes.TINY_NORM)
_GAIN_SCALE = tl.constexpr(step_size.GAIN_SCALE)
_COSINE_DECAY = tl.constexpr(step_size.COSINE_DECAY)
_CHUNK = tl.constexpr(4096)
# Slices of per-matrix tensors start at any offset, which must not select another compiled kernel.
_SLICED = ["cosine_sums", "is_actives", "has_nonzero_grads", "grad_norms", "lrs", "start_lrs", "group_lrs"]
_SLICED += ["max_gains", "momentum_corrections"]


def scale_update_(
    direction: Direction,
    momentum: MomentumOutput,
    cosine_sum: Tensor,
    grad: GradScale,
    hyperparameters: Hyperparameters,
    spec: MatrixSpec,
    beta: float,
    update_rms: float,
) -> Update:
    row_norms = direction.row_norms.float().contiguous()
    row_scale, momentum_scale = torch.empty_like(row_norms), torch.empty_like(cosine_sum)
    step_size_kernel[(len(row_norms),)](
        row_norms, momentum.dot, momentum.previous_sq_norm, cosine_sum, grad.is_active, grad.has_nonzero_grad,
        grad.norm, hyperparameters.lr, hyperparameters.start_lr, hyperparameters.group_lr, hyperparameters.max_gain,
        hyperparameters.momentum_correction, row_scale, momentum_scale, row_norms.shape[1], momentum.dot.shape[1],
        float(beta), step_size.get_noise_norm(beta), step_size.get_row_norm(spec, update_rms),
        (spec.rows * spec.columns) ** 0.5, step_size.get_min_relative_row_norm(spec), num_warps=16,
    )  # fmt: skip
    return Update(direction, row_scale, momentum.buffer, momentum_scale)


@triton.jit(do_not_specialize=[*_SLICED, "tile_count"])
def step_size_kernel(
    row_norms, dots, sq_norms, cosine_sums, is_actives, has_nonzero_grads, grad_norms, lrs, start_lrs, group_lrs,
    max_gains, momentum_corrections, row_scales, momentum_scales, row_count, tile_count, beta, noise_norm, row_norm,
    sqrt_numel, min_relative_row_norm,
):  # fmt: skip
    matrix = tl.program_id(0).to(tl.int64)
    cosine_sum, grad_norm = tl.load(cosine_sums + matrix), tl.load(grad_norms + matrix)
    dot = reduce_sum(dots + matrix * tile_count, tile_count)
    sq_norm = reduce_sum(sq_norms + matrix * tile_count, tile_count)
    mean_row_norm = reduce_sum(row_norms + matrix * row_count, row_count) / row_count
    # A thread must not read what another has already replaced.
    tl.debug_barrier()
    cosine = dot / tl.maximum(grad_norm, _TINY_NORM) / tl.maximum(tl.sqrt(sq_norm), _TINY_NORM)
    updated_sum = tl.minimum(tl.maximum(cosine_sum * _COSINE_DECAY + cosine, -1.0), 1.0)
    cosine_sum = tl.where(tl.load(has_nonzero_grads + matrix), updated_sum, cosine_sum)
    tl.store(cosine_sums + matrix, cosine_sum)

    new_norm = (1 - beta) * grad_norm
    momentum_norm = tl.sqrt(tl.maximum(beta * beta * sq_norm + 2 * beta * (1 - beta) * dot + new_norm * new_norm, 0.0))
    is_active = tl.load(is_actives + matrix)
    gain = tl.where(is_active, tl.maximum(cosine_sum, 0.0) * tl.load(max_gains + matrix) * _GAIN_SCALE, 0.0)
    lr = tl.where(is_active, tl.load(lrs + matrix), 0.0)
    lr = tl.maximum(lr, tl.minimum(lr, tl.load(start_lrs + matrix)) * (1 + gain))
    length = tl.minimum(beta * momentum_norm + new_norm, noise_norm) / noise_norm * row_norm * lr
    momentum_lr = gain * tl.load(group_lrs + matrix)
    tl.store(momentum_scales + matrix, momentum_lr * tl.load(momentum_corrections + matrix) * sqrt_numel)
    min_norm = mean_row_norm * min_relative_row_norm + _TINY_NORM
    for start in range(0, row_count, _CHUNK):
        rows = start + tl.arange(0, _CHUNK)
        norms = tl.load(row_norms + matrix * row_count + rows, rows < row_count, 0.0)
        tl.store(row_scales + matrix * row_count + rows, length / tl.maximum(norms, min_norm), rows < row_count)
