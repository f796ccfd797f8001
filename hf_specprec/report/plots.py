"""The report's figures. Each function returns None if the runs have no data for it."""

import math

import numpy as np
from matplotlib.axis import Axis
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from .comparison import Comparison
from .loss_spikes import find_spikes
from .records import METRIC_PREFIX, ROLE_METRICS, Record, get_series

_MAX_LAYER_LABELS = 60


def plot_curves(
    runs: dict[str, list[Record]], key: str, x_keys: tuple[str, ...] = ("step", "seconds")
) -> Figure | None:
    # The color depends on the run's index, so it is the same in every figure.
    records_by_run = {
        (name, f"C{index}"): [record for record in run if key in record]
        for index, (name, run) in enumerate(runs.items())
    }
    if not any(records_by_run.values()):
        return None
    x_keys = tuple(x_key for x_key in x_keys if any(get_series(run, x_key) for run in records_by_run.values()))
    figure = Figure(figsize=(11, 2.2 if key == "learning_rate" else 4), layout="constrained")
    for axes, x_key in zip(figure.subplots(1, len(x_keys), sharey=True, squeeze=False)[0], x_keys, strict=True):
        lines = []
        for (_, color), run in records_by_run.items():
            records = [record for record in run if x_key in record]
            x_values, values = get_series(records, x_key), get_series(records, key)
            lines += axes.plot(x_values, values, color=color, marker="o" if len(records) < 8 else "")
            spike_indices = find_spikes(values) if key == "loss" else []
            axes.plot([x_values[index] for index in spike_indices], [values[index] for index in spike_indices], "kx")
        axes.set(xlabel=x_key, ylabel=key, xlim=(0, None))
    axes.legend(lines, list(runs))
    return figure


def plot_comparison(comparison: Comparison) -> Figure:
    figure = Figure(figsize=(11, 4), layout="constrained")
    time_axes, rate_axes = figure.subplots(1, 2)
    for index, (name, values_by_rate) in enumerate(comparison.final_values.items()):
        color, rates = f"C{index}", list(values_by_rate)
        for points in filter(None, comparison.time_curves[name]):
            time_axes.plot(*zip(*points, strict=True), color=color, marker="o" if len(points) < 8 else "")
        rate_axes.plot(rates, [np.mean(values) for values in values_by_rate.values()], "o-", color=color, label=name)
        for rate, values in values_by_rate.items():
            rate_axes.plot([rate] * len(values), values, ".", color=color, alpha=0.5)
            if not np.isfinite(values).all():
                rate_axes.plot(rate, 0.97 - 0.04 * index, "x", color=color, transform=rate_axes.get_xaxis_transform())
    time_axes.set(xlabel="seconds of training", ylabel=comparison.metric_label, xlim=(0, None))
    rate_axes.set(xlabel="peak learning rate", ylabel=f"final {comparison.metric_label}", xscale="log")
    rates = sorted({rate for values_by_rate in comparison.final_values.values() for rate in values_by_rate})
    rate_axes.set_xlim(rates[0] / 1.5, rates[-1] * 1.5)
    rate_axes.set_xticks(rates, [f"{rate:.3g}" for rate in rates])
    rate_axes.set_xticks([], minor=True)
    figure.legend(loc="outside right upper")
    return figure


def plot_role_metrics(records: list[Record]) -> Figure | None:
    keys = dict.fromkeys(key for record in records for key in record if key.startswith(METRIC_PREFIX))
    if not keys:
        return None
    roles = sorted({key.split("/", 2)[2] for key in keys})
    figure = Figure(figsize=(11, 4), layout="constrained")
    for axes, metric in zip(figure.subplots(1, len(ROLE_METRICS)), ROLE_METRICS, strict=True):
        lines = []
        for role in roles:
            key = f"{METRIC_PREFIX}{metric}/{role}"
            # A logarithmic axis cannot show 0, the value at a learning rate of 0.
            points = [record for record in records if record.get(key, 0) > 0]
            lines += axes.plot(get_series(points, "step"), get_series(points, key), marker="o" * (len(points) < 8))
        axes.set(xlabel="step", ylabel=metric, yscale="log", xlim=(0, None))
        _label_log_axis(axes.yaxis)
    figure.legend(lines, roles, loc="outside right upper")
    return figure


def _label_log_axis(axis: Axis) -> None:
    """The default labels are mathtext, which the report disables."""
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(FuncFormatter(lambda value, _: _format_minor_tick(axis, value)))


def _format_minor_tick(axis: Axis, value: float) -> str:
    low, high = axis.get_view_interval()
    return f"{value:.3g}" if high < 10 * low or (high < 1000 * low and f"{value:.0e}"[0] in "25") else ""


def plot_layer_heatmap(records: list[Record], metric: str) -> Figure | None:
    records = [record for record in records if record["layers"]]
    layer_names = list(
        dict.fromkeys(name for record in records for name, metrics in record["layers"].items() if metric in metrics)
    )
    if not layer_names:
        return None
    figure = Figure(figsize=(11, 1 + 0.17 * min(len(layer_names), _MAX_LAYER_LABELS)), layout="constrained")
    axes, steps = figure.subplots(), get_series(records, "step")
    values = [[record["layers"].get(name, {}).get(metric, math.nan) for record in records] for name in layer_names]
    edges = [2 * steps[0] - steps[1] if len(steps) > 1 else 0, *steps]
    mesh = axes.pcolormesh(edges, range(len(layer_names) + 1), values, vmin=0, vmax=1)
    if metric == "step_scale":
        # A multiplier has a logarithmic scale, centered on 1.
        limit = max([2, *(max(value, 1 / value) for row in values for value in row if 0 < value < math.inf)])
        mesh.set(norm=LogNorm(1 / limit, limit), cmap="coolwarm")
    colorbar = figure.colorbar(mesh, aspect=40)
    if metric == "step_scale":
        _label_log_axis(colorbar.long_axis)
    labelled_rows = range(0, len(layer_names), math.ceil(len(layer_names) / _MAX_LAYER_LABELS))
    axes.set_yticks(
        [row + 0.5 for row in labelled_rows],
        [layer_names[row].removesuffix(".weight") for row in labelled_rows],
        size=8,
    )
    axes.set(xlabel="step", ylim=(len(layer_names), 0))
    return figure
