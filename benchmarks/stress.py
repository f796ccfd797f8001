"""Jobs that test the step size, forgetting and Oja: `python -m benchmarks.stress --data DIR regimes forgetting oja`."""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from .cache import get_or_measure, hash_code
from .saved import RESULTS, append_record
from .stress_jobs import (
    Job,
    create_converged_task,
    create_forecast_task,
    create_llama_task,
    create_lora_task,
    create_mlp_task,
    create_rank_one_task,
    create_sine_task,
    train_job,
)

_CLOSE_RATIO = 0.97
"""A job is run with three seeds if SpecPrec's first loss is over this fraction of AdamW's."""

_CONVERGED, _MLP = Job(create_converged_task, 1e-3, 4, 100), Job(create_mlp_task, 1e-3, 1, 500)
_LLAMA, _LORA = Job(create_llama_task, 2e-3, 1, 300), Job(create_lora_task, 2e-4, 4, 30, decays=True)
JOBS = {
    "a converged Llama, continued": [
        _CONVERGED,
        replace(_CONVERGED, lr=1e-4),
        replace(_CONVERGED, lr=1e-2),
        replace(_CONVERGED, batch_size=1),
        replace(_CONVERGED, lr=3e-3, decays=True),
        replace(_CONVERGED, lr=1e-4, decays=True),
    ],
    "a Llama of width 64": [
        _LLAMA,
        replace(_LLAMA, lr=2e-4),
        replace(_LLAMA, lr=2e-2),
        replace(_LLAMA, lr=2e-2, decays=True),
    ],
    "a Llama of width 8": [replace(_LLAMA, create_task=partial(create_llama_task, width=8), batch_size=2)],
    "LoRA on distilgpt2": [replace(_LORA, decays=False), replace(_LORA, lr=2e-3, batch_size=1, decays=False)],
    "an MLP": [
        _MLP,
        replace(_MLP, lr=1e-4),
        replace(_MLP, lr=1e-2),
        replace(_MLP, decays=True),
        replace(_MLP, batch_size=4, decays=True),
        replace(_MLP, lr=3e-3, batch_size=32),
        replace(_MLP, lr=1e-2, batch_size=128, decays=True),
    ],
    "an MLP with norms": [replace(_MLP, create_task=partial(create_mlp_task, has_norms=True))],
    "an MLP of width 8": [Job(partial(create_mlp_task, width=8), 1e-3, 4, 500)],
    "an MLP, half the labels random": [Job(partial(create_mlp_task, label_noise=0.5), 3e-3, 32, 500)],
    "a regression of width 16": [Job(create_sine_task, lr, 128, 500) for lr in (1e-3, 1e-2)],
    "a forecasting Transformer of width 16": [Job(create_forecast_task, lr, 32, 500) for lr in (1e-3, 1e-2)],
    "a gradient of rank one": [Job(create_rank_one_task, 1e-3, 32, 300, decays) for decays in (False, True)],
}
_LONG_LLAMA = Job(create_llama_task, 2e-3, 8, 1_500, decays=True)
OJA_SETTINGS = {
    "a Llama of width 64, 1,500 steps": ("a Llama of width 64", _LONG_LLAMA, ""),
    "the same, 500 steps, `refresh_every=400`": (
        "a Llama of width 64",
        replace(_LONG_LLAMA, steps=500),
        "refresh_every=400,",
    ),
    "LoRA on distilgpt2, 30 steps": ("LoRA on distilgpt2", replace(_LORA, lr=2e-3), ""),
}


def get_losses(data_directory: Path, name: str, job: Job, optimizer: str, seed: int, optim_args: str = "") -> dict:
    run = _describe_job(name, job) | {"optimizer": optimizer, "seed": seed, "optim_args": optim_args}
    measure = partial(train_job, data_directory, job, optimizer, seed, optim_args)
    return get_or_measure(RESULTS / "stress_runs.jsonl", run, hash_code(run, "benchmarks/stress_jobs.py"), measure)


def _describe_job(name: str, job: Job) -> dict:
    return {"job": name, "lr": job.lr, "batch_size": job.batch_size, "steps": job.steps, "decays": job.decays}


def compare_regimes(data_directory: Path) -> Iterator[dict]:
    for name, job in ((name, job) for name, jobs in JOBS.items() for job in jobs):
        losses: dict[str, list[float]] = {"adamw": [], "specprec": []}
        for seed in range(3):
            for optimizer, values in losses.items():
                values.append(get_losses(data_directory, name, job, optimizer, seed)["loss"])
            if losses["specprec"][0] < _CLOSE_RATIO * losses["adamw"][0]:
                break
        yield _describe_job(name, job) | losses


def measure_forgetting(data_directory: Path) -> Iterator[dict]:
    """The loss on other text, for each in-domain loss that a learning rate gives."""
    runs = [("adamw", 0.0, "")] + [("adamw", lr, "") for lr in (2e-4, 4e-4, 8e-4, 1.6e-3, 3.2e-3)]
    runs += [("specprec", lr, "") for lr in (5e-5, 2e-4, 8e-4)] + [("specprec", 2e-4, "max_update_rms=0.3")]
    for optimizer, lr, optim_args in runs:
        losses = get_losses(data_directory, "LoRA on distilgpt2", replace(_LORA, lr=lr), optimizer, 0, optim_args)
        yield losses["run"] | {name: losses[name] for name in ("loss", "other_loss")}


def ablate_oja(data_directory: Path) -> Iterator[dict]:
    for setting, (name, job, options) in OJA_SETTINGS.items():
        yield {"setting": setting} | {
            targets: [
                get_losses(data_directory, name, job, "specprec", seed, f"{options}oja_targets={targets}")["loss"]
                for seed in range(3)
            ]
            for targets in ("none", "qk", "all")
        }


EXPERIMENTS = {"regimes": compare_regimes, "forgetting": measure_forgetting, "oja": ablate_oja}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="contains the directories tinystories and cifar10")
    parser.add_argument("experiments", nargs="+", choices=EXPERIMENTS)
    args = parser.parse_args()
    for name in args.experiments:
        rows = []
        for row in EXPERIMENTS[name](args.data):
            rows.append(row)
            print(row, flush=True)
        append_record(RESULTS / "stress.jsonl", {"experiment": name, "rows": rows})


if __name__ == "__main__":
    main()
