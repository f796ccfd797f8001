"""Count a step's memory traffic without a GPU: `python -m benchmarks.traffic`.

A torch operator moves each of its operands and results once. A Triton kernel moves each address that it loads or stores
once, as its interpreter sees them. Views and allocations are free. The step has weight decay and the gain.
"""

import contextlib
import math
import os
from collections import defaultdict
from collections.abc import Iterator
from unittest import mock

os.environ["TRITON_INTERPRET"] = "1"

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from hf_specprec import SpecPrecConfig
from hf_specprec.algorithms.schedule import get_phase
from hf_specprec.kernels.backend import TORCH_BACKEND

from .interpreter import patch_interpreter
from .launches import create_matrix_optimizer, is_launch, prepare_phase, replace_kernels, simulate_accelerator
from .saved import RESULTS, append_record

TRAFFIC = RESULTS / "traffic.jsonl"
RUN_LENGTH = 5_000
# Two layers of GPT-2-small, with sides and blocks a quarter as long: the same ratios, within reach of the interpreter.
WIDTH, BLOCK_SIZE = 192, 64
SHAPES = 2 * (4 * [(WIDTH, WIDTH)] + [(WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)])
# The backend, where None is Triton; whether the device has bf16 products; and the weights' dtype.
PATHS = {
    "Triton": (None, True, torch.float32),
    "Triton, bf16 weights": (None, True, torch.bfloat16),
    "PyTorch, bf16 products": (TORCH_BACKEND, True, torch.float32),
    "PyTorch, fp32 products": (TORCH_BACKEND, False, torch.float32),
}
_WRITE_ONLY_OPERATORS = ("copy_", "_foreach_copy_", "zero_", "fill_")


class ByteCounter(TorchDispatchMode):
    byte_count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        # Copying a tensor to itself does nothing.
        if is_launch(function) and not (function is torch.ops.aten.copy_.default and args[0] is args[1]):
            inputs = args[1:] if function.overloadpacket.__name__ in _WRITE_ONLY_OPERATORS else args
            tensors = tree_leaves([inputs, args[0] if result is None else result])
            self.byte_count += sum(_count_bytes(each) for each in tensors if isinstance(each, torch.Tensor))
        return result

    @contextlib.contextmanager
    def count_kernels(self) -> Iterator[None]:
        from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

        addresses, launch = defaultdict(list), GridExecutor.__call__

        def launch_and_count(*args, **keywords):
            with _disable_current_modes():
                launch(*args, **keywords)
            self.byte_count += sum(size * len(np.unique(np.concatenate(each))) for (_, size), each in addresses.items())
            addresses.clear()

        def record_addresses(name: str, mask_index: int):
            original = getattr(InterpreterBuilder, name)

            def access(builder, pointers, *others):
                size = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
                addresses[name, size].append(pointers.data[others[mask_index].data.astype(bool)].ravel())
                return original(builder, pointers, *others)

            return mock.patch.object(InterpreterBuilder, name, access)

        loads, stores = record_addresses("create_masked_load", 0), record_addresses("create_masked_store", 1)
        with mock.patch.object(GridExecutor, "__call__", launch_and_count), patch_interpreter(), loads, stores:
            yield


def _count_bytes(tensor: torch.Tensor) -> int:
    """A broadcast dimension is read once."""
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return tensor.element_size() * math.prod(sizes)


def count_bytes_per_weight(path: str, shapes: list[tuple[int, int]] = SHAPES, **phase: bool) -> float:
    backend, has_bf16, dtype = PATHS[path]
    with simulate_accelerator(has_bf16):
        optimizer = create_matrix_optimizer(shapes, dtype, backend, block_size=BLOCK_SIZE)
        with replace_kernels(lambda *args, **keywords: None):
            prepare_phase(optimizer, **phase)
        with ByteCounter() as counter, counter.count_kernels():
            optimizer.step()
    assert not optimizer.skipped_steps
    return counter.byte_count / sum(map(math.prod, shapes))


def measure_traffic(path: str) -> dict:
    """Bytes per weight in an update-only step, and what the other phases add to the mean step of a run."""
    update_bytes, extra_bytes, config = count_bytes_per_weight(path), 0.0, SpecPrecConfig()
    phases = [get_phase(step, config) for step in range(1, RUN_LENGTH + 1)]
    for name in ("update_factors", "update_basis"):
        frequency = sum(getattr(phase, name) for phase in phases) / RUN_LENGTH
        extra_bytes += frequency * (count_bytes_per_weight(path, **{name: True}) - update_bytes)
    return {"path": path, "bytes": round(update_bytes, 1), "more bytes": round(extra_bytes, 1)}


if __name__ == "__main__":
    for path in PATHS:
        append_record(TRAFFIC, record := measure_traffic(path))
        print(record, flush=True)
