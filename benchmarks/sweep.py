"""Tune an optimizer on a workload: `python -m benchmarks.sweep --data DIR tinystories:adamw cifar10:soap:tuned`."""

import argparse
from pathlib import Path

from .baselines import get_lr_names
from .cache import get_losses
from .runner import create_run
from .search import tune_hyperparameters
from .workloads import FINE_TUNES, WORKLOADS

# Where AdamW's sweep starts, in multiples of the workload's learning rate. A good start only saves runs.
_ADAMW_LR_SCALES = {"lora": 16, "sft": 16, "qlora": 16, "new-tokens": 8, "t5": 4, "dpo": 32, "distilbert": 4}
_ADAMW_LR_SCALES |= {"minilm": 8, "dinov2": 0.5, "resnet": 8, "classifier": 8, "smollm": 32, "roberta": 16}
_ADAMW_LR_SCALES |= {"wide": 0.5, "masked-lm": 4}
# Where the other sweeps start, in multiples of AdamW's best learning rate.
_OPTIMIZER_LR_SCALES = {"muon": 4, "muon-rows": 4, "soap": 2, "kl-soap": 2}
_FROM_SCRATCH_LR_SCALES = {"embedding": 32, "head": 4, "vector": 4}
_FINE_TUNE_LR_SCALES = {"embedding": 1, "head": 8, "vector": 8}

HYPERPARAMETERS = ("lr", "embedding", "head", "vector", "momentum")
# These baselines sweep only `lr`, and take their other hyperparameters from another baseline's best run.
_INHERITS_FROM = dict.fromkeys(("muon", "soap", "kl-soap"), "muon-rows")


def find_best_run(data_directory: Path, workload: str, optimizer: str, variant: str = "default") -> dict:
    """The best run on the tuning split.

    `variant` is `default` (one learning rate), `tuned` (all of a baseline's hyperparameters) or a SpecPrec preset.
    """

    def get_tuning_loss(run: dict) -> float:
        return get_losses(data_directory, run)["tuning"]

    if variant == "tuned":
        start, names = _get_tuned_start(data_directory, workload, optimizer)
        return tune_hyperparameters(get_tuning_loss, start, names, margin=0.001)
    if (optimizer, variant) == ("adamw", "default"):
        lr = WORKLOADS[workload].lr * _ADAMW_LR_SCALES.get(workload, 1)
    else:
        lr = find_best_run(data_directory, workload, "adamw")["lr"] * _OPTIMIZER_LR_SCALES.get(optimizer, 1)
    options = {} if variant == "default" else {"optim_args": f"preset={variant}"}
    return tune_hyperparameters(get_tuning_loss, create_run(workload, optimizer, lr=lr, **options))


def tune_adamw_memory(data_directory: Path, run: dict) -> dict:
    """A matrix baseline's `run`, with lower betas for its AdamW parameters if those are better on the tuning split."""
    return min(run, run | {"short_memory": True}, key=lambda each: get_losses(data_directory, each)["tuning"])


def _get_tuned_start(data_directory: Path, workload: str, optimizer: str) -> tuple[dict, tuple[str, ...]]:
    """The first run of a baseline's sweep, and the hyperparameters to sweep."""
    if parent := _INHERITS_FROM.get(optimizer):
        run = find_best_run(data_directory, workload, parent, "tuned")
        lr = run["lr"] * _OPTIMIZER_LR_SCALES[optimizer] / _OPTIMIZER_LR_SCALES[parent]
        return run | {"optimizer": optimizer, "lr": lr}, ("lr",)
    if workload == "long":
        run = find_best_run(data_directory, "tinystories", optimizer, "tuned")
        return run | create_run(workload, optimizer), ("lr",)
    adamw_lr = find_best_run(data_directory, workload, "adamw")["lr"]
    lr_names = get_lr_names(WORKLOADS[workload].create_model(data_directory))
    scales = _FINE_TUNE_LR_SCALES if workload in FINE_TUNES else _FROM_SCRATCH_LR_SCALES
    run = create_run(workload, optimizer, lr=adamw_lr * _OPTIMIZER_LR_SCALES.get(optimizer, 1), momentum=0.85)
    run |= {name: adamw_lr * scale for name, scale in scales.items() if name in lr_names}
    return run, tuple(name for name in HYPERPARAMETERS if name in run)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="contains the directories tinystories and cifar10")
    parser.add_argument("sweeps", nargs="+", metavar="WORKLOAD:OPTIMIZER[:VARIANT]")
    args = parser.parse_args()
    for sweep in args.sweeps:
        run = find_best_run(args.data, *sweep.split(":"))
        print("best:", run, get_losses(args.data, run)["loss"], flush=True)


if __name__ == "__main__":
    main()
