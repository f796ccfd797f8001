"""The values that change from step to step, as device tensors."""

from typing import NamedTuple

from torch import Tensor


class Hyperparameters(NamedTuple):
    """One value per matrix, or per AdamW parameter."""

    has_grad: Tensor
    """1 or 0. A matrix without a gradient is masked on the device, so that every step launches the same operators."""
    lr: Tensor
    """With every multiplier. The controller applies its own on the device, within `min_lr` and `max_lr`."""
    min_lr: Tensor
    max_lr: Tensor
    decay_factor: Tensor
    """1 - lr·weight_decay."""
    one_minus_beta1: Tensor
    one_minus_beta2: Tensor
    log_beta1: Tensor
    log_beta2: Tensor
    eps: Tensor
    start_lr: Tensor
    """`lr` before the controller's multiplier."""
    group_lr: Tensor
    """Without any multiplier."""
    max_gain: Tensor
    """The upper bound on the gain at the peak learning rate."""
    momentum_correction: Tensor
    """1 / (1 - momentum^step)."""
    factor_interval: Tensor
    """How many steps one update of the curvature factors stands for."""
    factor_rate: Tensor
    """1 - curvature_decay^factor_interval."""
    long_factor_rate: Tensor
    """The rate of an average whose memory is half of the steps so far."""
    alignment: Tensor
    """An output, which starts at 0: the dot product of the gradient with the recent updates."""

    def select(self, indices: slice) -> "Hyperparameters":
        return Hyperparameters(*(field[indices] for field in self))
