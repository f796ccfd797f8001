"""Resuming, and loading the best model, restore every trainable weight, for every architecture and entry point."""

import peft
import pytest
import torch
from architectures import ARCHITECTURES, create_model_and_batch
from helpers import LR, create_arguments, create_llama, flatten_parameters, run_trainer
from safetensors.torch import load_file, save_file
from transformers import Trainer, TrainingArguments

from hf_specprec import (
    SpecPrecCallback,
    SpecPrecOptimizerFactory,
    SpecPrecTrainer,
    SpecPrecTrainingArguments,
    create_optimizer,
)

SAVE_SETTINGS = {"save_strategy": "steps", "save_steps": 1}


class CustomOptimizerTrainer(Trainer):
    def create_optimizer(self, model=None):
        self.optimizer = create_optimizer(self.model, lr=LR)
        return self.optimizer


ENTRY_POINTS = {
    "trainer": lambda model: (SpecPrecTrainer, TrainingArguments, {}),
    "flag": lambda model: (Trainer, SpecPrecTrainingArguments, {}),
    "callback": lambda model: (Trainer, TrainingArguments, {"callbacks": [SpecPrecCallback()]}),
    "factory": lambda model: (
        Trainer,
        TrainingArguments,
        {"optimizer_cls_and_kwargs": (SpecPrecOptimizerFactory, {"lr": LR})},
    ),
    "optimizers": lambda model: (Trainer, TrainingArguments, {"optimizers": (create_optimizer(model, lr=LR), None)}),
    "subclass": lambda model: (CustomOptimizerTrainer, TrainingArguments, {}),
}


def train_model(model, batch, entry_point, output_directory, checkpoint=None, **overrides):
    examples = [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]
    trainer_class, arguments_class, kwargs = ENTRY_POINTS[entry_point](model)
    args = create_arguments(
        output_directory, arguments_class, **SAVE_SETTINGS | {"max_steps": 2, "prediction_loss_only": True} | overrides
    )
    trainer = trainer_class(model, args, train_dataset=examples * 4, eval_dataset=examples, **kwargs)
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    return trainer


def check_resume_and_best_model(create_inputs, entry_point, output_directory):
    uninterrupted = train_model(*create_inputs(), entry_point, output_directory)
    assert torch.equal(
        flatten_parameters(
            train_model(
                *create_inputs(), entry_point, output_directory / "resumed", output_directory / "checkpoint-1"
            ).model
        ),
        flatten_parameters(uninterrupted.model),
    )

    # The patched loss increases with the epoch, so the first checkpoint is the best.
    best_model_settings = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 1}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "evaluate", lambda self, **_: {"eval_loss": self.state.epoch})
        loaded = train_model(*create_inputs(), entry_point, output_directory / "best", **best_model_settings)
    assert torch.equal(
        flatten_parameters(loaded.model),
        flatten_parameters(
            train_model(*create_inputs(), entry_point, output_directory / "one_step", max_steps=1).model
        ),
    )


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_loads_every_architecture(name, tmp_path):
    check_resume_and_best_model(lambda: create_model_and_batch(name), "trainer", tmp_path)


@pytest.mark.parametrize("name", ["vit", "gpt_neox", "mixtral"])
@pytest.mark.parametrize("entry_point", [entry_point for entry_point in ENTRY_POINTS if entry_point != "trainer"])
def test_loads_through_every_entry_point(entry_point, name, tmp_path):
    check_resume_and_best_model(lambda: create_model_and_batch(name), entry_point, tmp_path)


@pytest.mark.parametrize("name", ["vit", "mixtral"])
@pytest.mark.parametrize("variant", ["from_pretrained", "key_mapping", "lora", "shards"])
def test_loads_variants_of_a_model_with_renamed_keys(variant, name, tmp_path):
    def create_inputs():
        model, batch = create_model_and_batch(name)
        if variant == "from_pretrained":
            model.save_pretrained(tmp_path / "pretrained")
            return type(model).from_pretrained(tmp_path / "pretrained"), batch
        if variant == "key_mapping":
            model.save_pretrained(tmp_path / "pretrained")
            tensors = load_file(file := tmp_path / "pretrained/model.safetensors")
            save_file({key.replace("layernorm", "custom"): tensor.clone() for key, tensor in tensors.items()}, file)
            return type(model).from_pretrained(file.parent, key_mapping={"custom": "layernorm"}), batch
        if variant == "lora":
            return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])), batch
        original_save = model.save_pretrained
        model.save_pretrained = lambda *args, **kwargs: original_save(*args, **kwargs, max_shard_size="20KB")
        return model, batch

    check_resume_and_best_model(create_inputs, "callback", tmp_path)
    assert (tmp_path / "checkpoint-1/model.safetensors.index.json").exists() == (variant == "shards")


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_rejects_a_checkpoint_with_a_missing_weight(entry_point, tmp_path):
    train_model(*create_model_and_batch("llama"), entry_point, tmp_path)
    tensors = load_file(file := tmp_path / "checkpoint-1/model.safetensors")
    save_file({name: tensor.clone() for name, tensor in tensors.items() if name != "model.norm.weight"}, file)
    with pytest.raises(ValueError, match="checkpoint-1 holds no value for 1 trainable.*model.norm.weight"):
        train_model(*create_model_and_batch("llama"), entry_point, tmp_path, file.parent)


def test_rejects_an_adapter_checkpoint_with_an_unsaved_trainable_weight(tmp_path):
    def create_model():
        model = peft.get_peft_model(create_llama(), peft.LoraConfig())
        model.base_model.model.model.norm.requires_grad_(True)
        return model

    run_trainer(SpecPrecTrainer, create_model(), create_arguments(tmp_path, max_steps=2, **SAVE_SETTINGS))
    with pytest.raises(ValueError, match="model.norm.weight.*modules_to_save"):
        run_trainer(SpecPrecTrainer, create_model(), create_arguments(tmp_path, max_steps=2), tmp_path / "checkpoint-1")


def test_a_run_without_specprec_loads_as_transformers_does(tmp_path):
    run_trainer(Trainer, create_llama(), create_arguments(tmp_path, TrainingArguments, max_steps=2, **SAVE_SETTINGS))
    extended_model = create_llama()
    (tmp_path / "checkpoint-1/optimizer.pt").unlink()
    extended_model.extra = torch.nn.Parameter(torch.ones(1))
    assert run_trainer(
        Trainer, extended_model, create_arguments(tmp_path, TrainingArguments), tmp_path / "checkpoint-1"
    ).state.global_step
