"""Time to equal loss, on an idle machine: `python -m benchmarks.time_to_loss --data DIR tinystories mlp`.

It times, in one process, each baseline's run and the two of SpecPrec's that bracket it in `benchmarks.comparison`.
"""

import argparse
import json
from functools import cache
from pathlib import Path

from hf_specprec.report.time_to_loss import compute_cost_to_reach

from .cache import hash_code
from .comparison import compare_on_workload
from .runner import create_run, run_training
from .saved import RESULTS, append_record
from .workloads import WORKLOADS


def measure_time_to_loss(data_directory: Path, workload: str, baseline_names: list[str]) -> dict:
    @cache
    def time_run(run_json: str) -> dict:
        result = run_training(data_directory, json.loads(run_json))
        return {"loss": result["loss"], "seconds": result["seconds"]}

    # A warm-up run keeps the loading of data and code out of the timings.
    run_training(data_directory, create_run(workload, "specprec", lr=WORKLOADS[workload].lr, steps=1))
    record, results = compare_on_workload(data_directory, workload), {}
    for name, comparison in record["baselines"].items():
        if name in baseline_names:
            # The runs are sorted by length, and the search stopped at the two that bracket the baseline's loss.
            bracket = comparison["runs"][:2] if comparison["speed_up"] >= 1 else comparison["runs"][-2:]
            runs = [create_run(workload, "specprec", lr=comparison["lr"], steps=run["steps"]) for run in bracket]
            baseline, *timings = (time_run(json.dumps(run)) for run in (comparison["baseline"], *runs))
            bound, seconds = compute_cost_to_reach(timings, baseline["loss"], "seconds")
            speed_up = round(baseline["seconds"] / seconds, 2)
            results[name] = {"baseline": baseline, "runs": timings, "bound": bound, "speed_up": speed_up}
    return {"workload": workload, "code": hash_code(create_run(workload, "specprec")), "baselines": results}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--baselines", default="default lr,muon-rows", help="'default lr', 'best lr', tuned baselines")
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    args = parser.parse_args()
    for workload in args.workloads:
        record = measure_time_to_loss(args.data, workload, args.baselines.split(","))
        append_record(RESULTS / "time_to_loss.jsonl", record)
        print(record, flush=True)


if __name__ == "__main__":
    main()
