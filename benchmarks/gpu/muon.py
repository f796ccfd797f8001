"""Muon at its cheapest: matrices of one shape go through Newton-Schulz together."""

from collections import defaultdict
from dataclasses import replace

import torch
from torch import Tensor

from hf_specprec import describe_targets
from hf_specprec.ops.batched import frobenius_norm, row_norms
from hf_specprec.ops.dtypes import get_matmul_dtype
from hf_specprec.ops.matrix_views import MatrixViews

# Keller Jordan's coefficients.
_A, _B, _C = 3.4445, -4.7750, 2.0315


class BatchedMuon(torch.optim.AdamW):
    """Muon with equal row norms on hidden matrices, at AdamW's RMS of 0.2, and fused AdamW on the rest.

    `lr_scales` multiplies `lr` for each of the other roles. `decay` is the fraction of a weight that a step removes.
    """

    def __init__(self, model: torch.nn.Module, lr: float, decay: float, lr_scales: dict[str, float], momentum=0.85):
        by_shape, adamw_params = defaultdict(list), defaultdict(list)
        for target in describe_targets(model):
            param = model.get_parameter(target.name)
            for spec in target.matrix_specs:
                by_shape[replace(spec, row_offset=0), param.dtype].append((param, spec))
            if not target.matrix_specs:
                adamw_params[lr * lr_scales.get(target.role, 1), param.ndim > 1].append(param)
        groups = [
            {"params": params, "lr": group_lr, "weight_decay": decay / group_lr * has_decay}
            for (group_lr, has_decay), params in adamw_params.items()
        ]
        super().__init__([{"params": [], "weight_decay": decay / lr}, *groups], lr=lr, fused=True)
        self.momentum, self.buckets = momentum, []
        for members in by_shape.values():
            params, specs = zip(*members, strict=True)
            shape = sum(spec.matrix_count for spec in specs), specs[0].rows, specs[0].columns
            self.buckets.append((MatrixViews(params, range(len(params)), specs), params[0].new_zeros(shape)))

    @torch.no_grad()
    def step(self, closure=None):
        super().step()
        lr, weight_decay = self.param_groups[0]["lr"], self.param_groups[0]["weight_decay"]
        for params, buffer in self.buckets:
            gradients = params._replace(tensors=[param.grad for param in params.tensors]).gather(buffer)
            buffer.lerp_(gradients, 1 - self.momentum)
            update = _orthogonalize(gradients.lerp_(buffer, self.momentum).to(get_matmul_dtype(buffer.device)))
            norms = row_norms(update)
            norms = norms.maximum(0.25 * norms.mean(1, keepdim=True)).clamp(min=1e-12)
            views, updates = params.pair_with(torch.div(update, norms, out=gradients))
            torch._foreach_mul_(views, 1 - lr * weight_decay)
            torch._foreach_add_(views, updates, alpha=-0.2 * lr * update.shape[-1] ** 0.5)


def _orthogonalize(matrices: Tensor) -> Tensor:
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalize(matrices.mT).mT
    matrices = matrices / frobenius_norm(matrices).clamp(min=1e-12)
    for _ in range(5):
        gram = matrices @ matrices.mT
        matrices = torch.baddbmm(matrices, torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C), matrices, beta=_A)
    return matrices
