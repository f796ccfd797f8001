"""The complete update of one matrix: against the oracle, and on degenerate gradients."""

import numpy as np
import oracle
import pytest
import torch
from helpers import PRESETS, SingleMatrixHarness, compute_cosine, compute_rms, create_hidden_layers, generate_gradients
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from hf_specprec import create_optimizer
from hf_specprec.algorithms.state import create_oja_state
from hf_specprec.optim import bucket

ALL_TARGETS = {"oja_targets": "all", "jacobi_targets": "all"}


def get_initial_eigenvector(width):
    return create_oja_state(1, width, torch.device("cpu"))["oja_eigenvector"].double().numpy().ravel()


def test_a_constant_low_rank_gradient_gives_larger_updates_than_adamw():
    """Under AdamW each weight would move by `lr` per step."""
    generator = torch.Generator().manual_seed(0)
    signal = torch.outer(*(torch.randn(size, generator=generator) for size in (128, 160)))
    for noise in (0.0, 0.3):
        harness = SingleMatrixHarness(128, 160, lr=5e-5)
        updates = [
            harness.compute_update(signal + noise * torch.randn(128, 160, generator=generator)) for _ in range(40)
        ]
        assert min((update * signal).sum() / signal.abs().sum() for update in updates[2:]) > 2


@pytest.mark.parametrize(
    ("lr", "alternates_sign", "gain"), [(5e-5, True, 0), (5e-5, False, 0.9), (3e-4, False, 0.4), (6e-4, False, 0)]
)
def test_the_gain_needs_aligned_gradients_and_a_low_peak_lr(lr, alternates_sign, gain, open_loop):
    """The gain depends on `initial_lr`, not on the lower `lr` of a warm-up."""
    harness, gradient = SingleMatrixHarness(1, 1, lr=lr / 100), torch.ones(1, 1)
    harness.optimizer.param_groups[0]["initial_lr"] = lr
    last_update = [harness.compute_update(gradient * (-1) ** (step * alternates_sign)) for step in range(60)][-1]
    whitened = 1.4 / 128 * (0.15 + 0.85 * 0.15 / 1.85) / (0.15 / 1.85) ** 0.5 if alternates_sign else 1.4 / 128
    assert compute_rms(last_update) == pytest.approx(whitened * (1 + 2 * gain) + 2 * gain, rel=0.02)


@pytest.mark.parametrize("missing_grad", [None, torch.zeros(10, 6)], ids=["none", "zero"])
@pytest.mark.parametrize(("period", "offset"), [(2, 0), (2, 1), (5, 2), (8, 3)])
def test_intermittent_gradients_still_update_factors_and_bases(period, offset, missing_grad, open_loop):
    model = create_hidden_layers(2, 6, 10, bias=False)
    optimizer, snapshots = create_optimizer(model, lr=1e-3), []
    for step, gradient in enumerate(generate_gradients(10, 6, 150 + 100 * period)):
        model[0].weight.grad, model[1].weight.grad = gradient, gradient if step % period == offset else missing_grad
        optimizer.step()
        state = optimizer.state[model[1].weight]
        snapshots.append([state[key].clone() for key in ("right_factor", "right_inverse_sqrt")])
    assert not any(map(torch.equal, snapshots[150], snapshots[-1]))


def test_reference_update_matches_the_oracle():
    harness = SingleMatrixHarness(4, 4, preset="reference", oja_targets="none", block_size=8, refresh_every=3)
    weight = nn.Parameter(torch.zeros(2, 8, dtype=torch.float64))
    adam = torch.optim.Adam([weight], lr=1.0)
    blocks, bases, diagonals = np.zeros((2, 8, 8)), [np.eye(8)] * 2, [None] * 2
    gradients = generate_gradients(4, 4, 7)
    normalized_gradients = oracle.normalize_gradients(
        [gradient.double().numpy().reshape(2, 8) for gradient in gradients]
    )
    for step, (gradient, normalized) in enumerate(zip(gradients, normalized_gradients, strict=True), 1):
        vectors, directions = gradient.double().numpy().reshape(2, 8), []
        blocks = 0.95 * blocks + 0.05 * normalized[:, :, None] * normalized[:, None]
        for index, block in enumerate(blocks / (1 - 0.95**step)):
            if step in (1, 4, 7):
                bases[index] = oracle.run_greedy_jacobi(block, bases[index], 8, 8)
                diagonals[index] = np.diag(bases[index].T @ block @ bases[index])
            directions.append(bases[index] @ (bases[index].T @ vectors[index] / (diagonals[index] + 0.01)))
        weight.data.zero_()
        weight.grad = torch.from_numpy(np.stack(directions))
        adam.step()
        np.testing.assert_allclose(harness.compute_update(gradient).view(2, 8), -weight.detach(), atol=5e-3)


@pytest.mark.parametrize("stage", ["gradient", "update"])
def test_oja_before_and_after_adam_match_the_oracle(stage):
    harness = SingleMatrixHarness(12, 8, jacobi_targets="none", oja_layout="rows", oja_stage=stage)
    reference = oracle.OjaFilter(get_initial_eigenvector(8))
    mean = square = 0
    for step, gradient in enumerate(generate_gradients(12, 8, 30), 1):
        g = gradient.double().numpy()
        if stage == "gradient":
            reference.update_gate(g)
            g = reference.apply_filter(g)
        mean, square = 0.9 * mean + 0.1 * g, 0.999 * square + 0.001 * g * g
        denominator = np.sqrt(square / (1 - 0.999**step)) + 1e-8
        expected = mean / (1 - 0.9**step) / denominator
        if stage == "update":
            reference.update_gate(g / denominator)
            expected = reference.apply_filter(expected)
        np.testing.assert_allclose(harness.compute_update(gradient), expected, atol=5e-3)
    assert reference.alpha > 0.9


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("shape", [(1, 1), (1, 13), (13, 1), (37, 41), (2, 67), (263, 70)], ids=str)
def test_any_shape_descends(preset, shape):
    harness = SingleMatrixHarness(*shape, preset=preset, **ALL_TARGETS)
    target = 1 + torch.rand(shape, generator=torch.Generator().manual_seed(0))
    weight = torch.zeros(shape)
    for _ in range(12):
        weight -= 0.05 * harness.compute_update(weight - target)
    assert (weight - target).norm() < target.norm()


@given(st.integers(-55, 50), st.integers(0, 100))
def test_update_does_not_depend_on_the_gradients_scale(exponent, seed):
    baseline, scaled = SingleMatrixHarness(10, 6), SingleMatrixHarness(10, 6)
    for gradient in generate_gradients(10, 6, 12, seed):
        expected, result = baseline.compute_update(gradient), scaled.compute_update(gradient * 2.0**exponent)
        assert compute_cosine(expected, result) > 0.99 and compute_rms(result) == pytest.approx(
            compute_rms(expected), rel=1e-3
        )


@pytest.mark.parametrize("scale", [1e-30, 1e-20, 1e15])
@pytest.mark.parametrize("preset", PRESETS)
def test_extreme_scales_stay_finite(preset, scale):
    harness = SingleMatrixHarness(10, 6, preset=preset, **ALL_TARGETS)
    assert all(compute_rms(harness.compute_update(gradient * scale)) < 3 for gradient in generate_gradients(10, 6, 12))
    assert harness.optimizer.skipped_steps == 0


@given(st.integers(1, 30), st.sampled_from([0.0, 1e-9]), st.integers(0, 100))
def test_updates_decay_when_the_gradient_vanishes(extra_step_count, residual_scale, seed):
    harness, gradients = SingleMatrixHarness(10, 6), generate_gradients(10, 6, 60, seed)
    for gradient in (gradients * 2)[: 30 + extra_step_count]:
        harness.compute_update(gradient)
    sizes = [compute_rms(harness.compute_update(gradient * residual_scale)) for gradient in gradients]
    assert sizes[-1] < 1e-3 * sizes[0]


@pytest.mark.parametrize("preset", PRESETS)
def test_training_starts_and_restarts_after_zero_gradients(preset):
    harness, gradients = SingleMatrixHarness(10, 6, preset=preset, **ALL_TARGETS), generate_gradients(10, 6, 2)
    assert all(not harness.compute_update(torch.zeros(10, 6)).any() for _ in range(7))
    assert compute_cosine(harness.compute_update(gradients[0]), gradients[0]) > 0.1
    assert [compute_rms(harness.compute_update(torch.zeros(10, 6))) for _ in range(200)][-1] < 1e-6
    assert compute_cosine(harness.compute_update(gradients[1]), gradients[1]) > 0.1


@pytest.mark.parametrize("outlier_step", [0, 20])
def test_an_outlier_counts_like_any_other_gradient(outlier_step, open_loop):
    baseline, perturbed = SingleMatrixHarness(10, 6), SingleMatrixHarness(10, 6)
    for step, gradient in enumerate(generate_gradients(10, 6, 60)):
        expected, result = (
            baseline.compute_update(gradient),
            perturbed.compute_update(gradient * (1e6 if step == outlier_step else 1)),
        )
        if outlier_step or step >= 55:
            assert compute_cosine(expected, result) > 0.9
            assert compute_rms(result) == pytest.approx(compute_rms(expected), rel=0.2)


@pytest.mark.parametrize("preset", PRESETS)
def test_a_weight_without_a_gradient_is_unchanged(preset, open_loop):
    """The other matrices of its bucket are unaffected."""

    def train_model(is_absent):
        torch.manual_seed(0)
        model = nn.ModuleList(nn.Linear(6, 6, bias=False) for _ in range(4))
        optimizer = create_optimizer(model, {"preset": preset, **ALL_TARGETS}, lr=0.1, weight_decay=0.1)
        for step, gradient in enumerate(generate_gradients(6, 6, 12)):
            before = [layer.weight.clone() for layer in model]
            for index, layer in enumerate(model):
                layer.weight.grad = None if is_absent(index, step) else gradient.clone()
            optimizer.step()
            assert [torch.equal(old, layer.weight) for old, layer in zip(before, model, strict=True)] == [
                is_absent(index, step) for index in range(4)
            ]
        return model[2].weight

    with_missing_grads = train_model(lambda index, step: index == 0 or (index in (1, 3) and step % 3 == 0))
    assert torch.equal(with_missing_grads, train_model(lambda index, step: False))


def test_batching_does_not_change_the_update(monkeypatch):
    def train_model():
        torch.manual_seed(0)
        model = create_hidden_layers(6, 7, 5)
        optimizer = create_optimizer(model, {"block_size": 4}, lr=0.1)
        for step in range(3):
            for layer, gradient in zip(model[:-1], generate_gradients(5, 7, 6, seed=step), strict=True):
                layer.weight.grad = gradient
            optimizer.step()
        return [layer.weight for layer in model]

    batched = train_model()
    monkeypatch.setattr(bucket, "_CPU_BUCKET_NUMEL", 70)
    torch.testing.assert_close(train_model(), batched, atol=1e-4, rtol=0)


def test_basis_stays_orthogonal_in_a_long_run():
    harness = SingleMatrixHarness(24, 24, refresh_every=1, curvature_every=1, oja_targets="none", curvature_decay=0.5)
    for gradient in generate_gradients(24, 24, 100) * 10:
        harness.compute_update(gradient)
    basis = harness.get_state("right_basis").float()
    assert (basis @ basis.mT - torch.eye(24)).abs().max() < torch.finfo(torch.bfloat16).eps


def test_state_grows_linearly_past_the_block_size():
    def compute_bytes_per_weight(rows, columns, **options):
        return SingleMatrixHarness(rows, columns, device="meta", **options).optimizer.state_bytes() / (rows * columns)

    assert (
        compute_bytes_per_weight(4096, 14336)
        < compute_bytes_per_weight(768, 3072)
        < compute_bytes_per_weight(768, 768)
        <= 6.1
    )
    assert compute_bytes_per_weight(768, 768, preset="lean") <= 2.1
    assert compute_bytes_per_weight(8, 768) <= 5
