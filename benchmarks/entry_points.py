"""A step's time by entry point, and a log's: `python -m benchmarks.entry_points --data DIR width-64`.

The entry points are interleaved, a few steps at a time, so that drift in the machine's speed affects all equally.
"""

import argparse
import contextlib
import io
import tempfile
import time
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import median

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments, default_data_collator

from hf_specprec import (
    SpecPrecCallback,
    SpecPrecOptimizerFactory,
    SpecPrecTrainer,
    SpecPrecTrainingArguments,
    create_optimizer,
)
from hf_specprec.trainer.compat import unwrap_optimizer

from .step_time import SHAPES
from .tables import print_table

WARMUP_STEPS, TIMED_STEPS, ROUND_COUNT = 10, 10, 3
LR = 1e-4
ENTRY_POINTS = {
    "flag": (Trainer, partial(TrainingArguments, optim="specprec"), dict),
    "Trainer": (SpecPrecTrainer, TrainingArguments, dict),
    "arguments": (Trainer, SpecPrecTrainingArguments, dict),
    "callback": (Trainer, TrainingArguments, lambda: {"callbacks": [SpecPrecCallback()]}),
    "factory": (
        Trainer,
        TrainingArguments,
        lambda: {"optimizer_cls_and_kwargs": (SpecPrecOptimizerFactory, {"lr": LR})},
    ),
}


class StepTimeCallback(TrainerCallback):
    def __init__(self):
        self.times = []

    def on_step_end(self, args, state, control, **kwargs):
        self.times.append(time.perf_counter())


def time_trainer(entry_point: str, model: torch.nn.Module, dataset, batch_size: int) -> tuple[list[float], float]:
    """Each step's end time, and the seconds that one log takes with its diagnostics."""
    trainer_class, arguments_class, create_kwargs = ENTRY_POINTS[entry_point]
    with tempfile.TemporaryDirectory() as output_directory:
        args = arguments_class(
            output_directory,
            learning_rate=LR,
            max_steps=WARMUP_STEPS + TIMED_STEPS,
            per_device_train_batch_size=batch_size,
            report_to="none",
            save_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=False,
        )
        trainer = trainer_class(model, args, train_dataset=dataset, **create_kwargs())
        trainer.add_callback(callback := StepTimeCallback())
        trainer.train()
        start = time.perf_counter()
        unwrap_optimizer(trainer.optimizer).diagnostics()
        trainer.log({"loss": 0.0})
        return callback.times, time.perf_counter() - start


def time_plain_loop(model: torch.nn.Module, dataset, batch_size: int) -> list[float]:
    model.to(device := torch.accelerator.current_accelerator(check_available=True) or "cpu").train()
    optimizer, times = create_optimizer(model, lr=LR), []
    loader = torch.utils.data.DataLoader(dataset, batch_size, collate_fn=default_data_collator)
    for _, inputs in zip(range(WARMUP_STEPS + TIMED_STEPS), loader, strict=False):
        model(**{name: tensor.to(device) for name, tensor in inputs.items()}).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter())
    return times


def measure_entry_points(data_directory: Path, shape: str) -> list[str]:
    create_model, load_data, batch_size = SHAPES[shape]
    dataset, step_times, log_times = load_data(data_directory).train, defaultdict(list), defaultdict(list)
    for _ in range(ROUND_COUNT):
        for entry_point in (*ENTRY_POINTS, "plain loop"):
            if entry_point in ENTRY_POINTS:
                times, log_seconds = time_trainer(entry_point, create_model(data_directory), dataset, batch_size)
                log_times[entry_point].append(log_seconds)
            else:
                times = time_plain_loop(create_model(data_directory), dataset, batch_size)
            step_times[entry_point].append((times[-1] - times[WARMUP_STEPS - 1]) / TIMED_STEPS)
    log, step = median(log_times["Trainer"]), median(step_times["Trainer"])
    return [
        shape,
        *(f"{1e3 * median(times):.0f}" for times in step_times.values()),
        f"{1e3 * log:.1f} ({log / step:.1%})",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("shapes", nargs="+", choices=SHAPES)
    args = parser.parse_args()
    with contextlib.redirect_stdout(io.StringIO()):
        rows = [measure_entry_points(args.data, shape) for shape in args.shapes]
    print_table(["shapes", *ENTRY_POINTS, "plain loop", "one log (of one step)"], rows)


if __name__ == "__main__":
    main()
