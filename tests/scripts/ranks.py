"""Shared by the multi-process scripts. Each script saves every rank's results, which test_distributed.py checks."""

import os
import sys
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
from helpers import LR, create_sequences, flatten_parameters, flatten_state, gather_tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from hf_specprec import create_optimizer
from hf_specprec.distributed.dtensor import to_local

OUTPUT_DIRECTORY, RANK, WORLD_SIZE = Path(sys.argv[1]), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
TRAINER_SETTINGS = {
    "logging_steps": 4,
    "save_strategy": "steps",
    "save_steps": 7,
    "per_device_train_batch_size": 8 // WORLD_SIZE,
}


def gather_parameters(model):
    return torch.cat([gather_tensor(parameter.detach()).flatten() for parameter in model.parameters()])


def get_batch(step):
    """The same on every rank, so that the averaged gradient equals one process's exactly."""
    return torch.stack([row["input_ids"] for row in create_sequences()[8 * step : 8 * step + 8]])


def compute_error(weights, initial_weights, expected):
    return ((weights - expected).norm() / (expected - initial_weights).norm()).item()


def capture_error(action):
    """The message of the ValueError that `action` raises, or None."""
    try:
        action()
    except ValueError as error:
        return str(error)
    return None


def compare_with_unsharded(unsharded, sharded, preset="full", step_count=6, nonfinite_step=None):
    """The update's relative error when both models get the same gradients, and this rank's fraction of the state."""
    optimizers = [
        create_optimizer(model, {"preset": preset}, lr=LR, weight_decay=0.1) for model in (unsharded, sharded)
    ]
    initial_weights = flatten_parameters(unsharded)
    torch.manual_seed(0)
    for step in range(step_count):
        for index, (full, shard) in enumerate(zip(unsharded.parameters(), sharded.parameters(), strict=True)):
            shard.grad = None
            # Owners receive gradients in bf16, and the first bases amplify any rounding error.
            full.grad = None if (index + step) % 7 == 0 else torch.randn_like(full).bfloat16().to(full.dtype)
            if full.grad is not None:
                if step == nonfinite_step:
                    full.grad.view(-1)[0] = torch.nan
                # Replicated, as tensor parallelism can leave it.
                shard.grad = (
                    distribute_tensor(full.grad, shard.device_mesh) if isinstance(shard, DTensor) else full.grad
                )
        for optimizer in optimizers:
            optimizer.step()
        if step == 3:
            optimizers[1].load_state_dict(optimizers[1].state_dict())
    total_bytes, local_bytes = (
        sum(to_local(tensor).nbytes for tensor in flatten_state(optimizer.state).values()) for optimizer in optimizers
    )
    error = compute_error(gather_parameters(sharded), initial_weights, flatten_parameters(unsharded))
    return error, local_bytes / total_bytes


def run_scenarios(*scenarios):
    """Save each scenario's result, or its traceback, under its name. Further command-line arguments select them."""
    results = {}
    for scenario in scenarios:
        if (name := scenario.__name__) in (sys.argv[2:] or [name]):
            start_time = time.monotonic()
            try:
                results[name] = scenario()
            except Exception:
                print(failure := traceback.format_exc(), file=sys.stderr, flush=True)
                results[name] = failure
            print(f"Rank {RANK} ran {name} in {time.monotonic() - start_time:.1f} s.", file=sys.stderr, flush=True)
    assert dist.get_world_size() == WORLD_SIZE
    torch.save(results, OUTPUT_DIRECTORY / f"rank{RANK}.pt")
    dist.barrier()
    dist.destroy_process_group()
