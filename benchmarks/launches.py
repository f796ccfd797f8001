"""Count a step's launches and Python calls without a GPU: `python -m benchmarks.launches`.

The step takes the Triton path with an accelerator's bucket sizes. Kernels are counted, not run. A launch is a kernel
or a torch operator other than a view or an allocation. A CUDA graph replays the same launches.
"""

import contextlib
import cProfile
import io
import pstats
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.jit import KernelInterface

from hf_specprec import create_optimizer
from hf_specprec.algorithms.schedule import get_phase
from hf_specprec.kernels.backend import load_triton_backend
from hf_specprec.ops import dtypes, grad_norm
from hf_specprec.optim import bucket
from hf_specprec.optim.optimizer import SpecPrec

from .saved import RESULTS, append_record
from .timing import set_step_count

LAUNCHES = RESULTS / "launches.jsonl"
BLOCK_SIZE = 16
_FREE_OPERATORS = ("empty", "new_empty", "promote_types", "_unsafe_view", "_record_function", "_local_scalar")


def is_launch(function: Any) -> bool:
    name = function.overloadpacket.__name__
    # On a GPU, a tensor made from the host's numbers is a copy to the device.
    return name == "lift_fresh" or not function.is_view and not name.startswith(_FREE_OPERATORS)


@contextlib.contextmanager
def simulate_accelerator(has_bf16: bool = True) -> Iterator[None]:
    """An accelerator's bucket sizes and workspace dtype on the CPU, with or without native bf16 products."""
    dtypes.get_matmul_dtype.cache_clear()
    try:
        with (
            mock.patch.object(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_bf16}),
            mock.patch.object(bucket, "_CPU_BUCKET_NUMEL", bucket._ACCELERATOR_BUCKET_NUMEL),
            mock.patch.object(grad_norm, "get_workspace_dtype", lambda device: torch.bfloat16),
            contextlib.redirect_stdout(io.StringIO()),
        ):
            yield
    finally:
        dtypes.get_matmul_dtype.cache_clear()


def replace_kernels(callback: Callable[..., None]) -> contextlib.AbstractContextManager:
    """Call `callback(kernel, grid, *args, **keywords)` instead of launching a kernel."""
    return mock.patch.object(
        KernelInterface,
        "__getitem__",
        lambda kernel, grid: lambda *args, **kwargs: callback(kernel, grid, *args, **kwargs),
    )


def create_matrix_optimizer(shapes: list[tuple[int, int]], dtype=torch.float32, backend=None, **options) -> SpecPrec:
    """An optimizer for hidden matrices of these shapes, which keep their gradients. All have Oja, the costlier case."""
    model = torch.nn.ModuleList(torch.nn.Linear(columns, rows, bias=False, dtype=dtype) for rows, columns in shapes)
    for param in model.parameters():
        param.grad = torch.randn_like(param)
    model.head = torch.nn.Linear(1, 1).requires_grad_(False)
    optimizer = create_optimizer(
        model, {"block_size": BLOCK_SIZE, "oja_targets": "all"} | options, lr=1e-4, weight_decay=0.1
    )
    optimizer.get_backend = lambda device: backend or load_triton_backend()
    return optimizer


def prepare_phase(optimizer: SpecPrec, update_factors: bool = False, update_basis: bool = False) -> None:
    """Make the next step a late one of this phase, on a plan that has already run."""
    phases = (get_phase(step, optimizer.config) for step in range(1_000, 2_000))
    step = next(
        each.step for each in phases if (each.update_factors, each.update_basis) == (update_factors, update_basis)
    )
    set_step_count(optimizer, step - 2)
    optimizer.step()


class _LaunchCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += is_launch(function)
        return function(*args, **(kwargs or {}))

    def count_kernel(self, *args, **keywords) -> None:
        self.count += 1


def count_launches(shapes: list[tuple[int, int]], **phase: bool) -> int:
    counter = _LaunchCounter()
    with simulate_accelerator(), replace_kernels(counter.count_kernel):
        prepare_phase(optimizer := create_matrix_optimizer(shapes), **phase)
        counter.count = 0
        with counter:
            optimizer.step()
    return counter.count


def count_python_calls(shapes: list[tuple[int, int]]) -> int:
    """In an update-only step, as cProfile counts them: Python's functions and built-in ones."""
    with simulate_accelerator(), replace_kernels(lambda *args, **keywords: None):
        prepare_phase(optimizer := create_matrix_optimizer(shapes))
        with cProfile.Profile() as profile:
            optimizer.step()
    return pstats.Stats(profile).total_calls


def measure_counts() -> dict[str, float]:
    """What one further parameter, shape or block size adds. Sides that are multiples of 16 share one block size."""
    shapes = [(32, 32), (32, 64), (64, 32), (48, 64), (64, 48)]
    one_shape, five_shapes, two_block_sizes = shapes[:1], shapes, [(32, 32), (32, 24)]

    def count_extra(matrices: list[tuple[int, int]], **phase: bool) -> int:
        return count_launches(matrices, **phase) - count_launches(matrices)

    per_shape = (count_launches(five_shapes) - count_launches(one_shape)) / 4
    basis = count_extra(one_shape, update_basis=True)
    return {
        "calls per parameter": (count_python_calls(120 * one_shape) - count_python_calls(20 * one_shape)) / 100,
        "update per step": count_launches(one_shape) - per_shape,
        "update per shape": per_shape,
        "factors per shape": (
            count_extra(five_shapes, update_factors=True) - count_extra(one_shape, update_factors=True)
        )
        / 4,
        "basis per shape": (count_extra(five_shapes, update_basis=True) - basis) / 4,
        "basis per block size": count_extra(two_block_sizes, update_basis=True) - basis,
    }


if __name__ == "__main__":
    append_record(LAUNCHES, record := measure_counts())
    print(record)
