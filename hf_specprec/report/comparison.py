"""The results of `compare`, as the report plots them."""

from typing import NamedTuple

Points = list[tuple[float, float]]


class Comparison(NamedTuple):
    summary: str
    metric_label: str
    time_curves: dict[str, list[Points]]
    """By optimizer, (seconds, metric) for each seed at its best learning rate."""
    final_values: dict[str, dict[float, list[float]]]
    """By optimizer and learning rate, the metric for each seed: NaN if the trial diverged or failed."""
