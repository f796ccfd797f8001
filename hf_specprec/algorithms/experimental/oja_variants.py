"""The default update, with Oja on the raw gradient or on the flattened matrix."""

from dataclasses import replace

import torch
from torch import Tensor

from ...config import SpecPrecConfig
from ...ops import oja
from ...ops.batched import frobenius_norm, row_norms
from ...ops.dtypes import TINY_NORM
from ...ops.matrix_views import MatrixViews
from ...param_spec import MatrixSpec
from ..kronecker_update import KroneckerUpdate
from ..protocol import Bucket, Launch
from ..schedule import StepPhase
from ..state import State
from . import oja_filter


class OjaVariantUpdate(KroneckerUpdate):
    supports_kernels = False

    @classmethod
    def create_state(cls, spec: MatrixSpec, config: SpecPrecConfig, device: torch.device) -> State:
        state = super().create_state(replace(spec, oja=False), config, device)
        return state | oja_filter.create_state(state["momentum_buffer"], config)

    @property
    def uses_oja(self) -> bool:
        return self.config.oja_stage == "update"

    def project(self, bucket: Bucket, whitened: Tensor) -> oja.Projection:
        return oja.project(oja_filter.get_samples(bucket.state, whitened), bucket.state["oja_eigenvector"])

    def apply_oja_(self, bucket: Bucket, whitened: Tensor) -> oja.Direction:
        oja_filter.apply_filter_(bucket.state, whitened, bucket.grad.has_nonzero_grad, self.config)
        return oja.Direction(whitened, row_norms(whitened))

    def step(self, phase: StepPhase, launch: Launch) -> None:
        buckets = self.buckets
        try:
            if self.config.oja_stage == "gradient":
                self.buckets = [bucket._replace(gradients=self._filter_gradients_(bucket)) for bucket in buckets]
                self.compute_sq_norm_()
            super().step(phase, launch)
        finally:
            self.buckets = buckets

    def _filter_gradients_(self, bucket: Bucket) -> MatrixViews:
        state, spec = bucket.state, bucket.spec
        gradients = bucket.gradients.gather(state["momentum_buffer"], torch.float32)
        norm = frobenius_norm(gradients)
        mask = (norm > TINY_NORM) & self.grads_are_finite
        normalized = (gradients / norm).where(mask, 0.0)
        oja_filter.update_gate_(state, normalized, mask, self.config)
        oja_filter.apply_filter_(state, normalized, mask, self.config)
        has_history = (gradients != 0) | (state["momentum_buffer"] != 0)
        filtered = normalized.mul_(norm).mul_(has_history)[:, : spec.rows, : spec.columns]
        return MatrixViews([filtered], [0], [MatrixSpec(len(filtered), spec.rows, spec.columns, stacked=True)])
