"""The base of every update rule. Rules know nothing of parameters, groups or ranks."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ..config import SpecPrecConfig
from ..kernels.backend import Backend
from ..ops.grad_norm import GradNormStats, GradScale
from ..ops.hyperparameters import Hyperparameters
from ..ops.matrix_views import MatrixViews
from ..ops.weight_update import Update
from ..param_spec import MatrixSpec
from .schedule import StepPhase
from .state import GATE_KEYS, State, merge_into_pool

Launch = Callable[..., None]
"""`launch(method, *args)` calls the method, or replays its CUDA graph. So a launched method must issue the same
operators on the same tensors at every call, and take everything that changes from `Hyperparameters`."""

_PER_MATRIX_KEYS = ("grad_sq_norm_ema", "grad_count", "cosine_sum", "factor_bias_correction", *GATE_KEYS)


class Bucket(NamedTuple):
    """Matrices of one shape that each operator processes together. Every tensor has one index per matrix."""

    spec: MatrixSpec
    indices: slice
    """Among the rule's matrices."""
    state: State
    hyperparameters: Hyperparameters
    grad: GradScale
    gradients: Any
    """`MatrixViews`, or a pointer table if the backend uses kernels."""
    apply_update_: Callable[[Update], None]


class UpdateRule(ABC):
    """Updates matrices of several shapes that share a device, a backend and a step count."""

    supports_kernels: ClassVar[bool] = False

    def __init__(
        self,
        specs: list[MatrixSpec],
        config: SpecPrecConfig,
        backend: Backend,
        hyperparameters: Hyperparameters,
        grads_are_finite: Tensor,
    ) -> None:
        """`specs` has one entry per shape. The caller divides `states` into `buckets`."""
        self.config, self.backend, self.device = config, backend, grads_are_finite.device
        self.hyperparameters, self.grads_are_finite = hyperparameters, grads_are_finite
        self.damping = config.damping
        self.states = [self.create_state(spec, config, self.device) for spec in specs]
        self.buckets: list[Bucket] = []
        # Pooled across shapes, so that one operator serves all the buckets.
        keys = [key for key in _PER_MATRIX_KEYS if key in self.states[0]]
        self.scalars = {key: merge_into_pool([(state, key) for state in self.states]) for key in keys}
        self.allocate_state_()
        count = sum(spec.matrix_count for spec in specs)
        self.grad = GradScale.allocate(count, self.device)
        self.partial_sums = torch.zeros(count, backend.partial_sum_count, dtype=torch.float32, device=self.device)
        self.sq_norm = self.partial_sums.new_zeros(())

    @classmethod
    @abstractmethod
    def create_state(cls, spec: MatrixSpec, config: SpecPrecConfig, device: torch.device) -> State: ...

    def allocate_state_(self) -> None:
        """Give each tensor of `states` that is not pooled its own memory."""
        for state in self.states:
            for key, tensor in state.items():
                if key not in self.scalars and key != "momentum_buffer":
                    state[key] = tensor.clone(memory_format=torch.contiguous_format)

    def compute_sq_norm_(self) -> None:
        """Each gradient's squared norm into `partial_sums`, and their total into `sq_norm`. It precedes `step`."""
        for bucket in self.buckets:
            like = bucket.state["momentum_buffer"]
            self.backend.compute_sq_norms_(bucket.gradients, like, self.partial_sums[bucket.indices])
        torch.sum(self.partial_sums, (0, 1), out=self.sq_norm)

    def update_grad_scale_(self) -> None:
        stats = GradNormStats(self.scalars["grad_sq_norm_ema"], self.scalars["grad_count"])
        self.backend.update_grad_scale_(
            stats, self.partial_sums, self.hyperparameters, self.grads_are_finite, self.grad
        )

    @abstractmethod
    def step(self, phase: StepPhase, launch: Launch) -> None: ...

    @abstractmethod
    def init_from_adamw_(self, state: State, exp_avg: MatrixViews, exp_avg_sq: MatrixViews, steps: Tensor) -> None:
        """Start a bucket's state from AdamW's bias-corrected moments, which average this many `steps`."""

    def update_hessian_(self, state: State, probes: MatrixViews, products: MatrixViews, phase: StepPhase) -> None:  # noqa: B027
        """Take in Hessian-vector products, if this rule uses them."""

    def set_rank_fraction(self, fraction: float) -> None:  # noqa: B027
        """Adapt to gradients that have only this fraction of a useful rank. It precedes the plan's first step."""

    def compute_update_rms(self, bucket: Bucket) -> Tensor | None:
        """Of each matrix's last update, if this rule records it."""
        return None

    @abstractmethod
    def compute_metrics(self, state: State) -> dict[str, Tensor]:
        """One value of each metric for each matrix of a bucket."""
