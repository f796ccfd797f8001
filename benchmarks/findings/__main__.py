"""Print an experiment's tables and redraw its plot: `python -m benchmarks.findings --data DIR stream spikes`.

It runs only the trials that benchmarks/results/trials.jsonl lacks for the current code.
"""

import argparse
from pathlib import Path

from . import indefinite, jacobi_cifar10, oja_synthetic, oja_tinystories

EXPERIMENTS = {
    "stream": oja_synthetic.measure_overlap,
    "objective": oja_synthetic.minimize_objective,
    "spikes": oja_tinystories.count_spikes,
    "oja-ablations": oja_tinystories.run_ablations,
    "cifar10": jacobi_cifar10.compare_optimizers,
    "jacobi-ablations": jacobi_cifar10.run_ablations,
    "saddle": indefinite.run_saddle,
    "hessian": indefinite.run_network,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="contains the directories tinystories and cifar10")
    parser.add_argument("experiments", nargs="+", choices=EXPERIMENTS)
    args = parser.parse_args()
    for name in args.experiments:
        EXPERIMENTS[name](args.data)


if __name__ == "__main__":
    main()
