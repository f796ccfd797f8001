"""A Trainer that builds its own AdamW keeps its parameter groups and their hyperparameters."""

from functools import partial

import peft
import pytest
import torch
from helpers import LR, create_arguments, create_llama, flatten_parameters, run_trainer
from peft.optimizers import create_loraplus_optimizer
from transformers import Trainer, TrainingArguments

from hf_specprec import SpecPrecCallback, SpecPrecTrainerMixin, create_optimizer
from hf_specprec.optim.optimizer import SpecPrec
from hf_specprec.trainer.compat import unwrap_optimizer

FLAG_ARGUMENTS = partial(TrainingArguments, optim="specprec")


def create_groups_with_two_lrs(model):
    named_params = list(model.named_parameters())
    low_lr_group = {"params": [p for name, p in named_params if ".layers.0." in name], "lr": 1e-6, "betas": (0.8, 0.9)}
    return [low_lr_group, {"params": [p for name, p in named_params if ".layers.0." not in name]}]


class OptimizerClassTrainer(Trainer):
    def create_optimizer(self, model=None):
        optimizer_class, kwargs = self.get_optimizer_cls_and_kwargs(self.args, self.model)
        self.optimizer = optimizer_class(create_groups_with_two_lrs(self.model), weight_decay=0.1, **kwargs)
        return self.optimizer


class HardcodedAdamWTrainer(Trainer):
    def create_optimizer(self):
        if self.optimizer is None:
            self.optimizer = torch.optim.AdamW(create_groups_with_two_lrs(self.model), lr=LR, weight_decay=0.1)


class InjectedAdamWTrainer(Trainer):
    def __init__(self, model, **kwargs):
        adamw = torch.optim.AdamW(create_groups_with_two_lrs(model), lr=LR, weight_decay=0.1)
        super().__init__(model, optimizers=(adamw, None), **kwargs)


@pytest.fixture(scope="module")
def expected_weights(tmp_path_factory):
    model = create_llama()
    optimizer = create_optimizer(model, lr=LR, weight_decay=0.1, param_groups=create_groups_with_two_lrs(model))
    run_trainer(
        Trainer,
        model,
        create_arguments(tmp_path_factory.mktemp("run"), TrainingArguments),
        optimizers=(optimizer, None),
    )
    displacements = [
        (flatten_parameters(layer) - flatten_parameters(initial_layer)).norm()
        for layer, initial_layer in zip(model.model.layers, create_llama().model.layers, strict=True)
    ]
    assert 0 < 300 * displacements[0] < displacements[1]
    return flatten_parameters(model)


@pytest.mark.parametrize("entry_point", ["flag", "mixin", "callback"])
@pytest.mark.parametrize("base_class", [OptimizerClassTrainer, HardcodedAdamWTrainer, InjectedAdamWTrainer])
def test_groups_are_preserved_and_resume_exactly(base_class, entry_point, expected_weights, tmp_path):
    trainer_class = (
        type("MixinTrainer", (SpecPrecTrainerMixin, base_class), {}) if entry_point == "mixin" else base_class
    )
    args = create_arguments(
        tmp_path, FLAG_ARGUMENTS if entry_point == "flag" else TrainingArguments, save_strategy="steps", save_steps=7
    )
    for checkpoint in (None, tmp_path / "checkpoint-7"):
        trainer = run_trainer(
            trainer_class,
            create_llama(),
            args,
            checkpoint,
            callbacks=[SpecPrecCallback()] * (entry_point == "callback"),
        )
        assert torch.equal(flatten_parameters(trainer.model), expected_weights)


def test_lora_plus_keeps_its_learning_rates(tmp_path):
    model = peft.get_peft_model(create_llama(), peft.LoraConfig(task_type="CAUSAL_LM"))
    args = create_arguments(tmp_path, FLAG_ARGUMENTS)
    optimizer_class, _ = Trainer.get_optimizer_cls_and_kwargs(args)
    loraplus_optimizer = create_loraplus_optimizer(model, optimizer_class, lr=1e-4, loraplus_lr_ratio=16)
    optimizer = unwrap_optimizer(run_trainer(Trainer, model, args, optimizers=(loraplus_optimizer, None)).optimizer)
    lrs = {
        ("lora_B" in handle.spec.name, optimizer.param_groups[handle.group_index]["initial_lr"])
        for handle in optimizer.get_active_handles()
    }
    assert isinstance(optimizer, SpecPrec) and lrs == {(False, 1e-4), (True, 16e-4)}


def test_the_placeholder_optimizer_raises_outside_trainer(tmp_path):
    optimizer_class, kwargs = Trainer.get_optimizer_cls_and_kwargs(create_arguments(tmp_path, FLAG_ARGUMENTS))
    with pytest.raises(ValueError, match="stepped outside it.*create_optimizer"):
        optimizer_class(create_llama().parameters(), **kwargs).step()


def test_sentence_transformers(tmp_path):
    import datasets
    import sentence_transformers as st

    pairs = datasets.Dataset.from_dict({side: [f"{side} {word}" for word in "abcdefgh"] for side in ("ask", "tell")})

    def train_model(checkpoint=None):
        model = st.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", config_kwargs={"num_hidden_layers": 1})
        settings = {"optim": "specprec", "learning_rate": 2e-5, "max_steps": 3, "logging_steps": 1}
        args = create_arguments(tmp_path, st.SentenceTransformerTrainingArguments, **settings)
        args.set_save("steps", 2)
        loss = st.sentence_transformer.losses.MultipleNegativesRankingLoss(model)
        trainer = st.SentenceTransformerTrainer(model, args, train_dataset=pairs, loss=loss)
        trainer.train(resume_from_checkpoint=checkpoint)
        assert "specprec/gate" in trainer.state.log_history[2]
        return flatten_parameters(model)

    assert torch.equal(train_model(), train_model(str(tmp_path / "checkpoint-2")))
