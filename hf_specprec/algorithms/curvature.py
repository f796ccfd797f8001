"""Block-diagonal curvature factors, and the bases that track them."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..config import SpecPrecConfig
from ..kernels.backend import Backend
from ..ops import jacobi
from ..ops.batched import assign_where
from .schedule import StepPhase
from .state import BLOCK_FIELDS, State

_FIRST_SWEEP_COUNT = 2


class Blocks(NamedTuple):
    """Blocks of one size, from any number of matrices."""

    factor: Tensor
    basis: Tensor
    eigenvalues: Tensor
    rotation_count: Tensor

    @classmethod
    def from_state(cls, state: State, prefix: str) -> "Blocks":
        return cls(*(state[f"{prefix}_{field}"] for field in BLOCK_FIELDS))

    def flatten_matrices(self) -> "Blocks":
        return Blocks(*(tensor.flatten(0, 1) for tensor in self))


def update_bias_correction_(bias_correction: Tensor, mask: Tensor, rate: Tensor | float) -> Tensor:
    """Advance a moving average's bias correction, and return the corrected rate: 1 at first, and 0 outside `mask`."""
    masked_rate = mask.float().mul_(rate)
    return masked_rate / bias_correction.addcmul_(masked_rate, 1 - bias_correction).clamp(min=1e-12)


def get_sweep_count(phase: StepPhase, config: SpecPrecConfig) -> int:
    return _FIRST_SWEEP_COUNT if phase.step == 1 and config.pivots == "threshold" else 1


def update_basis_(
    blocks: Blocks,
    mask: Tensor,
    sweep_count: int,
    damping: float,
    config: SpecPrecConfig,
    backend: Backend,
    dtype: torch.dtype,
) -> None:
    """Rotate the basis of each block in `mask` towards the eigenvectors of its factor, with products in `dtype`."""
    greedy_rotations = config.rotations if config.pivots == "greedy" else None
    operations = backend.compute_half_angles, backend.compute_cayley_terms_
    pivoting = jacobi.Pivoting(config.bits, config.tolerance, damping, greedy_rotations, *operations)
    # No rotation leaves a zero basis, and the host cannot see one that was zeroed through `.data`.
    blocks.basis.diagonal(dim1=1, dim2=2).add_(~blocks.basis[:, 0].any(1, keepdim=True))
    results = jacobi.diagonalize(blocks.factor.to(dtype), blocks.basis.to(dtype), pivoting, sweep_count)
    for target, result in zip(blocks[1:], results, strict=True):
        assign_where(mask, target, result)


def compute_metrics(blocks: Blocks, damping: float) -> dict[str, Tensor]:
    """`blocks` has one index of its first dimension per matrix, and of its second per block."""
    factor, basis, eigenvalues, rotation_count = blocks
    block_count, size = eigenvalues.shape[1:]
    damped = eigenvalues.abs().flatten(1) + damping
    return {
        # One block per matrix stands for the rest, which keeps a logging step cheap.
        "residual": jacobi.compute_residual(factor[:, 0].float(), basis[:, 0]),
        "rotated_share": rotation_count.sum(1) / max(1, block_count * size * (size - 1) // 2),
        "condition": damped.amax(1) / damped.amin(1),
    }
