"""SpecPrec against the baselines, in loss and steps: `python -m benchmarks.comparison --data DIR tinystories sft`.

SpecPrec is never tuned. It runs on its defaults at the workload's default learning rate, and at AdamW's best.
"""

import argparse
from pathlib import Path

from hf_specprec.report.time_to_loss import compute_cost_to_reach

from .cache import get_losses, hash_code
from .runner import create_run, uses_default_adamw
from .saved import RESULTS, append_record
from .search import bracket_target_loss
from .sweep import find_best_run, tune_adamw_memory
from .workloads import FROM_SCRATCH, WORKLOADS

_CLOSE_RATIO = 0.99
_MAIN_BASELINES = ("adamw", "muon-rows")
TUNED_BASELINES = dict.fromkeys([*FROM_SCRATCH, "minilm"], _MAIN_BASELINES)
TUNED_BASELINES |= {"sft": ("muon-rows",), "distilbert": ("adamw",)}
TUNED_BASELINES |= dict.fromkeys(("tinystories", "gpt2", "cifar10"), (*_MAIN_BASELINES, "muon", "soap", "kl-soap"))


def compare_with_baseline(
    data_directory: Path, baseline: dict, lr: float, fraction: float, searches: bool, **settings: str
) -> dict:
    """Both final losses, with SpecPrec given `settings` and `fraction` of the baseline's steps.

    With `searches`, also the steps in which SpecPrec reaches the baseline's loss on seed 0.
    """
    specprec = create_run(
        baseline["workload"], "specprec", lr=lr, steps=round(fraction * baseline["steps"]), **settings
    )

    def get_loss(run: dict, **overrides: int) -> float:
        return get_losses(data_directory, run | overrides)["loss"]

    target = get_loss(baseline)
    is_close = fraction == 1 and uses_default_adamw(baseline) and get_loss(specprec) > _CLOSE_RATIO * target
    seeds = range(3 if is_close else 1)
    result = {
        "baseline": baseline,
        "lr": lr,
        "baseline_losses": [get_loss(baseline, seed=seed) for seed in seeds],
        "losses": [get_loss(specprec, seed=seed) for seed in seeds],
    }
    if not searches:
        return result
    fractions = (1 / 8, 1 / 4, 1 / 2, 0.7, 1, 1.4) if baseline["workload"] in FROM_SCRATCH else (1 / 8, 1 / 4, 1 / 2, 1)
    step_counts = [round(each * baseline["steps"]) for each in fractions]
    runs = bracket_target_loss(lambda steps: get_loss(specprec, steps=steps), step_counts, specprec["steps"], target)
    bound, steps = compute_cost_to_reach(runs, target, "steps")
    return result | {"runs": runs, "bound": bound, "speed_up": round(baseline["steps"] / steps, 2)}


def compare_on_workload(data_directory: Path, workload: str, searches: bool = True) -> dict:
    """Without `searches`, only a comparison with Muon has a step count."""
    default_lr, best_adamw = WORKLOADS[workload].lr, find_best_run(data_directory, workload, "adamw")
    results = {
        "default lr": compare_with_baseline(
            data_directory, best_adamw | {"lr": default_lr}, default_lr, 1 / 2, searches
        ),
        "best lr": compare_with_baseline(data_directory, best_adamw, best_adamw["lr"], 1, searches),
    }
    # A recipe's learning rate is near the best. A fine-tuning tutorial's is far below a tuned baseline's.
    lr = default_lr if workload in FROM_SCRATCH else best_adamw["lr"]
    for name in TUNED_BASELINES.get(workload, ()):
        baseline = find_best_run(data_directory, workload, name, "tuned")
        if name == "muon-rows" and workload in FROM_SCRATCH:
            baseline = tune_adamw_memory(data_directory, baseline)
        results[name] = compare_with_baseline(data_directory, baseline, lr, 1, searches or name == "muon-rows")
    return {"workload": workload, "code": hash_code(create_run(workload, "specprec")), "baselines": results}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="contains the directories tinystories and cifar10")
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--quick", action="store_true", help="search for the step count only against Muon")
    args = parser.parse_args()
    for workload in args.workloads:
        append_record(RESULTS / "comparisons.jsonl", record := compare_on_workload(args.data, workload, not args.quick))
        for name, result in record["baselines"].items():
            speed_up = f"{result['bound']}{result['speed_up']}x" if "runs" in result else ""
            print(workload, name, result["baseline_losses"], result["losses"], speed_up, flush=True)


if __name__ == "__main__":
    main()
