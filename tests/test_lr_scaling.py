"""The learning-rate multipliers of embeddings, heads and norms."""

import pytest
import torch
from architectures import create_model_and_batch
from helpers import create_llama, create_sequences
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from transformers import default_data_collator

from hf_specprec import create_optimizer

EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"


def measure_lr_scales(model, *names, lr=5e-4, groups=None, **options):
    """The multiplier of each of `names`. AdamW's first step changes every element by its learning rate."""
    before = [model.get_parameter(name).clone() for name in names]
    optimizer = create_optimizer(model, options, lr=lr, param_groups=groups)
    for name in names:
        model.get_parameter(name).grad = torch.ones_like(model.get_parameter(name))
    optimizer.step()
    return [round((old - model.get_parameter(n)).mean().item() / lr, 1) for old, n in zip(before, names, strict=True)]


def simulate_pretraining(module):
    """Give every matrix and embedding correlated rows and an RMS of 0.02."""
    for weight in module.parameters():
        if weight.ndim > 1:
            rows = weight.data.view(-1, weight.shape[-1]) if len(weight) == 1 else weight.data.flatten(1)
            rows.copy_(nn.functional.normalize(torch.randn_like(rows) + torch.randn_like(rows[0])))
            rows.mul_(0.02 * rows.shape[1] ** 0.5)
    return module


@pytest.mark.parametrize(("width", "expected"), [(256, [32, 8, 4]), (128, [32, 8, 4]), (32, [8, 2, 1])])
def test_scales_for_an_untrained_model(width, expected):
    assert measure_lr_scales(create_llama(hidden_size=width), EMBEDDING, HEAD, NORM) == expected


def test_position_embeddings_are_limited_to_the_scale_of_tied_embeddings():
    model, _ = create_model_and_batch("gpt2", hidden_size=128)
    assert measure_lr_scales(model, "transformer.wte.weight", "transformer.wpe.weight") == [8, 8]


def test_pretrained_scales_follow_the_rms_and_a_new_head_gets_the_maximum():
    model = simulate_pretraining(create_llama(hidden_size=128))
    assert measure_lr_scales(model, EMBEDDING, HEAD) == [1, 1]
    simulate_pretraining(model).model.embed_tokens.weight.data *= 5
    model.lm_head.weight.data.normal_(std=0.02)
    assert measure_lr_scales(model, EMBEDDING, HEAD) == [5, 8]


@pytest.mark.parametrize(("lr", "expected"), [(1e-3, 5), (5e-3, 1), (2e-2, 1)])
def test_the_lr_of_a_new_head_is_limited_only_in_a_pretrained_model(lr, expected):
    model = simulate_pretraining(create_llama(hidden_size=128))
    model.lm_head.weight.data.normal_(std=0.02)
    assert measure_lr_scales(model, HEAD, lr=lr) == [expected] and measure_lr_scales(
        create_llama(hidden_size=128), HEAD, lr=lr
    ) == [8]


@pytest.mark.parametrize(("lr_ratio", "expected"), [(0.5, 4), (2, 8), (50, 50)])
def test_a_higher_group_lr_counts_towards_the_scale(lr_ratio, expected):
    model = create_llama(hidden_size=128)
    groups = [{"params": model.model.parameters()}, {"params": model.lm_head.parameters(), "lr": lr_ratio * 1e-4}]
    assert measure_lr_scales(model, HEAD, lr=1e-4, groups=groups) == [expected]


def test_a_scale_below_one_is_a_lower_bound():
    assert measure_lr_scales(create_llama(hidden_size=128), EMBEDDING, embedding_lr_scale=0.5) == [0.5]


def test_a_restart_from_weights_keeps_high_scales():
    model, batch = create_llama(hidden_size=128), default_data_collator(create_sequences(16))
    optimizer = create_optimizer(model, lr=2e-3)
    for _ in range(50):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    embedding, head, norm = measure_lr_scales(model, EMBEDDING, HEAD, NORM)
    assert embedding > 8 and head > 2 and norm == 4


def test_a_single_row_embedding_is_classified_with_its_model():
    model, _ = create_model_and_batch("roberta", hidden_size=128, type_vocab_size=1)
    simulate_pretraining(model).roberta.embeddings.word_embeddings.requires_grad_(False)
    assert measure_lr_scales(model, "roberta.embeddings.token_type_embeddings.weight") == [1]


@pytest.mark.parametrize("scenario", ["frozen positions", "trained positions", "trained layers"])
def test_a_class_token_in_a_fine_tune_is_not_scaled(scenario):
    model, _ = create_model_and_batch("vit", hidden_size=128)
    embeddings = model.vit.embeddings
    embeddings.cls_token.data.fill_(0.01)
    if scenario == "frozen positions":
        embeddings.position_embeddings.requires_grad_(False)
    elif scenario == "trained positions":
        embeddings.position_embeddings.data += embeddings.position_embeddings.data[:, :1].clone()
    else:
        simulate_pretraining(model.vit.layers)
    assert measure_lr_scales(model, "vit.embeddings.cls_token") == [1]


def test_added_tokens_do_not_change_whether_a_model_counts_as_trained():
    model = create_llama(hidden_size=128, vocab_size=256)
    model.resize_token_embeddings(320)
    assert measure_lr_scales(model, EMBEDDING, HEAD) == [32, 8]
    simulate_pretraining(model).resize_token_embeddings(360)
    assert measure_lr_scales(model, EMBEDDING, HEAD) == [1, 1]


def measure_update(model, optimizer, name):
    """The mean update of one parameter under a gradient of ones, in learning rates."""
    parameter = model.get_parameter(name)
    before, parameter.grad = parameter.clone(), torch.ones_like(parameter)
    optimizer.step()
    return (before - parameter).mean().item() / optimizer.param_groups[0]["lr"]


def test_initializing_the_state_before_the_weights_load_does_not_fix_the_scales(capsys):
    optimizer = create_optimizer(model := create_llama(hidden_size=128), lr=5e-4)
    assert get_optimizer_state_dict(model, optimizer)["state"] and optimizer.step_count == 0
    assert not capsys.readouterr().out
    assert measure_update(simulate_pretraining(model), optimizer, EMBEDDING) == pytest.approx(1, rel=0.01)


def test_the_limit_on_a_new_head_follows_a_warmup_from_zero():
    model = simulate_pretraining(create_llama(hidden_size=128))
    model.lm_head.weight.data.normal_(std=0.02)
    optimizer, multipliers = create_optimizer(model, lr=0.0), []
    for lr in (1e-4, 1e-3, 5e-3, 1e-4):
        optimizer.param_groups[0]["lr"] = lr
        multipliers.append(measure_update(model, optimizer, HEAD))
    assert multipliers == pytest.approx([8, 5, 1, 1], rel=0.01)


@pytest.mark.parametrize(
    ("options", "expected"), [({"embedding_lr_scale": 2}, [2, 8]), ({"head_lr_scale": 1}, [32, 1])]
)
def test_a_multiplier_option_applies_on_resume(options, expected):
    optimizer = create_optimizer(model := create_llama(hidden_size=128), lr=1e-6)
    measure_update(model, optimizer, NORM)
    resumed = create_optimizer(model, options, lr=1e-6)
    resumed.load_state_dict(optimizer.state_dict())
    assert [measure_update(model, resumed, name) for name in (EMBEDDING, HEAD)] == pytest.approx(expected, rel=0.01)
