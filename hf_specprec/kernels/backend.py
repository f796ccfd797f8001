"""The operations that have both a PyTorch definition and a Triton kernel, and the choice between the two."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops import momentum, oja, weight_update
from ..ops.dtypes import get_matmul_dtype


class Backend(NamedTuple):
    """Each operation has the signature of its namesake in `ops`."""

    name: str
    uses_kernels: bool
    """Kernels take pointer tables where `ops` takes tensors, and read nothing else that changes between steps."""
    partial_sum_count: int
    compute_sq_norms_: Callable[..., None]
    update_grad_scale_: Callable[..., None]
    normalize_gradients: Callable[..., Tensor]
    update_momentum_: Callable[..., momentum.MomentumOutput]
    update_quantized_momentum_: Callable[..., momentum.MomentumOutput]
    precondition: Callable[[Tensor | None, Tensor, Tensor | None], Tensor]
    update_factor_: Callable[[Tensor, Tensor, Tensor], None]
    compute_half_angles: Callable[..., tuple[Tensor, Tensor]]
    compute_cayley_terms_: Callable[..., Tensor]
    project: Callable[[Tensor, Tensor], oja.Projection]
    apply_oja_: Callable[..., oja.Direction]
    scale_update_: Callable[..., weight_update.Update]
    update_trace_: Callable[..., None]
    update_multipliers_: Callable[..., None]
    apply_matrix_update_: Callable[..., None]
    store_matrix_update_: Callable[..., None]
    compute_grad_sq_norm_: Callable[..., None]
    step_adamw_: Callable[..., None]


_MODULE_NAMES = (
    *("adamw", "givens", "grad_norm", "kronecker", "momentum", "oja"),
    *("step_control", "step_size", "update_trace", "weight_update"),
)


def _collect_operations(package: str) -> list[Any]:
    modules = (import_module(f"..{package}.{name}", __package__) for name in _MODULE_NAMES)
    functions = {name: value for module in modules for name, value in vars(module).items()}
    return [functions[name] for name in Backend._fields[3:]]


TORCH_BACKEND = Backend("PyTorch", False, 1, *_collect_operations("ops"))


def load_triton_backend() -> Backend:
    from .grad_norm import PARTIAL_SUM_COUNT

    return Backend("Triton", True, PARTIAL_SUM_COUNT, *_collect_operations("kernels"))


@cache
def get_backend(device: torch.device) -> Backend:
    """Triton if it can run on this device. Otherwise PyTorch, with the reason in its name."""
    if device.type != "cuda":
        return TORCH_BACKEND
    if get_matmul_dtype(device) != torch.bfloat16:
        return TORCH_BACKEND._replace(name="PyTorch (this GPU has no bf16)")
    try:
        backend = load_triton_backend()
        # A first launch needs a C compiler and a writable cache, and only a launch shows whether it has them.
        with torch.cuda.device(device):
            backend.compute_cayley_terms_(*torch.zeros(3, 1, 16, 16, dtype=torch.bfloat16, device=device))
    except Exception as error:
        return TORCH_BACKEND._replace(name=f"PyTorch (Triton cannot run: {type(error).__name__}: {error})")
    return backend
