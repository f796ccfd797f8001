"""Run a user's job with a baseline optimizer and with SpecPrec, and report which reaches the same metric sooner."""

import math
import os
import subprocess
import tempfile
import time
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from ..report import records
from ..report.comparison import Comparison
from ..trainer.arguments import OPTIMIZER_NAME
from . import baseline, report
from .metric import Metric, select_metric
from .run import LaunchOptions
from .trial_result import TrialResult
from .verdict import Sweep, Verdict, decide, format_summary, format_value, needs_shorter_trials

_DISPLAY_NAMES = {baseline.ADAMW: "AdamW", baseline.MUON: "Muon", OPTIMIZER_NAME: "SpecPrec"}
_MIN_STEPS = 8
_MIN_SHORTENED_STEPS = 4


@dataclass(frozen=True)
class CompareOptions:
    """The options of the command line."""

    steps: int
    baseline: str
    learning_rates: list[float]
    """In ascending order. If empty, the program's own applies."""
    seeds: int
    metric: str | None
    direction: str | None
    eval_batches: int | None
    optim_args: str | None
    output: Path

    def __post_init__(self) -> None:
        for name, minimum in (("steps", _MIN_STEPS), ("seeds", 1), ("eval_batches", 1)):
            if (value := getattr(self, name)) is not None and value < minimum:
                raise ValueError(f"--{name.replace('_', '-')} must be at least {minimum}; got {value}.")
        if not all(0 < rate < math.inf for rate in self.learning_rates):
            raise ValueError(f"--learning-rates must be positive and finite; got {self.learning_rates}.")
        baseline.check_name(self.baseline)


class TrialRunner:
    """Runs each trial in a subprocess, and prints the progress."""

    def __init__(self, program: list[str], options: CompareOptions, directory: Path) -> None:
        self.program, self.options, self.directory = program, options, directory
        self.planned_count = 2 * options.seeds * max(1, len(options.learning_rates))
        self.finished_count, self.start_time = 0, time.monotonic()
        self.metric: Metric | None = None

    def get_directory(self, optim: str, steps: int, learning_rate: float | None, seed_offset: int) -> Path:
        suffix = (f"-lr{learning_rate}" if learning_rate else "") + (f"-seed{seed_offset}" if seed_offset else "")
        return self.directory / f"{optim}-{steps}{suffix}"

    def run_trial(self, optim: str, steps: int, learning_rate: float | None, seed_offset: int) -> TrialResult:
        options, name = self.options, _DISPLAY_NAMES.get(optim, optim)
        label = f"[{self.finished_count + 1}/{self.planned_count}] {name}, {steps} steps"
        label += f", learning rate {learning_rate:g}" if learning_rate else ""
        label += f", seed {seed_offset + 1} of {options.seeds}" if options.seeds > 1 else ""
        print(f"\n{label}{self._format_remaining_time()}", flush=True)

        directory = self.get_directory(optim, steps, learning_rate, seed_offset)
        launch_options = LaunchOptions(
            optim=optim,
            optim_args=options.optim_args,
            steps=steps,
            output_directory=str(directory.absolute()),
            learning_rate=learning_rate,
            seed_offset=seed_offset,
            metric=options.metric,
            eval_batches=options.eval_batches,
        )
        exit_status = subprocess.call(self.program, env=launch_options.build_environment())
        if (result := TrialResult.load(directory)) is None:
            if not (exit_status and learning_rate and learning_rate > options.learning_rates[0]):
                cause = f"failed with status {exit_status}" if exit_status else "ended without calling Trainer.train"
                raise ValueError(f"the program {cause} under {name}.")
            # The program ran at a lower learning rate, so one failure does not end the sweep.
            result = TrialResult(steps, learning_rate, failure="failed")
        self.finished_count += 1

        if self.metric is None and not result.failure:
            self.metric = select_metric(result, options.metric, options.direction)
        metric = self.metric
        values = [f"{key} {format_value(metric, [result], key)}" for key in metric.displayed_keys] if metric else []
        print(f"{label}: {result.failure or ', '.join(values)}", flush=True)
        return result

    def _format_remaining_time(self) -> str:
        if not self.finished_count:
            return ""
        trial_seconds = (time.monotonic() - self.start_time) / self.finished_count
        return f" (about {timedelta(seconds=round(trial_seconds * (self.planned_count - self.finished_count)))} left)"


def compare_optimizers(program: list[str], options: CompareOptions) -> None:
    if "LOCAL_RANK" in os.environ:
        raise ValueError(
            "LOCAL_RANK is set, but compare must run outside the distributed launcher: "
            "`hf_specprec compare accelerate launch script.py`."
        )
    report.require_matplotlib()
    options.output.mkdir(parents=True, exist_ok=True)
    directory = Path(tempfile.mkdtemp(prefix=time.strftime("%Y-%m-%d-%H%M-"), dir=options.output))
    runner = TrialRunner(program, options, directory)
    optims = {_DISPLAY_NAMES.get(optim, optim): optim for optim in (options.baseline, OPTIMIZER_NAME)}
    learning_rates: list[float | None] = [*options.learning_rates] or [None]

    sweeps: dict[str, Sweep] = {name: [[] for _ in learning_rates] for name in optims}
    # Alternate the optimizers, so that a drift in the machine's speed affects both.
    for index, learning_rate in enumerate(learning_rates):
        for seed_offset in range(options.seeds):
            for name, optim in optims.items():
                sweeps[name][index].append(runner.run_trial(optim, options.steps, learning_rate, seed_offset))
    if (metric := runner.metric) is None:
        raise ValueError(f"every trial diverged: lower the learning rate. The logs are in {directory}.")

    verdict = decide(metric, sweeps)
    best_rates = {name: learning_rates[sweeps[name].index(trials)] for name, trials in verdict.best_trials.items()}
    shorter_trials: list[list[TrialResult]] = []
    steps = options.steps // 2
    # A point on the full trial's curve is mid-schedule, so measure shorter trials with complete schedules.
    while steps >= _MIN_SHORTENED_STEPS and needs_shorter_trials(metric, verdict, shorter_trials):
        runner.planned_count += options.seeds
        optim, learning_rate = optims[verdict.leader], best_rates[verdict.leader]
        shorter_trials.append([runner.run_trial(optim, steps, learning_rate, seed) for seed in range(options.seeds)])
        steps //= 2
    summary = format_summary(metric, sweeps, verdict, shorter_trials)
    print(f"\n{summary}", flush=True)

    runs = {}
    for name, optim in optims.items():
        path = runner.get_directory(optim, options.steps, best_rates[name], 0) / records.FILE_NAME
        runs[name] = records.read_records(path) if path.exists() else []
    comparison = _build_comparison(summary, metric, sweeps, verdict)
    print(f"Report: {report.write_report(runs, directory / 'report.html', comparison)}")


def _build_comparison(summary: str, metric: Metric, sweeps: dict[str, Sweep], verdict: Verdict) -> Comparison:
    time_curves = {name: list(map(metric.get_curve, trials)) for name, trials in verdict.best_trials.items()}
    final_values = {
        name: {trials[0].learning_rate: list(map(metric.compute_score, trials)) for trials in sweep}
        for name, sweep in sweeps.items()
    }
    return Comparison(summary, metric.label, time_curves, final_values)
