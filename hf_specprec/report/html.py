"""One self-contained HTML page for one or more runs."""

import base64
import io
from html import escape

import matplotlib
from matplotlib.figure import Figure

from . import plots
from .comparison import Comparison
from .loss_spikes import find_spikes
from .records import Record, get_series

_STYLE = """body { font-family: sans-serif; max-width: 70em; margin: auto; padding: 1em; line-height: 1.4 }
img { max-width: 100% } td, th { padding: .1em 1em .1em 0; text-align: left } figure { margin: 0 }
pre { background: #f3f3f3; padding: 1em; white-space: pre-wrap } summary { cursor: pointer; margin: 1em 0 }"""

_TRAINING_CAPTION = (
    "A healthy loss falls and then flattens. Crosses mark spikes: if they recur, or the loss never recovers, halve "
    "learning_rate or add warm-up."
)
_EVALUATION_CAPTION = (
    "It should improve as the training loss falls. If it worsens instead, the model is overfitting, which a faster "
    "optimizer does sooner: train for fewer steps."
)
_LEARNING_RATE_CAPTION = (
    "Usually a short rise and a long fall. If it stays at 0 or never comes down, check warmup_steps and "
    "lr_scheduler_type."
)
_REWARD_CAPTION = "In reinforcement learning this measures progress, and the training loss does not."
_COMPARISON_CAPTION = (
    "Left: each seed at each optimizer's best learning rate, without the time spent on evaluation. Right: the mean "
    "and each seed. A cross marks a trial that diverged or failed. If one curve is the other shifted sideways, the "
    "optimizers differ only in step size."
)
_ROLE_CAPTION = (
    "Left: the update's RMS divided by the learning rate. Right: divided by the weight's RMS, which is the relative "
    "change in one step. The right plot should follow the learning-rate schedule."
)
_HEATMAPS = {
    "step_scale": (
        "Step-size multiplier",
        "Above 1, SpecPrec has lengthened a parameter's update, and below 1 it has shortened it. If most rows stay "
        "far to one side, move learning_rate in that direction.",
    ),
    "gain": (
        "Gain",
        "Gradients agree with the momentum while this is high, and at a low learning rate SpecPrec then increases its "
        "step size. It should decay. If most rows stay near 1 to the end, raise learning_rate.",
    ),
    "gate": (
        "Oja gate",
        "It opens, towards 1, where a weight has one dominant direction. A row that stays at 0 has none, and needs "
        "no change.",
    ),
    "residual": (
        "Jacobi residual",
        "0 is a perfect basis, and 1 is no better than none. It should fall well under 1 in the first steps. If it "
        "climbs back towards 1, lower refresh_every.",
    ),
}


def render_report(runs: dict[str, list[Record]], comparison: Comparison | None = None) -> str:
    body = [
        "<h1>SpecPrec report</h1>",
        f"<pre>{escape(comparison.summary)}</pre>" if comparison else "",
    ]
    evaluation_keys = dict.fromkeys(
        key for run in runs.values() for record in run for key in record if key.startswith("eval_")
    )
    # Do not parse dollar signs in run or layer names as mathtext.
    with matplotlib.rc_context({"text.parse_math": False}):
        if comparison:
            body.append(_render_section("Comparison", plots.plot_comparison(comparison), _COMPARISON_CAPTION))
        body += [
            "<h2>Runs</h2>",
            _render_results(runs),
            _render_settings(runs),
            _render_section("Reward", plots.plot_curves(runs, "reward"), _REWARD_CAPTION),
            _render_section("Training loss", plots.plot_curves(runs, "loss"), _TRAINING_CAPTION),
        ]
        body += [
            _render_section(f"Evaluation: {key}", plots.plot_curves(runs, key), _EVALUATION_CAPTION)
            for key in evaluation_keys
        ]
        body.append(
            _render_section(
                "Learning rate", plots.plot_curves(runs, "learning_rate", ("step",)), _LEARNING_RATE_CAPTION
            )
        )
        for name, records in runs.items():
            body.append(_render_section(f"{name}: Update size", plots.plot_role_metrics(records), _ROLE_CAPTION))
            body += [
                _render_section(f"{name}: {title}", plots.plot_layer_heatmap(records, metric), caption)
                for metric, (title, caption) in _HEATMAPS.items()
            ]
    head = f'<!doctype html><html lang="en"><meta charset="utf-8"><title>SpecPrec report</title><style>{_STYLE}</style>'
    return "\n".join([head, *body, "</html>"])


def _render_results(runs: dict[str, list[Record]]) -> str:
    def format_last_value(records: list[Record], key: str, number_format: str = ".4f") -> str:
        return next((format(value, number_format) for value in reversed(get_series(records, key))), "–")

    rows = [
        [
            name,
            format_last_value(run, "step", "d"),
            format_last_value(run, "seconds", ".1f"),
            format_last_value(run, "loss"),
            format_last_value(run, "eval_loss"),
            len(find_spikes(get_series(run, "loss"))),
        ]
        for name, run in runs.items()
    ]
    return _render_table(["run", "steps", "seconds", "last training loss", "last evaluation loss", "spikes"], rows)


def _render_settings(runs: dict[str, list[Record]]) -> str:
    latest_settings: list[Record]
    latest_settings = [
        next((record["settings"] for record in reversed(run) if "settings" in record), {}) for run in runs.values()
    ]
    rows = [
        [key, *(settings.get(key, "–") for settings in latest_settings)]
        for key in dict.fromkeys(name for settings in latest_settings for name in settings)
    ]
    return f"<details><summary>Settings</summary>{_render_table(['', *runs], rows)}</details>"


def _render_table(header: list[str], rows: list[list]) -> str:
    lines = (("th" if row is header else "td", row) for row in (header, *rows))
    cells = ("<tr>" + "".join(f"<{tag}>{escape(str(cell))}" for cell in row) for tag, row in lines)
    return f"<table>{''.join(cells)}</table>"


def _render_section(title: str, figure: Figure | None, caption: str) -> str:
    if figure is None:
        return ""
    figure.savefig(buffer := io.BytesIO(), format="png")
    image = f'<img alt="{escape(title)}" src="data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}">'
    return f"<h2>{escape(title)}</h2><figure>{image}<figcaption>{caption}</figcaption></figure>"
