"""Record the learning-rate schedule of the full job, and replay it within a trial's steps."""

import math
import warnings
from typing import Any

import numpy as np
import torch
from accelerate.scheduler import AcceleratedScheduler
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau
from transformers import TrainingArguments, get_scheduler
from transformers.optimization import GreedyLR
from transformers.trainer_pt_utils import LayerWiseDummyOptimizer

from ..trainer.compat import unwrap_optimizer

PLATEAU_SCHEDULERS = (ReduceLROnPlateau, GreedyLR)
_MAX_SAMPLE_COUNT = 20_000

Group = dict[str, Any]


def compute_positions(job_steps: int, peak_step: int, trial_steps: int) -> np.ndarray:
    """For each step of the trial, the step of the job whose learning rate it takes. One of them is `peak_step`.

    A warm-up keeps at least a tenth of the trial, or its own length if that is less, since it stabilizes training.
    """
    warmup_steps = max(math.ceil(peak_step * trial_steps / job_steps), min(peak_step, trial_steps // 10))
    warmup_steps = min(warmup_steps, trial_steps - 1)
    warmup = np.linspace(0, peak_step, warmup_steps, endpoint=False)
    return np.concatenate([warmup, np.linspace(peak_step, job_steps, trial_steps - warmup_steps, endpoint=False)])


class TrialSchedule:
    """Works with any scheduler, by stepping it through the job and reading the parameter groups."""

    def __init__(
        self,
        scheduler: Any,
        optimizer: Any,
        args: TrainingArguments,
        job_steps: int,
        trial_steps: int,
        learning_rate: float | None,
    ) -> None:
        scheduler, optimizer = _unwrap_scheduler(scheduler), unwrap_optimizer(optimizer)
        if isinstance(optimizer, LayerWiseDummyOptimizer):
            scheduler = _create_layerwise_scheduler(optimizer, args, job_steps)
        # The program's scheduler may hold an optimizer that the trial has replaced.
        groups = getattr(scheduler, "optimizer", optimizer).param_groups
        samples = _record_samples(scheduler, groups, job_steps)
        rates = np.array([[float(group["lr"]) for group in sample] for sample in samples])
        peaks = rates[:-1].max(axis=0)
        # The reference is the group at `learning_rate`, or else the first that trains.
        index = min(range(len(peaks)), key=lambda i: (not peaks[i], not math.isclose(peaks[i], args.learning_rate)))
        if not peaks[index] > 0:
            raise ValueError(f"The job's learning rate is 0 for all of its {job_steps} steps.")
        self.learning_rate = learning_rate or float(peaks[index])
        factor = self.learning_rate / float(peaks[index])
        self.max_learning_rate = factor * float(peaks.max())

        # SpecPrec reads a group's peak from these keys.
        peak_values = [
            {"initial_lr": factor * float(peak)}
            | {key: factor * float(group[key]) for key in ("initial_lr", "max_lr") if key in group}
            for group, peak in zip(groups, peaks, strict=True)
        ]
        # OneCycleLR and CyclicLR also schedule the momentum.
        cycled_keys = [key for key in ("betas", "momentum") if "max_momentum" in groups[0] and key in groups[0]]
        positions = compute_positions(len(samples) - 1, int(rates[:-1, index].argmax()), trial_steps)
        trial_rates = factor * np.array([np.interp(positions, range(len(rates)), column) for column in rates.T]).T
        self.values = [
            [
                peak_value | {"lr": float(rate)} | {key: group[key] for key in cycled_keys}
                for group, rate, peak_value in zip(samples[int(position)], row, peak_values, strict=True)
            ]
            for position, row in zip(positions, trial_rates, strict=True)
        ]

    def install(self, scheduler: Any, optimizer: Any) -> None:
        """Make `scheduler.step` replay the recorded values."""
        groups, remaining_values = _get_groups(unwrap_optimizer(optimizer)), iter(self.values)

        def apply_next_values(*_: Any, **__: Any) -> None:
            for group, values in zip(groups, next(remaining_values, self.values[-1]), strict=True):
                group.update({key: value for key, value in values.items() if key in group or key.endswith("lr")})

        apply_next_values()
        vars(_unwrap_scheduler(scheduler)).update(
            step=apply_next_values, get_last_lr=lambda: [group["lr"] for group in groups]
        )


def _record_samples(scheduler: Any, groups: list[Group], job_steps: int) -> list[list[Group]]:
    """The groups' scheduled values at evenly spaced steps, from the start of the job to its end."""

    def copy_values() -> list[Group]:
        return [
            {"lr": float(group["lr"])} | {key: group[key] for key in ("betas", "momentum") if key in group}
            for group in groups
        ]

    samples = [copy_values()]
    if isinstance(scheduler, PLATEAU_SCHEDULERS):
        return samples * 2
    stride = math.ceil(job_steps / _MAX_SAMPLE_COUNT)
    # A scheduler warns if it steps before its optimizer has.
    with warnings.catch_warnings(action="ignore"):
        for _ in range(job_steps // stride):
            if isinstance(scheduler, LambdaLR):
                # It is a function of the step alone, so a very long job costs no more to record.
                scheduler.last_epoch += stride - 1
            for _ in range(1 if isinstance(scheduler, LambdaLR) else stride):
                scheduler.step()
            samples.append(copy_values())
    return samples


def _unwrap_scheduler(scheduler: Any) -> Any:
    return scheduler.scheduler if isinstance(scheduler, AcceleratedScheduler) else scheduler


def _get_groups(optimizer: Any) -> list[Group]:
    if isinstance(optimizer, LayerWiseDummyOptimizer):
        return [group for inner in optimizer.optimizer_dict.values() for group in inner.param_groups]
    return optimizer.param_groups


def _create_layerwise_scheduler(optimizer: LayerWiseDummyOptimizer, args: TrainingArguments, job_steps: int) -> Any:
    """Trainer hides a layer-wise optimizer's schedulers in gradient hooks, so build an equivalent one."""
    proxy = torch.optim.SGD([torch.zeros(())])
    proxy.param_groups = _get_groups(optimizer)
    warmup_steps = args.get_warmup_steps(job_steps)
    return get_scheduler(args.lr_scheduler_type, proxy, warmup_steps, job_steps, args.lr_scheduler_kwargs)  # type: ignore[arg-type]
