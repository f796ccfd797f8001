"""The accelerator path without an accelerator: meta tensors have shapes and dtypes, and raise when a value is read."""

import pytest
import torch
from helpers import PRESETS, SingleMatrixHarness, generate_gradients
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.timing import measure_working_memory, set_step_count
from hf_specprec import create_optimizer
from hf_specprec.algorithms.schedule import get_phase
from hf_specprec.optim import finite_check, weight_stats

COPY_OPERATORS = (torch.ops.aten.copy_.default, torch.ops.aten._to_copy.default)


class StrictDeviceMode(TorchDispatchMode):
    """Apply CUDA's rule to meta tensors: only a copy mixes devices, and only a CPU scalar is exempt."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        devices = {tensor.device for tensor in tensors if tensor.ndim or tensor.is_meta}
        if operator not in COPY_OPERATORS and len(devices) > 1:
            raise RuntimeError(f"{operator} received tensors on {devices}.")
        return operator(*args, **kwargs or {})


class ScalarTransferMode(TorchDispatchMode):
    """Let a scalar, or one multiplier per role, move from the meta device to the CPU, where its value is 1."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten._to_copy.default and args[0].is_meta and args[0].shape in ((), (4,)):
            args = (torch.ones(args[0].shape, dtype=args[0].dtype),)
            kwargs = {"device": torch.device("meta")} | kwargs
        return operator(*args, **kwargs or {})


@pytest.fixture
def disable_host_reads(monkeypatch):
    """Replace the intended reads: three before the first update, and the asynchronous copy of the skip counts."""
    monkeypatch.setattr(weight_stats, "sample_weight_stats", lambda handle: weight_stats.WeightStats(True, 1.0))
    monkeypatch.setattr(weight_stats, "estimate_gradient_rank", lambda *_: 4)
    monkeypatch.setattr("hf_specprec.optim.optimizer.are_all_zero", lambda *_: False)
    monkeypatch.setattr(finite_check.FiniteCheck, "copy_counts_to_host", lambda self: None)


def create_optimizer_with_gradients(devices, preset, dtype):
    """One layer on each of `devices`. The first weight has no gradient."""
    model = nn.ModuleList(nn.Linear(13, 13, device=device, dtype=dtype) for device in devices)
    for parameter in list(model.parameters())[1:]:
        parameter.grad = torch.ones_like(parameter)
    return create_optimizer(model, {"preset": preset, "oja_targets": "all", "block_size": 4}, lr=1e-3, weight_decay=0.1)


def test_the_strict_mode_rejects_mixed_devices():
    with StrictDeviceMode(), pytest.raises(RuntimeError, match="received tensors on"):
        torch.ones(2, device="meta").add_(torch.ones(2))


@pytest.mark.usefixtures("disable_host_reads")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("preset", PRESETS)
def test_state_is_on_the_device_of_its_parameter(preset, dtype):
    """The exception is the `step` of a parameter with hidden matrices, from which the host selects the phase."""
    optimizer = create_optimizer_with_gradients(["cpu", "meta", "cpu", "meta", "cpu"], preset, dtype)
    with ScalarTransferMode(), StrictDeviceMode():
        optimizer.step()
    for handle in optimizer.get_handles():
        state = optimizer.state[handle.param]
        expected = dict.fromkeys(state, handle.param.device.type)
        expected |= {"step": "cpu"} if handle.spec.matrix_specs else {}
        assert len(state) >= 3 and {key: tensor.device.type for key, tensor in state.items()} == expected
    assert len({parameter.device for parameter in optimizer.state}) == 2


@pytest.mark.usefixtures("disable_host_reads")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("preset", PRESETS)
def test_no_phase_reads_a_value_on_the_host(preset, dtype):
    optimizer = create_optimizer_with_gradients(["meta"] * 3, preset, dtype)
    phases = (get_phase(step, optimizer.config) for step in range(2, 1600))
    last_steps = {(phase.update_factors, phase.update_basis): phase.step for phase in phases}
    with StrictDeviceMode():
        optimizer.step()
        for step in last_steps.values():
            set_step_count(optimizer, step - 1)
            optimizer.step()
            assert optimizer.get_plan().steps.unique().tolist() == [step]
    assert len(last_steps) >= 2


@pytest.mark.usefixtures("disable_host_reads")
def test_flops_grow_linearly_past_the_block_size():
    def count_flops_per_weight(rows, columns):
        harness = SingleMatrixHarness(rows, columns, device="meta")
        harness.layer.weight.grad = torch.empty_like(harness.layer.weight)
        with FlopCounterMode(display=False) as counter:
            harness.optimizer.step()
        return counter.get_total_flops() / (rows * columns)

    assert 0 < count_flops_per_weight(4096, 14336) <= count_flops_per_weight(1024, 3584)


@pytest.mark.usefixtures("disable_host_reads")
def test_a_basis_update_calls_no_solver_and_sets_no_precision_flag():
    calls, initial_precision = set(), torch.backends.cuda.matmul.fp32_precision

    class CallRecorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            calls.add((function.__name__, torch.backends.cuda.matmul.fp32_precision))
            return function(*args, **kwargs or {})

    with CallRecorder():
        for preset in PRESETS:
            SingleMatrixHarness(8, 8, preset=preset, oja_targets="all").compute_update(generate_gradients(8, 8, 1)[0])
    assert ("baddbmm", initial_precision) in calls and {precision for _, precision in calls} == {initial_precision}
    assert {name for name, _ in calls if "linalg" in name} == {"linalg_vector_norm"}


def test_working_memory_does_not_grow_with_the_model():
    def measure_model(layer_count, vocab_size):
        layers = (nn.Linear(512, 512, bias=False) for _ in range(layer_count))
        model = nn.Sequential(nn.Embedding(vocab_size, 512), *layers).bfloat16()
        for weight in model.parameters():
            weight.grad = torch.ones_like(weight)
        optimizer = create_optimizer(model, {"block_size": 8}, lr=1e-3)
        optimizer.step()
        return measure_working_memory(optimizer)

    assert measure_model(16, 40_000) < 1.05 * measure_model(6, 20_000)
