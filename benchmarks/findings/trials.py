"""Cached runs over three seeds, each optionally with variants applied and a measuring callback attached."""

import inspect
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import cifar10
from matplotlib.figure import Figure

from ..cache import get_or_measure, hash_code, hash_model
from ..runner import create_trainer, train_and_evaluate
from ..saved import RESULTS, ROOT
from ..search import tune_hyperparameters
from ..tables import format_mean_and_range
from .callbacks import CALLBACKS
from .variants import apply_variants

TRIALS = RESULTS / "trials.jsonl"
SEEDS = (0, 1, 2)
Trial = Callable[[dict], dict]
"""Returns the saved or newly measured result of a run."""


def cache_trial(measure: Callable[..., dict], data_directory: Path | None = None) -> Trial:
    """`measure` gets the run's keys as keywords, except `variant`, which is applied around the call.

    With `data_directory`, the runs are those of a workload, and its model is part of the cache key.
    """

    def run_trial(run: dict) -> dict:
        def measure_with_variants() -> dict:
            with apply_variants(*run.get("variant", ())):
                return measure(**{key: value for key, value in run.items() if key != "variant"})

        modules = {"trials.py", "callbacks.py", Path(inspect.getfile(measure)).name}
        modules |= {"variants.py"} if run.get("variant") else set()
        code_hash = hash_code(run, *(f"benchmarks/findings/{name}" for name in sorted(modules)))
        code_hash += hash_model(data_directory, run) if data_directory else ""
        return get_or_measure(TRIALS, run, code_hash, measure_with_variants)

    return run_trial


def create_trainer_trial(data_directory: Path) -> Trial:
    def measure_run(callback: str | None = None, **run) -> dict:
        with create_trainer(data_directory, run) as trainer:
            if run["workload"] != "tinystories":
                trainer.args.prediction_loss_only, trainer.compute_metrics = False, cifar10.compute_metrics
            if callback:
                trainer.add_callback(recorder := CALLBACKS[callback]())
            result = train_and_evaluate(trainer) | (recorder.result if callback else {})
        if callback == "spikes":
            # Plots show one seed.
            return result | {"curve": [loss for _, loss in result["curve"]] if run["seed"] == 0 else None}
        norms = [float(f"{entry['grad_norm']:.3g}") for entry in trainer.state.log_history if "grad_norm" in entry]
        return result | {"gradient_norms": norms}

    return cache_trial(measure_run, data_directory)


def tune_lr(trial: Trial, run: dict) -> dict:
    """`run` at its best learning rate. The synthetic experiments have no tuning split, and use their one loss."""
    return tune_hyperparameters(lambda other: (result := trial(other)).get("tuning", result["loss"]), run)


def run_seeds(trial: Trial, run: dict) -> list[dict]:
    return [trial(run | {"seed": seed}) for seed in SEEDS]


def format_cell(results: Sequence[dict], key: str, digits: int, scale: float = 1) -> str:
    if diverged_count := sum(result["loss"] == math.inf for result in results):
        return f"{diverged_count} of {len(results)} diverged"
    return format_mean_and_range([scale * result[key] for result in results], digits)


def create_subplots(row_count: int, column_count: int) -> tuple:
    figure = Figure(figsize=(min(12, 5 * column_count), 3.3 * row_count), layout="constrained")
    return figure, figure.subplots(row_count, column_count)


def save_figure(figure: Figure, name: str) -> None:
    for axes in figure.axes:
        axes.grid(alpha=0.3)
    figure.axes[0].legend(fontsize=8)
    figure.savefig(ROOT / "docs" / "findings" / f"{name}.png", dpi=80)
