"""Turn a launched program's training into a short, timed trial that modifies none of the user's files."""

import math
import os
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, NoReturn

import psutil
import torch
from transformers import ProgressCallback, Trainer, TrainerCallback, TrainerState, TrainingArguments, set_seed
from transformers.trainer_pt_utils import LayerWiseDummyOptimizer
from transformers.trainer_utils import IntervalStrategy, SaveStrategy
from transformers.utils import PushToHubMixin

from ..distributed.dtensor import to_local
from ..report.records import select_numbers
from ..trainer import logging_callbacks
from ..trainer.arguments import OPTIMIZER_NAME
from ..trainer.compat import override_attribute, unwrap_optimizer, wrap_method
from . import baseline
from .run import LaunchOptions
from .trial_evaluation import prepare_evaluation
from .trial_result import TrialResult
from .trial_schedule import PLATEAU_SCHEDULERS, TrialSchedule

_LOG_COUNT = 20
_EVALUATION_COUNT = 4


def install(options: LaunchOptions) -> None:
    wrap_method(TrainingArguments, "__post_init__", partial(_wrap_post_init, options))
    wrap_method(Trainer, "train", partial(wrap_train, options))
    for owner, name in [(Trainer, "init_hf_repo"), (Trainer, "push_to_hub"), (PushToHubMixin, "push_to_hub")]:
        wrap_method(owner, name, lambda *_, **__: None)


def _wrap_post_init(options: LaunchOptions, original: Callable[..., None], args: TrainingArguments) -> None:
    _redirect_outputs(options, args)
    args.seed += options.seed_offset
    if args.data_seed is not None:
        args.data_seed += options.seed_offset
    original(args)
    # Both optimizers' trials must initialize a new head or adapter identically.
    set_seed(args.seed)


def _redirect_outputs(options: LaunchOptions, args: TrainingArguments) -> None:
    args.output_dir, args.resume_from_checkpoint = options.output_directory, None
    args.push_to_hub, args.report_to = False, []
    args.save_strategy, args.load_best_model_at_end = SaveStrategy.NO, False


def wrap_train(
    options: LaunchOptions, original: Callable[..., Any], trainer: Trainer, *_: Any, **kwargs: Any
) -> NoReturn:
    """Run the trial and exit, which skips the rest of the program, including a `finally` block that saves the model."""
    trial, exit_status = TrialCallback(options, trainer), 1
    try:
        trial.prepare_trainer()
        original(trainer, ignore_keys_for_eval=kwargs.get("ignore_keys_for_eval"))
    except _TrialFinished:
        exit_status = 0
    except Exception:
        traceback.print_exc()
        # Sampling from a diverged model raises, and so does SpecPrec after `max_skipped_steps`.
        if trial.has_diverged() or (trial.step_times and _has_nonfinite_tensors(trainer)):
            trial.save_result(has_diverged=True)
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(exit_status)


class _TrialFinished(BaseException):
    """Leaves `Trainer.train` before the program's callbacks handle `on_train_end`."""


def _has_nonfinite_tensors(trainer: Trainer) -> bool:
    assert trainer.model is not None
    tensors = (tensor for param in trainer.model.parameters() if param.requires_grad for tensor in (param, param.grad))
    return not all(to_local(tensor).isfinite().all() for tensor in tensors if tensor is not None)


def _is_excluded(callback: TrainerCallback) -> bool:
    """Callbacks that handle evaluations may save or stop early, and integrations report to trackers."""
    callback_class = type(callback)
    if any(base.__module__.startswith("transformers.integrations") for base in callback_class.__mro__):
        return True
    return callback_class.on_evaluate not in (TrainerCallback.on_evaluate, ProgressCallback.on_evaluate)


class TrialCallback(TrainerCallback):
    def __init__(self, options: LaunchOptions, trainer: Trainer) -> None:
        self.options, self.trainer, self.args = options, trainer, trainer.args
        self.result = TrialResult(
            options.steps,
            self.args.learning_rate,
            metric_for_best_model=self.args.metric_for_best_model,
            greater_is_better=self.args.greater_is_better,
        )
        self.job_steps, self.step_start_time = 0, 0.0
        self.schedule: TrialSchedule | None = None
        self.step_times: list[float] = []
        self.applied_learning_rates: list[float] = []

    def prepare_trainer(self) -> None:
        trainer, args, options = self.trainer, self.args, self.options
        _redirect_outputs(options, args)
        args.eval_strategy, args.eval_on_start, args.logging_nan_inf_filter = IntervalStrategy.NO, False, False
        args.logging_strategy, args.logging_steps = IntervalStrategy.STEPS, max(1, options.steps // _LOG_COUNT)
        self.result.example_counts = prepare_evaluation(trainer, options.metric, options.eval_batches)
        if options.optim and options.optim != OPTIMIZER_NAME:
            baseline.install(options.optim, trainer)
        callbacks = trainer.callback_handler.callbacks
        callbacks[:] = [self, *(callback for callback in callbacks if not _is_excluded(callback))]
        wrap_method(trainer, "set_initial_training_values", self._wrap_set_initial_training_values)
        wrap_method(trainer, "_prepare_for_training", self._wrap_prepare_for_training)
        wrap_method(trainer, "_evaluate", self._wrap_evaluate)

    def _wrap_set_initial_training_values(self, original: Callable[..., Any], args: Any, dataloader: Any) -> Any:
        self.job_steps = original(args, dataloader)[-1]
        with override_attribute(args, "max_steps", self.options.steps):
            return original(args, dataloader)

    def _wrap_prepare_for_training(self, original: Callable[..., Any], _: int, *args: Any) -> Any:
        """Build the optimizer and the scheduler as for the full job."""
        logging_callbacks.attach_metrics_callbacks(self.trainer)
        with override_attribute(self.trainer.state, "max_steps", self.job_steps):
            return original(self.job_steps, *args)

    def _wrap_evaluate(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        metrics = original(*args, **kwargs)
        # A subclass may return metrics that it does not log.
        self._record_metrics(metrics)
        if self.args.device.type != "cpu":
            torch.accelerator.reset_peak_memory_stats()
        self.step_start_time = time.perf_counter()
        return metrics

    def _record_metrics(self, metrics: dict[str, Any]) -> None:
        history, step = self.result.history, self.trainer.state.global_step
        if not history or history[-1]["step"] != step:
            history.append({})
        history[-1] |= select_numbers(metrics) | {"step": step}

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: Any, **kwargs: Any) -> None:
        options, optimizer, scheduler = self.options, kwargs["optimizer"], kwargs["lr_scheduler"]
        if options.optim != OPTIMIZER_NAME:
            baseline.check_optimizer(optimizer)
        if not isinstance(scheduler, PLATEAU_SCHEDULERS):
            # Trainer would raise if an evaluation lacked this metric, even with another `--metric`.
            args.metric_for_best_model = None
        # `auto_find_batch_size` may begin again, with a scheduler that has been recorded already.
        if self.schedule is None:
            self.schedule = TrialSchedule(
                scheduler, optimizer, args, self.job_steps, options.steps, options.learning_rate
            )
            if not isinstance(unwrap_optimizer(optimizer), LayerWiseDummyOptimizer):
                unwrap_optimizer(optimizer).register_step_pre_hook(self._record_learning_rate)
        self.schedule.install(scheduler, optimizer)
        self.result.learning_rate = self.schedule.learning_rate
        args.learning_rate = options.learning_rate or args.learning_rate
        self.result.history, self.step_times, self.step_start_time = [], [], time.perf_counter()

    def _record_learning_rate(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self.applied_learning_rates += [float(group["lr"]) for group in optimizer.param_groups if group["params"]]

    def on_optimizer_step(self, args: TrainingArguments, state: TrainerState, control: Any, **kwargs: Any) -> None:
        on_cpu = args.device.type == "cpu"
        memory_bytes = psutil.Process().memory_info().rss if on_cpu else torch.accelerator.max_memory_allocated()
        self.result.peak_memory = max(self.result.peak_memory, memory_bytes)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: Any, **kwargs: Any) -> None:
        if args.device.type != "cpu":
            torch.accelerator.synchronize()
        now, steps = time.perf_counter(), self.options.steps
        self.step_times.append(now - self.step_start_time)
        self.step_start_time = now
        control.should_log |= state.global_step == steps
        if self.result.example_counts and state.global_step * _EVALUATION_COUNT % steps < _EVALUATION_COUNT:
            control.should_evaluate = True

    def on_log(self, args: TrainingArguments, state: TrainerState, control: Any, **kwargs: Any) -> None:
        self._record_metrics(kwargs["logs"])
        # A trial logs far more often than a job does, so exclude the time that the diagnostics take.
        self.step_start_time = time.perf_counter()

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: Any, **kwargs: Any) -> NoReturn:
        if not self.has_diverged():
            self._check_completion(state.global_step)
        self.save_result(self.has_diverged())
        self.trainer.accelerator.wait_for_everyone()
        raise _TrialFinished

    def _check_completion(self, step_count: int) -> None:
        if step_count < self.options.steps:
            raise ValueError(
                f"The program stopped training after {step_count} of {self.options.steps} steps: lower --steps."
            )
        assert self.schedule is not None
        expected, applied = self.schedule.max_learning_rate, max(self.applied_learning_rates, default=None)
        if applied is not None and (
            applied < 0.9 * expected or (self.options.learning_rate and applied > 1.1 * expected)
        ):
            raise ValueError(
                f"The trial's learning rate peaked at {applied:.3g} instead of {expected:.3g}, since the program sets "
                "it outside Trainer's scheduler. Pass the schedule in `optimizers`, or return it from create_scheduler."
            )

    def has_diverged(self) -> bool:
        losses = [logs["loss"] for logs in self.result.history if "loss" in logs]
        return bool(losses) and not math.isfinite(losses[-1])

    def save_result(self, has_diverged: bool) -> None:
        # Exclude the two slowest steps, which include compilation.
        self.result.step_seconds = fmean(sorted(self.step_times)[:-2] or self.step_times)
        self.result.failure = "diverged" if has_diverged else None
        if self.trainer.is_world_process_zero():
            self.result.save(Path(self.options.output_directory or "."))
