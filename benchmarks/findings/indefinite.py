"""Hessian blocks with curvature of both signs: which rule keeps the updates from exploding?"""

import math
from pathlib import Path

import torch

from hf_specprec import SpecPrecConfig, create_optimizer

from ..tables import print_table
from . import jacobi_cifar10
from .callbacks import BLOCK_SIZE, ExplosionCounter, compute_indefinite_fraction
from .trials import (
    Trial,
    cache_trial,
    create_subplots,
    create_trainer_trial,
    format_cell,
    run_seeds,
    save_figure,
    tune_lr,
)

HESSIAN_OPTIONS = (
    "preset=reference,oja_targets=none,curvature=hessian,pivots=threshold,curvature_every=5,refresh_every=10"
)
RULES = {
    "signs beyond noise, trust region (`curvature=hessian`)": ([], ""),
    "raw signs, trust region (as described)": (["raw signs"], ""),
    "raw signs, no trust region": (["raw signs"], "trust_radius=1e9"),
    "raw curvature, no signs": (["raw signs", "unsigned"], ""),
}
_BLOCK_COUNT, _STEPS = 16, 600


@cache_trial
def _minimize_from_saddle(experiment: str, optimizer: str, seed: int, lr: float, optim_args: str | None = None) -> dict:
    """Each block minimises ½wᵀHw + ¼‖w‖⁴ from near its saddle at 0. The loss is 1 there, and 0 at the minimum."""
    torch.manual_seed(seed)
    eigenvalues = torch.logspace(0, -2, BLOCK_SIZE)
    eigenvalues[4::4] *= -1
    bases = torch.linalg.qr(torch.randn(_BLOCK_COUNT, BLOCK_SIZE, BLOCK_SIZE)).Q
    hessians, layer = bases * eigenvalues @ bases.mT, torch.nn.Linear(BLOCK_SIZE, _BLOCK_COUNT, bias=False)
    weight = torch.nn.init.normal_(layer.weight, std=0.01)

    def compute_loss() -> torch.Tensor:
        return (torch.einsum("bi,bij,bj->b", weight, hessians, weight) / 2 + weight.square().sum(1).square() / 4).sum()

    if optimizer == "specprec":
        instance = create_optimizer(layer, SpecPrecConfig().with_optim_args(optim_args), lr=lr, betas=(0.0, 0.0))
    else:
        instance = torch.optim.SGD([weight], lr=lr)
    counter, curve, depth = ExplosionCounter(), [], _BLOCK_COUNT * eigenvalues.min().item() ** 2 / 4
    for step in range(_STEPS):
        step_lr = instance.param_groups[0]["lr"] = lr * (1 - step / _STEPS)
        if optimizer == "specprec":
            instance.measure_hessian(compute_loss)
        weight.grad = torch.autograd.grad(compute_loss(), weight)[0] + 0.003 * torch.randn_like(weight)
        previous_weight = weight.detach().clone()
        instance.step()
        counter.add_update((weight.detach() - previous_weight) / step_lr)
        curve.append(1 + compute_loss().item() / depth)
        if not curve[-1] < 1e6:
            return {"loss": math.inf, "explosions": math.inf, "indefinite": math.nan, "curve": []}
    result = {"loss": round(curve[-1], 6), "explosions": counter.per_million}
    return result | {
        "indefinite": compute_indefinite_fraction(instance, [weight]),
        "curve": [round(x, 5) for x in curve[::20]],
    }


def _print_comparison(trial: Trial, runs: dict[str, dict], digits: int) -> dict[str, list[dict]]:
    results = {name: run_seeds(trial, run) for name, run in runs.items()}
    rows = [
        [name, f"{runs[name]['lr']:g}", format_cell(seeds, "loss", digits), format_cell(seeds, "explosions", 0)]
        + [f"{seeds[0]['indefinite']:.0%}" if seeds[0]["curve"] else ""]
        for name, seeds in results.items()
    ]
    print_table(["optimizer", "learning rate", "loss", "exploding, per million", "indefinite blocks"], rows)
    return results


def run_saddle(data_directory: Path) -> None:
    start = {"experiment": "saddle", "optimizer": "sgd", "seed": 0, "lr": 0.04}
    runs = {"SGD": start}
    for name, (variant, options) in RULES.items():
        optim_args = f"{HESSIAN_OPTIONS},base_optimizer=sgd".replace("every=5", "every=1")
        run = start | {"optimizer": "specprec", "optim_args": optim_args, "variant": variant}
        runs[name] = jacobi_cifar10.add_options(run, options)
    results = _print_comparison(
        _minimize_from_saddle, {name: tune_lr(_minimize_from_saddle, run) for name, run in runs.items()}, 5
    )
    # At one learning rate too, since a rule can avoid explosions with a best learning rate too low to make progress.
    _print_comparison(_minimize_from_saddle, {name: run | {"lr": 0.02} for name, run in runs.items()}, 5)
    figure, axes = create_subplots(1, 1)
    for name, seeds in results.items():
        axes.plot(range(0, _STEPS, 20)[: len(curve := seeds[0]["curve"])], curve, label=name.split(" (")[0])
    axes.set(xlabel="step", ylabel="loss: 1 at the saddle", yscale="log")
    save_figure(figure, "saddle")


def run_network(data_directory: Path) -> None:
    trial = create_trainer_trial(data_directory)
    for base, options in (("SGD", f"{HESSIAN_OPTIONS},base_optimizer=sgd"), ("AdamW", HESSIAN_OPTIONS)):
        base_run = jacobi_cifar10.find_best_run(trial, "mlp", base) | {"callback": "explosions"}
        runs = {base: base_run}
        for name, (variant, rule_options) in RULES.items():
            run = jacobi_cifar10.add_options(
                base_run | {"optimizer": "specprec", "optim_args": options, "variant": variant}, rule_options
            )
            runs[name] = tune_lr(trial, run)
        _print_comparison(trial, runs, 3)
