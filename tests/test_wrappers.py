"""Optimizer wrappers, and several optimizers on one model."""

import copy

import pytest
import torch
from helpers import LR, create_arguments, create_llama, create_sequences, flatten_parameters, run_trainer
from transformers import Trainer, default_data_collator

from hf_specprec import create_optimizer, load_optimizer
from hf_specprec.optim.optimizer import SpecPrec
from hf_specprec.trainer.wrappers import find_optimizers


class Lookahead(torch.optim.Optimizer):
    """As timm's, it keeps its slow weights in the inner optimizer's state."""

    def __init__(self, inner):
        self._inner, self.param_groups, self.state, self.defaults = inner, inner.param_groups, inner.state, {}

    def step(self, closure=None):
        self._inner.step(closure)
        for weight in (weight for group in self.param_groups for weight in group["params"]):
            state = self._inner.state[weight]
            state["slow_count"] = state.get("slow_count", 0) + 1
            if state["slow_count"] % 2 == 0:
                weight.data.copy_(state.setdefault("slow_weight", weight.detach().clone()).lerp_(weight.data, 0.5))

    def zero_grad(self, set_to_none=True):
        self._inner.zero_grad(set_to_none)

    def state_dict(self):
        return self._inner.state_dict()

    def load_state_dict(self, state_dict):
        self._inner.load_state_dict(state_dict)
        self.param_groups = self._inner.param_groups


class OptimizerList(torch.optim.Optimizer):
    def __init__(self, *optimizers):
        self.optimizers, self.state, self.defaults = optimizers, {}, {}

    @property
    def param_groups(self):
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def step(self, closure=None):
        for optimizer in self.optimizers:
            optimizer.step()

    def state_dict(self):
        return {"optimizers": [optimizer.state_dict() for optimizer in self.optimizers]}

    def load_state_dict(self, state_dict):
        for optimizer, saved in zip(self.optimizers, state_dict["optimizers"], strict=True):
            optimizer.load_state_dict(saved)


def create_list(model, create):
    head = torch.optim.SGD(model.lm_head.parameters(), 0.1, momentum=0.9)
    first_layer, second_layer = model.model.layers
    return OptimizerList(
        create(list(first_layer.parameters())), Lookahead(create(list(second_layer.parameters()))), head
    )


WRAPPERS = {
    "state in the inner optimizer": lambda model, create: Lookahead(create(list(model.parameters()))),
    "several optimizers": create_list,
}


def train_wrapped(name, output_directory, inner, checkpoint=None, optim="adamw_torch"):
    model = create_llama()
    factories = {
        "specprec": lambda params: create_optimizer(model, lr=LR, param_groups=params),
        "adamw": lambda params: torch.optim.AdamW(params, LR, weight_decay=0),
    }
    args = create_arguments(output_directory, max_steps=6, save_strategy="steps", save_steps=3, logging_steps=1)
    args.optim = optim
    return run_trainer(Trainer, model, args, checkpoint, optimizers=(WRAPPERS[name](model, factories[inner]), None))


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapped_optimizer_trains_resumes_and_switches(name, tmp_path):
    trainer, checkpoint = train_wrapped(name, tmp_path, "specprec"), tmp_path / "checkpoint-3"
    weights = flatten_parameters(trainer.model)
    assert "specprec/skipped_steps" in trainer.state.log_history[0]
    assert torch.equal(flatten_parameters(train_wrapped(name, tmp_path / "a", "specprec", checkpoint).model), weights)

    for resume_from in (None, checkpoint):
        replaced = train_wrapped(name, tmp_path / "b", "adamw", resume_from, optim="specprec")
        assert torch.equal(flatten_parameters(replaced.model), weights)

    rolled_back = train_wrapped(name, tmp_path / "c", "adamw", checkpoint)
    assert not any(isinstance(optimizer, SpecPrec) for optimizer in find_optimizers(rolled_back.optimizer))
    losses = [[record["loss"] for record in each.state.log_history[3:6]] for each in (rolled_back, trainer)]
    assert losses[0][0] == losses[1][0] and losses[0] == pytest.approx(losses[1], abs=0.1)


def test_a_wrappers_state_survives_a_switch_in_either_direction():
    model, batch = create_llama(), default_data_collator(create_sequences(8))
    specprec = create_optimizer(model, lr=LR, param_groups=model.parameters())
    adamw, weight = torch.optim.AdamW(model.parameters()), model.model.layers[0].mlp.up_proj.weight
    model(**batch).loss.backward()
    for _ in range(2):
        Lookahead(specprec).step()
    expected = specprec.state[weight]["slow_weight"].clone()
    specprec.state["wrapper"] = {"step_count": 2}
    for source, target in ((specprec, adamw), (adamw, specprec)):
        target.load_state_dict(source.state_dict())
        assert torch.equal(target.state[weight]["slow_weight"], expected) and target.state[weight]["slow_count"] == 2
        assert target.state["wrapper"] == {"step_count": 2}


def test_a_second_optimizer_of_a_trainer_subclass_is_replaced_too(tmp_path):
    class TwoOptimizerTrainer(Trainer):
        def create_optimizer(self, model=None):
            optimizer_class, settings = self.get_optimizer_cls_and_kwargs(self.args)
            self.optimizer, self.second_optimizer = (
                optimizer_class(layer.parameters(), **settings) for layer in self.model.model.layers
            )
            self.second_optimizer.register_step_post_hook(lambda *_: step_counts.append(1))
            return self.optimizer

        def training_step(self, *args, **kwargs):
            loss = super().training_step(*args, **kwargs)
            self.second_optimizer.step()
            return loss

    step_counts = []
    trainer = run_trainer(TwoOptimizerTrainer, create_llama(), create_arguments(tmp_path, max_steps=2))
    assert trainer.second_optimizer.step_count == len(step_counts) == 2


def test_separate_optimizers_load_their_own_files(tmp_path):
    def create_optimizers(model):
        modules = model.model.layers, model.model.embed_tokens, model.lm_head
        return [create_optimizer(model, lr=LR, param_groups=module.parameters()) for module in modules]

    def run_steps(model, optimizers):
        for _ in range(2):
            model(**default_data_collator(create_sequences(8))).loss.backward()
            OptimizerList(*optimizers).step()
            model.zero_grad()
        return flatten_parameters(model)

    run_steps(model := create_llama(), optimizers := create_optimizers(model))
    resumed = create_optimizers(model_copy := copy.deepcopy(model))
    for index, (optimizer, resumed_optimizer) in enumerate(zip(optimizers, resumed, strict=True)):
        torch.save(optimizer.state_dict(), tmp_path / f"optimizer_{index}.bin")
        load_optimizer(resumed_optimizer, tmp_path / f"optimizer_{index}.bin")
    assert torch.equal(run_steps(model_copy, resumed), run_steps(model, optimizers))
