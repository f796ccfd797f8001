"""A Llama from scratch on Python sources: SpecPrec at AdamW's best learning rate, against AdamW and tuned Muon."""

import json
import math
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from hf_specprec.report.time_to_loss import compute_cost_to_reach

from ..search import bracket_target_loss, tune_hyperparameters
from .muon import BatchedMuon
from .training import create_llama, load_python_sources, run_trainer

LR, WEIGHT_DECAY = 1e-3, 0.1


class Size(NamedTuple):
    text: tuple[int, int, int]
    """The character count, vocabulary size and context length."""
    width: int
    layer_count: int
    batch_size: int
    step_count: int


def get_size(smoke_test: bool) -> Size:
    """The full size has 36 M weights, and reads each token once."""
    return Size((30_000, 300, 16), 16, 1, 4, 4) if smoke_test else Size((30_000_000, 8_192, 256), 512, 8, 48, 240)


def measure_time_to_loss(smoke_test: bool) -> Iterator[dict]:
    text, width, layer_count, batch_size, step_count = get_size(smoke_test)
    rows = load_python_sources(*text)
    eval_sets = [rows[: 2 * batch_size], rows[2 * batch_size : 4 * batch_size]]

    @cache
    def train_once(encoded_run: str) -> dict:
        run, model, muon = json.loads(encoded_run), create_llama(text[1], width, layer_count), None
        decay, optim = LR * WEIGHT_DECAY, run["optim"]
        if optim == "muon":
            lr_scales = {"embedding": run["embedding"] / run["lr"], "head": run["head"] / run["lr"]}
            muon, optim = BatchedMuon(model, run["lr"], decay, lr_scales), "adamw_torch"
        settings = {"learning_rate": run["lr"], "weight_decay": decay / run["lr"], "warmup_steps": 0.05, "optim": optim}
        settings |= dict.fromkeys(("per_device_train_batch_size", "per_device_eval_batch_size"), batch_size)
        result = run_trainer(model, rows[4 * batch_size :], eval_sets, muon, max_steps=run["steps"], **settings)
        tuning_loss, loss = (value if math.isfinite(value) else math.inf for value in result["losses"])
        return run | {"seconds": result["seconds"], "tuning": tuning_loss, "loss": loss}

    def get_result(run: dict) -> dict:
        return train_once(json.dumps(run, sort_keys=True))

    def tune_settings(run: dict, *names: str) -> dict:
        margin = math.inf if smoke_test else 0.002
        return get_result(tune_hyperparameters(lambda other: get_result(other)["tuning"], run, names, margin=margin))

    # Kernels are compiled once per machine, so that is not timed.
    for optim in ("adamw_torch_fused", "specprec"):
        get_result({"optim": optim, "lr": LR, "steps": 2})
    adamw = tune_settings({"optim": "adamw_torch_fused", "lr": LR, "steps": step_count}, "lr")
    muon = {"optim": "muon", "lr": 8 * LR, "embedding": 64 * LR, "head": 8 * LR, "steps": step_count}
    specprec = {"optim": "specprec", "lr": adamw["lr"]}
    lengths = sorted({max(1, round(fraction * step_count)) for fraction in (1 / 8, 1 / 4, 1 / 2, 0.7, 1, 1.4)})
    for baseline in (adamw, tune_settings(muon, "lr", "embedding", "head")):
        found = bracket_target_loss(
            lambda n: get_result(specprec | {"steps": n})["loss"], lengths, step_count, baseline["loss"]
        )
        runs = [get_result(specprec | {"steps": run["steps"]}) for run in found]
        (bound, steps), (_, seconds) = (
            compute_cost_to_reach(runs, baseline["loss"], key) for key in ("steps", "seconds")
        )
        speedups = {"fewer steps": round(step_count / steps, 2), "less time": round(baseline["seconds"] / seconds, 2)}
        yield {"baseline": baseline, "runs": runs, "bound": bound} | speedups
