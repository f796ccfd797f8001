"""`python -m pytest tests/test_cuda.py` needs only the package's own dependencies and pytest."""

import copy
import math
import weakref

import pytest
import torch
from helpers import (
    LR,
    PRESETS,
    are_states_equal,
    copy_state,
    create_arguments,
    create_llama,
    create_sequences,
    flatten_parameters,
    run_trainer,
)
from torch import nn
from transformers import Trainer, TrainerCallback, TrainingArguments, default_data_collator

from hf_specprec import SpecPrecCallback, SpecPrecTrainer, create_optimizer
from hf_specprec.ops import jacobi

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def create_batch(device):
    return {name: tensor.to(device) for name, tensor in default_data_collator(create_sequences(16)).items()}


def compute_final_loss(model, steps=30, **options):
    optimizer, inputs = create_optimizer(model, options, lr=LR), create_batch(model.device)
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := model(**inputs).loss).backward()
        optimizer.step()
    return loss.item()


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_residual_agrees_with_the_cpu(precision, request):
    matmul, original = torch.backends.cuda.matmul, torch.backends.cuda.matmul.fp32_precision
    request.addfinalizer(lambda: setattr(matmul, "fp32_precision", original))
    matmul.fp32_precision = precision
    samples = torch.randn(4, 64, 128, generator=torch.Generator().manual_seed(0))
    residuals = []
    for device in ("cpu", "cuda"):
        blocks, identity = (samples @ samples.mT / 128).to(device), torch.eye(64, device=device)
        basis, _, _ = jacobi.diagonalize(blocks, identity.expand_as(blocks), jacobi.Pivoting(8, 0.03, 0.01), 20)
        # TF32 rounds each factor of a product to 11 bits, so Q·Qᵀ cannot be corrected to better than about 2⁻¹⁰.
        error = (basis.double() @ basis.double().mT - identity).abs().max()
        assert error < (2**-10 if (device, precision) == ("cuda", "tf32") else 1e-4)
        residuals.append(jacobi.compute_residual(blocks, basis).mean().item())
    assert residuals[1] == pytest.approx(residuals[0], abs=0.05)


@pytest.mark.parametrize("preset", PRESETS)
def test_loss_agrees_with_the_cpu(preset):
    assert compute_final_loss(create_llama().cuda(), preset=preset) == pytest.approx(
        compute_final_loss(create_llama(), preset=preset), rel=0.1
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("preset", ["full", "targeted", "lean"])
@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_no_step_after_the_first_waits_for_the_device(preset, dtype, cuda_graphs, request):
    model = create_llama().to("cuda", dtype)
    optimizer = create_optimizer(model, {"preset": preset, "cuda_graphs": cuda_graphs}, lr=LR, weight_decay=0.1)
    model(**create_batch("cuda")).loss.backward()
    optimizer.step()
    before = flatten_parameters(model)
    request.addfinalizer(lambda: torch.cuda.set_sync_debug_mode("default"))
    torch.cuda.set_sync_debug_mode("error")
    for _ in range(12):
        optimizer.step()
    torch.cuda.set_sync_debug_mode("default")
    assert not torch.equal(before, flatten_parameters(model))


@pytest.mark.parametrize("entry_point", ["trainer", "callback"])
def test_a_step_that_the_fp16_scaler_skips_changes_nothing(entry_point, tmp_path):
    model, snapshots = create_llama(), []
    model.lm_head.weight.register_hook(lambda gradient: gradient + math.inf if len(snapshots) == 8 else gradient)

    class Snapshot(TrainerCallback):
        def on_step_end(self, args, state, control, optimizer, **context):
            snapshots.append(copy_state(optimizer))

    args = create_arguments(tmp_path, TrainingArguments, fp16=True, use_cpu=False)
    callbacks = [Snapshot()] + [SpecPrecCallback()] * (entry_point == "callback")
    run_trainer(Trainer if entry_point == "callback" else SpecPrecTrainer, model, args, callbacks=callbacks)
    assert are_states_equal(snapshots[7], snapshots[8]) and not are_states_equal(snapshots[8], snapshots[11])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_resume_is_bit_exact(dtype, tmp_path):
    def train(resume=None):
        args = create_arguments(tmp_path, use_cpu=False, save_strategy="steps", save_steps=7)
        return flatten_parameters(
            run_trainer(SpecPrecTrainer, create_llama(attn_implementation="eager").to(dtype), args, resume).model
        )

    assert torch.equal(train(), train(tmp_path / "checkpoint-7"))


def test_a_copy_of_a_stepped_optimizer_trains_identically():
    optimizer = create_optimizer(model := create_llama().cuda(), lr=LR)
    model(**create_batch("cuda")).loss.backward()
    optimizer.step()
    model_copy, copied = copy.deepcopy((model, optimizer))
    for param, param_copy in zip(model.parameters(), model_copy.parameters(), strict=True):
        param_copy.grad = param.grad
    optimizer.step()
    copied.step()
    assert torch.equal(flatten_parameters(model), flatten_parameters(model_copy))


def test_weights_on_a_gpu_and_a_cpu_at_once():
    model = torch.nn.ModuleList(torch.nn.Linear(8, 8, device=device) for device in ("cuda", "cpu", "cuda", "cpu"))
    before, optimizer = [parameter.clone() for parameter in model.parameters()], create_optimizer(model, lr=LR)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    assert all(((old - new) * new.grad).sum() > 0 for old, new in zip(before, model.parameters(), strict=True))


def get_graph_count(optimizer):
    return sum(len(cache.graphs) for cache in optimizer.get_plan().context.graph_caches.values())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("preset", ["full", "targeted"])
def test_graphs_give_the_eager_weights_bit_for_bit(preset, dtype):
    """The learning rate, the betas and the gradients' addresses change, and some gradients are absent or infinite."""

    def train(cuda_graphs):
        model, retained = create_llama(hidden_size=64, intermediate_size=320).to("cuda", dtype), []
        optimizer = create_optimizer(model, {"preset": preset, "cuda_graphs": cuda_graphs}, lr=4e-4, weight_decay=0.1)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-4, total_steps=61)
        for step in range(60):
            for index, param in enumerate(model.parameters()):
                retained.append(torch.randn_like(param) + (math.inf if (step, index) == (20, 3) else 0.3))
                param.grad = None if (step + index) % 7 == 0 else retained[-1]
            optimizer.step()
            scheduler.step()
        assert (get_graph_count(optimizer) >= 7) == cuda_graphs and optimizer.skipped_steps == 1
        return flatten_parameters(model), copy_state(optimizer)

    (weights, state), (expected_weights, expected_state) = train(True), train(False)
    assert torch.equal(weights, expected_weights) and are_states_equal(state, expected_state)


def test_graphs_replay_under_ddp(tmp_path):
    """DDP's gradients are views of its buckets, which it rebuilds after the first step."""

    def train(cuda_graphs):
        model = create_llama(attn_implementation="eager").cuda()
        wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        optimizer = create_optimizer(model, {"cuda_graphs": cuda_graphs}, lr=LR)
        for _ in range(16):
            wrapped(**create_batch("cuda")).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        assert bool(get_graph_count(optimizer)) == cuda_graphs
        return flatten_parameters(model)

    torch.distributed.init_process_group("nccl", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        assert torch.equal(train(True), train(False))
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_offloading_the_state_frees_its_memory_and_changes_nothing(cuda_graphs):
    def move_state(optimizer, device):
        for state in optimizer.state.values():
            for key in state:
                state[key] = state[key].to(device)

    def train(offload):
        model = create_llama(hidden_size=256).cuda()
        optimizer = create_optimizer(model, {"cuda_graphs": cuda_graphs}, lr=LR)
        for step in range(8):
            for param in model.parameters():
                param.grad = torch.randn_like(param)
            optimizer.step()
            if offload and step == 3:
                allocated, plan = torch.cuda.memory_allocated(), weakref.ref(optimizer.get_plan())
                move_state(optimizer, "cpu")
                assert plan() is None and allocated - torch.cuda.memory_allocated() > 0.99 * optimizer.state_bytes()
                move_state(optimizer, "cuda")
        return flatten_parameters(model)

    assert torch.equal(train(True), train(False))


def test_a_capture_without_memory_falls_back_to_the_same_weights(monkeypatch, caplog):
    expected = compute_final_loss(create_llama(attn_implementation="eager").cuda(), 5, cuda_graphs=False)
    empty_like = torch.empty_like

    def fail_during_capture(*args, **keywords):
        if torch.cuda.is_current_stream_capturing():
            raise torch.OutOfMemoryError
        return empty_like(*args, **keywords)

    monkeypatch.setattr(torch, "empty_like", fail_during_capture)
    assert compute_final_loss(create_llama(attn_implementation="eager").cuda(), 5, cuda_graphs=True) == expected
    assert "runs eagerly" in caplog.text


def test_capturing_the_whole_step_is_refused():
    optimizer = create_optimizer(model := create_llama().cuda(), lr=LR)
    model(**create_batch("cuda")).loss.backward()
    optimizer.step()
    with pytest.raises(RuntimeError, match="cannot be captured"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        optimizer.step()
