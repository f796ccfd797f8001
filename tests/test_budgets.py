"""What a step may cost, counted without a GPU, and the command that measures it on one."""

import json
import re

import pytest
from helpers import ROOT, run_python
from transformers import MixtralConfig

from benchmarks import saved

launches = pytest.importorskip("benchmarks.launches", reason="Triton has builds for Linux only")


def test_launches_and_python_calls_are_within_budget():
    counts = launches.measure_counts()
    assert 0 < counts["calls per parameter"] <= 20 and 0 < counts["update per shape"] <= 10
    assert counts["update per step"] <= 24
    assert counts["basis per shape"] == 0 < counts["basis per block size"]


def test_memory_traffic_is_within_budget():
    code = "from benchmarks.traffic import *; paths = 'Triton', 'PyTorch, fp32 products'\n"
    code += "print([count_bytes_per_weight(path, SHAPES[3:6]) for path in paths])"
    triton_bytes, torch_bytes = json.loads(run_python("-c", code).stdout.splitlines()[-1])
    assert 30 < triton_bytes <= 45 and torch_bytes <= 138


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles_with_vector_loads_within_shared_memory(capability, tmp_path):
    environment = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path), "PYTHONPATH": str(ROOT)}
    output = run_python("tests/scripts/compile_kernels.py", capability, **environment).stdout
    kernels = json.loads(output.splitlines()[-1])
    sources = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "hf_specprec/kernels").glob("*.py"))
    assert kernels.keys() == set(re.findall(r"def (\w+_kernel)\(", sources))
    # What a block may have on the smallest GPUs with bf16.
    assert all(kernel["shared"] <= 99 * 1024 for kernel in kernels.values())
    # These read a strided sample, one value per 2,048 weights, and one value per role.
    scalar_kernels = {name for name, kernel in kernels.items() if not kernel["vectorized"]}
    assert scalar_kernels <= {"update_trace_kernel", "segment_sum_kernel", "update_multipliers_kernel"}


def test_sharded_experts_are_sent_once_in_a_few_collectives():
    from benchmarks import scaling

    config = MixtralConfig(hidden_size=512, intermediate_size=1_024, num_hidden_layers=8, vocab_size=1_000)
    result = scaling.measure_scaling(config, 8)
    assert result["imbalance"] < 1.15 and 3 < result["sent_bytes_per_weight"] <= 4 and result["collectives"] == 4
    assert result["step_peak_bytes"] < 2 * result["state_bytes"]


def test_the_gpu_benchmark_runs_as_a_smoke_test(tmp_path):
    run_python("-m", "benchmarks.gpu", "--smoke_test", "--output", tmp_path, HF_HUB_OFFLINE="1")
    records = saved.read_records(tmp_path / "gpu.jsonl")
    assert [record["stage"] for record in records] == ["tests"] + 3 * ["steps"] + 2 * ["time_to_loss"]
    assert all(record["SpecPrec"]["ms"] > 0 for record in records[1:4]) and records[-1]["fewer steps"] > 0
