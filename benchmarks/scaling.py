"""What FSDP2 costs one rank at real model sizes, without a GPU: `python -m benchmarks.scaling --ranks 8 64`.

The real step runs on meta tensors in torch's fake process group, as the rank with the most state. It uses the Triton
backend, but runs no kernel, and counts the collectives without running them. Weights and gradients are fp32.
"""

import argparse
import contextlib
import io
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import count
from math import prod
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, _mesh_resources
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM, PreTrainedConfig
from triton.runtime.jit import KernelInterface

from hf_specprec import create_optimizer
from hf_specprec.algorithms.schedule import get_phase
from hf_specprec.distributed.dtensor import to_local
from hf_specprec.distributed.stage import COMM_DTYPE
from hf_specprec.kernels import backend
from hf_specprec.optim import weight_stats
from hf_specprec.optim.finite_check import FiniteCheck
from hf_specprec.optim.optimizer import SpecPrec

from .model_configs import LLAMA_8B, LLAMA_70B, MIXTRAL_8X7B
from .saved import RESULTS, append_record
from .timing import set_step_count

SCALING = RESULTS / "scaling.jsonl"
MODELS = {"Llama-8B": LLAMA_8B, "Llama-70B": LLAMA_70B, "Mixtral-8x7B": MIXTRAL_8X7B}
_MESH_IDS = count()


class MemoryTracker(TorchDispatchMode):
    """Counts the bytes of the meta storages that were allocated in this mode and are still alive."""

    def __init__(self) -> None:
        super().__init__()
        self.current_bytes = self.peak_bytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        result = function(*args, **(kwargs or {}))
        inputs = {leaf.untyped_storage() for leaf in tree_leaves([args, kwargs]) if isinstance(leaf, torch.Tensor)}
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor) and leaf.is_meta and (storage := leaf.untyped_storage()) not in inputs:
                self._add_bytes(storage.nbytes())
                weakref.finalize(storage, self._add_bytes, -storage.nbytes())
        return result

    def _add_bytes(self, size: int) -> None:
        self.current_bytes += size
        self.peak_bytes = max(self.peak_bytes, self.current_bytes)

    def measure_peak_increase(self, function: Callable[[], object]) -> int:
        initial_bytes = self.peak_bytes = self.current_bytes
        function()
        return self.peak_bytes - initial_bytes


@contextlib.contextmanager
def simulate_rank(rank: int, world_size: int) -> Iterator[Counter]:
    """Yields the running count of collectives and of bytes sent."""
    traffic = Counter()
    # Loaded first, so that no kernel module imports a patched function.
    backend.load_triton_backend()

    def count_all_to_all(output, packed, output_splits, input_splits, group):
        traffic.update(collectives=1, sent_bytes=(sum(input_splits) - input_splits[rank]) * packed.element_size())

    modules = [module for name, module in sys.modules.items() if name.startswith("hf_specprec.")]
    dtype_users = [module for module in modules if hasattr(module, "get_matmul_dtype")]
    patches = [
        (dist, "all_to_all_single", count_all_to_all),
        (dist, "all_reduce", lambda *_, **__: traffic.update(collectives=1)),
        (KernelInterface, "__getitem__", lambda *_: lambda *_, **__: None),
        *((module, "get_matmul_dtype", lambda device: torch.bfloat16) for module in dtype_users),
        # DTensor's cost model queries the device count, which the meta device does not have.
        (_mesh_resources, "num_devices_per_host", lambda device_type: 8),
        # These two read tensor values.
        (FiniteCheck, "copy_counts_to_host", lambda self: None),
        (weight_stats, "sample_weight_stats", lambda handle: weight_stats.WeightStats(False, 1.0)),
    ]
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)
    with contextlib.ExitStack() as stack:
        stack.callback(dist.destroy_process_group)
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        yield traffic


def create_sharded_optimizer(config: PreTrainedConfig, world_size: int) -> SpecPrec:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    # Without a unique name, torch's caches would confuse the mesh with an equal one of an earlier process group.
    mesh = DeviceMesh("meta", list(range(world_size)), mesh_dim_names=(f"shards {next(_MESH_IDS)}",))
    optimizer = create_optimizer(model, lr=1e-5, weight_decay=0.1)
    optimizer.get_backend = lambda device: backend.load_triton_backend()

    def shard_param(param: torch.Tensor) -> DTensor:
        shards, _ = Shard(0)._split_tensor(param.detach(), world_size, with_padding=False)
        local_tensor = shards[dist.get_rank()].clone()
        return DTensor.from_local(local_tensor, mesh, [Shard(0)], shape=param.shape, stride=param.stride())

    for group in optimizer.param_groups:
        group["params"] = [shard_param(param).requires_grad_() for param in group["params"]]
        for param in group["params"]:
            param.grad = param.detach()
    return optimizer


def summarize_owners(config: PreTrainedConfig, world_size: int) -> tuple[int, float]:
    """The rank that owns the most state, and the bytes per weight that all ranks send in a step."""
    with simulate_rank(0, world_size):
        optimizer = create_sharded_optimizer(config, world_size)
        total_numel = sum(prod(handle.spec.shape) for handle in optimizer.get_plan().handles)
        sharded_state, state_bytes, sent_numel = optimizer._sharded_state, Counter(), 0
        for stage in sharded_state.stages:
            for unit, (layout, rows, owner) in zip(stage.units, stage.transfers, strict=True):
                state_bytes[owner] += sharded_state.get_state_bytes(unit)
                sent_numel += prod(unit.shape) - layout.count_elements(owner, rows)
    # Each element is sent twice: as a gradient and as an update.
    return max(state_bytes, key=state_bytes.get), 2 * COMM_DTYPE.itemsize * sent_numel / total_numel


def measure_scaling(config: PreTrainedConfig, world_size: int) -> dict:
    rank, sent_bytes_per_weight = summarize_owners(config, world_size)
    with simulate_rank(rank, world_size) as traffic:
        optimizer = create_sharded_optimizer(config, world_size)
        # `state_bytes`, which the summary also calls, creates meta tensors that the tracker would count.
        total_state_bytes, optimizer._summary_has_matrices = optimizer.state_bytes(), True
        phases = (get_phase(step, optimizer.config) for step in count(2))
        step = next(phase.step for phase in phases if phase.update_factors and phase.update_basis)
        with MemoryTracker() as tracker:
            set_step_count(optimizer, step - 1)
            optimizer.get_plan()
            state_bytes = sum(to_local(tensor).nbytes for tensor in _iter_state_tensors(optimizer))
            traffic.clear()
            step_peak_bytes, step_traffic = tracker.measure_peak_increase(optimizer.step), dict(traffic)
            save_peak_bytes = tracker.measure_peak_increase(optimizer._shard_state_)
        largest_tensor_bytes = max(tensor.nbytes for tensor in _iter_state_tensors(optimizer))
    return {
        "state_bytes": state_bytes,
        "step_peak_bytes": step_peak_bytes,
        "save_peak_bytes": save_peak_bytes,
        "largest_tensor_bytes": largest_tensor_bytes,
        **step_traffic,
        "imbalance": round(state_bytes * world_size / total_state_bytes, 3),
        "sent_bytes_per_weight": round(sent_bytes_per_weight, 2),
    }


def _iter_state_tensors(optimizer: SpecPrec) -> Iterator[torch.Tensor]:
    return (tensor for state in optimizer.state.values() for tensor in state.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", nargs="+", type=int, default=[8, 64], help="the world sizes")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    args = parser.parse_args()
    for name in args.models:
        for world_size in args.ranks:
            record = {"model": name, "ranks": world_size} | measure_scaling(MODELS[name], world_size)
            append_record(SCALING, record)
            print(record, flush=True)


if __name__ == "__main__":
    main()
