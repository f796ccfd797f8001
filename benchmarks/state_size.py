"""The size of the optimizer's state for whole models, from their configs alone: `python -m benchmarks.state_size`."""

from functools import partial
from typing import Any

import peft
import torch
import transformers

from hf_specprec import create_optimizer

from .baselines import create_library_optimizer
from .model_configs import LLAMA_8B, LLAMA_WIDTH_1024
from .saved import RESULTS, append_record

STATE_SIZES = RESULTS / "state_sizes.jsonl"


def _create_lora_llama(config: transformers.LlamaConfig, rank: int) -> torch.nn.Module:
    lora_config = peft.LoraConfig(r=rank, target_modules="all-linear")
    return peft.get_peft_model(transformers.LlamaForCausalLM(config), lora_config)


# A config class's defaults are those of the model named beside it.
MODELS = {
    "t5-small": lambda: transformers.T5ForConditionalGeneration(transformers.T5Config()),
    "BERT-base": lambda: transformers.BertForMaskedLM(transformers.BertConfig()),
    "GPT-2-small": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config()),
    "ViT-base": lambda: transformers.ViTForImageClassification(transformers.ViTConfig()),
    "ResNet-50": lambda: transformers.ResNetForImageClassification(transformers.ResNetConfig()),
    "Llama-8B": lambda: transformers.LlamaForCausalLM(LLAMA_8B),
    "LoRA on Llama-8B": partial(_create_lora_llama, LLAMA_8B, rank=16),
    **{
        f"LoRA, rank {rank}, on a Llama of width 1,024": partial(_create_lora_llama, LLAMA_WIDTH_1024, rank=rank)
        for rank in (32, 64, 256)
    },
}


def create_meta_model(model_name: str) -> torch.nn.Module:
    with torch.device("meta"):
        return MODELS[model_name]()


def compute_bytes_per_weight(model: torch.nn.Module, **options: Any) -> float:
    """The bytes of SpecPrec's state per trainable weight."""
    numel = sum(param.numel() for param in model.parameters() if param.requires_grad)
    return create_optimizer(model, options, lr=1e-3).state_bytes() / numel


def compute_8bit_adamw_bytes_per_weight(model: torch.nn.Module) -> dict[str, float]:
    """As bitsandbytes allocates it, and as Trainer configures it, which is with fp32 moments for `nn.Embedding`."""
    params = [param for param in model.parameters() if param.requires_grad]
    optimizer: Any = create_library_optimizer("adamw-8bit", params)
    sizes = {}
    for index, param in enumerate(params):
        optimizer.init_state(optimizer.param_groups[0], param, 0, index)
        state = optimizer.state[param]
        sizes[param] = sum(tensor.nbytes for key, tensor in state.items() if key.startswith(("state", "absmax")))
    embeddings = {module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    trainer_size = sum(8 * param.numel() if param in embeddings else size for param, size in sizes.items())
    numel = sum(param.numel() for param in params)
    return {"adamw-8bit": sum(sizes.values()) / numel, "adamw-8bit, Trainer": trainer_size / numel}


def measure_model(model_name: str) -> dict[str, float]:
    """Bytes per trainable weight, by optimizer. With bf16 weights, SpecPrec's include the compensation."""
    sizes = compute_8bit_adamw_bytes_per_weight(model := create_meta_model(model_name))
    for suffix, dtype in (("", torch.float32), (", bf16", torch.bfloat16)):
        model.to(dtype)
        sizes |= {preset + suffix: compute_bytes_per_weight(model, preset=preset) for preset in ("full", "lean")}
    return {name: round(size, 2) for name, size in sizes.items()}


if __name__ == "__main__":
    for name in MODELS:
        append_record(STATE_SIZES, record := {"model": name} | measure_model(name))
        print(record)
