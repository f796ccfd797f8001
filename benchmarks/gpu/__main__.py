"""The CUDA tests, the cost of a step, and the time to a loss: `python -m benchmarks.gpu --output DIR`.

It needs only torch, transformers, accelerate, tokenizers, peft, pytest and pytest-xdist. `--smoke_test` runs on a CPU.
"""

import argparse
import subprocess
import sys
import time
import traceback
from collections.abc import Iterator
from pathlib import Path

import torch

from ..saved import RESULTS, ROOT, append_record
from . import steps, time_to_loss


def run_tests(smoke_test: bool) -> Iterator[dict]:
    # Most of the time goes into compiling kernels, which several processes can share.
    options = ["-k", "test_cuda or Triton and angles"] if smoke_test else ["-k", "test_cuda or Triton", "-n", "8"]
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        *(f"tests/test_{name}.py" for name in ("cuda", "step", "step_control")),
    ]
    subprocess.run([*command, *options], cwd=ROOT, check=True)
    yield {"passed": True}


STAGES = {"tests": run_tests, "steps": steps.measure_steps, "time_to_loss": time_to_loss.measure_time_to_loss}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=RESULTS, help="the directory for gpu.jsonl")
    parser.add_argument("--smoke_test", action="store_true")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    args = parser.parse_args()
    if not args.smoke_test and not torch.cuda.is_available():
        parser.error("no CUDA GPU is available; --smoke_test runs on the CPU")
    device_name = torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
    common = {"smoke test": args.smoke_test, "device": device_name, "torch": torch.__version__}
    start, failed_stages = time.perf_counter(), []
    for stage in args.stages:
        # GPU time is scarce, so one stage's failure does not stop the others.
        try:
            for record in STAGES[stage](args.smoke_test):
                append_record(args.output / "gpu.jsonl", {"stage": stage} | common | record)
                text = "\n" + steps.format_record(record) if stage == "steps" else record
                print(f"[{time.perf_counter() - start:.0f} s] {stage}: {text}", flush=True)
        except Exception:
            traceback.print_exc()
            failed_stages.append(stage)
    if failed_stages:
        sys.exit(f"Failed: {', '.join(failed_stages)}.")


if __name__ == "__main__":
    main()
