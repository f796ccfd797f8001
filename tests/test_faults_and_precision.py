import copy
import itertools
import math

import pytest
import torch
from helpers import (
    LR,
    PRESETS,
    are_states_equal,
    copy_state,
    copy_state_after_skip,
    create_arguments,
    create_llama,
    create_sequences,
    flatten_parameters,
    run_trainer,
)
from torch import nn
from transformers import Trainer, TrainingArguments, default_data_collator

from hf_specprec import SpecPrecCallback, SpecPrecTrainer, create_optimizer
from hf_specprec.algorithms.schedule import get_phase

BATCH = default_data_collator(create_sequences(8))
parametrize_entry_points = pytest.mark.parametrize(
    ("trainer_class", "callbacks"),
    [(SpecPrecTrainer, []), (Trainer, [SpecPrecCallback()])],
    ids=["trainer", "callback"],
)


def inject_nonfinite_grad(parameter, should_inject, value=math.nan):
    """Add `value` to the gradient in each backward pass, numbered from 1, for which `should_inject` is true."""
    pass_numbers = itertools.count(1)
    parameter.register_hook(lambda gradient: gradient + value if should_inject(next(pass_numbers)) else gradient)


def find_first_step_of_each_phase(config):
    """From step 2, the first step with each combination of `update_factors` and `update_basis` that occurs."""
    first_steps = {}
    for phase in (get_phase(step, config) for step in range(2, 200)):
        first_steps.setdefault((phase.update_factors, phase.update_basis), phase.step)
    # Fisher blocks are updated at every step, so they have no update-only step.
    assert first_steps.keys() >= {(True, True), (True, False)}
    assert (False, False) in first_steps or config.curvature_every == 1
    return sorted(first_steps.values())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("preset", PRESETS)
def test_a_nonfinite_gradient_changes_neither_weights_nor_state(preset, dtype):

    model = create_llama().to(dtype)
    optimizer = create_optimizer(model, {"preset": preset}, lr=LR, weight_decay=0.1)
    faults = [("lm_head", math.nan), ("model.norm", math.inf), ("model.layers.0.mlp.up_proj", -math.inf)]
    faults.append(("model.layers.1.self_attn.q_proj", math.nan))
    fault_steps = find_first_step_of_each_phase(optimizer.config)
    # Two further steps give every fault a step, even if the schedule has only two phases.
    fault_steps += [fault_steps[-1] + 2, fault_steps[-1] + 4]
    faults_by_step = dict(zip(fault_steps, itertools.cycle(faults)))
    for step in range(1, fault_steps[-1] + 2):
        optimizer.zero_grad()
        model(**BATCH).loss.backward()
        weights, expected_state = flatten_parameters(model), copy_state_after_skip(optimizer)
        if step in faults_by_step:
            module_name, value = faults_by_step[step]
            model.get_submodule(module_name).weight.grad.view(-1)[3] = value
        optimizer.step()
        assert torch.equal(weights, flatten_parameters(model)) == (step in faults_by_step)
        assert are_states_equal(expected_state, copy_state(optimizer)) == (step in faults_by_step)
    assert optimizer.skipped_steps == len(fault_steps) and flatten_parameters(model).isfinite().all()


@parametrize_entry_points
def test_skipped_steps_are_counted_and_logged(trainer_class, callbacks, tmp_path, caplog):
    model = create_llama()
    inject_nonfinite_grad(model.lm_head.weight, lambda pass_number: pass_number in (1, 5))
    trainer = run_trainer(
        trainer_class, model, create_arguments(tmp_path, TrainingArguments, logging_steps=4), callbacks=callbacks
    )
    assert [record["specprec/skipped_steps"] for record in trainer.state.log_history[:3]] == [1, 2, 2]
    assert caplog.text.count("skipped a step") == 2
    assert model(**BATCH).loss < create_llama()(**BATCH).loss - 0.2


@parametrize_entry_points
def test_consecutive_nonfinite_gradients_raise_with_the_parameter_name(trainer_class, callbacks, tmp_path):
    """Gradient clipping propagates the NaN to every gradient before the optimizer's step."""
    model = create_llama()
    inject_nonfinite_grad(model.model.layers[1].mlp.up_proj.weight, lambda pass_number: pass_number > 3)
    args = create_arguments(tmp_path, TrainingArguments, max_steps=100)
    with pytest.raises(FloatingPointError, match="20 steps in a row.*model.layers.1.mlp.up_proj.weight"):
        run_trainer(trainer_class, model, args, callbacks=callbacks)
    assert flatten_parameters(model).isfinite().all()


def test_rejects_sparse_gradients():
    model = nn.Sequential(nn.Embedding(5, 4, sparse=True), nn.Linear(4, 4))
    model(torch.tensor([1])).sum().backward()
    with pytest.raises(ValueError, match="sparse=False"):
        create_optimizer(model, lr=LR).step()


def test_a_step_that_the_scaler_skips_changes_nothing():
    model, scaler = create_llama(), torch.amp.GradScaler("cpu", init_scale=256.0)
    inject_nonfinite_grad(model.lm_head.weight, lambda pass_number: pass_number == 4, math.inf)
    optimizer = create_optimizer(model, lr=LR)
    for step in range(1, 9):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = model(**BATCH).loss
        scaler.scale(loss).backward()
        weights, state, step_count = flatten_parameters(model), copy_state(optimizer), optimizer.step_count
        scaler.step(optimizer)
        scaler.update()
        unchanged = [
            torch.equal(weights, flatten_parameters(model)),
            are_states_equal(state, copy_state(optimizer)),
            step_count == optimizer.step_count,
        ]
        assert unchanged == [step == 4] * 3
    assert loss < create_llama()(**BATCH).loss - 0.2


def test_the_callback_replaces_adamw_under_a_scaler(tmp_path):
    def train_model(trainer_class, **kwargs):
        trainer = trainer_class(
            create_llama(), create_arguments(tmp_path, TrainingArguments), train_dataset=create_sequences(), **kwargs
        )
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
        trainer.train()
        return flatten_parameters(trainer.model)

    assert torch.equal(train_model(Trainer, callbacks=[SpecPrecCallback()]), train_model(SpecPrecTrainer))


def test_bf16_autocast_trains_and_does_not_affect_the_step(tmp_path):
    model = run_trainer(SpecPrecTrainer, create_llama(), create_arguments(tmp_path, bf16=True)).model
    assert model(**BATCH).loss < create_llama()(**BATCH).loss - 0.2

    results = []
    for enabled in (False, True):
        model = create_llama()
        model(**BATCH).loss.backward()
        with torch.autocast("cpu", torch.bfloat16, enabled):
            create_optimizer(model, lr=LR).step()
        results.append(flatten_parameters(model))
    assert torch.equal(*results)


def test_an_fp16_gradient_whose_norm_overflows_fp16_is_not_skipped():
    model = nn.Sequential(nn.Embedding(64, 64), nn.Linear(64, 64, bias=False), nn.Linear(64, 2)).half()
    before, optimizer = flatten_parameters(model), create_optimizer(model, lr=LR)
    for parameter in model.parameters():
        parameter.grad = 60_000 * torch.randn_like(parameter).sign()
    optimizer.step()
    gradient = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    descent_fraction = ((before - flatten_parameters(model)).sign() == gradient.sign()).float().mean()
    assert optimizer.skipped_steps == 0 and descent_fraction > 0.85 and flatten_parameters(model).isfinite().all()


LAYOUTS = {
    "channels_last": lambda tensor: tensor.contiguous(memory_format=torch.channels_last),
    "strided": lambda tensor: tensor.repeat_interleave(2, -1)[..., ::2],
    "contiguous": torch.clone,
}


@pytest.mark.parametrize("convert_gradient", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("convert_weight", LAYOUTS.values(), ids=LAYOUTS)
def test_adamw_matches_torch_for_any_strides(convert_weight, convert_gradient):
    model, reference_param = nn.Sequential(nn.Linear(4, 4)), torch.randn(2, 3, 4, 5, requires_grad=True)
    model.table = nn.Parameter(reference_param.detach().clone())
    optimizer, adamw = create_optimizer(model, lr=LR), torch.optim.AdamW([reference_param], LR, weight_decay=0)
    for _ in range(3):
        model.table.grad = convert_gradient(gradient := torch.randn_like(reference_param))
        reference_param.grad = gradient
        optimizer.step()
        adamw.step()
        model.table.data = convert_weight(model.table.data)
    torch.testing.assert_close(model.table, reference_param)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("preset", ["full", "targeted"])
def test_16_bit_weights_accumulate_small_updates(preset, dtype):
    """Each update is below the weight's resolution, but their sum matches the displacement in fp32."""

    def compute_displacement(dtype):
        model = create_llama().to(dtype)
        optimizer = create_optimizer(model, {"preset": preset}, lr=5e-5)
        for parameter in model.parameters():
            parameter.grad = torch.randn(parameter.shape).sign().to(dtype)
            nn.init.ones_(parameter)
        optimizer.step()
        assert dtype == torch.float32 or (model.model.layers[0].mlp.up_proj.weight == 1).all()
        for _ in range(199):
            optimizer.step()
        return flatten_parameters(model).float() - 1

    displacement, expected = compute_displacement(dtype), compute_displacement(torch.float32)
    assert (displacement - expected).abs().max() <= 0.7 * torch.finfo(dtype).eps < expected.abs().median()


@pytest.mark.parametrize("default_dtype", [torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("preset", ["full", "reference"])
def test_the_update_is_independent_of_the_default_dtype(preset, default_dtype, request):
    def train_model():
        model = copy.deepcopy(initial_model)
        optimizer = create_optimizer(model, {"preset": preset}, lr=LR, weight_decay=0.1)
        for _ in range(3):
            for parameter in model.parameters():
                parameter.grad = parameter.detach().mul(100).sin()
            optimizer.step()
        return flatten_parameters(model)

    initial_model = create_llama()
    expected = train_model()
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(default_dtype)
    assert torch.equal(train_model(), expected)
