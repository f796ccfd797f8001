"""DDP."""

import torch
import torch.distributed as dist
from helpers import (
    LR,
    copy_state,
    create_arguments,
    create_llama,
    create_probe,
    create_sequences,
    flatten_parameters,
    run_trainer,
)
from ranks import OUTPUT_DIRECTORY, RANK, TRAINER_SETTINGS, run_scenarios
from transformers import Trainer, TrainerCallback, TrainingArguments, default_data_collator

from hf_specprec import SpecPrecCallback, SpecPrecTrainer, create_optimizer


def train():
    class RankZeroLogger(TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            if RANK == 0:
                trainer.log({"loss": 0.0, "custom_metric": 1.0})

    trainer = Trainer(
        create_llama(),
        create_arguments(OUTPUT_DIRECTORY / "ddp", **TRAINER_SETTINGS),
        train_dataset=create_sequences(),
        callbacks=[RankZeroLogger()],
    )
    trainer.train()
    return type(trainer.model_wrapped).__name__, flatten_parameters(trainer.model), copy_state(trainer.optimizer)


def resume():
    args = create_arguments(OUTPUT_DIRECTORY / "resumed", TrainingArguments, **TRAINER_SETTINGS)
    return {
        name: flatten_parameters(
            run_trainer(
                Trainer, create_llama(), args, OUTPUT_DIRECTORY / name / "checkpoint-7", callbacks=[SpecPrecCallback()]
            ).model
        )
        for name in ("ddp", "single_process")
    }


def train_with_hessian():
    args = create_arguments(OUTPUT_DIRECTORY / "hessian", optim_args="curvature=hessian", **TRAINER_SETTINGS)
    return flatten_parameters(run_trainer(SpecPrecTrainer, create_llama(), args).model)


def train_probe():
    return [
        flatten_parameters(run_trainer(Trainer, create_probe(), args).model)
        for args in (
            create_arguments(OUTPUT_DIRECTORY / "probe", max_steps=3, optim=optim)
            for optim in ("specprec", "adamw_torch")
        )
    ]


def run_steps(model, step_count):
    optimizer, batch = create_optimizer(model, lr=LR), default_data_collator(create_sequences(4))
    for _ in range(step_count):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


def train_on_uneven_inputs():
    model = torch.nn.parallel.DistributedDataParallel(create_llama())
    with model.join():
        step_count = run_steps(model, 2 + 3 * RANK).step_count
    return step_count, flatten_parameters(model)


def step_on_one_rank():
    model = create_llama()
    if RANK == 0:
        optimizer = run_steps(model, 3)
        assert optimizer.diagnostics() and optimizer.state_dict()["state"]
    dist.barrier()
    return not torch.equal(flatten_parameters(model), flatten_parameters(create_llama()))


run_scenarios(train, resume, train_with_hessian, train_probe, train_on_uneven_inputs, step_on_one_rank)
