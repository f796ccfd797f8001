"""Skip steps whose gradients are not finite, and stop a run that has no others, without waiting for the device."""

import logging
import math
from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ..distributed.dtensor import to_local
from ..distributed.param_handle import ParamHandle
from ..distributed.replicas import is_main_process
from ..distributed.shard_layout import ShardGroup, all_reduce_flag
from ..ops.grad_norm import compute_tensor_sq_norms

logger = logging.getLogger(__name__)


class FiniteCheck:
    def __init__(self, limit: int, counts: Iterable[int] = (0, 0)) -> None:
        self.limit = limit
        self.counts = torch.tensor(list(counts), dtype=torch.int64, device="cpu")
        """Skipped steps: in total, and consecutively."""
        self._pending_counts: tuple[Tensor, torch.Event | None] | None = None
        self._hooks: list[RemovableHandle] = []
        self._is_finite_in_backward: dict[str, Tensor] = {}

    def __reduce__(self) -> tuple:
        """Neither a device event nor a hook can be copied, and a copy needs neither."""
        return FiniteCheck, (self.limit, self.counts.tolist())

    def check_gradients(self, sq_norms: list[Tensor], shard_groups: list[ShardGroup]) -> Tensor:
        """Whether the squared norms have a finite sum on every rank, as a boolean on the device."""
        device = sq_norms[0].device
        total = torch.stack([sq_norm.to(device) for sq_norm in sq_norms]).sum()
        grads_are_finite = all_reduce_flag(total < math.inf, shard_groups)
        self.counts = self.counts.to(device)
        self.counts.add_(is_skipped := ~grads_are_finite)[1].mul_(is_skipped)
        return grads_are_finite

    def copy_counts_to_host(self) -> None:
        if self._pending_counts is None:
            counts, event = self.counts.to("cpu", non_blocking=True, copy=True), None
            if self.counts.device.type != "cpu":
                event = torch.Event(self.counts.device)
                event.record(torch.accelerator.current_stream(self.counts.device))
            self._pending_counts = counts, event

    def report_skipped_steps(self, handles: list[ParamHandle]) -> None:
        """Act on an earlier step's counts, if they have reached the host."""
        if self._pending_counts is None or (
            self._pending_counts[1] is not None and not self._pending_counts[1].query()
        ):
            return
        total_count, consecutive_count = self._pending_counts[0].tolist()
        self._pending_counts = None
        if consecutive_count >= self.limit:
            name = self._find_nonfinite_param(handles)
            self._remove_hooks()
            raise FloatingPointError(
                f"SpecPrec skipped {consecutive_count} steps in a row because the gradient of {name} is NaN, infinite "
                "or too large to square. The weights and optimizer state are those of the last finite step."
            )
        if not consecutive_count:
            self._remove_hooks()
        elif not self._hooks:
            if is_main_process():
                logger.warning("SpecPrec skipped a step with a NaN or infinite gradient (%d so far).", total_count)
            self._register_hooks(handles)

    def _register_hooks(self, handles: list[ParamHandle]) -> None:
        """Gradient clipping spreads one NaN to every parameter, so its source has to be recorded during backward."""
        self._hooks = [
            handle.param.register_post_accumulate_grad_hook(partial(self._record_gradient, handle.spec.name))
            for handle in handles
            if handle.param.requires_grad
        ]

    def _remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self._is_finite_in_backward.clear()

    def _record_gradient(self, name: str, param: Tensor) -> None:
        if param.grad is not None:
            self._is_finite_in_backward[name] = compute_tensor_sq_norms([to_local(param.grad)]) < math.inf

    def _find_nonfinite_param(self, handles: list[ParamHandle]) -> str:
        flags = list(self._is_finite_in_backward.items())
        for handle in handles:
            self._record_gradient(handle.spec.name, handle.param)
        flags += self._is_finite_in_backward.items()
        return next(
            (name for name, is_finite in flags if not is_finite), "a parameter on another rank or an earlier step"
        )


def are_all_zero(gradients: list[Tensor | None], shard_groups: list[ShardGroup]) -> bool:
    """Whether every gradient is zero on every rank. It waits for the device."""
    has_nonzero = any(gradient.any() for gradient in gradients if gradient is not None)
    return bool(all_reduce_flag(torch.tensor(not has_nonzero, device="cpu"), shard_groups))
