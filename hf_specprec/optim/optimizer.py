"""The torch Optimizer. Each step collects the gradients and runs a `StepPlan`."""

import math
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import Tensor

from ..checkpoint import schema
from ..checkpoint.metadata import HEADER_KEY, CheckpointMetadata
from ..config import SpecPrecConfig
from ..distributed.dtensor import DTensor, get_local_gradient, to_local
from ..distributed.param_handle import ParamHandle
from ..distributed.replicas import is_main_process
from ..ops.weight_update import apply_update_
from . import hessian, serialization, state_budget
from .finite_check import FiniteCheck, are_all_zero
from .lr_scaling import LrScaling
from .metrics import compute_metrics
from .planned_optimizer import PlannedOptimizer, SpecBuilder
from .step_controller import create_controller_state
from .step_plan import StepPlan
from .step_ranges import compute_step_ranges
from .summary import format_summary


class SpecPrec(PlannedOptimizer):
    """Build one with `create_optimizer`. `lr` means what it means to AdamW, and the groups are the user's own."""

    def __init__(
        self,
        groups: Iterable[Any],
        build_specs: SpecBuilder,
        config: SpecPrecConfig,
        *,
        lr: float,
        weight_decay: float,
        betas: tuple[float, float],
        eps: float,
    ) -> None:
        if not (0 <= lr < math.inf and weight_decay >= 0 and eps >= 0 and all(0 <= beta < 1 for beta in betas)):
            raise ValueError(
                f"Expected lr ≥ 0, weight_decay ≥ 0, eps ≥ 0 and betas in [0, 1); got {lr=}, {weight_decay=}, "
                f"{eps=} and {betas=}."
            )
        self.step_count, self.last_hessian_step = 0, 0
        self._summary_has_matrices: bool | None = None
        """None until the summary is printed. It is printed again when the first hidden matrix is unfrozen."""
        self.finite_check, self.lr_scaling = FiniteCheck(config.max_skipped_steps), LrScaling()
        self.controller_state = create_controller_state()
        defaults = {"lr": lr, "weight_decay": weight_decay, "betas": tuple(betas), "eps": eps}
        super().__init__(groups, defaults, build_specs, config)

    # Dynamo would trace the host's bookkeeping, and replay a stale step count.
    @torch.compiler.disable
    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        with torch.enable_grad():
            loss = closure() if closure else None
        params = self.get_params()
        tensors, gradients = params, [param.grad for param in params]
        if DTensor in set(map(type, params)):
            tensors, gradients = self.get_local_tensors(), list(map(get_local_gradient, params))
        is_sparse = [gradient.is_sparse for gradient in gradients if gradient is not None]
        if any(is_sparse):
            raise ValueError(
                "SpecPrec, like AdamW, does not take sparse gradients: build embeddings with sparse=False."
            )
        if not is_sparse:
            return loss
        if not self.step_count:
            plan, _ = self._get_or_build_plan(params, tensors, gradients)
            if are_all_zero(gradients, plan.shard_groups):
                self._apply_weight_decay_(plan.handles, gradients)
                return loss
        self._apply_step(params, tensors, gradients, (0,), self.step_count + 1)
        return loss

    def _apply_step(
        self,
        params: list[Tensor],
        tensors: list[Tensor],
        gradients: list[Tensor | None],
        partition_indices: Collection[int],
        step_count: int,
    ) -> None:
        if self.needs_hessian_update:
            raise ValueError(
                "curvature=hessian needs the loss as well as its gradient. Train with SpecPrecTrainer or its mixin, "
                "or call optimizer.measure_hessian(compute_loss) before each step."
            )
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("SpecPrec.step() cannot be captured in a CUDA graph. It replays graphs of its own.")
        plan, signature = self._get_or_build_plan(params, tensors, gradients)
        peak_lrs = self.lr_scaling.update_peak_lrs(self.param_groups)
        if peak_lrs != plan.inputs.peak_lrs or self.lr_scaling.needs_gradient_rank:
            self._update_lr_scaling(plan, peak_lrs, gradients)
        self.finite_check.report_skipped_steps(plan.handles)
        is_new_step, self.step_count = step_count != self.step_count, step_count
        self.controller_state = self.controller_state.to(plan.controller.device)
        progress = self.lr_scaling.get_ramp(step_count), self.finite_check, self.controller_state, is_new_step
        plan.run(self.param_groups, tensors, gradients, partition_indices, step_count, *progress)
        self.finite_check.copy_counts_to_host()
        signature.record_writes()

    def _update_lr_scaling(self, plan: StepPlan, peak_lrs: list[float], gradients: list[Tensor | None]) -> None:
        """It reads the weights, so it runs only in a step that counts, by which they are loaded."""
        has_matrices = any(handle.spec.is_hidden for handle in plan.handles)
        lr_ranges = self.lr_scaling.compute_ranges(plan.handles, peak_lrs)
        ranges = compute_step_ranges(plan.handles, lr_ranges, peak_lrs, self.config)
        plan.inputs.set_ranges(ranges, peak_lrs)
        self.lr_scaling.measure_gradient_rank(plan.handles, gradients)
        plan.controller.set_ranges(ranges, peak_lrs, self.lr_scaling)
        for group in plan.matrix_groups:
            group.rule.set_rank_fraction(self.lr_scaling.rank_fraction)
        if self._summary_has_matrices != has_matrices and is_main_process():
            multipliers = {index: ranges[index].start for index in lr_ranges}
            details = self.state_bytes(), plan.describe_backends()
            print(format_summary(self.config.preset, plan.handles, peak_lrs, multipliers, *details), flush=True)
        self._summary_has_matrices = has_matrices

    def _apply_weight_decay_(self, handles: list[ParamHandle], gradients: list[Tensor | None]) -> None:
        """Checkpoint loaders and DeepSpeed step on zero gradients to create the state, perhaps before the weights load.

        Such a step applies weight decay, as AdamW's does, but does not count.
        """
        for handle in handles:
            group, param = self.param_groups[handle.group_index], handle.local_tensor
            if gradients[handle.param_index] is not None and (decay := float(group["lr"]) * group["weight_decay"]):
                compensation = self.state[handle.param].get("compensation")
                compensations = [None if compensation is None else to_local(compensation)]
                factor = torch.tensor(1 - decay, dtype=torch.float32, device=param.device)
                apply_update_([param], compensations, [torch.zeros_like(factor)], [factor], factor.isfinite())

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict) and (param_group.get("maximize") or param_group.get("amsgrad")):
            raise ValueError("SpecPrec has neither maximize nor amsgrad. To maximize, negate the loss.")
        super().add_param_group(param_group)
        param_group[HEADER_KEY] = CheckpointMetadata().to_header()
        self.lr_scaling.add_group(param_group)

    @property
    def skipped_steps(self) -> int:
        """Steps skipped for a NaN or infinite gradient. Reading it waits for the device."""
        return int(self.finite_check.counts[0])

    @torch.no_grad()
    def diagnostics(self) -> dict[str, dict[str, float]]:
        """Each parameter's metrics, by name. It waits for the device. If sharded, every rank must call it."""
        return compute_metrics(self) if self.state else {}

    def state_bytes(self) -> int:
        """The size that the state will have, summed over the ranks if it is sharded."""
        handles = self.get_active_handles()
        ratios = state_budget.choose_block_ratios(handles, self.block_ratios, self.config)
        return state_budget.count_state_bytes(state_budget.apply_block_ratios(handles, ratios), self.config)

    @property
    def needs_hessian_update(self) -> bool:
        """Whether the next step needs `measure_hessian`."""
        is_unmeasured = self.config.curvature == "hessian" and self.last_hessian_step <= self.step_count
        return is_unmeasured and hessian.is_measurement_due(self)

    def measure_hessian(self, compute_loss: Callable[[], Tensor]) -> None:
        """With `curvature=hessian`, call this before each step. On the steps that need it, it calls `compute_loss`."""
        if self.needs_hessian_update:
            hessian.measure_hessian_(self, compute_loss, seed=self.step_count)
            self.last_hessian_step = self.step_count + 1

    @torch.no_grad()
    def state_dict(self) -> dict[str, Any]:
        self._shard_state_()
        for handle in self.get_handles() if any(self.state.values()) else ():
            if state := self.state.get(handle.param):
                schema.update_compensation_(state, handle.tensor, self.config)
        header = serialization.create_metadata(self).to_header()
        for group in self.param_groups:
            group[HEADER_KEY] = dict(header)
        return super().state_dict()

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes SpecPrec's own, of any release and from any placement, and AdamW's."""
        state, groups = self.state, self.param_groups

        def restore_containers(_: Any) -> None:
            # The same list and dicts, which a scheduler may hold through the AdamW that this replaced.
            for group, loaded in zip(groups, self.param_groups, strict=True):
                group.update(loaded)
            self.state, self.param_groups = state, groups

        # These run between the user's own hooks. Torch gets no tensors, since it would cast them.
        with (
            self.register_load_state_dict_pre_hook(lambda _, saved: serialization.load_state(self, saved)),
            self.register_load_state_dict_post_hook(restore_containers, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        names = (
            "step_count",
            "last_hessian_step",
            "_summary_has_matrices",
            "finite_check",
            "lr_scaling",
            "controller_state",
        )
        return super().__getstate__() | {name: getattr(self, name) for name in names}
