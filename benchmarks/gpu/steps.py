"""A late `optimizer.step()` on real gradients, and a whole early step through Trainer."""

import contextlib
import gc
import io
from collections.abc import Iterator

import peft
import torch
from transformers import GPT2Config, GPT2LMHeadModel, default_data_collator

from hf_specprec import create_optimizer
from hf_specprec.kernels.backend import TORCH_BACKEND
from hf_specprec.text_table import format_table

from . import time_to_loss
from .muon import BatchedMuon
from .step_phases import measure_phases
from .training import DEVICE, create_llama, load_python_sources, run_trainer

LR, WEIGHT_DECAY, BATCH_SIZE = 1e-5, 0.1, 16


def _create_gpt2(smoke_test: bool) -> torch.nn.Module:
    config = GPT2Config(vocab_size=300, n_embd=16, n_layer=1, n_head=2) if smoke_test else GPT2Config()
    with torch.device(DEVICE):
        return GPT2LMHeadModel(config)


def _create_llama_1b(smoke_test: bool) -> torch.nn.Module:
    """The shapes of Llama 3.2 1B."""
    if smoke_test:
        return create_llama(300, 16, 1)
    return create_llama(128_256, 2_048, 16, intermediate_size=8_192, num_key_value_heads=8, tie_word_embeddings=True)


def _create_lora_model(smoke_test: bool) -> torch.nn.Module:
    config = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(_create_llama_1b(smoke_test), config)


def _create_specprec(model: torch.nn.Module, backend=None, **options) -> torch.optim.Optimizer:
    optimizer = create_optimizer(model, options, lr=LR, weight_decay=WEIGHT_DECAY)
    if backend:
        optimizer.get_backend = lambda device: backend
    return optimizer


MODELS = {"124 M": _create_gpt2, "1 B": _create_llama_1b, "LoRA on 1 B": _create_lora_model}
# Each optimizer, and how many steps are timed. 121 steps are three cycles of SpecPrec's basis updates.
OPTIMIZERS = {
    "AdamW": (lambda model: torch.optim.AdamW(model.parameters(), LR, weight_decay=WEIGHT_DECAY, fused=True), 40),
    "Muon": (lambda model: BatchedMuon(model, LR, LR * WEIGHT_DECAY, {}), 10),
    "SpecPrec": (_create_specprec, 121),
    "CUDA graphs": (lambda model: _create_specprec(model, cuda_graphs=True), 121),
    "no Triton": (lambda model: _create_specprec(model, TORCH_BACKEND), 40),
}
_TRAINER_ARGUMENTS = {
    "AdamW": {"optim": "adamw_torch_fused"},
    "SpecPrec": {"optim": "specprec"},
    "CUDA graphs": {"optim": "specprec", "optim_args": "cuda_graphs=true"},
}
_TRAINER_REPEATS = 2


def measure_steps(smoke_test: bool) -> Iterator[dict]:
    rows = load_python_sources(*time_to_loss.get_size(smoke_test).text)
    batch = {name: tensor.to(DEVICE) for name, tensor in default_data_collator(rows[:4]).items()}
    for name, create_model in MODELS.items():
        for dtype in (torch.float32, torch.bfloat16)[: 1 if smoke_test else 2]:
            model, record = create_model(smoke_test).to(dtype), {"model": name, "weights": str(dtype)}
            model(**batch).loss.backward()
            for label, (create, step_count) in OPTIMIZERS.items():
                if not smoke_test or label in ("AdamW", "Muon", "SpecPrec"):
                    with contextlib.redirect_stdout(io.StringIO()):
                        record[label] = _measure_optimizer(create(model), 2 if smoke_test else step_count)
            yield record | _measure_trainer(model, rows, smoke_test)


def _measure_optimizer(optimizer: torch.optim.Optimizer, step_count: int) -> dict:
    gc.collect()
    if DEVICE != "cuda":
        return measure_phases(optimizer, step_count)
    torch.cuda.empty_cache()
    result = measure_phases(optimizer, step_count)
    pools = (segment for segment in torch.cuda.memory_snapshot() if any(segment["segment_pool_id"]))
    return result | {"graph MB": round(sum(segment["total_size"] for segment in pools) / 1e6)}


def _measure_trainer(model: torch.nn.Module, rows: list[dict], smoke_test: bool) -> dict:
    """Steps 3 to 22, from alternating runs. Steps 1 and 2 build the plan and capture the graphs."""
    step_count, results = 4 if smoke_test else 22, {label: [] for label in _TRAINER_ARGUMENTS}
    settings = {"learning_rate": LR, "max_steps": step_count, "per_device_train_batch_size": BATCH_SIZE}
    for _ in range(1 if smoke_test else _TRAINER_REPEATS):
        for label, runs in results.items():
            runs.append(run_trainer(model, rows, [], first_timed_step=3, **settings, **_TRAINER_ARGUMENTS[label]))
            gc.collect()
    return {
        f"Trainer, {label}": {
            "ms": [round(1e3 * run["seconds"] / (step_count - 2), 1) for run in runs],
            "first two steps ms": [round(1e3 * run["untimed seconds"]) for run in runs],
        }
        for label, runs in results.items()
    }


def format_record(record: dict) -> str:
    columns = "wall ms", "host ms", "device ms", "kernels", "launches"
    rows = [(f"{record['model']}, {record['weights']}", "mean ms", "phase", *columns)]
    for label in filter(record.__contains__, OPTIMIZERS):
        for index, (phase, result) in enumerate(record[label]["phases"].items()):
            heading = ("", "") if index else (label, str(record[label]["ms"]))
            rows.append((*heading, phase, *(str(result[column]) for column in columns)))
    return "\n".join([format_table(rows), *(f"{key}: {value}" for key, value in record.items() if "Trainer" in key)])
