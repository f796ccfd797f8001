"""The cost of `optimizer.step()` on real gradients: `python -m benchmarks.step_time --data DIR gpt2-layer`.

Every optimizer gets the same recorded gradients of the hidden matrices alone. Basis updates are included. It
reports milliseconds, and two sizes in bytes per weight: the state, and the peak of the state plus the working memory.
"""

import argparse
import contextlib
import io
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from datasets import Dataset
from torch import Tensor
from transformers import AutoModelForCausalLM, Trainer, default_data_collator

from hf_specprec import create_optimizer, describe_targets

from . import baselines
from .saved import RESULTS, append_record
from .timing import measure_late_step_seconds, measure_working_memory
from .workloads import WORKLOADS
from .workloads.common import Splits

STEPS = RESULTS / "steps.jsonl"
RECORDED_BATCH_COUNT = 10


class ModelSetup(NamedTuple):
    create_model: Callable[[Path], torch.nn.Module]
    load_data: Callable[[Path], Splits]
    batch_size: int


def _create_llama_setup(width: int) -> ModelSetup:
    workload = WORKLOADS["tinystories"]
    return ModelSetup(partial(workload.create_model, width=width, layers=1), workload.load_data, 4)


def _load_gpt2_layer(data_directory: Path) -> torch.nn.Module:
    return AutoModelForCausalLM.from_pretrained("openai-community/gpt2", n_layer=1)


SHAPES = {
    **{
        name: ModelSetup(workload.create_model, workload.load_data, workload.batch_size)
        for name, workload in WORKLOADS.items()
        if workload.trainer_class is Trainer
    },
    **{f"width-{width}": _create_llama_setup(width) for width in (64, 320, 1024, 2048)},
    "gpt2-layer": ModelSetup(_load_gpt2_layer, WORKLOADS["lora"].load_data, 8),
}


def record_gradients(
    model: torch.nn.Module, dataset: Dataset, batch_size: int, params: list[Tensor]
) -> list[list[Tensor]]:
    recorded = []
    for start in range(0, RECORDED_BATCH_COUNT * batch_size, batch_size):
        inputs = default_data_collator([dataset[index] for index in range(start, start + batch_size)])
        loss = model(**{name: tensor.to(params[0].device) for name, tensor in inputs.items()})["loss"]
        recorded.append([gradient.bfloat16() for gradient in torch.autograd.grad(loss, params, materialize_grads=True)])
    return recorded


def measure_step(name: str, model: torch.nn.Module, params: list[Tensor], gradients: list[list[Tensor]]) -> dict:
    """`name` is a baseline or a SpecPrec preset, and `params` are the hidden parameters."""
    if name in baselines.NAMES:
        optimizer = baselines.create_baseline(name, model, decay=1e-7, lr=1e-6)
    else:
        optimizer = create_optimizer(model, {"preset": name}, lr=1e-6, weight_decay=0.1, param_groups=params)

    def set_gradients(step: int) -> None:
        for param, gradient in zip(params, gradients[step % RECORDED_BATCH_COUNT], strict=True):
            param.grad = gradient.float()

    seconds = measure_late_step_seconds(optimizer, set_gradients, 21 if name == "soap" else 5)
    state_bytes, numel = _count_state_bytes(optimizer, params), sum(param.numel() for param in params)
    return {
        "ms": round(1e3 * seconds, 2),
        "state": round(state_bytes / numel, 2),
        "peak": round((state_bytes + measure_working_memory(optimizer, 11 if name == "soap" else 1)) / numel, 2),
    }


def _count_state_bytes(optimizer: torch.optim.Optimizer, params: list[Tensor]) -> int:
    if isinstance(optimizer, baselines.MatrixBaseline):
        return sum(tensor.nbytes for tensor in _find_tensors(optimizer.optimizers[0].state))
    # bitsandbytes shares its code tables between the parameters.
    return sum(tensor.nbytes for tensor in set(_find_tensors([optimizer.state[param] for param in params])))


def _find_tensors(value: object) -> list[Tensor]:
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return [tensor for item in items for tensor in _find_tensors(item)]
    return [value] if isinstance(value, Tensor) else []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--optimizers", default="adamw,adamw-8bit,muon,soap,full,lean", help="baselines and presets")
    parser.add_argument("shapes", nargs="+", choices=SHAPES)
    args = parser.parse_args()
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    for shape in args.shapes:
        create_model, load_data, batch_size = SHAPES[shape]
        model = create_model(args.data).to(device)
        params = [model.get_parameter(target.name) for target in describe_targets(model) if target.is_hidden]
        gradients = record_gradients(model, load_data(args.data).train, batch_size, params)
        with contextlib.redirect_stdout(io.StringIO()):
            results = {name: measure_step(name, model, params, gradients) for name in args.optimizers.split(",")}
        append_record(STEPS, record := {"shape": shape, "device": device.type, "optimizers": results})
        print(record, flush=True)


if __name__ == "__main__":
    main()
