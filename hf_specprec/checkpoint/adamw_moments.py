"""AdamW's moments from the state of any update rule. A rule with new state keys adds its case here."""

import re
from dataclasses import replace
from math import prod

import torch
from torch import Tensor

from ..algorithms.momentum_state import read_momentum
from ..ops.dtypes import TINY
from ..ops.symmetric import unpack_triangle
from ..param_spec import MatrixSpec, ParamSpec
from .schema import ParamState, is_adamw_state

# Every rule has this key. Its suffix has the index of a fused parameter's matrix and, under ZeRO, the first expert's.
_GRAD_COUNT_KEY = re.compile(r"grad_count((?:_(\d+))?(?:@(\d+))?)")


def convert_to_adamw_state(state: ParamState, spec: ParamSpec, betas: tuple[float, float], step: int) -> ParamState:
    """Return `step`, `exp_avg` and `exp_avg_sq` as AdamW would hold them after `step` steps.

    The moments of a matrix that `state` lacks are zero, so the results of ZeRO's ranks add up to the whole.
    """
    matches = list(filter(None, map(_GRAD_COUNT_KEY.fullmatch, state)))
    # A loader that fills in AdamW's template leaves zero moments beside a matrix's state.
    if is_adamw_state(state) and not matches:
        return {key: state[key] for key in ("step", "exp_avg", "exp_avg_sq")}
    exp_avg, exp_avg_sq = (torch.zeros(spec.shape, dtype=torch.float32, device="cpu") for _ in betas)
    tensors = {key: tensor for key, tensor in state.items() if key not in ("step", "compensation")}
    for match in matches:
        suffix, matrix_count = match[1], len(state[match[0]])
        matrix_state = {
            key.removesuffix(suffix): tensor.cpu() for key, tensor in tensors.items() if key.endswith(suffix)
        }
        matrix_spec = (spec.matrix_specs or [_infer_matrix_spec(matrix_state, spec.shape)])[int(match[2] or 0)]
        matrix_spec = replace(matrix_spec, matrix_count=matrix_count, matrix_offset=int(match[3] or 0))
        estimates = _estimate_matrix_moments(matrix_state, matrix_spec, betas)
        for moment, estimate, beta in zip((exp_avg, exp_avg_sq), estimates, betas, strict=True):
            view = matrix_spec.view(moment)
            view.copy_(estimate.reshape(view.shape)).mul_(1 - beta**step)
    # Zero moments need the bias correction of a first step.
    step *= any(state[match[0]].any() for match in matches)
    return {"step": torch.tensor(float(step), device="cpu"), "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}


def _infer_matrix_spec(state: ParamState, shape: tuple[int, ...]) -> MatrixSpec:
    """Formats 1 and 2 saved some heads as hidden matrices. A Conv1D's momentum is transposed."""
    rows, columns, (_, saved_rows, saved_columns) = shape[0], prod(shape[1:]), state["momentum_buffer"].shape
    if saved_rows >= rows and saved_columns >= columns:
        return MatrixSpec(1, rows, columns)
    return MatrixSpec(1, columns, rows, transposed=True)


def _estimate_matrix_moments(state: ParamState, spec: MatrixSpec, betas: tuple[float, float]) -> tuple[Tensor, Tensor]:
    """Return the gradient's mean and mean square, without bias, as (matrix_count, rows, columns)."""
    momentum, sq_norm = read_momentum(state, spec), state["grad_sq_norm_ema"]
    if "second_moment" in state:
        corrections = [1 - beta ** state["update_count"].clamp(min=1) for beta in betas]
        mean, mean_square = momentum / corrections[0], state["second_moment"] / corrections[1]
        if "block_factor" not in state:
            return mean, mean_square
        # Behind curvature blocks, the moments do not have the gradient's scale.
        scale = sq_norm / mean_square.sum((1, 2), keepdim=True).clamp(min=TINY)
        return mean * scale.sqrt(), mean_square * scale
    # The gradient's squared norm is distributed over the rows and the columns as these are.
    if "row_sq_norm_ema" in state:
        sides = state["row_sq_norm_ema"].flatten(1), state["column_sq_norm_ema"].flatten(1)
    else:
        sides = _get_diagonal(state["left_factor"], spec.rows), _get_diagonal(state["right_factor"], spec.columns)
    row_shares, column_shares = (side / side.sum(1, keepdim=True).clamp(min=TINY) for side in sides)
    mean = momentum * sq_norm.sqrt()
    # A mean square is at least the squared mean, which bounds AdamW's first update by the learning rate.
    return mean, (sq_norm * row_shares[:, :, None] * column_shares[:, None, :]).maximum(mean.square())


def _get_diagonal(factor: Tensor, length: int) -> Tensor:
    """Return the first `length` entries of each factor's diagonal."""
    blocks = unpack_triangle(factor) if factor.ndim == 3 else factor
    return blocks.diagonal(dim1=-2, dim2=-1).flatten(1)[:, :length].float()
