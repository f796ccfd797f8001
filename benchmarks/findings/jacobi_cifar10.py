"""Jacobi on CIFAR-10: against SGD and AdamW, at each precision, and what each of its parts contributes."""

from pathlib import Path
from statistics import mean, median

from ..runner import create_run
from ..tables import format_mean_and_range, print_table
from .trials import Trial, create_subplots, create_trainer_trial, format_cell, run_seeds, save_figure, tune_lr

MODELS = {"mlp": "MLP", "cifar10": "ViT"}
STEPS = 200
DESCRIBED_OPTIONS = "preset=reference,oja_targets=none"
# At SGD's learning rates, weight decay would dominate the gradient.
SGD_SETTINGS = {"lr": 0.16, "weight_decay": 0}
OPTIMIZERS = {
    "SGD": {"optimizer": "sgd"} | SGD_SETTINGS,
    "AdamW": {"optimizer": "adamw"},
    "described, SGD": {"optim_args": f"{DESCRIBED_OPTIONS},base_optimizer=sgd"} | SGD_SETTINGS | {"lr": 0.04},
    "described, AdamW": {"optim_args": DESCRIBED_OPTIONS},
    "defaults": {},
}
BASE_OPTIMIZERS = {"described, SGD": "SGD", "described, AdamW": "AdamW", "defaults": "AdamW"}
BITS = ("none", 8, 4)


def find_best_run(trial: Trial, workload: str, name: str) -> dict:
    return tune_lr(trial, create_run(workload, "specprec", steps=STEPS, lr=1e-3) | OPTIMIZERS[name])


def add_options(run: dict, options: str) -> dict:
    return run | {"optim_args": ",".join(filter(None, [run.get("optim_args"), options]))}


def compare_optimizers(data_directory: Path) -> None:
    trial, (figure, grid) = create_trainer_trial(data_directory), create_subplots(2, 3)
    rows, equal_flops_rows, precision_rows = [], [], []
    for axes, (workload, model) in zip(grid, MODELS.items(), strict=True):
        runs = {name: find_best_run(trial, workload, name) for name in OPTIMIZERS}
        flops = {name: trial(run | {"callback": "flops"})["flops"] for name, run in runs.items()}
        for name, run in runs.items():
            results = run_seeds(trial, run)
            norm = median(norm for result in results for norm in result["gradient_norms"])
            cells = [*_format_loss_and_accuracy(results), f"{flops[name] / 1e9:.2f}", f"{norm:.2f}"]
            rows.append([model, name, f"{run['lr']:g}", *cells])
            _plot_curves(axes, name, results[0], flops[name])
        for name, base in BASE_OPTIMIZERS.items():
            steps = round(STEPS * flops[name] / flops[base])
            losses = [
                format_cell(run_seeds(trial, run), "loss", 3) for run in (runs[name], runs[base] | {"steps": steps})
            ]
            equal_flops_rows.append([model, name, losses[0], f"{base}, {steps} steps", losses[1]])
        for name in ("described, AdamW", "defaults"):
            precision_rows.append([model, name, *_compare_precisions(trial, runs[name])])
        for panel, label in zip(axes, ("step", "TFLOPs", "step"), strict=True):
            panel.set(title=model, xlabel=label, ylabel="training loss")
        axes[2].set(ylabel="gradient norm", yscale="log")
    print_table(
        ["model", "optimizer", "learning rate", "loss", "accuracy, %", "GFLOPs per step", "gradient norm"], rows
    )
    print_table(["model", "optimizer", "loss", "at equal FLOPs", "its loss"], equal_flops_rows)
    print_table(["model", "optimizer", "unrounded", "8 bits", "4 bits", "8 bits − unrounded"], precision_rows)
    save_figure(figure, "cifar10")


def run_ablations(data_directory: Path) -> None:
    trial, rows = create_trainer_trial(data_directory), []
    defaults, described = (find_best_run(trial, "cifar10", name) for name in ("defaults", "described, AdamW"))
    runs = {
        "defaults (warm start)": defaults,
        "greedy, 128 rotations": add_options(defaults, "pivots=greedy,rotations=128"),
        "cold start": defaults | {"variant": ["cold start"]},
        "4 bits": add_options(defaults, "bits=4"),
        "described (greedy, 8 rotations)": described,
        "described, cold start": described | {"variant": ["cold start"]},
    }
    for name, run in runs.items():
        results = run_seeds(trial, run | {"callback": "covariance"})
        residuals = [f"{mean(result[key] for result in results):.2f}" for key in ("own", "measured", "floor")]
        rows.append([name, format_cell(results, "loss", 3), *residuals])
    print_table(["variant", "loss", "residual: own estimate", "measured covariance", "floor"], rows)


def _format_loss_and_accuracy(results: list[dict]) -> list[str]:
    return [format_cell(results, "loss", 3), format_cell(results, "accuracy", 1, scale=100)]


def _compare_precisions(trial: Trial, run: dict) -> list[str]:
    results = {bits: run_seeds(trial, run if bits == 8 else add_options(run, f"bits={bits}")) for bits in BITS}
    differences = [
        100 * (rounded["accuracy"] - exact["accuracy"])
        for rounded, exact in zip(results[8], results["none"], strict=True)
    ]
    return [
        *(format_cell(results[bits], "accuracy", 1, scale=100) for bits in BITS),
        format_mean_and_range(differences, 1),
    ]


def _plot_curves(axes, name: str, result: dict, flops: int) -> None:
    losses = [loss for _, loss in result["curve"]]
    steps = [10 * (index + 1) for index in range(len(losses))]
    for panel, x in zip(axes[:2], (steps, [step * flops / 1e12 for step in steps]), strict=True):
        panel.plot(x, losses, label=name)
    axes[2].plot(steps, result["gradient_norms"])
