"""The default update: Nesterov momentum, whitened on both sides, corrected by Oja, and given equal row norms."""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..config import SpecPrecConfig
from ..ops import kronecker, oja, update_trace
from ..ops.batched import assign_where, row_norms
from ..ops.matrix_views import MatrixViews
from ..param_spec import MatrixSpec
from . import curvature, factors, momentum_state
from .protocol import Bucket, Launch, UpdateRule
from .schedule import StepPhase
from .state import (
    State,
    create_oja_state,
    create_scalars,
    get_gate_state,
    merge_into_pool,
)

_SIDES = ("left", "right")
# The elements of the blocks that are rotated together. About six temporaries of this size exist at once.
_BASIS_BATCH_NUMEL = 2**24


class _BlockBatch(NamedTuple):
    blocks: State
    matrix_indices: Tensor


class KroneckerUpdate(UpdateRule):
    supports_kernels = True

    def step(self, phase: StepPhase, launch: Launch) -> None:
        launch(self.update_grad_scale_)
        if phase.update_factors:
            launch(self._update_factors_)
        if phase.update_basis:
            launch(self._update_bases_, curvature.get_sweep_count(phase, self.config))
        launch(self._update_weights_)

    def set_rank_fraction(self, fraction: float) -> None:
        """A factor that averages few samples has small eigenvalues by chance, which whitening must not amplify."""
        self.damping = min(self.config.damping / fraction, max(1.0, self.config.damping))

    def _update_weights_(self) -> None:
        for bucket in self.buckets:
            self._update_bucket_(bucket)
        torch.sum(self._trace_output.alignment, 1, out=self.hyperparameters.alignment.view(-1))

    def _update_bucket_(self, bucket: Bucket) -> None:
        backend, state, beta = self.backend, bucket.state, self.config.momentum
        momentum = momentum_state.update_momentum_(bucket, beta, backend)
        left, right = self._get_inverse_sqrts(state)
        whitened = backend.precondition(left, momentum.nesterov, right)
        direction = self.apply_oja_(bucket, whitened) if self.uses_oja else oja.Direction(whitened, row_norms(whitened))
        inputs = state["cosine_sum"], bucket.grad, bucket.hyperparameters, bucket.spec
        update = backend.scale_update_(direction, momentum, *inputs, beta, self.config.update_rms)
        lr, mask, output = (
            bucket.hyperparameters.lr,
            bucket.grad.has_nonzero_grad,
            self._trace_output.select(bucket.indices),
        )
        backend.update_trace_(state["update_trace"], update, momentum, beta, lr, mask, output)
        bucket.apply_update_(update)

    def _update_factors_(self) -> None:
        """Estimate each side from the gradient whitened by the other (KL-Shampoo), and Oja's gate from what is left."""
        mask, config = self.grad.has_nonzero_grad, self.config
        bias_correction = self.scalars["factor_bias_correction"]
        rate = curvature.update_bias_correction_(bias_correction, mask, self.hyperparameters.factor_rate)
        residual_ratios = [self._update_bucket_factors_(bucket, rate[bucket.indices]) for bucket in self.buckets]
        if self.uses_oja:
            gate_state, (rows, width) = get_gate_state(self.scalars), self._sample_shapes
            interval = self.hyperparameters.factor_interval
            oja.update_gate_stats_(gate_state, torch.cat(residual_ratios), mask, rows, width, interval)
            assign_where(mask, gate_state.gate, oja.compute_gate(gate_state, width, config.oja_delta, config.oja_tau))

    def _update_bucket_factors_(self, bucket: Bucket, rate: Tensor) -> Any:
        """Returns the whitened gradient's residual ratio, if Oja is used."""
        backend, state = self.backend, bucket.state
        left, right = self._get_inverse_sqrts(state)
        gradient = backend.normalize_gradients(bucket.gradients, bucket.grad.scale, state["momentum_buffer"])
        factors.update_factor_(state, "right", backend.precondition(left, gradient, None).mT, rate, backend)
        gradient = backend.precondition(None, gradient, right)
        if bucket.spec.vocabulary:
            # A rare token's scale needs a memory as long as AdamW's.
            inputs = bucket.hyperparameters
            rate = rate.minimum(inputs.long_factor_rate.maximum(inputs.one_minus_beta2 * inputs.factor_interval))
        factors.update_factor_(state, "left", gradient, rate, backend)
        return (
            self.project(bucket, backend.precondition(left, gradient, None)).residual_ratio if self.uses_oja else None
        )

    def _update_bases_(self, sweep_count: int) -> None:
        for blocks, matrix_indices in self._block_batches:
            mask = self.grad.is_active.view(-1).index_select(0, matrix_indices)
            factors.refresh_blocks_(blocks, mask, sweep_count, self.damping, self.config, self.backend)

    def _get_inverse_sqrts(self, state: State) -> tuple[Tensor, Tensor]:
        damping = self.damping
        return factors.get_inverse_sqrt(state, "left", damping), factors.get_inverse_sqrt(state, "right", damping)

    @property
    def uses_oja(self) -> bool:
        return "oja_gate" in self.scalars

    def project(self, bucket: Bucket, whitened: Tensor) -> oja.Projection:
        return self.backend.project(whitened, bucket.state["oja_eigenvector"])

    def apply_oja_(self, bucket: Bucket, whitened: Tensor) -> oja.Direction:
        state, mask = bucket.state, bucket.grad.has_nonzero_grad
        return self.backend.apply_oja_(
            whitened, state["oja_eigenvector"], state["oja_gate"], mask, self.config.oja_delta
        )

    @classmethod
    def create_state(cls, spec: MatrixSpec, config: SpecPrecConfig, device: torch.device) -> State:
        count, lengths = spec.matrix_count, (spec.rows, spec.columns)
        state = create_scalars(count, device, "grad_sq_norm_ema", "grad_count", "cosine_sum", "factor_bias_correction")
        padded_lengths = []
        for side, length, other_length in zip(_SIDES, lengths, reversed(lengths), strict=True):
            # With a mean diagonal of 1, no entry exceeds the side's length. 16 bits cannot follow a slow average.
            dtype = torch.float16 if config.curvature_decay <= 0.99 and length < 60_000 else torch.float32
            shape = count, *kronecker.partition_side(length, other_length, config.block_size, spec.block_ratio)
            is_compact = spec.block_ratio is not None
            if spec.vocabulary and side == "left":
                # Neighbouring tokens are unrelated, and a rare token's scale must follow its factor at once.
                shape, dtype, is_compact = (count, length, 1), torch.float32, True
            state |= factors.create_side_state(side, shape, dtype, is_compact, device)
            padded_lengths.append(shape[1] * shape[2])
        rows, columns = padded_lengths
        state |= momentum_state.create_momentum_state(spec, rows, columns, config, device)
        state["update_trace"] = update_trace.create_trace(state["momentum_buffer"].shape, device)
        return state | (create_oja_state(count, columns, device) if spec.oja else {})

    def allocate_state_(self) -> None:
        """Pool the blocks of one size across all shapes and both sides, so that they are rotated together."""
        pools, matrix_indices = defaultdict(list), defaultdict(list)
        sample_shapes: list[tuple[int, int]] = []
        for state in self.states:
            indices = torch.arange(
                len(sample_shapes), len(sample_shapes) + len(state["grad_count"]), device=self.device
            )
            for side in _SIDES:
                factor = state[f"{side}_factor"]
                key = tuple(factors.select_side(state, side)), factor.shape[2:], factor.dtype
                pools[key].append((state, side))
                matrix_indices[key].append(indices[:, None].expand(factor.shape[:2]).flatten())
            if "oja_eigenvector" in state:
                state["oja_eigenvector"] = state["oja_eigenvector"].clone(memory_format=torch.contiguous_format)
            width = state.get("oja_eigenvector", state["momentum_buffer"]).shape[-1]
            sample_shapes += [(state["momentum_buffer"][0].numel() // width, width)] * len(indices)
        self._sample_shapes = torch.tensor(sample_shapes, dtype=torch.float32, device=self.device).T[..., None, None]
        shape = 2, len(sample_shapes), self.backend.partial_sum_count
        self._trace_output = update_trace.TraceOutput(*torch.zeros(shape, dtype=torch.float32, device=self.device))
        self._block_batches: list[_BlockBatch] = []
        for key, members in pools.items():
            fields = key[0]
            tensors = [merge_into_pool([(state, f"{side}_{field}") for state, side in members], 2) for field in fields]
            batch_count = -(-max(tensor.numel() for tensor in tensors) // _BASIS_BATCH_NUMEL)
            batches = (tensor.chunk(batch_count) for tensor in (torch.cat(matrix_indices[key]), *tensors))
            for indices, *blocks in zip(*batches, strict=True):
                self._block_batches.append(_BlockBatch(dict(zip(fields, blocks, strict=True)), indices))

    def init_from_adamw_(self, state: State, exp_avg: MatrixViews, exp_avg_sq: MatrixViews, steps: Tensor) -> None:
        sq_norm = exp_avg_sq.gather(state["momentum_buffer"], torch.float32).sum((1, 2), keepdim=True)
        momentum_state.init_from_adamw_(state, exp_avg, sq_norm, steps)

    def compute_update_rms(self, bucket: Bucket) -> Tensor:
        return (
            self._trace_output.update_sq_norm[bucket.indices].sum(1) / bucket.state["update_trace"][0].numel()
        ).sqrt()

    def compute_metrics(self, state: State) -> dict[str, Tensor]:
        left, right = (factors.compute_metrics(state, side, self.damping) for side in _SIDES)
        metrics = {name: (left[name] + right[name]) / 2 for name in left} | {"gain": state["cosine_sum"].relu()}
        if "oja_gate" not in state:
            return metrics
        width = state["oja_gate"].new_full((), state["oja_eigenvector"].shape[-1])
        return oja.compute_metrics(get_gate_state(state), width, self.config.oja_delta) | metrics
