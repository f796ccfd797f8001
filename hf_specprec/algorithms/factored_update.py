"""Adam with a factored second moment, as in Adafactor, for embeddings and heads.

The mean square of element (i, j) is estimated as row i's times column j's, over the whole matrix's. Both moments are of
the normalized gradient, so the momentum and its kernels are those of the hidden matrices.
"""

import torch
from torch import Tensor

from ..config import SpecPrecConfig
from ..ops.batched import assign_where, expand_constant, frobenius_norm, row_norms
from ..ops.dtypes import TINY, TINY_NORM
from ..ops.matrix_views import MatrixViews
from ..ops.oja import Direction
from ..ops.weight_update import Update
from ..param_spec import MatrixSpec
from . import momentum_state
from .protocol import Bucket, Launch, UpdateRule
from .schedule import StepPhase
from .state import State, create_scalars

# Bounds the scale of a column that has had no gradient.
_MIN_COLUMN_SHARE = 1e-12


class FactoredUpdate(UpdateRule):
    supports_kernels = True

    def step(self, phase: StepPhase, launch: Launch) -> None:
        launch(self.update_grad_scale_)
        launch(self._update_weights_)

    def _update_weights_(self) -> None:
        for bucket in self.buckets:
            self._update_bucket_(bucket)

    def _update_bucket_(self, bucket: Bucket) -> None:
        gradient = self.backend.normalize_gradients(
            bucket.gradients, bucket.grad.scale, bucket.state["momentum_buffer"]
        )
        _update_second_moments_(bucket, gradient)
        row_scale, column_scale = _compute_scales(bucket)
        # As AdamW's: the unnormalized gradient's dot product with the previous momentum's direction.
        products = (momentum_state.read_momentum(bucket.state, bucket.spec) * gradient).mul_(column_scale)
        alignment = products.sum(2, keepdim=True).mul_(row_scale).sum(1, keepdim=True)
        torch.div(alignment, bucket.grad.scale.clamp(min=TINY), out=bucket.hyperparameters.alignment)
        del gradient, products

        momentum = momentum_state.update_momentum_(bucket, self.config.momentum, self.backend)
        # The Nesterov form is not used, but its memory is.
        direction = torch.mul(momentum.buffer, column_scale.to(momentum.buffer.dtype), out=momentum.nesterov)
        bucket.apply_update_(Update(Direction(direction), row_scale * self._get_step_size(bucket), momentum.buffer))

    def _get_step_size(self, bucket: Bucket) -> Tensor:
        bias_correction = 1 - self.config.momentum ** bucket.state["grad_count"].clamp(min=1)
        return bucket.hyperparameters.lr * bucket.grad.is_active / bias_correction

    def compute_update_rms(self, bucket: Bucket) -> Tensor:
        row_scale, column_scale = _compute_scales(bucket)
        direction = (momentum_state.read_momentum(bucket.state, bucket.spec) * column_scale).mul_(row_scale)
        return frobenius_norm(direction) * self._get_step_size(bucket) / direction[0].numel() ** 0.5

    @classmethod
    def create_state(cls, spec: MatrixSpec, config: SpecPrecConfig, device: torch.device) -> State:
        count, rows, columns = spec.matrix_count, spec.rows, spec.columns
        return {
            **create_scalars(count, device, "grad_sq_norm_ema", "grad_count"),
            **momentum_state.create_momentum_state(spec, rows, columns, config, device),
            "row_sq_norm_ema": expand_constant(0, (count, rows, 1), device, torch.float32),
            "column_sq_norm_ema": expand_constant(0, (count, 1, columns), device, torch.float32),
        }

    def init_from_adamw_(self, state: State, exp_avg: MatrixViews, exp_avg_sq: MatrixViews, steps: Tensor) -> None:
        mean_square = exp_avg_sq.gather(state["momentum_buffer"], torch.float32)
        sq_norm = mean_square.sum((1, 2), keepdim=True)
        is_known = momentum_state.init_from_adamw_(state, exp_avg, sq_norm, steps)
        assign_where(is_known, state["row_sq_norm_ema"], mean_square.sum(2, keepdim=True) / sq_norm)
        assign_where(is_known, state["column_sq_norm_ema"], mean_square.sum(1, keepdim=True) / sq_norm)

    def compute_metrics(self, state: State) -> dict[str, Tensor]:
        return {}


def _update_second_moments_(bucket: Bucket, gradient: Tensor) -> None:
    state, inputs = bucket.state, bucket.hyperparameters
    # This rate keeps the averages free of bias.
    bias_correction = -(state["grad_count"].clamp(min=1) * inputs.log_beta2).expm1()
    rate = (inputs.one_minus_beta2 / bias_correction).mul_(bucket.grad.has_nonzero_grad)
    state["row_sq_norm_ema"].lerp_(row_norms(gradient).float().square_(), rate)
    state["column_sq_norm_ema"].lerp_(row_norms(gradient.mT).float().square_().mT, rate)


def _compute_scales(bucket: Bucket) -> tuple[Tensor, Tensor]:
    """Of the rows and of the columns. Their product is the reciprocal of the estimated root mean square."""
    state, columns = bucket.state, bucket.state["column_sq_norm_ema"]
    eps = state["grad_sq_norm_ema"].clamp(min=TINY).rsqrt_().mul_(bucket.hyperparameters.eps).clamp_(min=TINY_NORM)
    row_scale = (state["row_sq_norm_ema"] / bucket.spec.columns).sqrt_().add_(eps).reciprocal_()
    return row_scale, (columns / columns.mean(2, keepdim=True).clamp_(min=TINY)).clamp_(min=_MIN_COLUMN_SHARE).rsqrt_()
