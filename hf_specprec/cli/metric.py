"""Select the metric that `compare` judges a job by, and read it from a trial's history."""

import math
import re
from dataclasses import dataclass

from .trial_result import TrialResult

_MINIMIZED_NAME = re.compile(r"(^|[_/])(loss|perplexity|ppl|nll|[wc]er|error|r?mse|mae|s?mape)$")
_MAXIMIZED_NAME = re.compile(
    r"(^|[_/])(rewards?|acc|accuracy|accuracies|f1|precision|recall|auc|(sacre)?bleu|rouge\w*|exact_match|pearsonr?"
    r"|spearmanr?|correlation|(ndcg|mrr|map)(@\d+)?|iou|r2)($|[_/@])"
)
_MIN_LATE_LOG_COUNT = 3


@dataclass(frozen=True)
class Metric:
    name: str
    """Without the prefix of an evaluation set."""
    keys: tuple[str, ...]
    """The score is the mean of these entries of the history."""
    displayed_keys: tuple[str, ...]
    """The metric on every evaluation set, including those that `keys` omits."""
    greater_is_better: bool

    @property
    def is_evaluated(self) -> bool:
        return self.keys != (self.name,)

    @property
    def label(self) -> str:
        if not self.is_evaluated:
            return f"training {self.name}"
        return self.keys[0] if len(self.keys) == 1 else f"mean evaluation {self.name}"

    def get_curve(self, result: TrialResult) -> list[tuple[float, float]]:
        """(seconds, value) at each step that has the metric."""
        return [
            (logs["step"] * result.step_seconds, compute_mean([logs[key] for key in self.keys]))
            for logs in result.history
            if all(key in logs for key in self.keys)
        ]

    def get_final_value(self, result: TrialResult, key: str) -> float:
        """The last evaluation, or the mean of the late training logs. NaN if the trial diverged or failed."""
        values = get_late_values(result, key)
        value = compute_mean(values[-1:] if self.is_evaluated else values)
        return value if math.isfinite(value) and not result.failure else math.nan

    def compute_score(self, result: TrialResult) -> float:
        return compute_mean([self.get_final_value(result, key) for key in self.keys])

    def compute_cost(self, results: list[TrialResult]) -> float:
        """The mean score, signed so that lower is better. Infinite if any trial diverged or failed."""
        score = compute_mean([self.compute_score(result) for result in results])
        return math.inf if math.isnan(score) else -score if self.greater_is_better else score


def compute_mean(values: list[float]) -> float:
    return sum(values) / len(values) if values else math.nan


def get_late_values(result: TrialResult, key: str) -> list[float]:
    """The last fifth of the logged values."""
    values = [logs[key] for logs in result.history if key in logs]
    return values[-max(_MIN_LATE_LOG_COUNT, len(values) // 5) :]


def select_metric(result: TrialResult, requested_name: str | None = None, direction: str | None = None) -> Metric:
    """`requested_name`, else `metric_for_best_model`, else the reward if one is logged, else the loss."""
    logged_keys = {key for logs in result.history for key in logs}
    job_name = result.metric_for_best_model
    if "reward" in logged_keys and (job_name or "loss").endswith("loss"):
        # A policy loss does not measure progress, and Trainer defaults `metric_for_best_model` to it.
        job_name = None
    full_name = requested_name or job_name or ("reward" if "reward" in logged_keys else "loss")
    name = full_name.removeprefix("eval_")

    def find_keys(base_name: str) -> tuple[str, ...]:
        return tuple(prefix + base_name for prefix in result.example_counts if prefix + base_name in logged_keys)

    keys = displayed_keys = find_keys(name)
    if not keys and (key := f"eval_{name}") in logged_keys:
        # The name includes that of one evaluation set.
        prefix = max(filter(key.startswith, result.example_counts), key=len, default="eval_")
        name = key.removeprefix(prefix)
        keys, displayed_keys = (key,), find_keys(name) or (key,)
    elif not keys and full_name in logged_keys:
        keys = displayed_keys = (name,)
    elif not keys:
        source = "--metric" if requested_name else "metric_for_best_model"
        available = ", ".join(sorted(key for key in logged_keys - {"step"} if not key.startswith("specprec/")))
        raise ValueError(f"the job does not log {full_name!r} ({source}). Set --metric to one of: {available}.")

    if direction:
        greater_is_better = direction == "max"
    elif job_name and job_name.removeprefix("eval_") == full_name.removeprefix("eval_"):
        greater_is_better = infer_direction(name) if result.greater_is_better is None else result.greater_is_better
    else:
        greater_is_better = infer_direction(name)
    return Metric(name, keys, displayed_keys, greater_is_better)


def infer_direction(name: str) -> bool:
    """Whether a greater value is better."""
    if _MINIMIZED_NAME.search(name.lower()):
        return False
    if _MAXIMIZED_NAME.search(name.lower()):
        return True
    raise ValueError(f"it is unknown whether a greater {name!r} is better: pass --direction max or --direction min.")
