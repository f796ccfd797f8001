"""The length of each row's update.

Whitening gives a direction that keeps reducing the loss only an equal share of the update. So while gradients agree
with the momentum, the plain momentum is added to the update: the gain. It also lengthens the update at once, which
the controller takes several steps to do.
"""

import math

import torch
from torch import Tensor

from ..param_spec import MatrixSpec
from .batched import assign_where, is_known_to_equal
from .dtypes import TINY, TINY_NORM
from .grad_norm import GradScale
from .hyperparameters import Hyperparameters
from .momentum import MomentumOutput
from .oja import Direction
from .weight_update import Update

GAIN_SCALE = 2.0
"""At full gain, this many further whitened updates and this many of the plain momentum are added."""
COSINE_DECAY = 0.9
# The gain falls to 0 at this peak learning rate, since a plain update of that length can ruin a pretrained model.
_GAIN_CUTOFF_LR = 5e-4
# An adapter's update reaches the model only through its other factor, which is small.
_ADAPTER_GAIN_CUTOFF_LR = 5e-3


def get_gain_cutoff_lr(spec: MatrixSpec) -> float:
    return _ADAPTER_GAIN_CUTOFF_LR if spec.adapter_factor_count > 1 else _GAIN_CUTOFF_LR


def get_min_relative_row_norm(spec: MatrixSpec) -> float:
    """A row with less than this multiple of the mean row norm gets a proportionally shorter update."""
    # A token's row is large on the few steps in which it occurs. Equalizing it would bias the token's probability.
    return 8.0 if spec.vocabulary else 0.25


def get_row_norm(spec: MatrixSpec, update_rms: float) -> float:
    """Of the longest rows, in learning rates. The whole update's RMS is then at most `update_rms`."""
    return update_rms * math.sqrt(spec.columns * max(1.0, get_min_relative_row_norm(spec)))


def get_noise_norm(beta: float) -> float:
    """The norm of the momentum of pure noise. The update fades in proportion below it."""
    return math.sqrt((1 - beta) / (1 + beta))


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
    """Give every row of `direction` the same norm, and update `cosine_sum`, a leaky sum of cos(G, M), for the gain."""
    cosine = momentum.dot / (grad.norm * momentum.previous_sq_norm.sqrt()).clamp_(min=TINY)
    assign_where(grad.has_nonzero_grad, cosine_sum, cosine.add_(cosine_sum, alpha=COSINE_DECAY).clamp_(-1, 1))

    sq_norm = (beta**2 * momentum.previous_sq_norm).add_(momentum.dot, alpha=2 * beta * (1 - beta))
    momentum_norm = sq_norm.addcmul_(grad.norm, grad.norm, value=(1 - beta) ** 2).clamp_(min=0).sqrt_()
    noise_norm, lr, momentum_scale = get_noise_norm(beta), hyperparameters.lr, None
    if not is_known_to_equal(hyperparameters.max_gain, 0):
        gain = cosine_sum.relu().mul_(hyperparameters.max_gain).mul_(GAIN_SCALE).mul_(grad.is_active)
        lr = lr.maximum(lr.minimum(hyperparameters.start_lr).mul_(1 + gain))
        momentum_scale = gain.mul_(hyperparameters.group_lr).mul_(hyperparameters.momentum_correction)
        momentum_scale.mul_((spec.rows * spec.columns) ** 0.5)
    # An upper bound on the norm of the Nesterov momentum.
    length = grad.norm.lerp(momentum_norm, beta).clamp_(max=noise_norm)
    length.mul_(lr).mul_(grad.is_active).mul_(get_row_norm(spec, update_rms) / noise_norm)
    min_norm = torch.add(TINY_NORM, direction.row_norms.mean(1, keepdim=True), alpha=get_min_relative_row_norm(spec))
    return Update(direction, length / direction.row_norms.maximum(min_norm), momentum.buffer, momentum_scale)
