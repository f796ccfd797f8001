"""A matrix's role follows from its position in the model, whatever its name."""

import peft
import pytest
import torch
import transformers
from architectures import create_model_and_batch
from helpers import create_llama
from torch import nn

from hf_specprec import create_optimizer, describe_targets


def list_heads(model):
    return [spec.name.removesuffix(".weight") for spec in describe_targets(model) if spec.role == "head"]


def create_mlp(*widths):
    return nn.Sequential(*map(nn.Linear, widths, widths[1:]))


def create_encoder():
    return create_llama().model


CUSTOM_MODELS = {
    "an input layer named head": (
        lambda: {"head": nn.Conv2d(3, 8, 3), "body": nn.Conv2d(8, 8, 3), "tail": nn.Conv2d(8, 3, 3)},
        ["tail"],
    ),
    "a deep classifier": (lambda: {"stem": nn.Linear(5, 8), "classifier": create_mlp(8, 12, 12, 3)}, ["classifier.2"]),
    "the output layer first": (lambda: {"out": nn.Linear(8, 3), "body": create_mlp(5, 8, 8)}, ["out"]),
    "parallel outputs": (
        lambda: {"body": create_mlp(5, 8, 8), "actor": nn.Linear(8, 3), "critic": nn.Linear(8, 1)},
        ["actor", "critic"],
    ),
    "two deep heads": (
        lambda: {"body": nn.Linear(5, 8), "policy_head": create_mlp(8, 6, 3), "value_head": create_mlp(8, 6, 1)},
        ["policy_head.1", "value_head.1"],
    ),
    "an autoencoder": (
        lambda: {"encoder": nn.Linear(9, 8), "statistics": nn.Linear(8, 4), "decoder": create_mlp(2, 8, 9)},
        ["decoder.1"],
    ),
    "a score inside each block": (
        lambda: {
            "blocks": nn.ModuleList(nn.ModuleDict({"mix": nn.Linear(8, 8), "score": nn.Linear(8, 1)}) for _ in "ab"),
            "out": nn.Linear(8, 3),
        },
        ["out"],
    ),
    "a recurrent layer": (lambda: {"rnn": nn.LSTM(8, 8), "out": nn.Linear(8, 1)}, ["out"]),
    "a projector before a language model": (
        lambda: {"projector": nn.Linear(5, 16), "model": create_llama()},
        ["model.lm_head"],
    ),
    "a projector after a language model": (
        lambda: {"model": create_llama(), "projector": nn.Linear(5, 16)},
        ["model.lm_head"],
    ),
    "a projector after an encoder": (lambda: {"encoder": create_encoder(), "projector": nn.Linear(5, 16)}, []),
    "an output as wide as its encoder": (lambda: {"encoder": create_encoder(), "out": nn.Linear(16, 16)}, ["out"]),
    "an MLP on an encoder": (lambda: {"encoder": create_encoder(), "mlp": create_mlp(16, 24, 3)}, ["mlp.1"]),
    "a value head": (
        lambda: {"value": nn.Linear(16, 1), "model": create_llama()},
        ["value", "model.lm_head"],
    ),
}


@pytest.mark.parametrize("name", CUSTOM_MODELS)
def test_a_head_is_what_produces_the_output(name):
    create_layers, expected = CUSTOM_MODELS[name]
    assert list_heads(nn.ModuleDict(create_layers())) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("DistilBertForSequenceClassification", ["pre_classifier", "classifier"]),
        ("BertModel", []),
        ("ViTMAEForPreTraining", ["decoder.decoder_pred"]),
        ("DPTForDepthEstimation", ["head.head.4"]),
        ("YolosForObjectDetection", ["class_labels_classifier.layers.2", "bbox_predictor.layers.2"]),
    ],
)
def test_the_heads_of_transformers_models(name, expected):
    model_class = getattr(transformers, name)
    with torch.device("meta"):
        assert list_heads(model_class(model_class.config_class())) == expected


@pytest.mark.parametrize(
    "config",
    [
        peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, prefix_projection=True),
        peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    ],
    ids=["prefix projection", "p-tuning"],
)
def test_a_prompt_encoder_has_no_head(config):
    config.encoder_hidden_size = 24
    roles = {spec.role for spec in describe_targets(peft.get_peft_model(create_llama(), config))}
    assert roles == {"embedding", "mlp", "bias"}


ADAPTERS = {
    "HRA": (peft.HRAConfig, {"r": 8}),
    "MiSS": (peft.MissConfig, {"r": 8}),
    "MiSS, bat": (peft.MissConfig, {"r": 8, "init_weights": "bat"}),
    "MiSS, mini": (peft.MissConfig, {"r": 8, "init_weights": "mini", "mini_r": 4}),
    "HiRA": (peft.HiraConfig, {"r": 8}),
    "DeLoRA": (peft.DeloraConfig, {"r": 8}),
    "PaCA": (peft.PacaConfig, {"r": 8}),
}


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_matrix_has_its_layers_role_and_keeps_up_with_adamw(name):
    def measure_loss_decrease(create):
        base_model, batch = create_model_and_batch("llama", num_hidden_layers=1, vocab_size=64)
        config_class, options = ADAPTERS[name]
        model = peft.get_peft_model(
            base_model, config_class(target_modules=["q_proj", "up_proj", "lm_head"], **options)
        )
        specs = [spec for spec in describe_targets(model) if len(spec.shape) > 1]
        assert {(spec.role, spec.jacobi) for spec in specs} == {("qk", True), ("mlp", True), ("head", False)}
        assert all(
            ("q_proj" in spec.name) == spec.oja
            for spec in describe_targets(model, {"oja_targets": "q_proj"})
            if spec.jacobi
        )
        model.base_model.model.lm_head.requires_grad_(False)
        optimizer, initial_loss = create(model), model(**batch).loss
        for _ in range(20):
            model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return (initial_loss - model(**batch).loss).item()

    decrease = measure_loss_decrease(lambda model: create_optimizer(model, lr=1e-3))
    expected = measure_loss_decrease(lambda model: torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0))
    assert decrease > expected > 0
