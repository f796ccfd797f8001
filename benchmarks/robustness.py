"""The loss that a poor setting costs: `python -m benchmarks.robustness --data DIR tinystories cifar10`."""

import argparse
from pathlib import Path

from .cache import get_losses
from .sweep import find_best_run
from .tables import print_table
from .workloads import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    args = parser.parse_args()
    rows = []
    for workload in args.workloads:
        for optimizer in ("adamw", "specprec"):
            run = find_best_run(args.data, workload, optimizer)
            best_loss, overrides = get_losses(args.data, run)["loss"], ({"warmup": 0}, {"lr": 3 * run["lr"]})
            increases = [f"{get_losses(args.data, run | override)['loss'] - best_loss:+.3f}" for override in overrides]
            rows.append([workload, optimizer, run["steps"], f"{best_loss:.3f}", *increases])
    print_table(["workload", "optimizer", "steps", "best learning rate", "no warm-up", "3× the learning rate"], rows)


if __name__ == "__main__":
    main()
