"""Oja as first described, in which v moves before the shrink. The samples are a matrix's rows, or all of it."""

import torch
from torch import Tensor

from ...config import SpecPrecConfig
from ...ops import oja
from ...ops.batched import assign_where
from ..state import State, create_oja_state, get_gate_state


def create_state(like: Tensor, config: SpecPrecConfig) -> State:
    width = like.shape[-1] if config.oja_layout == "rows" else like.shape[1:].numel()
    return create_oja_state(len(like), width, like.device)


def get_samples(state: State, matrices: Tensor) -> Tensor:
    return matrices.reshape(len(matrices), -1, state["oja_eigenvector"].shape[-1]).float()


def update_gate_(state: State, matrices: Tensor, mask: Tensor, config: SpecPrecConfig) -> None:
    samples, gate_state = get_samples(state, matrices), get_gate_state(state)
    rows, width = (torch.full_like(gate_state.gate, size) for size in samples.shape[1:])
    oja.update_gate_stats_(
        gate_state, oja.project(samples, state["oja_eigenvector"]).residual_ratio, mask, rows, width, 1
    )
    assign_where(mask, gate_state.gate, oja.compute_gate(gate_state, width, config.oja_delta, config.oja_tau))


def apply_filter_(state: State, matrices: Tensor, mask: Tensor, config: SpecPrecConfig) -> None:
    samples = get_samples(state, matrices).clone()
    correct_samples_(state, samples, mask, config.oja_delta)
    matrices.copy_(samples.view_as(matrices))


def correct_samples_(state: State, samples: Tensor, mask: Tensor, delta: float) -> None:
    eigenvector = state["oja_eigenvector"]
    oja.update_eigenvector_(eigenvector, samples, oja.project(samples, eigenvector), mask, delta)
    oja.shrink_(samples, eigenvector, oja.project(samples, eigenvector), state["oja_gate"])
