"""The state of one side of a Kronecker preconditioner, in either of two layouts that give the same update.

The standard layout caches the inverse square root P, at 6 bytes for each element of a block. The compact one takes 3.
It keeps one triangle of the factor, and S = diag(d + damping)^(-1/4)·Qᵀ, whose normalized rows are the basis and from
which each step computes P = SᵀS. A diagonal side has no basis, and if it is compact, P follows its factor at once.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ..config import SpecPrecConfig
from ..kernels.backend import Backend
from ..ops import kronecker, symmetric
from ..ops.batched import assign_where
from ..ops.dtypes import get_matmul_dtype
from . import curvature
from .curvature import Blocks
from .state import BLOCK_FIELDS, State, create_block_state

_FIELDS = (*BLOCK_FIELDS, "inverse_sqrt", "scaled_basis")
# Such a block has at most 120 pairs, and is small enough for the size of its rotation count to matter.
_MAX_UINT8_COUNT_SIZE = 16


def create_side_state(
    side: str, shape: tuple[int, int, int], dtype: torch.dtype, is_compact: bool, device: torch.device
) -> State:
    """`shape` is (count, block_count, block_size), and `dtype` is the factor's."""
    blocks, size = select_side(create_block_state(side, shape, device, dtype, torch.bfloat16), side), shape[-1]
    identity = blocks["basis"]
    if size == 1:
        blocks = {"factor": blocks["factor"]}
    elif is_compact:
        factor = symmetric.create_zero_triangles(shape, device, dtype)
        counts = blocks["rotation_count"].to(torch.uint8 if size <= _MAX_UINT8_COUNT_SIZE else torch.float32)
        blocks = {"factor": factor, "scaled_basis": identity, "rotation_count": counts}
    blocks |= {} if is_compact else {"inverse_sqrt": identity}
    return {f"{side}_{field}": tensor for field, tensor in blocks.items()}


def select_side(state: State, side: str) -> State:
    """One side's tensors, without the prefix of their keys."""
    return {field: state[key] for field in _FIELDS if (key := f"{side}_{field}") in state}


def get_inverse_sqrt(state: State, side: str, damping: float) -> Tensor:
    if (cached := state.get(f"{side}_inverse_sqrt")) is not None:
        return cached
    if (scaled_basis := state.get(f"{side}_scaled_basis")) is None:
        return _compute_diagonal_inverse_sqrt(state[f"{side}_factor"], damping)
    scaled_basis = scaled_basis.to(get_matmul_dtype(scaled_basis.device))
    return scaled_basis.mT @ scaled_basis


def update_factor_(state: State, side: str, matrices: Tensor, rate: Tensor, backend: Backend) -> None:
    factor = state[f"{side}_factor"]
    if f"{side}_scaled_basis" in state:
        backend.update_factor_(unpacked := symmetric.unpack_triangle(factor), matrices, rate)
        symmetric.pack_triangle_(factor, unpacked)
    else:
        backend.update_factor_(factor, matrices, rate)


def refresh_blocks_(
    blocks: State, mask: Tensor, sweep_count: int, damping: float, config: SpecPrecConfig, backend: Backend
) -> None:
    """Make P follow the factor. `blocks` is a result of `select_side` with one index per block, as `mask` has."""
    dtype = get_matmul_dtype(mask.device)
    if "rotation_count" not in blocks:
        if "inverse_sqrt" in blocks:
            assign_where(mask, blocks["inverse_sqrt"], _compute_diagonal_inverse_sqrt(blocks["factor"], damping))
        return
    expanded = _expand_blocks(blocks, damping)
    curvature.update_basis_(expanded, mask, sweep_count, damping, config, backend, dtype)
    if "scaled_basis" in blocks:
        row_scales = (expanded.eigenvalues.clamp(min=0) + damping).pow(-0.25)
        assign_where(mask, blocks["scaled_basis"], expanded.basis * row_scales.unsqueeze(-1))
    else:
        result = kronecker.compute_inverse_sqrt(expanded.basis.to(dtype), expanded.eigenvalues, damping)
        assign_where(mask, blocks["inverse_sqrt"], result)


def compute_metrics(state: State, side: str, damping: float) -> dict[str, Tensor]:
    return curvature.compute_metrics(_expand_blocks(select_side(state, side), damping), damping)


def _expand_blocks(blocks: State, damping: float) -> Blocks:
    """The fields of the standard layout, which are computed where `blocks` does not store them."""
    factor = blocks["factor"]
    if "basis" in blocks:
        return Blocks(*(blocks[field] for field in BLOCK_FIELDS))
    if "scaled_basis" not in blocks:
        return Blocks(factor, torch.ones_like(factor), factor[..., 0].float(), torch.zeros_like(factor[..., 0, 0]))
    scaled_basis = blocks["scaled_basis"].float()
    eigenvalues = scaled_basis.square().sum(-1).pow(-2) - damping
    basis = normalize(scaled_basis, dim=-1)
    return Blocks(symmetric.unpack_triangle(factor), basis, eigenvalues, blocks["rotation_count"])


def _compute_diagonal_inverse_sqrt(factor: Tensor, damping: float) -> Tensor:
    return (factor.float() + damping).rsqrt_()
