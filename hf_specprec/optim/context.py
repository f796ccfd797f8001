"""What the parts of one plan share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..config import SpecPrecConfig
from ..kernels.backend import TORCH_BACKEND, Backend
from .cuda_graph import GraphCache

UNADDRESSABLE_BACKEND = TORCH_BACKEND._replace(name="PyTorch (for layouts and tensor types that Triton cannot address)")


class PlanContext:
    """`params`, `gradients` and `compensations` are indexed by parameter, and filled only during a step.

    So the plan keeps neither a gradient nor a parameter's old memory alive. A parameter without a gradient is None in
    all three. Further entries of `gradients` are the gathered gradients of sharded parameters.
    """

    def __init__(
        self, config: SpecPrecConfig, get_backend: Callable[[torch.device], Backend], use_graphs: bool
    ) -> None:
        self.config, self.get_backend, self._use_graphs = config, get_backend, use_graphs
        self.params: list[Tensor | None] = []
        self.gradients: list[Tensor | None] = []
        self.compensations: list[Tensor | None] = []
        self.finite_flags: dict[torch.device, Tensor] = {}
        self.graph_caches: dict[torch.device, GraphCache] = {}

    def bind(
        self,
        params: Sequence[Tensor | None],
        gradients: Sequence[Tensor | None],
        compensations: Sequence[Tensor | None],
    ) -> None:
        self.gradients[:] = gradients
        for target, tensors in ((self.params, params), (self.compensations, compensations)):
            target[:] = [None if gradient is None else each for each, gradient in zip(tensors, gradients, strict=False)]

    def release(self) -> None:
        self.bind((), (), ())

    def get_finite_flag(self, device: torch.device) -> Tensor:
        """Where each step leaves whether all gradients are finite."""
        if device not in self.finite_flags:
            self.finite_flags[device] = torch.ones((), dtype=torch.bool, device=device)
        return self.finite_flags[device]

    def get_launcher(self, device: torch.device, backend: Backend) -> Callable[..., None]:
        if not backend.uses_kernels or device.type != "cuda":
            return _call
        if device not in self.graph_caches:
            self.graph_caches[device] = GraphCache(device, self._use_graphs)
        return self.graph_caches[device].launch


def _call(method: Callable[..., None], *args: Any) -> None:
    method(*args)
