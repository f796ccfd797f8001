"""The preconditioner of a head that has one row per token."""

from copy import deepcopy

import pytest
import torch
from helpers import compute_cosine, create_llama, create_sequences
from transformers import default_data_collator

from hf_specprec import create_optimizer, describe_targets
from hf_specprec.targets import vocabulary


def create_model(**overrides):
    return create_llama(**{"vocab_size": 1_030, "num_hidden_layers": 1} | overrides)


def run_steps(model, optimizer, step_count):
    for _ in range(step_count):
        (loss := model(**default_data_collator(create_sequences(8))).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
    return loss.item()


def get_head_spec(model, config=None, **keywords):
    return next(spec for spec in describe_targets(model, config, **keywords) if spec.role in ("head", "tied embedding"))


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_vocabulary_of_150000_is_split_into_bounded_matrices_with_a_small_state(is_tied):
    with torch.device("meta"):
        model = create_model(vocab_size=151_937, hidden_size=4_096, tie_word_embeddings=is_tied)
    specs = get_head_spec(model).matrix_specs
    assert sum(spec.matrix_count * spec.rows for spec in specs) == 151_937
    assert max(spec.rows * spec.columns for spec in specs) <= 2**26
    sizes = [create_optimizer(model, {"precondition_head": each}, lr=1e-3).state_bytes() for each in (False, True)]
    assert (sizes[0] - sizes[1]) / (151_937 * 4_096) > 5.8


def test_a_divisible_vocabulary_is_split_into_equal_matrices_that_update_like_separate_ones(device, monkeypatch):
    def compute_weight(min_size):
        monkeypatch.setattr(vocabulary, "_MIN_VOCABULARY_SIZE", min_size)
        optimizer = create_optimizer(model := create_model(vocab_size=64).to(device), {"tolerance": 0.999}, lr=1e-2)
        for _ in range(2):
            model.lm_head.weight.grad = torch.randn(64, 16).to(device)
            optimizer.step()
        return len(get_head_spec(model).matrix_specs), model.lm_head.weight

    monkeypatch.setattr(vocabulary, "_MAX_MATRIX_NUMEL", 512)
    (stacked_count, stacked), (separate_count, separate) = compute_weight(32), compute_weight(64)
    assert (stacked_count, separate_count) == (1, 2)
    torch.testing.assert_close(stacked, separate, rtol=0, atol=1e-4)


def test_small_heads_narrowed_targets_and_probes_stay_on_adamw():
    probe = create_model()
    probe.model.requires_grad_(False)
    specs = [get_head_spec(create_llama()), get_head_spec(probe), get_head_spec(create_model(), target_modules="mlp")]
    specs += [
        get_head_spec(create_model(), options) for options in ({"preset": "targeted"}, {"precondition_head": False})
    ]
    assert {spec.method for spec in specs} == {"AdamW"} and get_head_spec(create_model()).method == "Jacobi"


def test_the_update_is_whitened_on_the_input_side_and_scaled_by_token(device, open_loop):
    """After one step each factor is the first gradient's own, so the update has a closed form."""
    model = create_model().to(device)
    optimizer, weight = create_optimizer(model, {"head_lr_scale": 1}, lr=1e-3), model.lm_head.weight
    gradient = torch.logspace(0, -2, 1_030)[:, None] * torch.randn(1_030, 16) @ (torch.eye(16) + 0.4)
    before, weight.grad = weight.detach().clone(), gradient.to(device)
    optimizer.step()
    update, gradient = (before - weight.detach()).cpu().double() / 1e-3, gradient.double()
    values, vectors = torch.linalg.eigh(gradient.T @ gradient)
    row_squares = gradient.square().sum(1, keepdim=True)
    expected = gradient @ vectors * (values / values.mean() + 0.003).rsqrt() @ vectors.T
    expected *= (row_squares / row_squares.mean() + 0.003).rsqrt()
    norms = expected.norm(dim=1, keepdim=True)
    assert compute_cosine(update, expected / norms.maximum(8 * norms.mean())) > 0.99 > compute_cosine(update, gradient)
    # The first momentum is 3% shorter than that of pure noise.
    assert update.norm(dim=1).mean() / 4 == pytest.approx(0.97 * 1.4 / 8**0.5, rel=0.02)


def test_a_rare_tokens_probability_converges_to_its_frequency():
    """Row scales with a short memory, or equalized rows, would leave it a third too low."""
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1_024, bias=False))
    optimizer, head = create_optimizer(model, lr=5e-2), model[1]
    frequencies = torch.cat([torch.full([24], 0.75 / 24), torch.full([1_000], 0.25 / 1_000)])
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 600)
    for _ in range(600):
        torch.nn.functional.cross_entropy(head(torch.ones(64, 4)), frequencies.multinomial(64, True)).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    assert head(torch.ones(4)).softmax(0)[24:].sum().item() == pytest.approx(0.25, rel=0.2)


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("saved_with_head", [False, True])
def test_a_split_head_trains_and_resumes_with_the_other_setting(is_tied, saved_with_head, monkeypatch):
    monkeypatch.setattr(vocabulary, "_MAX_MATRIX_NUMEL", 6_000)
    model = create_model(tie_word_embeddings=is_tied)
    optimizer = create_optimizer(model, {"precondition_head": saved_with_head}, lr=3e-3)
    first_loss, saved_loss = run_steps(model, optimizer, 1), run_steps(model, optimizer, 8)
    resumed = create_optimizer(model, {"precondition_head": not saved_with_head}, lr=3e-3)
    resumed.load_state_dict(deepcopy(optimizer.state_dict()))
    assert ("exp_avg" in resumed.state[model.lm_head.weight]) == saved_with_head
    assert len(get_head_spec(model).matrix_specs) == 3 and run_steps(model, resumed, 3) < saved_loss < first_loss
