"""The update of AdamW or SGD, with Oja before or after it, and Fisher or Hessian blocks before it."""

import math

import torch
from torch import Tensor

from ...config import SpecPrecConfig
from ...ops import oja
from ...ops.batched import assign_where, expand_constant
from ...ops.dtypes import TINY
from ...ops.grad_norm import normalize_gradients
from ...ops.matrix_views import MatrixViews
from ...ops.weight_update import Update
from ...param_spec import MatrixSpec
from .. import curvature
from ..protocol import Bucket, Launch, UpdateRule
from ..schedule import StepPhase
from ..state import State, create_scalars, get_gate_state
from . import coordinate_blocks, oja_filter


class PreconditionedBaseUpdate(UpdateRule):
    def step(self, phase: StepPhase, launch: Launch) -> None:
        self.update_grad_scale_()
        for bucket in self.buckets:
            self._update_bucket_(bucket, phase)

    def _update_bucket_(self, bucket: Bucket, phase: StepPhase) -> None:
        spec, state, config, mask = bucket.spec, bucket.state, self.config, bucket.grad.has_nonzero_grad
        scale = bucket.grad.scale * math.sqrt(spec.rows * spec.columns)
        gradients = normalize_gradients(bucket.gradients, scale, state["momentum_buffer"])
        has_history = (gradients != 0) | (state["momentum_buffer"] != 0)
        if spec.oja and config.oja_stage == "gradient":
            oja_filter.update_gate_(state, gradients, mask, config)
            oja_filter.apply_filter_(state, gradients, mask, config)
        if spec.jacobi:
            gradients = coordinate_blocks.precondition_(state, gradients, bucket.grad, phase, config)
        gradients.div_(scale.where(mask, 1.0)).mul_(has_history)
        direction, divisor = (_step_sgd_ if config.base_optimizer == "sgd" else _step_adam_)(bucket, gradients)
        if spec.oja and config.oja_stage == "update":
            oja_filter.update_gate_(state, gradients / divisor, mask, config)
            oja_filter.apply_filter_(state, direction, mask, config)
        lr = bucket.hyperparameters.lr * bucket.grad.is_active
        bucket.apply_update_(Update(oja.Direction(direction), lr, has_history.to(direction.dtype)))

    @classmethod
    def create_state(cls, spec: MatrixSpec, config: SpecPrecConfig, device: torch.device) -> State:
        count = spec.matrix_count
        buffer = torch.zeros(count, spec.rows, spec.columns, dtype=torch.float32, device=device)
        state = {"momentum_buffer": buffer} | create_scalars(count, device, "grad_sq_norm_ema", "grad_count")
        if config.base_optimizer == "adamw":
            state["second_moment"] = expand_constant(0, buffer.shape, device, torch.float32)
            state |= create_scalars(count, device, "update_count")
        if spec.jacobi:
            state |= coordinate_blocks.create_state(count, spec.rows * spec.columns, config, device)
        return state | (oja_filter.create_state(buffer, config) if spec.oja else {})

    def update_hessian_(self, state: State, probes: MatrixViews, products: MatrixViews, phase: StepPhase) -> None:
        if "hessian_variance" in state:
            like = state["momentum_buffer"]
            coordinate_blocks.update_hessian_(state, probes.gather(like), products.gather(like), phase)

    def init_from_adamw_(self, state: State, exp_avg: MatrixViews, exp_avg_sq: MatrixViews, steps: Tensor) -> None:
        # Behind curvature blocks, the moments are not those of the gradient.
        if "second_moment" in state and "block_factor" not in state:
            like = state["momentum_buffer"]
            values = exp_avg.gather(like), exp_avg_sq.gather(like), steps
            for key, value in zip(("momentum_buffer", "second_moment", "update_count"), values, strict=True):
                assign_where(steps > 0, state[key], value)

    def compute_metrics(self, state: State) -> dict[str, Tensor]:
        metrics = {}
        if "block_factor" in state:
            metrics = curvature.compute_metrics(curvature.Blocks.from_state(state, "block"), self.config.damping)
        if "oja_gate" not in state:
            return metrics
        width = state["oja_gate"].new_full((), state["oja_eigenvector"].shape[-1])
        return oja.compute_metrics(get_gate_state(state), width, self.config.oja_delta) | metrics


def _step_adam_(bucket: Bucket, gradients: Tensor) -> tuple[Tensor, Tensor | float]:
    """The direction, and what it divides a gradient by."""
    state, inputs, is_active = bucket.state, bucket.hyperparameters, bucket.grad.is_active
    steps = state["update_count"].add_(is_active).clamp(min=1)
    state["momentum_buffer"].lerp_(gradients, is_active * inputs.one_minus_beta1)
    state["second_moment"].lerp_(gradients.square().nan_to_num_(), is_active * inputs.one_minus_beta2)
    correction1, correction2 = (-(steps * log_beta).expm1() for log_beta in (inputs.log_beta1, inputs.log_beta2))
    divisor = state["second_moment"].sqrt().div_(correction2.sqrt()).add_(inputs.eps.clamp(min=TINY))
    return (state["momentum_buffer"] / divisor).div_(correction1), divisor


def _step_sgd_(bucket: Bucket, gradients: Tensor) -> tuple[Tensor, Tensor | float]:
    decay = 1 - bucket.grad.is_active * bucket.hyperparameters.one_minus_beta1
    return bucket.state["momentum_buffer"].mul_(decay).add_(gradients).clone(), 1.0
