"""A scheduler that the user built on their own AdamW controls the SpecPrec that replaces it."""

import pytest
import torch
import transformers
from helpers import (
    LR,
    SingleMatrixHarness,
    create_arguments,
    create_llama,
    create_sequences,
    flatten_parameters,
    run_trainer,
)
from torch.optim import lr_scheduler as schedulers
from transformers import Trainer, TrainerCallback, TrainingArguments

from hf_specprec import SpecPrecCallback, create_optimizer

SCHEDULERS = {
    "warm-up": lambda optimizer: transformers.get_linear_schedule_with_warmup(optimizer, 2, 8),
    "cosine": lambda optimizer: schedulers.CosineAnnealingLR(optimizer, 8),
    "one cycle": lambda optimizer: schedulers.OneCycleLR(optimizer, LR, total_steps=9),
    "cyclic": lambda optimizer: schedulers.CyclicLR(optimizer, LR / 10, LR, step_size_up=3),
    "sequential": lambda optimizer: schedulers.SequentialLR(
        optimizer, [schedulers.LinearLR(optimizer, total_iters=3), schedulers.ExponentialLR(optimizer, 0.5)], [3]
    ),
    "chained": lambda optimizer: schedulers.ChainedScheduler(
        [schedulers.ConstantLR(optimizer), schedulers.StepLR(optimizer, 2)]
    ),
    "plateau": lambda optimizer: schedulers.ReduceLROnPlateau(optimizer, "max", patience=0),
}


def train_model(optimizer_factory, name, output_directory, checkpoint=None, callbacks=()):
    model, lrs = create_llama(), []

    class LrRecorder(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, optimizer, **context):
            lrs.append(optimizer.param_groups[0]["lr"])

    optimizer = optimizer_factory(model)
    settings = {"max_steps": 8, "save_strategy": "steps", "save_steps": 4, "eval_strategy": "steps", "eval_steps": 2}
    args = create_arguments(output_directory, TrainingArguments, metric_for_best_model="loss", **settings)
    trainer_kwargs = {"optimizers": (optimizer, SCHEDULERS[name](optimizer)), "eval_dataset": create_sequences(8)}
    run_trainer(Trainer, model, args, checkpoint, callbacks=[*callbacks, LrRecorder()], **trainer_kwargs)
    return flatten_parameters(model), lrs


def create_adamw(model):
    return torch.optim.AdamW(model.parameters(), LR, weight_decay=0.0)


def create_specprec(model):
    return create_optimizer(model, lr=LR, param_groups=[{"params": list(model.parameters())}])


@pytest.mark.filterwarnings("error:.*lr_scheduler.step")
@pytest.mark.parametrize("name", SCHEDULERS)
def test_the_callback_follows_any_scheduler_and_resumes(name, tmp_path):
    weights, lrs = train_model(create_adamw, name, tmp_path, callbacks=[SpecPrecCallback()])
    assert lrs == train_model(create_adamw, name, tmp_path / "adamw")[1] and len(set(lrs)) > 2
    assert torch.equal(weights, train_model(create_specprec, name, tmp_path / "direct")[0])
    resumed, resumed_lrs = train_model(
        create_adamw, name, tmp_path / "resumed", tmp_path / "checkpoint-4", [SpecPrecCallback()]
    )
    assert resumed_lrs == lrs[4:] and torch.equal(resumed, weights)


def test_rejects_an_adamw_with_maximize(tmp_path):
    with pytest.raises(ValueError, match="maximize"):
        train_model(
            lambda model: torch.optim.AdamW(model.parameters(), maximize=True),
            "cosine",
            tmp_path,
            None,
            [SpecPrecCallback()],
        )


@pytest.mark.parametrize("factors", [(0.01, 0.02, 0.03, 0.04), (1, 1, 0.1, 0.1)], ids=["warm-up", "decay"])
def test_an_assigned_learning_rate_equals_a_scheduler(factors):
    def compute_updates(use_scheduler):
        harness, updates = SingleMatrixHarness(8, 8, lr=1e-3), []
        if use_scheduler:
            schedulers.LambdaLR(harness.optimizer, lambda step: 1)
        for factor in factors:
            harness.optimizer.param_groups[0]["lr"] = 1e-3 * factor
            harness.optimizer.load_state_dict(harness.optimizer.state_dict())
            updates.append(harness.compute_update(torch.eye(8) + 0.5))
        return torch.stack(updates)

    assert torch.equal(compute_updates(False), compute_updates(True))
