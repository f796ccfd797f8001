"""Oja on TinyStories: loss spikes, final loss, memory, and what each of its parts contributes."""

from pathlib import Path
from statistics import median

import torch

from hf_specprec import SpecPrecConfig
from hf_specprec.algorithms.experimental import oja_filter

from ..runner import create_run
from ..tables import print_table
from ..workloads import WORKLOADS
from .trials import create_subplots, create_trainer_trial, format_cell, run_seeds, save_figure

_RUN = create_run("tinystories", "specprec", steps=100, logging_steps=1, callback="spikes")
_LR = WORKLOADS["tinystories"].lr
SETTINGS = {"best learning rate": {"lr": _LR}} | {
    f"{n}× the learning rate, no warm-up": {"lr": n * _LR, "warmup": 0} for n in (8, 32)
}
OPTIMIZERS = {
    "AdamW": {"optimizer": "adamw"},
    "Oja as described": {"optim_args": "preset=reference,jacobi_targets=none"},
    "defaults without Oja": {"optim_args": "oja_targets=none"},
    "defaults": {},
}


def count_spikes(data_directory: Path) -> None:
    trial, (figure, grid), rows = create_trainer_trial(data_directory), create_subplots(1, 3), []
    for axes, (setting, lr_settings) in zip(grid, SETTINGS.items(), strict=True):
        for name, optimizer in OPTIMIZERS.items():
            results = run_seeds(trial, _RUN | lr_settings | optimizer)
            peak = f"{max(results[0]['curve']):.1f}"
            rows.append([setting, name, _format_spike_counts(results), peak, format_cell(results, "loss", 3)])
            axes.plot(results[0]["curve"], label=name)
        axes.set(title=setting, xlabel="step", ylabel="training loss")
    print_table(["setting", "optimizer", "spikes", "highest loss, seed 0", "final loss"], rows)
    save_figure(figure, "spikes")
    print_table(
        ["q or k", "flat Oja", "default Oja", "dense covariance"], [_format_state_sizes(128), _format_state_sizes(768)]
    )


def run_ablations(data_directory: Path) -> None:
    """Oja as described where AdamW has spikes to prevent, and the defaults at their best learning rate."""
    trial, columns = create_trainer_trial(data_directory), []
    best_lr, _, high_lr = SETTINGS.values()
    for lr_settings, oja_name, no_oja_name in (
        (high_lr, "Oja as described", "AdamW"),
        (best_lr, "defaults", "defaults without Oja"),
    ):
        run, no_oja_run = _RUN | lr_settings | OPTIMIZERS[oja_name], _RUN | lr_settings | OPTIMIZERS[no_oja_name]
        half_open_step = median(result["opens"] or _RUN["steps"] for result in run_seeds(trial, run))
        print(f"{oja_name}: the gate is half open at step {half_open_step}\n")
        names = ("no log d", "hard gate", "always on", "random direction", "reciprocal shrink")
        runs = {"gated Oja": run, "no Oja": no_oja_run} | {name: run | {"variant": [name]} for name in names}
        runs["gate on a timer"] = run | {"variant": [f"ramp {half_open_step}"]}
        runs["no Oja, matched warm-up"] = no_oja_run | {"warmup": half_open_step}
        columns.append({name: run_seeds(trial, run) for name, run in runs.items()})
    described, defaults = columns
    rows = [
        [name, _format_spike_counts(results), format_cell(results, "loss", 3), format_cell(defaults[name], "loss", 3)]
        for name, results in described.items()
    ]
    print_table(["variant", "as described: spikes", "as described: loss", "defaults: loss"], rows)


def _format_spike_counts(results: list[dict]) -> str:
    return ", ".join(str(result["spikes"]) for result in results)


def _format_state_sizes(width: int) -> list[str]:
    def count_state_bytes(preset: str) -> int:
        state = oja_filter.create_state(torch.empty(1, width, width), SpecPrecConfig(preset=preset))
        return sum(tensor.nbytes for tensor in state.values())

    return [
        f"{width}×{width}",
        *(f"{size:,}" for size in (count_state_bytes("reference"), count_state_bytes("full"), 4 * width**4)),
    ]
