"""Tensor and expert parallelism on two processes, and each combined with FSDP2 on four."""

import torch.distributed as dist
from accelerate import ParallelismConfig
from architectures import create_model_and_batch
from helpers import create_arguments, create_llama, run_trainer
from ranks import OUTPUT_DIRECTORY, RANK, WORLD_SIZE, compare_with_unsharded, gather_parameters, run_scenarios
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM, Trainer
from transformers.distributed import DistributedConfig

# Accelerate offers a mesh only on accelerators.
ParallelismConfig._validate_accelerator = lambda *_: None
dist.init_process_group("gloo")


def shard_model(model, **sizes):
    model.save_pretrained(directory := OUTPUT_DIRECTORY / f"{model.config.model_type}{RANK}", is_main_process=True)
    dist.barrier()
    config = DistributedConfig(tp_size=2, fsdp_size=WORLD_SIZE // 2, **sizes)
    model = AutoModelForCausalLM.from_pretrained(
        directory.with_name(f"{model.config.model_type}0"), distributed_config=config
    )
    assert any(
        isinstance(weight, DTensor) and weight.to_local().numel() * WORLD_SIZE == weight.numel()
        for weight in model.parameters()
    )
    return model


def compare_layouts():
    cases = {"llama": {}, "qwen3": {}, "phi3": {}, "mixtral": {"ep_size": 2}}
    return {
        name: compare_with_unsharded(
            create_model_and_batch(name)[0], shard_model(create_model_and_batch(name)[0], **sizes)
        )
        for name, sizes in cases.items()
    }


def train():
    args = create_arguments(OUTPUT_DIRECTORY / "run", logging_steps=4, per_device_train_batch_size=16 // WORLD_SIZE)
    return gather_parameters(run_trainer(Trainer, shard_model(create_llama()), args).model)


run_scenarios(compare_layouts, train)
