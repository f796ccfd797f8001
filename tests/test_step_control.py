"""The step-size controller: against its oracle, on signal and on noise, under schedules, and its bound."""

import math
from copy import deepcopy

import numpy as np
import oracle
import pytest
import torch
from helpers import SingleMatrixHarness, compute_rms, create_llama, create_sequences, flatten_parameters
from torch import nn
from transformers import default_data_collator

from hf_specprec import create_optimizer
from hf_specprec.ops.step_control import ControllerInputs, ControllerState
from hf_specprec.optim import weight_stats
from hf_specprec.optim.optimizer import SpecPrec
from hf_specprec.optim.step_ranges import ROLES


@pytest.fixture
def trained_weights(monkeypatch):
    monkeypatch.setattr(weight_stats, "looks_untrained", lambda weights: False)


def get_controller_value(optimizer, field, role="hidden"):
    return getattr(ControllerState(*optimizer.controller_state), field)[ROLES.index(role)].item()


def run_steps(model, optimizer, step_count, lr_fractions=None):
    batch, peak_lr = default_data_collator(create_sequences(8)), optimizer.defaults["lr"]
    for fraction in lr_fractions or [1] * step_count:
        for group in optimizer.param_groups:
            group["lr"] = fraction * peak_lr
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def test_multipliers_match_the_oracle(device):
    update_multipliers_ = SpecPrec.get_backend(torch.device(device)).update_multipliers_
    alignments = np.random.default_rng(0).normal(np.repeat([2.0, -2.0, 1.0], [15, 60, 125]))
    fractions, state = np.linspace(1, 0.5, 200), ControllerState(*torch.zeros(5, 1, device=device))
    results = []
    for alignment, fraction in zip(alignments, fractions, strict=True):
        state.alignment.fill_(alignment)
        values = fraction**2, 0.1, math.log(0.4), math.log(3)
        update_multipliers_(state, ControllerInputs(*torch.tensor(values, dtype=torch.float32, device=device)[:, None]))
        results.append(state.log_multiplier.exp().item())
    np.testing.assert_allclose(results, list(oracle.compute_multipliers(alignments, fractions, 0.4, 3)), rtol=1e-4)
    assert (min(results), max(results)) == pytest.approx((0.4, 3))


def test_a_role_without_evidence_is_unchanged(device):
    state, inputs = torch.ones(5, 4, device=device), torch.tensor([1, 0.1, -9, 9], device=device).repeat(4, 1).T
    state[1] = torch.tensor([0, math.nan, math.inf, -1e30])
    backend = SpecPrec.get_backend(torch.device(device))
    backend.update_multipliers_(ControllerState(*state), ControllerInputs(*inputs.contiguous()))
    assert state[:, :2].tolist() == [[1, 1], [0, 0], [1, 1], [1, 1], [1, 1]]
    assert state.isfinite().all() and state[0, 3] < 1 < state[0, 2] and not state[1].any()


@pytest.mark.parametrize(("shape", "strides"), [((130, 24), (32, 1)), ((12, 200), (1, 32))], ids=str)
def test_a_matrix_reports_its_alignment_and_update_rms(shape, strides, device, open_loop):
    harness, mean = SingleMatrixHarness(*shape, device, lr=1e-3, block_size=12), torch.randn(shape)
    gradients, updates, alignments = [mean + torch.randn(shape) for _ in range(4)], [], []
    for gradient in gradients:
        updates.append(harness.compute_update(gradient).double().numpy())
        alignments.append(get_controller_value(harness.optimizer, "alignment"))
    expected = list(oracle.compute_alignments([each.double().numpy() for each in gradients], updates, strides))
    # The trace is in units of the matrix's own learning rate, which its short side lowers.
    np.testing.assert_allclose(alignments, np.array(expected) / (min(shape) / 128) ** 0.5, rtol=0.03)
    sample = torch.from_numpy(updates[-1][:: strides[0], :: strides[1]])
    assert harness.optimizer.diagnostics()["weight"]["update_rms_over_lr"] == pytest.approx(
        compute_rms(sample), rel=0.02
    )


def test_an_adamw_parameter_reports_its_alignment_and_takes_its_multiplier(device, trained_weights):
    model = nn.Sequential(nn.Linear(2, 128, bias=False), nn.LayerNorm(128, bias=False)).to(device)
    optimizer, weight = create_optimizer(model, lr=1e-3), model[1].weight
    reference = torch.optim.AdamW([expected := nn.Parameter(torch.ones(128))], weight_decay=0.0)
    model[0].weight.data.fill_(0.5)
    for _ in range(7):
        expected.grad, state = 2 + torch.randn(128), deepcopy(reference.state[expected])
        weight.grad = expected.grad.to(device)
        optimizer.step()
        # The norm's weights are twice as large as the matrix's, and its ceiling is 4.
        multiplier = 2 * math.exp(get_controller_value(optimizer, "log_multiplier", "norm"))
        reference.param_groups[0]["lr"] = 1e-3 * multiplier
        reference.step()
    alignment = expected.grad @ (state["exp_avg"] / state["exp_avg_sq"].sqrt())
    assert get_controller_value(optimizer, "alignment", "norm") == pytest.approx(alignment.item(), rel=1e-4)
    assert multiplier > 3
    torch.testing.assert_close(weight.detach().cpu(), expected.detach(), rtol=0, atol=1e-6)


@pytest.mark.parametrize(("signal", "expected_rms"), [(0.0, 0.2), (1.0, 9.8)])
def test_updates_shrink_to_adamws_on_noise_and_grow_on_a_steady_gradient(signal, expected_rms, trained_weights):
    """A bowl with noisy gradients, whose minimum is at the start or far away. The plain momentum's part is left out."""
    layer = nn.Linear(128, 128, bias=False)
    optimizer = create_optimizer(layer, {"block_size": 16}, lr=1e-4)
    minimum = layer.weight.detach() + signal * torch.randn(128, 128)
    for _ in range(150):
        layer.weight.grad = 100 * (layer.weight.detach() - minimum) + torch.randn(128, 128)
        optimizer.step()
    assert 1.4 * optimizer.diagnostics()["weight"]["step_scale"] == pytest.approx(expected_rms, rel=0.25)


def test_halving_the_lr_halves_the_step():
    def compute_last_step(fraction):
        optimizer = create_optimizer(model := create_llama(hidden_size=64), lr=1e-4)
        run_steps(model, optimizer, 25)
        before = flatten_parameters(model)
        run_steps(model, optimizer, 1, [fraction])
        return flatten_parameters(model) - before

    full, half = compute_last_step(1), compute_last_step(0.5)
    assert compute_rms(2 * half - full) < 0.06 * compute_rms(full)


@pytest.mark.parametrize("lr_fractions", [[0.1] * 40, list(np.linspace(0.01, 0.2, 40))], ids=["decayed", "warm-up"])
def test_the_controller_does_not_undo_a_schedule(lr_fractions, trained_weights):
    def compute_growth(fractions):
        optimizer = create_optimizer(model := create_llama(), lr=1e-5)
        run_steps(model, optimizer, 40, fractions)
        return math.exp(get_controller_value(optimizer, "log_multiplier"))

    assert compute_growth(lr_fractions) < 1.4 and compute_growth(None) > 10


@pytest.mark.parametrize("builds_scheduler", [True, False])
def test_a_schedule_that_multiplies_an_lr_of_one_has_its_real_peak(builds_scheduler, trained_weights):
    """The Noam schedule is usually built on lr=1."""

    def train_on(base_lr):
        optimizer = create_optimizer(model := create_llama(), lr=base_lr)
        if builds_scheduler:
            torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1)
        run_steps(model, optimizer, 20, [2**-16 / base_lr * step**-0.5 for step in range(1, 21)])
        return flatten_parameters(model)

    assert torch.equal(train_on(1.0), train_on(2**-16))


def test_a_wrong_first_guess_for_the_embedding_is_corrected(trained_weights):
    optimizer = create_optimizer(model := create_llama(hidden_size=128, num_hidden_layers=1), lr=1e-5)
    run_steps(model, optimizer, 1)
    first = optimizer.diagnostics()["model.embed_tokens.weight"]["update_rms_over_lr"]
    run_steps(model, optimizer, 30)
    assert first < 1.1 and optimizer.diagnostics()["model.embed_tokens.weight"]["update_rms_over_lr"] > 10


@pytest.mark.parametrize(("is_untrained", "expected_step"), [(True, 3), (False, 5)])
def test_a_trained_model_keeps_its_multipliers_for_four_steps(is_untrained, expected_step, monkeypatch):
    """The second gradient is the first evidence, and the step after it applies that."""
    monkeypatch.setattr(weight_stats, "looks_untrained", lambda weights: is_untrained)
    optimizer = create_optimizer(model := create_llama(), lr=1e-5)
    while not get_controller_value(optimizer, "log_multiplier") and optimizer.step_count < 9:
        run_steps(model, optimizer, 1)
    assert optimizer.step_count == expected_step


def test_a_trained_head_starts_at_a_quarter_of_its_multiplier(trained_weights):
    """Equal rows get 1/√8 of `update_rms`, since a head's row may be eight times the mean."""
    optimizer = create_optimizer(model := create_llama(hidden_size=128, vocab_size=1_024), lr=1e-5)
    for _ in range(4):
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)
        optimizer.step()
    assert optimizer.diagnostics()["lm_head.weight"]["update_rms_over_lr"] == pytest.approx(
        0.25 * 1.4 / 8**0.5, rel=0.05
    )


def test_max_update_rms_bounds_every_role():
    def compute_largest_rms(**options):
        optimizer = create_optimizer(model := create_llama(hidden_size=64, vocab_size=1_024), options, lr=1e-5)
        run_steps(model, optimizer, 20)
        before = deepcopy(model)
        run_steps(model, optimizer, 1)
        pairs = zip(model.parameters(), before.parameters(), strict=True)
        return max(compute_rms(new - old) for new, old in pairs) / 1e-5

    assert compute_largest_rms(max_update_rms=1.0) < 1.1 and compute_largest_rms() > 5


@pytest.mark.parametrize(("batch_size", "expected_rank"), [(1, 1), (4, 4), (64, 48)])
def test_the_first_gradients_rank_shows_a_small_batch(batch_size, expected_rank):
    model = nn.Sequential(nn.Linear(64, 48), nn.Linear(48, 48))
    optimizer = create_optimizer(model, lr=1e-3)
    model[0](torch.randn(batch_size, 64)).square().sum().backward()
    optimizer.step()
    assert optimizer.lr_scaling.gradient_rank == expected_rank
    damping = optimizer.get_plan().matrix_groups[0].rule.damping
    assert damping == pytest.approx(0.003 * max(1, 32 / expected_rank))


def test_a_huge_finite_gradient_does_not_corrupt_the_controller():
    optimizer = create_optimizer(model := create_llama(hidden_size=64), lr=1e-4)
    for scale in (1.0, 1.0, 1e17, 1.0, 1.0):
        for parameter in model.parameters():
            parameter.grad = torch.full_like(parameter, scale if parameter is model.lm_head.weight else 1.0)
        optimizer.step()
    assert optimizer.skipped_steps == 0 and optimizer.controller_state.isfinite().all()
    assert flatten_parameters(model).isfinite().all()


def test_the_controller_resumes_exactly():
    optimizer = create_optimizer(model := create_llama(hidden_size=64, vocab_size=1_024), lr=1e-4)
    run_steps(model, optimizer, 5)
    resumed = create_optimizer(copy := deepcopy(model), lr=1e-4)
    resumed.load_state_dict(deepcopy(optimizer.state_dict()))
    for pair in ((model, optimizer), (copy, resumed)):
        run_steps(*pair, 5)
    assert get_controller_value(optimizer, "log_multiplier") > 0.5
    assert torch.equal(flatten_parameters(copy), flatten_parameters(model))
