"""`preset=lean` against 8-bit AdamW at the default learning rate: `python -m benchmarks.lean --data DIR sft gpt2`."""

import argparse
from pathlib import Path

from .cache import hash_code
from .comparison import compare_with_baseline
from .runner import create_run
from .saved import RESULTS, append_record
from .workloads import WORKLOADS


def compare_with_8bit_adamw(data_directory: Path, workload: str) -> dict:
    lr = WORKLOADS[workload].lr
    baseline = create_run(workload, "adamw-8bit", lr=lr)
    result = compare_with_baseline(data_directory, baseline, lr, 1 / 2, searches=True, optim_args="preset=lean")
    code_hash = hash_code(create_run(workload, "specprec"))
    return {"workload": workload, "code": code_hash, "baselines": {"adamw-8bit": result}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="contains the directories tinystories and cifar10")
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    args = parser.parse_args()
    for workload in args.workloads:
        append_record(RESULTS / "lean.jsonl", record := compare_with_8bit_adamw(args.data, workload))
        print(record, flush=True)


if __name__ == "__main__":
    main()
