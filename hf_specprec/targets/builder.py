"""Combine roles, layouts and the user's selectors into one `ParamSpec` per trainable parameter."""

import json
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from ..config import SpecPrecConfig, as_config
from ..param_spec import ParamSpec
from ..text_table import format_table
from .fused_layouts import split_into_matrices
from .parameter_info import iter_parameter_info
from .roles import HIDDEN_ROLES, assign_roles
from .selectors import compile_selector
from .vocabulary import split_factored, split_vocabulary

_FULL_LR_SCALE_WIDTH = 128


class Targets(list[ParamSpec]):
    """A list of `ParamSpec` that prints as a table."""

    def __repr__(self) -> str:
        def format_method(row: ParamSpec) -> str:
            return row.method + (f", lr up to x{row.lr_scale:g}" if row.lr_scale != 1 else "")

        rows = [(row.name, "x".join(map(str, row.shape)), row.role, format_method(row)) for row in self]
        return format_table([("name", "shape", "role", "method"), *rows])


def describe_targets(
    model: nn.Module,
    config: SpecPrecConfig | dict[str, Any] | None = None,
    *,
    target_modules: str | Sequence[str] | None = None,
) -> Targets:
    """List each trainable parameter's role and methods. `target_modules` is Trainer's `optim_target_modules`."""
    return Targets(build_param_specs(model, as_config(config), target_modules).values())


def build_param_specs(
    model: nn.Module,
    config: SpecPrecConfig,
    target_modules: str | Sequence[str] | None,
    extra_parameters: Collection[Tensor] = (),
) -> dict[Tensor, ParamSpec]:
    """Return the specs of the trainable parameters, and of `extra_parameters` even if they are frozen."""
    roles = assign_roles(model, extra_parameters)
    matrix_specs = {info.name: split_into_matrices(info, role) for info, role in roles if role in HIDDEN_ROLES}
    hidden_matrices = [(info, role) for info, _ in roles for role, _ in matrix_specs.get(info.name, ())]
    base_optimizer = {"adamw": "AdamW", "sgd": "SGD"}[config.base_optimizer]
    if {config.oja_targets, config.jacobi_targets} <= {"none", ("none",)}:
        raise ValueError(
            f"oja_targets and jacobi_targets are both 'none', which is {base_optimizer}: select it with --optim."
        )
    is_allowed = compile_selector(
        "optim_target_modules", target_modules or "all", hidden_matrices, match_substring=True
    )
    hidden_matrices = [entry for entry in hidden_matrices if is_allowed(*entry)]
    # A preset's targets need not match anything, unlike those that the user named.
    explicit_options = json.loads(config.to_json())
    uses_oja, uses_jacobi = (
        compile_selector(option, getattr(config, option), hidden_matrices, must_match=option in explicit_options)
        for option in ("oja_targets", "jacobi_targets")
    )

    # The multipliers match the other parameters' updates to the hidden matrices'. Without any, the run is AdamW's.
    max_lr_scales = _get_max_lr_scales(model, {role for _, role in roles}, config) if hidden_matrices else {}
    # A user who has narrowed the targets has left the head out.
    preconditions_head = (
        config.precondition_head
        and (config.jacobi_targets, config.curvature, target_modules or None) == ("all", "kronecker", None)
        and any(info.parameter.requires_grad for info, _ in hidden_matrices)
    )
    param_specs: dict[Tensor, ParamSpec] = {}
    for info, role in roles:
        selected_specs = tuple(
            replace(spec, oja=uses_oja(info, matrix_role), jacobi=uses_jacobi(info, matrix_role))
            if is_allowed(info, matrix_role)
            else spec
            for matrix_role, spec in matrix_specs.get(info.name, ())
        )
        if preconditions_head and not selected_specs:
            selected_specs = split_vocabulary(info, role)
        if not any(spec.oja or spec.jacobi for spec in selected_specs) or info.parameter.is_complex():
            selected_specs = ()
        if config.factored_embeddings and config.base_optimizer == "adamw" and not selected_specs:
            selected_specs = split_factored(info, role)
        lr_scale = 1.0 if info.is_adapter else max_lr_scales.get(role, 1.0)
        if lr_scale > 1:
            # AdamW's optimal learning rate rises as the width falls for hidden layers, but not for the other roles.
            width = (info.shape[1:] if role == "head" else info.shape[-1:]).numel()
            lr_scale = max(1.0, lr_scale * min(1, width / _FULL_LR_SCALE_WIDTH))
        param_specs[info.parameter] = ParamSpec(
            info.name, role, tuple(info.shape), selected_specs, lr_scale, base_optimizer
        )
    return param_specs


def _get_max_lr_scales(model: nn.Module, roles: set[str], config: SpecPrecConfig) -> dict[str, float]:
    """Return the maximum learning rate multiplier of each role."""
    embedding_scale = config.embedding_lr_scale
    if "tied embedding" in roles:
        # At a higher learning rate, position embeddings would dominate the tied token embeddings.
        embedding_scale = min(embedding_scale, config.head_lr_scale)
    if any(len(info.shape) > 1 and not info.parameter.requires_grad for info in iter_parameter_info(model)):
        # Frozen embeddings or matrices indicate a fine-tune, even if the trainable ones look newly initialized.
        embedding_scale = 1.0
    head_scale = config.head_lr_scale
    return {
        "embedding": embedding_scale,
        "head": head_scale,
        "tied embedding": head_scale,
        "norm": config.norm_lr_scale,
    }
