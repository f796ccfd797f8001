"""Decide a comparison from its trials' results. Nothing here runs a trial."""

import math
from statistics import stdev
from typing import NamedTuple

from ..report.time_to_loss import compute_cost_to_reach
from ..text_table import format_table
from .metric import Metric, compute_mean, get_late_values
from .trial_result import TrialResult

Sweep = list[list[TrialResult]]
"""One optimizer's trials: for each learning rate in ascending order, a result for each seed."""

# The 97.5th percentile of Student's t, for 1 to 10 degrees of freedom.
_T_QUANTILES = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23)
_MIN_SPEEDUP = 1.05
_MIN_RELATIVE_NOISE = 0.001
_SINGLE_SEED_RELATIVE_NOISE = 0.01


class Verdict(NamedTuple):
    """The outcome at an equal step count, between each optimizer's best learning rate."""

    leader: str
    runner_up: str
    best_trials: dict[str, list[TrialResult]]
    lead: float
    """Infinite if only the runner-up diverged, and NaN if both did."""
    noise: float

    @property
    def is_significant(self) -> bool:
        return self.noise < self.lead < math.inf


def decide(metric: Metric, sweeps: dict[str, Sweep]) -> Verdict:
    best_trials = {name: min(sweep, key=metric.compute_cost) for name, sweep in sweeps.items()}
    costs = {name: metric.compute_cost(trials) for name, trials in best_trials.items()}
    leader, runner_up = sorted(costs, key=costs.__getitem__)
    lead = costs[runner_up] - costs[leader]
    noise = estimate_noise(metric, best_trials[leader], best_trials[runner_up]) if math.isfinite(lead) else 0.0
    return Verdict(leader, runner_up, best_trials, lead, noise)


def compute_margin(differences: list[float]) -> float:
    """The half-width of the 95% confidence interval of the mean."""
    if len(differences) < 2 or not all(map(math.isfinite, differences)):
        return 0.0
    degrees = len(differences) - 1
    quantile = _T_QUANTILES[degrees - 1] if degrees <= len(_T_QUANTILES) else 1.96 + 2.7 / degrees
    return quantile * stdev(differences) / math.sqrt(len(differences))


def estimate_noise(metric: Metric, first: list[TrialResult], second: list[TrialResult]) -> float:
    """The largest difference between two optimizers' mean scores that is a tie. Trials are paired by seed."""
    scores = [(metric.compute_score(a), metric.compute_score(b)) for a, b in zip(first, second, strict=True)]
    mean_score = compute_mean([score for pair in scores for score in pair])
    if seed_margin := compute_margin([a - b for a, b in scores]):
        return max(seed_margin, _MIN_RELATIVE_NOISE * abs(mean_score))
    # Without variation between seeds, use that between late logging steps, at which both saw the same batches.
    late_pairs = zip(get_late_values(first[0], metric.name), get_late_values(second[0], metric.name), strict=False)
    margins = [compute_margin([a - b for a, b in late_pairs]), _SINGLE_SEED_RELATIVE_NOISE * abs(mean_score)]
    example_count = sum(first[0].example_counts.get(key.removesuffix(metric.name), 0) for key in metric.keys)
    if metric.is_evaluated and metric.greater_is_better and example_count:
        # A proportion such as accuracy, as a fraction or a percentage, has a binomial sampling error.
        scale = 1 if mean_score <= 1 else 100
        margins.append(1.96 * math.sqrt(max(0, mean_score * (scale - mean_score)) / example_count))
    return max(margins)


def needs_shorter_trials(metric: Metric, verdict: Verdict, shorter_trials: list[list[TrialResult]]) -> bool:
    """`shorter_trials` are the leader's so far, each half as long as the previous, with a result for each seed."""
    if not verdict.is_significant or not shorter_trials:
        return verdict.is_significant
    shortest_run = _summarize_trials(metric, shorter_trials[-1])
    target = _summarize_trials(metric, verdict.best_trials[verdict.runner_up])
    return shortest_run["loss"] <= target["loss"] and _MIN_SPEEDUP * shortest_run["seconds"] > target["seconds"]


def format_verdict(metric: Metric, verdict: Verdict, shorter_trials: list[list[TrialResult]]) -> str:
    leader, runner_up = verdict.leader, verdict.runner_up
    trials, other_trials = verdict.best_trials[leader], verdict.best_trials[runner_up]
    if math.isnan(verdict.lead):
        return "Both diverged: lower the learning rate."
    if math.isinf(verdict.lead):
        return f"{leader} won: {runner_up} diverged."
    full_run, target = _summarize_trials(metric, trials), _summarize_trials(metric, other_trials)
    lead = f"{leader} leads by {verdict.lead:.3g} in {metric.label}"
    if not verdict.is_significant:
        advice = " More --seeds measure the noise more closely." if len(trials) < 5 else ""
        return (
            f"Tie: {lead}, within the noise of {verdict.noise:.3g}. Its steps take "
            f"{full_run['seconds'] / target['seconds']:.2f}x as long as {runner_up}'s.{advice}"
        )

    shorter_runs = [_summarize_trials(metric, results) for results in reversed(shorter_trials)]
    # A diverged trial cannot be interpolated, so the next longer one gives an upper bound.
    runs = [*(run for run in shorter_runs if math.isfinite(run["loss"])), full_run]
    bound, seconds = compute_cost_to_reach(runs, target["loss"], "seconds")
    details = (
        f"{lead}, against a noise of {verdict.noise:.3g}. {leader} reaches {runner_up}'s {metric.name} in "
        f"{'at most' if bound else 'about'} {seconds:.3g} s, against {target['seconds']:.3g} s."
    )
    speedup = target["seconds"] / seconds
    if speedup >= _MIN_SPEEDUP:
        return f"{leader} won, with {'at least ' if bound else ''}{speedup:.2f}x less time. {details}"
    if bound:
        return f"{leader} leads at equal steps, but its steps are slower, so neither won for certain. {details}"
    if speedup > 1 / _MIN_SPEEDUP:
        return f"Tie: {leader} needs fewer steps, but the same time within 5%. {details}"
    return f"{runner_up} won, with {1 / speedup:.2f}x less time, though {leader} needs fewer steps. {details}"


def format_summary(
    metric: Metric, sweeps: dict[str, Sweep], verdict: Verdict, shorter_trials: list[list[TrialResult]]
) -> str:
    seed_count = len(verdict.best_trials[verdict.leader])
    heading = f"Judged by {metric.label} ({'higher' if metric.greater_is_better else 'lower'} is better), "
    heading += f"mean ± standard deviation of {seed_count} seeds." if seed_count > 1 else "with one seed."
    rows = [["", "learning rate", *metric.displayed_keys, "step time", "peak memory", ""]]
    notes = []
    for name, sweep in sweeps.items():
        for trials in sweep:
            is_best = len(sweep) > 1 and trials is verdict.best_trials[name] and metric.compute_cost(trials) < math.inf
            rows.append([name, *_format_trials(metric, trials), "best" if is_best else ""])
            if is_best and (trials is sweep[0] or trials is sweep[-1]):
                edge = "lowest" if trials is sweep[0] else "highest"
                notes.append(f"{name}'s best learning rate is the {edge} tried: extend --learning-rates.")
        if len(sweep) == 1 and name == verdict.leader and verdict.is_significant:
            notes.append("At one learning rate, a lead may only reflect a longer step: check with --learning-rates.")
    return "\n".join([heading, "", format_table(rows), "", format_verdict(metric, verdict, shorter_trials), *notes])


def format_value(metric: Metric, trials: list[TrialResult], key: str) -> str:
    values = [metric.get_final_value(trial, key) for trial in trials]
    if failures := [trial.failure or "diverged" for trial, x in zip(trials, values, strict=True) if math.isnan(x)]:
        return failures[0] + (f" in {len(failures)} of {len(trials)}" if len(trials) > 1 else "")
    return f"{compute_mean(values):#.4g}" + (f" ± {stdev(values):.2g}" if len(values) > 1 else "")


def _format_trials(metric: Metric, trials: list[TrialResult]) -> list[str]:
    step_times = [trial.step_seconds for trial in trials if trial.step_seconds]
    peak_memory = max(trial.peak_memory for trial in trials)
    return [
        f"{trials[0].learning_rate:.3g}",
        *(format_value(metric, trials, key) for key in metric.displayed_keys),
        f"{1e3 * compute_mean(step_times):,.1f} ms" if step_times else "-",
        f"{peak_memory / 1e6:,.0f} MB" if peak_memory else "-",
    ]


def _summarize_trials(metric: Metric, trials: list[TrialResult]) -> dict[str, float]:
    return {"loss": metric.compute_cost(trials), "seconds": compute_mean([trial.seconds for trial in trials])}
