"""One trial of `compare`, run in this process."""

import os
from copy import deepcopy

import pytest
import torch
from datasets import Dataset
from helpers import LR, create_arguments, create_llama, create_sequences, create_tokenizer, flatten_parameters
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR
from transformers import Adafactor, Trainer, TrainerCallback, TrainingArguments, get_scheduler

from hf_specprec import SpecPrecCallback
from hf_specprec.cli import child_process, trial
from hf_specprec.cli.metric import select_metric
from hf_specprec.cli.muon import MuonWithAdamW
from hf_specprec.cli.run import LaunchOptions
from hf_specprec.cli.trial_result import TrialResult
from hf_specprec.cli.trial_schedule import compute_positions
from hf_specprec.trainer.compat import unwrap_optimizer


@pytest.fixture
def run_trial(tmp_path, monkeypatch):
    def raise_exit(status):
        raise SystemExit(status)

    def run(trainer, optim="adamw", steps=10, **fields):
        options = LaunchOptions(optim, None, steps, str(tmp_path / "trial"), **fields)
        child_process._override_optimizer(options, trainer.args)
        with pytest.raises(SystemExit):
            trial.wrap_train(options, Trainer.train, trainer)
        return TrialResult.load(tmp_path / "trial")

    monkeypatch.setattr(os, "_exit", raise_exit)
    monkeypatch.chdir(tmp_path)
    return run


class GroupRecorder(TrainerCallback):
    def __init__(self):
        self.groups = []

    def on_pre_optimizer_step(self, args, state, control, optimizer, **_):
        self.groups.append([dict(group) for group in optimizer.param_groups])

    def get_series(self, key="lr", group_index=0):
        return [groups[group_index][key] for groups in self.groups]


def create_trainer(model=None, trainer_class=Trainer, arguments=None, **kwargs):
    args = create_arguments("out", TrainingArguments, **arguments or {})
    return trainer_class(model or create_llama(num_hidden_layers=1), args, train_dataset=create_sequences(), **kwargs)


@pytest.mark.parametrize(
    ("job_steps", "peak_step", "expected_warmup_steps"),
    [(10_000, 0, 0), (10_000, 3, 3), (10_000, 100, 10), (10_000, 3000, 30), (10_000, 9999, 99), (6, 3, 50)],
)
def test_positions_include_the_peak(job_steps, peak_step, expected_warmup_steps):
    positions = list(compute_positions(job_steps, peak_step, 100))
    assert len(positions) == 100 and positions == sorted(positions) and positions[0] == 0
    assert positions.index(peak_step) == expected_warmup_steps


@pytest.mark.parametrize("optim", ["adamw", "specprec"])
@pytest.mark.parametrize(
    ("arguments", "expected_factors"),
    [
        ({"max_steps": 10**9}, [1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1]),
        ({"max_steps": 2}, [1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1]),
        (
            {"max_steps": -1, "num_train_epochs": 10, "warmup_steps": 60},
            [0, 0.2, 0.4, 0.6, 0.8, 1, 0.8, 0.6, 0.4, 0.2],
        ),
        (
            {
                "max_steps": 1000,
                "lr_scheduler_type": "warmup_stable_decay",
                "lr_scheduler_kwargs": {"num_decay_steps": 200},
            },
            [1] * 9 + [0.5],
        ),
    ],
)
def test_a_trial_follows_the_jobs_schedule(optim, arguments, expected_factors, run_trial):
    recorder = GroupRecorder()
    result = run_trial(create_trainer(arguments=arguments, callbacks=[recorder]), optim)
    assert recorder.get_series() == pytest.approx([LR * factor for factor in expected_factors])
    assert result.learning_rate == LR and [logs["learning_rate"] for logs in result.history] == recorder.get_series()


@pytest.mark.parametrize("optim", ["adamw", "specprec", "muon", "adafactor"])
def test_a_swept_rate_scales_the_programs_own_optimizer_and_scheduler(optim, run_trial):
    model, recorder = create_llama(num_hidden_layers=1), GroupRecorder()
    optimizer = torch.optim.AdamW([{"params": model.model.parameters()}, {"params": model.lm_head.parameters()}])
    scheduler = OneCycleLR(optimizer, [1e-4, 5e-4], total_steps=1000)
    trainer = create_trainer(
        model, arguments={"max_steps": 1000}, optimizers=(optimizer, scheduler), callbacks=[recorder]
    )
    assert run_trial(trainer, optim, learning_rate=0.002).learning_rate == 0.002
    rates = recorder.get_series()
    assert rates[0] == pytest.approx(0.002 / 25) and rates[3] == pytest.approx(0.002) and rates[-1] < 2e-4
    assert recorder.get_series(group_index=1) == pytest.approx([5 * rate for rate in rates])
    expected_class = {"adamw": "AdamW", "specprec": "SpecPrec", "muon": "MuonWithAdamW", "adafactor": "Adafactor"}
    assert type(unwrap_optimizer(trainer.optimizer)).__name__ == expected_class[optim]
    if optim != "adafactor":
        assert [betas[0] for betas in recorder.get_series("betas")][:4:3] == pytest.approx([0.95, 0.85])


def test_a_subclasss_scheduler_is_built_for_the_full_job(run_trial):
    class CustomTrainer(Trainer):
        def create_scheduler(self, num_training_steps, optimizer=None):
            self.lr_scheduler = get_scheduler("linear", self.optimizer, 500, self.args.max_steps)

    recorder = GroupRecorder()
    run_trial(create_trainer(None, CustomTrainer, {"max_steps": 1000}, callbacks=[recorder]))
    assert recorder.get_series()[4:7] == pytest.approx([0.8 * LR, LR, 0.8 * LR])


def test_a_plateau_schedule_stays_at_its_peak(run_trial):
    arguments, recorder = {"lr_scheduler_type": "reduce_lr_on_plateau", "eval_strategy": "epoch"}, GroupRecorder()
    trainer = create_trainer(arguments=arguments, eval_dataset=create_sequences(8), callbacks=[recorder])
    run_trial(trainer, "adafactor", learning_rate=0.01)
    assert recorder.get_series() == pytest.approx([0.01] * 10)
    assert isinstance(unwrap_optimizer(trainer.optimizer), Adafactor)


class SlowWarmupCallback(TrainerCallback):
    def on_step_begin(self, args, state, control, optimizer, **_):
        for group in optimizer.param_groups:
            group["lr"] = LR * state.global_step / 1000


class StopCallback(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = True


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (SlowWarmupCallback, "peaked at 2.7e-05 instead of 0.003"),
        (StopCallback, "stopped training after 1 of 10 steps"),
        (SpecPrecCallback, "selects SpecPrec in its own code"),
    ],
)
def test_an_unrepresentative_trial_has_no_result(callback, message, run_trial, capsys):
    assert run_trial(create_trainer(callbacks=[callback()])) is None
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("optim", ["adamw", "specprec"])
def test_divergence_is_a_result(optim, run_trial, capsys):
    """AdamW finishes with a loss of NaN, and SpecPrec raises."""
    trainer = create_trainer(arguments={"optim": "specprec", "optim_args": "max_skipped_steps=2"})
    trainer.model.lm_head.register_forward_hook(
        lambda _, __, logits: logits * torch.nan if trainer.state.global_step > 2 else logits
    )
    assert run_trial(trainer, optim).failure == "diverged"
    assert ("FloatingPointError" in capsys.readouterr().err) == (optim == "specprec")


def test_every_evaluation_set_is_scored_by_the_jobs_metric(run_trial):
    def compute_metrics(prediction):
        return {"accuracy": (prediction.predictions[:, :-1].argmax(-1) == prediction.label_ids[:, 1:]).mean()}

    datasets = {"small": create_sequences(8), "large": create_sequences(24)}
    arguments = {"metric_for_best_model": "eval_large_accuracy"}
    trainer = create_trainer(arguments=arguments, eval_dataset=datasets, compute_metrics=compute_metrics)
    result = run_trial(trainer)
    metric = select_metric(result)
    assert metric.displayed_keys == ("eval_small_accuracy", "eval_large_accuracy") and metric.greater_is_better
    assert [logs["step"] for logs in result.history if "eval_small_accuracy" in logs] == [3, 5, 8, 10]
    assert metric.compute_score(result) == trainer.evaluate()["eval_large_accuracy"]


def test_large_and_streamed_evaluation_sets_are_sampled(run_trial):
    class InfiniteDataset(torch.utils.data.IterableDataset):
        def __iter__(self):
            while True:
                yield from create_sequences(4)

    trainer = create_trainer(eval_dataset={"map": create_sequences(), "stream": InfiniteDataset()})
    result = run_trial(trainer, eval_batches=2)
    assert result.example_counts == {"eval_map_": 16, "eval_stream_": 0}
    assert max(trainer.eval_dataset["map"].indices) > 48
    assert select_metric(result).keys == ("eval_map_loss", "eval_stream_loss")


def test_grpo_is_judged_by_its_reward(run_trial):
    from trl import GRPOConfig, GRPOTrainer

    args = create_arguments("out", GRPOConfig, num_generations=4, max_completion_length=2, bf16=False)
    dataset = Dataset.from_dict({"prompt": ["w3 w4", "w5 w6"]})

    def compute_reward(completion_ids, **_):
        return [float(tokens[0] >= 20) for tokens in completion_ids]

    model = create_llama(num_hidden_layers=1)
    trainer = GRPOTrainer(model, compute_reward, args, dataset, dataset, processing_class=create_tokenizer())
    metric = select_metric(run_trial(trainer, "specprec", steps=4))
    assert metric.keys == ("eval_reward",) and metric.greater_is_better


def test_the_muon_baseline_matches_torchs_optimizers():
    model = nn.Sequential(nn.Conv1d(4, 8, 3), nn.Flatten(), nn.Linear(16, 8), nn.Linear(8, 2))
    reference = deepcopy(model)
    optimizer = MuonWithAdamW(
        [{"params": list(model.parameters())}], model, lr=0.01, weight_decay=0.1, betas=(0.8, 0.9), eps=1e-8
    )
    hidden = [reference[0].weight, reference[2].weight]
    matrices = [param.detach().flatten(1) for param in hidden]
    others = [reference[0].bias, reference[2].bias, *reference[3].parameters()]
    muon = torch.optim.Muon(matrices, 0.01, 0.1, adjust_lr_fn="match_rms_adamw")
    adamw = torch.optim.AdamW(others, 0.01, (0.8, 0.9), weight_decay=0.1, fused=True)
    for inputs in torch.randn(3, 5, 4, 4):
        for module in (model, reference):
            module.zero_grad()
            module(inputs).square().mean().backward()
        for matrix, param in zip(matrices, hidden, strict=True):
            matrix.grad = param.grad.flatten(1)
        for each_optimizer in (optimizer, muon, adamw):
            each_optimizer.step()
            each_optimizer.param_groups[0]["lr"] /= 2
    assert flatten_parameters(model).equal(flatten_parameters(reference))
