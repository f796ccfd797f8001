"""What replaying a CUDA graph requires, checked on a CPU. Kernels are recorded, not run."""

from collections import defaultdict

import pytest
import torch
from helpers import create_llama
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hf_specprec import create_optimizer
from hf_specprec.kernels.backend import load_triton_backend
from hf_specprec.optim.context import PlanContext

launches = pytest.importorskip("benchmarks.launches", reason="Triton has builds for Linux only")

HOST_READS = {"item", "tolist", "numpy", "__bool__", "__float__", "__int__", "__index__", "nonzero", "tensor"}


class HostReadGuard(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function.__name__ not in HOST_READS
        return function(*args, **kwargs or {})


class Trace(TorchDispatchMode):
    """Every operator and kernel with its scalars and addresses. A temporary's address is its allocation's ordinal."""

    def __init__(self):
        super().__init__()
        self.calls, self._temporaries = [], {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.record(function, args, kwargs)
        inputs = {leaf.untyped_storage() for leaf in tree_leaves([args, kwargs]) if isinstance(leaf, torch.Tensor)}
        result = function(*args, **kwargs or {})
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor) and leaf.untyped_storage() not in inputs:
                self._temporaries[leaf.untyped_storage()] = f"temporary {len(self._temporaries)}"
        return result

    def record(self, function, *args, **keywords):
        self.calls.append((function, [self._describe(leaf) for leaf in tree_leaves([args, keywords])]))

    def _describe(self, value):
        if not isinstance(value, torch.Tensor):
            return repr(value)
        storage = value.untyped_storage()
        return self._temporaries.get(storage, storage.data_ptr()), value.storage_offset(), value.shape, value.stride()


@pytest.mark.parametrize(
    ("dtype", "preset"), [(torch.float32, "full"), (torch.bfloat16, "full"), (torch.bfloat16, "lean")], ids=str
)
def test_a_launched_method_repeats_its_operators_addresses_and_scalars(dtype, preset, monkeypatch):
    """The learning rate, the betas, the decay and the gradients' addresses change, and some gradients are absent."""
    traces = defaultdict(list)

    def launch_and_trace(method, *args):
        trace = Trace()
        with launches.replace_kernels(trace.record), HostReadGuard(), trace:
            method(*args)
        traces[method, *args].append(trace.calls)

    monkeypatch.setattr(PlanContext, "get_launcher", lambda *_: launch_and_trace)
    with launches.simulate_accelerator():
        model, retained = create_llama(hidden_size=32).to(dtype), []
        optimizer = create_optimizer(model, {"preset": preset, "block_size": 16}, lr=4e-4)
        optimizer.get_backend = lambda device: load_triton_backend()
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=20)
        for step in range(18):
            for index, param in enumerate(model.parameters()):
                retained.append(torch.randn_like(param))
                param.grad = None if (step + index) % 5 == 0 else retained[-1]
            optimizer.param_groups[0]["weight_decay"] = 0.1 * (step % 2)
            # The unrun kernels leave the norms undefined, which must not count as skipped steps.
            optimizer.finite_check.counts.zero_()
            optimizer.step()
            scheduler.step()

    names = {method.__name__ for method, *_ in traces}
    assert names == {
        "compute_sq_norm_",
        "update_grad_scale_",
        "_update_factors_",
        "_update_bases_",
        "_update_weights_",
        "step_",
    }
    # Only the first step's longer basis update is launched once, so the plan was never rebuilt.
    assert {key[1:] for key, calls in traces.items() if len(calls) == 1} == {(2,)}
    for key, calls in traces.items():
        assert calls[0] and all(each == calls[0] for each in calls), key
