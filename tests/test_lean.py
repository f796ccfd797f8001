"""The `lean` preset: its embeddings' update, and its checkpoints."""

import copy

import oracle
import pytest
import torch
from helpers import are_states_equal, compute_rms, copy_state, create_llama, flatten_parameters
from scripts import format_2
from test_state import train_model
from torch import nn

from hf_specprec import create_optimizer
from hf_specprec.checkpoint.adamw_moments import convert_to_adamw_state
from hf_specprec.optim.lr_scaling import ADAMW_TRANSITION_STEPS

LEAN = {"preset": "lean"}


def create_embedding_model(device="cpu"):
    return nn.Sequential(nn.Embedding(40, 24), nn.Linear(24, 8, bias=False), nn.Linear(8, 2)).to(device)


def generate_embedding_gradients(count):
    """Half of the rows occur in a step, and row 0 in none. Rows and columns differ in scale."""
    scales = torch.logspace(0, -1, 40)[:, None] * torch.logspace(0, -1, 24) * (torch.arange(40) > 0)[:, None]
    return [torch.randn(40, 24) * scales * (torch.rand(40, 1) < 0.5) for _ in range(count)]


def test_the_factored_update_matches_the_oracle(device):
    weight = (model := create_embedding_model(device))[0].weight
    optimizer = create_optimizer(model, LEAN | {"embedding_lr_scale": 1}, lr=1e-3)
    gradients = generate_embedding_gradients(4)
    expected_updates = oracle.compute_factored_updates([gradient.double().numpy() for gradient in gradients])
    for gradient, expected in zip(gradients, map(torch.from_numpy, expected_updates), strict=True):
        nn.init.zeros_(weight).grad = gradient.to(device)
        optimizer.step()
        update = -weight.detach().cpu() / 1e-3
        assert compute_rms(update - expected) < 0.03 * compute_rms(expected) and not update[0].any()


def test_factored_embeddings_and_heads_keep_their_learning_rate_multipliers():
    def compute_displacements(options):
        model = create_llama(hidden_size=128)
        weights = [model.model.embed_tokens.weight, model.lm_head.weight]
        initial = [weight.clone() for weight in weights]
        train_model(model, create_optimizer(model, options, lr=1e-3), 1)
        return [compute_rms(weight - start) for weight, start in zip(weights, initial, strict=True)]

    assert compute_displacements(LEAN)[0] == pytest.approx(32e-3, rel=0.05)
    assert compute_displacements(LEAN) == pytest.approx(compute_displacements({}), rel=0.05)


def test_the_controller_and_the_diagnostics_treat_factored_embeddings_as_they_do_adamws():
    """A gradient that alternates in sign shortens the update."""
    metrics, gradient = [], torch.randn(40, 128).sign()
    for options in ({}, LEAN):
        torch.manual_seed(0)
        optimizer = create_optimizer(model := create_llama(hidden_size=128), options, lr=1e-3)
        for sign in (1, -1, 1, -1, 1):
            model.model.embed_tokens.weight.grad = sign * gradient
            optimizer.step()
        metrics.append(optimizer.diagnostics()["model.embed_tokens.weight"])
    assert metrics[0]["step_scale"] < 0.9 and metrics[1] == pytest.approx(metrics[0], rel=0.5)
    assert metrics[1]["step_scale"] == pytest.approx(metrics[0]["step_scale"], rel=0.2)


def test_factored_moments_start_from_adamws():
    weight = (model := create_embedding_model())[0].weight
    adamw = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0)
    for gradient in generate_embedding_gradients(30):
        weight.grad = gradient
        adamw.step()
    optimizer = create_optimizer(model, LEAN | {"embedding_lr_scale": 1}, lr=1e-3, param_groups=model.parameters())
    optimizer.load_state_dict(copy.deepcopy(adamw.state_dict()))
    updates = []
    for each in (adamw, optimizer):
        nn.init.zeros_(weight)
        each.step()
        updates.append(weight.detach().clone())
    # A matrix's update grows from 0 over the transition.
    assert compute_rms(ADAMW_TRANSITION_STEPS * updates[1] - updates[0]) < 0.5 * compute_rms(updates[0])


def test_the_state_converts_to_adamws_moments_even_if_a_checkpoint_changed_its_strides():
    """Without a budget, the hidden matrices' blocks are those of the default preset."""
    converted = []
    for options in ({}, LEAN | {"max_bytes_per_weight": None}):
        model = format_2.create_model()
        train_model(model, optimizer := create_optimizer(model, options, lr=1e-3), 1)
        states = [
            {key: value.contiguous() for key, value in optimizer.state[p].items()} for p in optimizer.get_params()
        ]
        pairs = zip(states, optimizer.param_specs, strict=True)
        converted.append([convert_to_adamw_state(state, spec, (0.9, 0.999), 1) for state, spec in pairs])
    for spec, expected, actual in zip(optimizer.param_specs, *converted, strict=True):
        # After one step, the momentum is 0.15 times the gradient.
        expected_mean = expected["exp_avg"] * (0.15 if spec.factored else 1)
        assert compute_rms(actual["exp_avg"] - expected_mean) < 0.02 * compute_rms(expected_mean), spec.name
        assert actual["exp_avg_sq"].sum() == pytest.approx(expected["exp_avg_sq"].sum().item(), rel=0.1), spec.name


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_checkpoint_resumes_exactly(dtype):
    model = create_llama().to(dtype)
    train_model(model, optimizer := create_optimizer(model, LEAN, lr=1e-3))
    resumed = create_optimizer(resumed_model := copy.deepcopy(model), LEAN, lr=1e-3)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert torch.equal(train_model(resumed_model, resumed), train_model(model, optimizer))
    assert are_states_equal(copy_state(resumed), copy_state(optimizer))


def test_another_compensation_size_raises_on_resume():
    model = create_llama().bfloat16()
    train_model(model, optimizer := create_optimizer(model, LEAN, lr=1e-3), 1)
    with pytest.raises(ValueError, match="compensation_bits was 8 and is now 16"):
        create_optimizer(model, LEAN | {"compensation_bits": 16}, lr=1e-3).load_state_dict(optimizer.state_dict())


def test_a_run_resumed_from_a_released_checkpoint_resumes_again_with_the_same_flags(tmp_path, caplog):
    settings = format_2.TRAINER_VARIANTS["lean"] | {"max_steps": 17}
    first = format_2.run_trainer(tmp_path, format_2.get_checkpoint("lean"), **settings)
    second = format_2.run_trainer(tmp_path / "second", tmp_path / "checkpoint-14", **settings)
    assert torch.equal(flatten_parameters(first.model), flatten_parameters(second.model))
    assert "_bits was" not in caplog.text and "block_size was" not in caplog.text
