"""Hessian blocks as the curvature, and SGD as the base."""

import math

import pytest
import torch
from helpers import (
    SingleMatrixHarness,
    are_states_equal,
    copy_state,
    copy_state_after_skip,
    create_arguments,
    create_llama,
    create_sequences,
    flatten_parameters,
    generate_gradients,
    run_trainer,
)
from torch import nn
from transformers import Trainer, TrainingArguments, default_data_collator

from hf_specprec import SpecPrecCallback, SpecPrecConfig, SpecPrecTrainer, create_optimizer, describe_targets
from hf_specprec.algorithms.experimental import hessian

VARIANTS = ["curvature=hessian", "curvature=hessian,base_optimizer=sgd", "preset=reference,base_optimizer=sgd"]


def create_symmetric_matrix(eigenvalues):
    """Returns the eigenvectors as columns, and the matrix with these `eigenvalues`."""
    basis = torch.linalg.qr(torch.randn(4, 4, generator=torch.Generator().manual_seed(0))).Q
    return basis, basis @ torch.diag(torch.tensor(eigenvalues)) @ basis.T


def fit_hessian(matrix, step_count=600, **options):
    """Returns a harness that has measured `matrix` as its Hessian, and a function that steps it."""
    options |= {"curvature": "hessian", "base_optimizer": "sgd", "oja_targets": "none", "curvature_every": 1}
    harness = SingleMatrixHarness(1, 4, curvature_decay=0.999, tolerance=0.001, **options)
    harness.optimizer.param_groups[0]["betas"] = (0.0, 0.0)
    weight = harness.layer.weight

    def compute_update(gradient):
        harness.optimizer.measure_hessian(lambda: (weight @ matrix @ weight.T).sum() / 2)
        return harness.compute_update(gradient.view(1, 4)).flatten()

    for _ in range(step_count):
        compute_update(torch.ones(4))
    return harness, compute_update


def test_products_match_finite_differences_through_attention():
    model, batch = create_llama().double(), default_data_collator(create_sequences(4))
    weight = model.model.layers[0].self_attn.q_proj.weight
    (probe,), (product,) = hessian.compute_hessian_products(lambda: model(**batch).loss, [weight], seed=0)
    gradients = []
    for shift in (1e-2, -2e-2):
        weight.data += shift * probe
        gradients += torch.autograd.grad(model(**batch).loss, weight)
    assert ((gradients[0] - gradients[1]) / 2e-2 - product).norm() < 0.02 * product.norm()


def test_blocks_converge_to_the_hessian_and_keep_its_signs():
    basis, matrix = create_symmetric_matrix([3.0, 2.0, 1.0, -2.0])
    harness, compute_update = fit_hessian(matrix)
    assert torch.cosine_similarity(harness.get_state("block_factor").flatten(), matrix.flatten(), dim=0) > 0.98
    gains = [(compute_update(direction) @ direction).item() for direction in basis.T]
    assert 0 < gains[0] < gains[1] < gains[2] and gains[3] < 0


def test_the_trust_region_bounds_the_step_along_negative_curvature():
    basis, matrix = create_symmetric_matrix([3.0, 2.0, 1.0, -2.0])
    _, compute_update = fit_hessian(matrix, trust_radius=0.1)
    assert (compute_update(basis[:, 3]) @ basis[:, 3]).item() == pytest.approx(-0.1, abs=0.01)


def test_noise_from_outside_a_block_does_not_count_as_negative_curvature():
    harness, inputs = SingleMatrixHarness(16, 64, curvature="hessian", curvature_every=1), torch.randn(64, 64).cumsum(1)
    for gradient in generate_gradients(16, 64, 30):
        harness.optimizer.measure_hessian(lambda: harness.layer(inputs).cumsum(1).square().sum())
        harness.compute_update(gradient)
    assert (torch.linalg.eigvalsh(harness.get_state("block_factor")) < 0).float().mean() > 0.3
    assert (harness.get_state("block_eigenvalues") < 0).float().mean() < 0.02


@pytest.mark.parametrize("scale", [0.0, math.nan, math.inf])
def test_a_zero_or_nonfinite_product_is_ignored(scale):
    harness = SingleMatrixHarness(4, 8, curvature="hessian")
    harness.optimizer.measure_hessian(lambda: scale * harness.layer.weight.square().sum())
    assert (harness.compute_update(torch.ones(4, 8)) > 0).all() and not harness.get_state("block_factor").any()


@pytest.mark.parametrize("options", VARIANTS)
def test_trainer_learns_and_resumes_exactly(options, tmp_path):
    settings = {"optim_args": options, "save_strategy": "steps", "save_steps": 8, "gradient_accumulation_steps": 2}
    settings |= {"learning_rate": 0.1 if "sgd" in options else 3e-3, "logging_steps": 4, "gradient_checkpointing": True}
    uninterrupted = run_trainer(
        SpecPrecTrainer, create_llama(attention_dropout=0.1), create_arguments(tmp_path, **settings)
    )
    losses = [entry["loss"] for entry in uninterrupted.state.log_history if "loss" in entry]
    assert losses[-1] < losses[0] - 0.05
    resumed_args = create_arguments(tmp_path / "resumed", **settings)
    resumed = run_trainer(SpecPrecTrainer, create_llama(attention_dropout=0.1), resumed_args, tmp_path / "checkpoint-8")
    assert torch.equal(flatten_parameters(resumed.model), flatten_parameters(uninterrupted.model))


def test_measuring_does_not_affect_dropout_or_running_statistics(tmp_path):
    def train_model(options):
        model = create_llama(attention_dropout=0.5)
        model.model.norm = nn.BatchNorm1d(12)
        trainer = run_trainer(SpecPrecTrainer, model, create_arguments(tmp_path, optim_args=options, learning_rate=0.0))
        return trainer.state.log_history[-1]["train_loss"], model.model.norm.running_var.tolist()

    assert train_model("curvature=hessian") == train_model("curvature=fisher")


def test_rejects_an_entry_point_without_access_to_the_loss(tmp_path):
    model, callback = create_llama(), SpecPrecCallback({"curvature": "hessian"})
    with pytest.raises(ValueError, match="SpecPrecTrainer or its mixin"):
        run_trainer(Trainer, model, create_arguments(tmp_path, TrainingArguments), callbacks=[callback])
    assert torch.equal(flatten_parameters(model), flatten_parameters(create_llama()))


@pytest.mark.parametrize("momentum", [0.0, 0.9])
def test_sgd_without_preconditioning_matches_torch_and_skips_a_nan(momentum):
    model, reference_model = create_llama(), create_llama()
    # With oja_delta=1e3 the critical sample count is infinite, so the gate stays at 0.
    options = {"preset": "reference", "base_optimizer": "sgd", "jacobi_targets": "none", "oja_delta": 1e3}
    optimizer = create_optimizer(model, options, lr=0.1, betas=(momentum, 0.999))
    sgd = torch.optim.SGD(reference_model.parameters(), lr=0.1, momentum=momentum)
    for _ in range(4):
        for parameter, reference_param in zip(model.parameters(), reference_model.parameters(), strict=True):
            parameter.grad = reference_param.grad = torch.randn_like(parameter)
        optimizer.step()
        sgd.step()
    state = copy_state_after_skip(optimizer)
    model.lm_head.weight.grad[0, 0] = math.nan
    optimizer.step()
    torch.testing.assert_close(flatten_parameters(model), flatten_parameters(reference_model))
    assert are_states_equal(state, copy_state(optimizer)) and "AdamW" not in repr(describe_targets(model, options))


def test_sgd_weight_decay_is_decoupled():
    model = create_llama()
    optimizer = create_optimizer(model, {"curvature": "fisher", "base_optimizer": "sgd"}, lr=0.1, weight_decay=0.5)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    optimizer.step()
    for after, before in zip(model.parameters(), create_llama().parameters(), strict=True):
        torch.testing.assert_close(after, before * (0.95**2 if before.ndim == 2 else 1))


def test_rejects_sgd_with_kronecker_curvature():
    with pytest.raises(ValueError, match="needs curvature=fisher or curvature=hessian"):
        SpecPrecConfig(base_optimizer="sgd")


def test_coordinate_blocks_have_a_smaller_default_size():
    config = SpecPrecConfig().with_optim_args("curvature=hessian")
    assert config.block_size == 32 and config.with_options(curvature="kronecker") == SpecPrecConfig()
    assert SpecPrecConfig(curvature="fisher", block_size=64).block_size == 64
