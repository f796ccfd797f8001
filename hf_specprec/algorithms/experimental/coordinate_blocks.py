"""One curvature block for each run of `block_size` coordinates, applied as a signed, damped inverse.

A Fisher block averages g·gᵀ. A Hessian block averages z·(Hz)ᵀ, whose mean is its part of H.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...config import SpecPrecConfig
from ...kernels.backend import TORCH_BACKEND
from ...ops.batched import assign_where, expand_constant, frobenius_norm
from ...ops.dtypes import TINY
from ...ops.grad_norm import GradScale
from .. import curvature
from ..curvature import Blocks
from ..schedule import StepPhase
from ..state import State, create_block_state, create_scalars
from . import signed_inverse

# A block of pure noise has eigenvalues up to 2·√(size·variance), and more while it averages few samples.
_NOISE_EDGE = 3.0


def create_state(count: int, numel: int, config: SpecPrecConfig, device: torch.device) -> State:
    size = min(config.block_size, numel)
    shape = count, math.ceil(numel / size), size
    state = create_block_state("block", shape, device, torch.float32, torch.float32)
    if config.curvature == "hessian":
        state["hessian_variance"] = expand_constant(0, (*shape[:2], 1), device, torch.float32)
    return state | create_scalars(count, device, "factor_bias_correction")


def precondition_(state: State, gradients: Tensor, grad: GradScale, phase: StepPhase, config: SpecPrecConfig) -> Tensor:
    """Update the blocks as `phase` requires, and apply their inverse."""
    vectors = _split_into_blocks(state, gradients)
    if phase.update_factors and config.curvature == "fisher":
        _update_factor_(state, vectors.unsqueeze(-1) * vectors.unsqueeze(-2), grad.has_nonzero_grad, phase)
    if phase.update_basis:
        _update_basis_(state, grad.is_active, phase, config)
    blocks = state["block_basis"], state["block_eigenvalues"]
    result = signed_inverse.apply_signed_inverse(vectors, *blocks, config.damping, config.trust_radius)
    return result.flatten(1)[:, : gradients[0].numel()].reshape(gradients.shape)


def update_hessian_(state: State, probes: Tensor, products: Tensor, phase: StepPhase) -> None:
    """Take in H·z. The rest of H adds noise to each block, whose variance is tracked too."""
    probes, products = _split_into_blocks(state, probes), _split_into_blocks(state, products)
    products = products / products.abs().amax((1, 2), keepdim=True).clamp(min=TINY)
    rms = frobenius_norm(products) / math.sqrt(products[0].numel())
    products = torch.where(rms > 0, products / rms, 0.0)
    half = probes.unsqueeze(-1) * (products / 2).unsqueeze(-2)
    rate = _update_factor_(state, half + half.mT, rms > 0, phase)
    variance = products.square().mean(-1, keepdim=True) / 2
    state["hessian_variance"].mul_((1 - rate).square()).add_(rate.square() * variance)


def _update_factor_(state: State, sample: Tensor, mask: Tensor, phase: StepPhase) -> Tensor:
    rate = curvature.update_bias_correction_(state["factor_bias_correction"], mask, phase.factor_rate)
    state["block_factor"].lerp_(sample, rate.unsqueeze(-1))
    return rate


def _update_basis_(state: State, mask: Tensor, phase: StepPhase, config: SpecPrecConfig) -> None:
    # Trainer can switch fp32 products on a GPU to TF32, whose ten bits can change an eigenvalue's sign.
    dtype, eigenvalues = torch.float64 if mask.is_cuda else torch.float32, state["block_eigenvalues"]
    block_mask, sweep_count = (
        mask.expand(-1, eigenvalues.shape[1], 1).flatten(),
        curvature.get_sweep_count(phase, config),
    )
    blocks = Blocks.from_state(state, "block").flatten_matrices()
    curvature.update_basis_(blocks, block_mask, sweep_count, config.damping, config, TORCH_BACKEND, dtype)
    if config.curvature == "hessian":
        noise = _NOISE_EDGE * (eigenvalues.shape[-1] * state["hessian_variance"]).sqrt()
        bounded = signed_inverse.add_noise_margin(eigenvalues, noise)
        scale = bounded.abs().mean((1, 2), keepdim=True)
        assign_where(mask, eigenvalues, torch.where(scale > 0, bounded / scale, 1.0))


def _split_into_blocks(state: State, matrices: Tensor) -> Tensor:
    block_count, size = state["block_eigenvalues"].shape[1:]
    return pad(matrices.flatten(1), (0, block_count * size - matrices[0].numel())).unflatten(1, (block_count, size))
