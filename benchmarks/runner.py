"""One complete training run through Trainer."""

import contextlib
import io
import math
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from transformers import PrinterCallback, Trainer, TrainerCallback, set_seed

from hf_specprec import SpecPrecTrainerMixin

from .baselines import create_baseline
from .workloads import WORKLOADS
from .workloads.common import load_tokenizer

_BASELINE_KEYS = ("momentum", "short_memory", "embedding", "head", "vector")
_TRAINING_KEYS = ("workload", "optimizer", "steps", "seed", "lr", "warmup", "weight_decay", "logging_steps")


class LossCurveCallback(TrainerCallback):
    """Records the elapsed seconds and the training loss at each logging step."""

    def on_train_begin(self, args, state, control, **kwargs):
        self.start_time, self.curve = time.perf_counter(), []

    def on_step_end(self, args, state, control, **kwargs):
        self.seconds = time.perf_counter() - self.start_time

    def on_log(self, args, state, control, logs, **kwargs):
        if "loss" in logs:
            self.curve.append([round(self.seconds, 2), round(logs["loss"], 3)])


def create_run(workload: str, optimizer: str, **settings) -> dict:
    """`settings` has `lr`, and optionally other `_TRAINING_KEYS`, and `optim_args` or `_BASELINE_KEYS`."""
    return {"workload": workload, "optimizer": optimizer, "steps": WORKLOADS[workload].steps, "seed": 0} | settings


def uses_default_adamw(run: dict) -> bool:
    """Whether Trainer builds the run's optimizer itself."""
    return run["optimizer"] == "adamw" and run.keys().isdisjoint(_BASELINE_KEYS)


@contextlib.contextmanager
def create_trainer(data_directory: Path, run: dict) -> Iterator[Trainer]:
    """A Trainer that prints nothing. Its output directory is deleted when the context exits."""
    if unknown_keys := run.keys() - {*_TRAINING_KEYS, *_BASELINE_KEYS, "optim_args"}:
        raise ValueError(f"The run {run} has unknown keys: {sorted(unknown_keys)}.")
    workload, lr = WORKLOADS[run["workload"]], run["lr"]
    train_split, tuning_split, report_split = workload.load_data(data_directory)
    set_seed(run["seed"])
    model = workload.create_model(data_directory)
    # The decay per step is fixed by the workload, so that a sweep of `lr` does not sweep it too.
    decay = workload.lr * run.get("weight_decay", workload.training_args.get("weight_decay", 0))
    warmup_steps = run.get("warmup", workload.training_args.get("warmup_steps", 0))
    with tempfile.TemporaryDirectory() as output_directory, contextlib.redirect_stdout(io.StringIO()):
        args = workload.arguments_class(
            output_directory,
            **workload.training_args | {"weight_decay": decay / lr, "warmup_steps": warmup_steps},
            optim_args=run.get("optim_args"),
            learning_rate=lr,
            max_steps=run["steps"],
            seed=run["seed"],
            per_device_train_batch_size=workload.batch_size,
            per_device_eval_batch_size=workload.batch_size,
            prediction_loss_only=True,
            logging_steps=run.get("logging_steps", 10),
            report_to="none",
            save_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=False,
        )
        kwargs = {"model": model, "args": args, "train_dataset": train_split}
        kwargs |= {"eval_dataset": {"tuning": tuning_split, "report": report_split}}
        kwargs |= {"processing_class": load_tokenizer(workload.tokenizer_name)} if workload.tokenizer_name else {}
        if run["optimizer"] == "specprec":
            trainer = type("WithSpecPrec", (SpecPrecTrainerMixin, workload.trainer_class), {})(**kwargs)
        elif uses_default_adamw(run):
            trainer = workload.trainer_class(**kwargs)
        else:
            settings = {key: run[key] for key in _BASELINE_KEYS if key in run}
            baseline = create_baseline(run["optimizer"], model.to(args.device), decay, lr, **settings)
            trainer = workload.trainer_class(**kwargs, optimizers=(baseline, None))
        trainer.remove_callback(PrinterCallback)
        yield trainer


def train_and_evaluate(trainer: Trainer) -> dict:
    """In the result, `tuning` is the loss that selects hyperparameters, and `loss` is the one to report."""
    trainer.add_callback(callback := LossCurveCallback())
    trainer.train()
    metrics = trainer.evaluate()
    losses = {"tuning": metrics["eval_tuning_loss"], "loss": metrics["eval_report_loss"]}
    result = {name: round(loss, 4) if math.isfinite(loss) else math.inf for name, loss in losses.items()}
    if "eval_report_accuracy" in metrics:
        result["accuracy"] = metrics["eval_report_accuracy"]
    return result | {"seconds": round(callback.seconds, 2), "curve": callback.curve}


def run_training(data_directory: Path, run: dict) -> dict:
    with create_trainer(data_directory, run) as trainer:
        return train_and_evaluate(trainer)
