"""The `muon` baseline: `torch.optim.Muon` on the hidden matrices, and AdamW on the other parameters."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..targets.roles import HIDDEN_ROLES, assign_roles


class MuonWithAdamW(torch.optim.Optimizer):
    """Keeps the program's parameter groups, so that its schedule, learning rates and weight decay apply."""

    def __init__(self, groups: list[dict[str, Any]], model: nn.Module, **adamw_settings: Any) -> None:
        super().__init__(groups, adamw_settings)
        self.hidden_roles = {info.parameter: role for info, role in assign_roles(model) if role in HIDDEN_ROLES}
        self.matrices: dict[Tensor, Sequence[Tensor]] = {}
        self.inner_optimizers: list[tuple[int, torch.optim.Optimizer]] = []

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        # The views are created at the first step, once the parameters are on their device.
        if not self.inner_optimizers:
            self._create_inner_optimizers()
        for param, matrices in self.matrices.items():
            if param.grad is not None:
                for matrix, gradient in zip(matrices, self._split(param, param.grad), strict=True):
                    matrix.grad = gradient
        for group_index, optimizer in self.inner_optimizers:
            inner_group, group = optimizer.param_groups[0], self.param_groups[group_index]
            inner_group.update({key: group[key] for key in ("lr", "weight_decay", "betas") if key in inner_group})
            optimizer.step()
            if isinstance(optimizer, torch.optim.Muon):
                optimizer.zero_grad()

    def _create_inner_optimizers(self) -> None:
        for index, group in enumerate(self.param_groups):
            views = {
                param: self._split(param, param.detach()) for param in group["params"] if param in self.hidden_roles
            }
            self.matrices |= views
            if matrices := [matrix for matrices in views.values() for matrix in matrices]:
                # This scaling lets Muon use AdamW's learning rate and weight decay.
                self.inner_optimizers.append((index, torch.optim.Muon(matrices, adjust_lr_fn="match_rms_adamw")))
            if others := [param for param in group["params"] if param not in views]:
                self.inner_optimizers.append((index, torch.optim.AdamW(others, eps=group["eps"], fused=True)))

    def _split(self, param: Any, tensor: Tensor) -> Sequence[Tensor]:
        """Muon takes only 2-D tensors: flatten a convolution's inputs, and separate stacked experts."""
        if self.hidden_roles[param] == "conv":
            return [tensor.view(len(tensor), -1)]
        return tensor.unbind() if tensor.ndim == 3 else [tensor]
