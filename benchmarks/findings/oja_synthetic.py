"""Oja on synthetic gradients θ·z·v₀ + ξ, where z and ξ are standard normal."""

import math
from pathlib import Path

import torch
from torch import Tensor

from hf_specprec import SpecPrecConfig, create_optimizer
from hf_specprec.algorithms.experimental import oja_filter

from ..tables import print_table
from .trials import cache_trial, create_subplots, format_cell, run_seeds, save_figure, tune_lr

WIDTHS = (512, 2048)
STRENGTHS = (0.25, 0.4, 1, 2, 4)
"""θ², on both sides of 2θ² = δ = 1."""
STREAM_COUNT = 9
SAMPLE_TIMES = (0.25, 0.5, 0.75, 1, 1.25, 1.5, 2, 3)
"""When the overlap is recorded, in units of n_crit."""
STEPS = 3000
METHODS = {
    "AdamW": {"optimizer": "adamw"},
    "always on": {"variant": ["always on"]},
    "gated": {},
    "gated, along the old v": {"variant": ["old direction"]},
}


def _sample_noise(strength: float, count: int, width: int) -> Tensor:
    """v₀ is the constant vector, so that no per-coordinate scale can single it out."""
    return torch.randn(count, 1, width) + math.sqrt(strength / width) * torch.randn(count, 1, 1)


def _compute_critical_count(strength: float, width: int) -> float:
    """n_crit, or d·log d where there is none."""
    return width * math.log(width) / (2 * strength - 1 if strength > 0.5 else 1)


def predict_overlap(strength: float, width: int, samples: float) -> float:
    """The squared overlap m² that solves d·dm²/dn = m²(2θ² − 1 − 3θ²m²), from a random start's 1/d."""
    growth, saturation = 2 * strength - 1, 3 * strength
    return 1 / (saturation / growth + (width - saturation / growth) * math.exp(-growth * samples / width))


@cache_trial
def _track_stream(experiment: str, optimizer: str, width: int, strength: float) -> dict:
    torch.manual_seed(0)
    config, mask = SpecPrecConfig(preset="reference"), torch.ones(STREAM_COUNT, 1, 1, dtype=torch.bool)
    state = oja_filter.create_state(torch.empty(STREAM_COUNT, 1, width), config)
    # The initial tensors are expanded views, which cannot be updated in place.
    state = {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in state.items()}
    state["oja_eigenvector"].copy_(torch.nn.functional.normalize(torch.randn(STREAM_COUNT, 1, width), dim=-1))
    overlaps, gates, sample_count = [], [], 0
    for time in SAMPLE_TIMES:
        while sample_count < time * _compute_critical_count(strength, width):
            gradients, sample_count = _sample_noise(strength, STREAM_COUNT, width), sample_count + 1
            oja_filter.update_gate_(state, gradients, mask, config)
            oja_filter.apply_filter_(state, gradients, mask, config)
        overlaps.append(round((state["oja_eigenvector"].sum(-1).square() / width).median().item(), 4))
        gates.append(round(state["oja_gate"].median().item(), 3))
    return {"overlaps": overlaps, "gates": gates}


def measure_overlap(data_directory: Path) -> None:
    (figure, grid), rows = create_subplots(1, 2), []
    table_indices = [SAMPLE_TIMES.index(time) for time in (0.5, 1, 3)]
    for axes, width in zip(grid, WIDTHS, strict=True):
        for strength in STRENGTHS:
            result = _track_stream(
                {"experiment": "stream", "optimizer": "specprec", "width": width, "strength": strength}
            )
            unit, times = _compute_critical_count(strength, width), [step / 50 for step in range(151)]
            (markers,) = axes.plot(SAMPLE_TIMES, result["overlaps"], "o", label=f"θ² = {strength}")
            axes.plot(times, [predict_overlap(strength, width, x * unit) for x in times], color=markers.get_color())
            overlaps = [
                f"{result['overlaps'][i]:.2f} ({predict_overlap(strength, width, SAMPLE_TIMES[i] * unit):.2f})"
                for i in table_indices
            ]
            rows.append([width, strength, *overlaps, ", ".join(f"{result['gates'][i]:.2f}" for i in table_indices)])
        axes.set(title=f"d = {width}", xlabel="n / n_crit", ylabel="squared overlap (lines: theory)")
    print_table(["d", "θ²", "overlap at ½ n_crit", "at n_crit", "at 3 n_crit", "gate at the same times"], rows)
    save_figure(figure, "stream")


@cache_trial
def _minimize_quadratic(
    experiment: str, optimizer: str, width: int, strength: float, h: float, seed: int, lr: float
) -> dict:
    """½h‖w‖², from a standard normal start. The loss is given as a percentage of the initial loss."""
    torch.manual_seed(seed)
    layer = torch.nn.Linear(width, 1, bias=False)
    initial_sq_norm = torch.nn.init.normal_(layer.weight).square().sum().item()
    if optimizer == "adamw":
        instance = torch.optim.AdamW(layer.parameters(), lr=lr, weight_decay=0, fused=True)
    else:
        options = {"preset": "reference", "oja_targets": "all", "jacobi_targets": "none"}
        instance = create_optimizer(layer, options, lr=lr)
    scheduler = torch.optim.lr_scheduler.LinearLR(instance, 1, 0, STEPS)
    for _ in range(STEPS):
        layer.weight.grad = h * layer.weight.detach() + _sample_noise(strength, 1, width)[0]
        instance.step()
        scheduler.step()
    return {"loss": float(f"{100 * layer.weight.square().sum().item() / initial_sq_norm:.3g}")}


def minimize_objective(data_directory: Path) -> None:
    rows = []
    for h, initial_lr, digits in ((0.05, 0.032, 1), (1, 0.004, 2)):
        for width in WIDTHS:
            for strength in (4, width):
                run = {"experiment": "objective", "optimizer": "specprec", "width": width, "strength": strength}
                run |= {"h": h, "seed": 0, "lr": initial_lr}
                runs = [tune_lr(_minimize_quadratic, run | settings) for settings in METHODS.values()]
                cells = [format_cell(run_seeds(_minimize_quadratic, run), "loss", digits) for run in runs]
                rows.append([h, width, strength, *cells])
    print_table(["h", "d", "θ²", *METHODS], rows)
