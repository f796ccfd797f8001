"""The tensors of a rule's state. The keys written here are those of checkpoints.

Each tensor has one index of its first dimension per matrix. Constant ones are created expanded, without memory.
"""

import torch
from torch import Tensor

from ..ops import oja
from ..ops.batched import expand_constant

State = dict[str, Tensor]

GATE_KEYS = ("oja_ratio_history", "oja_ratio", "oja_measurement_count", "oja_sample_count", "oja_gate")
BLOCK_FIELDS = ("factor", "basis", "eigenvalues", "rotation_count")
NONZERO_SUFFIXES = ("_basis", "_inverse_sqrt", "oja_eigenvector", "oja_ratio", "oja_ratio_history")
"""Training never makes these all zero, and could not leave that state. Zeroing one restores its initial value."""


def create_scalars(count: int, device: torch.device, *keys: str) -> State:
    return dict.fromkeys(keys, expand_constant(0, (count, 1, 1), device, torch.float32))


def create_block_state(
    prefix: str, shape: tuple[int, int, int], device: torch.device, factor_dtype: torch.dtype, basis_dtype: torch.dtype
) -> State:
    """A block-diagonal factor A, its basis Qᵀ and the diagonal of QᵀAQ. `shape` is (count, block_count, block_size)."""
    size = shape[-1]
    return {
        f"{prefix}_factor": expand_constant(0, (*shape, size), device, factor_dtype),
        f"{prefix}_basis": torch.eye(size, dtype=basis_dtype, device=device).expand(*shape, size),
        f"{prefix}_eigenvalues": expand_constant(1, shape, device, torch.float32),
        f"{prefix}_rotation_count": expand_constant(0, shape[:2], device, torch.float32),
    }


def create_oja_state(count: int, width: int, device: torch.device) -> State:
    # A separate generator leaves the user's random stream alone and gives every rank the same start.
    start = torch.randn(width, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    return {
        "oja_eigenvector": (start / start.norm()).to(device).expand(count, 1, width),
        "oja_ratio_history": expand_constant(1, (count, 1, oja.HISTORY_LENGTH), device, torch.float32),
        "oja_ratio": expand_constant(1, (count, 1, 1), device, torch.float32),
    } | create_scalars(count, device, "oja_measurement_count", "oja_sample_count", "oja_gate")


def get_gate_state(state: State) -> oja.GateState:
    return oja.GateState(*(state[key] for key in GATE_KEYS))


def merge_into_pool(entries: list[tuple[State, str]], batch_dims: int = 1) -> Tensor:
    """Concatenate `state[key]` of each entry over its first `batch_dims` dimensions, and replace it with a view."""
    tensors = [state[key] for state, key in entries]
    sizes = [tensor.shape[:batch_dims].numel() for tensor in tensors]
    pool = tensors[0].new_empty(sum(sizes), *tensors[0].shape[batch_dims:])
    for (state, key), tensor, view in zip(entries, tensors, pool.split(sizes), strict=True):
        state[key] = view.view(tensor.shape).copy_(tensor)
    return pool
