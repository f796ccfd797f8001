"""The baseline optimizers, given the same matrices and the same weight decay as SpecPrec."""

from collections import defaultdict
from unittest import mock

import pytorch_optimizer
import torch
from torch import Tensor

from hf_specprec.param_spec import MatrixSpec
from hf_specprec.targets.fused_layouts import split_into_matrices
from hf_specprec.targets.roles import HIDDEN_ROLES, assign_roles

_ELEMENTWISE_NAMES = ("adamw", "adamw-8bit", "sgd")
NAMES = (*_ELEMENTWISE_NAMES, "muon", "muon-rows", "soap", "heavyball-soap", "kl-soap")
_LR_NAME_BY_ROLE = {"embedding": "embedding", "head": "head", "tied embedding": "head"}


class Muon(torch.optim.Muon):
    """Torch's Muon always multiplies in bf16. Where the CPU emulates that, this uses fp32, as SpecPrec does."""

    def step(self, closure=None):
        capabilities = torch.cpu.get_capabilities()
        if self.param_groups[0]["params"][0].is_cuda or capabilities.get("amx_bf16") or capabilities.get("avx512_bf16"):
            return super().step(closure)
        with mock.patch.object(torch, "bfloat16", torch.float32):
            return super().step(closure)


def create_library_optimizer(name: str, groups: list, momentum: float | None = None) -> torch.optim.Optimizer:
    """With `momentum=None`, the library's default applies."""
    if name == "adamw":
        return torch.optim.AdamW(groups, fused=True, betas=(momentum or 0.9, 0.999))
    if name == "adamw-8bit":
        import bitsandbytes  # Slow to import.

        return bitsandbytes.optim.AdamW8bit(groups, betas=(momentum or 0.9, 0.999))
    if name == "sgd":
        return torch.optim.SGD(groups, momentum=0.9, fused=True)
    if name.startswith("muon"):
        return Muon(groups, adjust_lr_fn="match_rms_adamw", momentum=momentum or 0.95)
    if name == "soap":
        return pytorch_optimizer.SOAP(groups, betas=(momentum or 0.95, 0.95))
    import heavyball  # Slow to import, and it changes global settings.

    heavyball.utils.compile_mode = None  # Its compiled kernels do not build for a CPU.
    optimizer_class = {"heavyball-soap": heavyball.SOAP, "kl-soap": heavyball.KLSOAP}[name]
    return optimizer_class(groups, betas=(momentum or 0.9, 0.95), compile_step=False)


class MatrixBaseline(torch.optim.Optimizer):
    """A library's optimizer on (out, in) matrices, with fused q, k and v split, and AdamW on the other parameters.

    The library steps a zero matrix, which then holds the update that is added to the real weight.
    """

    def __init__(
        self,
        name: str,
        matrices: list[tuple[Tensor, MatrixSpec]],
        adamw_groups: list[dict],
        lr: float,
        weight_decay: float,
        momentum: float | None,
        adamw_betas: tuple[float, float],
    ) -> None:
        self.name, self.matrices, self.weight_decay = name, matrices, weight_decay
        self.updates = [
            [param.new_zeros(spec.rows, spec.columns, requires_grad=True) for _ in range(spec.matrix_count)]
            for param, spec in matrices
        ]
        group = {"params": [update for updates in self.updates for update in updates], "lr": lr, "weight_decay": 0.0}
        self.optimizers = [create_library_optimizer(name, [group], momentum)]
        self.optimizers += [torch.optim.AdamW(adamw_groups, betas=adamw_betas, fused=True)] if adamw_groups else []
        super().__init__([group for optimizer in self.optimizers for group in optimizer.param_groups], {})

    @torch.no_grad()
    def step(self, closure=None):
        pairs = zip(self.matrices, self.updates, strict=True)
        active = [(param, spec, updates) for (param, spec), updates in pairs if param.grad is not None]
        for param, spec, updates in active:
            for update, gradient in zip(updates, spec.view(param.grad), strict=True):
                update.zero_().grad = gradient.reshape(update.shape).contiguous()
        for optimizer in self.optimizers:
            optimizer.step()
        decay_factor = 1 - self.param_groups[0]["lr"] * self.weight_decay
        for param, spec, updates in active:
            for update, matrix in zip(updates, spec.view(param), strict=True):
                delta = _equalize_row_norms(update) if self.name == "muon-rows" else update
                matrix.mul_(decay_factor).add_(delta.view(matrix.shape))

    def load_state_dict(self, state_dict):
        """Does nothing, since accelerate's save and reload would detach the scheduler from the inner groups."""


def _equalize_row_norms(update: Tensor) -> Tensor:
    norms = update.norm(dim=1, keepdim=True)
    scales = 1 / norms.maximum(0.25 * norms.mean()).clamp(min=1e-20)
    return update * (scales * norms.norm() / (norms * scales).norm().clamp(min=1e-20))


def get_lr_names(model: torch.nn.Module) -> set[str]:
    """Those of `create_baseline`'s separate learning rates for which the model has parameters."""
    return {_LR_NAME_BY_ROLE.get(role, "vector") for _, role in assign_roles(model) if role not in HIDDEN_ROLES}


def describe_assignment(model: torch.nn.Module) -> list[tuple]:
    """All that `create_baseline` takes from `hf_specprec`: each parameter's role, and its matrices' layouts."""
    assignment = []
    for info, role in assign_roles(model):
        specs = [spec for _, spec in split_into_matrices(info, role)] if role in HIDDEN_ROLES else []
        layouts = [(s.matrix_count, s.rows, s.columns, s.transposed, s.groups, s.row_offset) for s in specs]
        assignment.append((info.name, role, layouts))
    return assignment


def create_baseline(
    name: str,
    model: torch.nn.Module,
    decay: float,
    lr: float,
    momentum: float | None = None,
    short_memory: bool = False,
    **separate_lrs: float,
) -> torch.optim.Optimizer:
    """`lr` is for hidden matrices. `separate_lrs` can override it for `embedding`, `head` and `vector`.

    `decay` is the fraction of a weight that a step removes at the schedule's peak, whatever its learning rate.
    `short_memory` lowers the betas of the parameters that a matrix optimizer leaves to AdamW.
    """
    matrices, params_by_settings = [], defaultdict(list)
    for info, role in assign_roles(model):
        is_hidden = role in HIDDEN_ROLES
        if is_hidden and name not in _ELEMENTWISE_NAMES:
            matrices += [(info.parameter, spec) for _, spec in split_into_matrices(info, role)]
        else:
            param_lr = lr if is_hidden else separate_lrs.get(_LR_NAME_BY_ROLE.get(role, "vector"), lr)
            params_by_settings[param_lr, 0.0 if role in ("norm", "bias") else decay / param_lr].append(info.parameter)
    groups = [
        {"params": params, "lr": group_lr, "weight_decay": weight_decay}
        for (group_lr, weight_decay), params in params_by_settings.items()
    ]
    if matrices:
        return MatrixBaseline(
            name, matrices, groups, lr, decay / lr, momentum, (0.8, 0.99) if short_memory else (0.9, 0.999)
        )
    return create_library_optimizer(name, groups, momentum)
