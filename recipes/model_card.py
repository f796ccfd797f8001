"""Writes a recipe's model card."""

import json
import shlex
import sys
from pathlib import Path

import torch
from huggingface_hub import EvalResult, ModelCard, ModelCardData

from hf_specprec.trainer.compat import unwrap_optimizer


def write_model_card(
    trainer, *, title: str, task: str, hub_dataset: str, dataset_name: str, credit: str, metrics: dict
) -> None:
    """Write a Hub-format README.md to `output_dir`, with the settings that reproduce the run."""
    args = trainer.args
    results = [EvalResult(task, hub_dataset, title, name, round(value, 4)) for name, value in metrics.items()]
    card_data = ModelCardData(
        model_name=f"{title} {trainer.model.config.model_type}",
        library_name="transformers",
        pipeline_tag=task,
        datasets=[hub_dataset],
        eval_results=results,
    )
    setting_names = ("optim", "learning_rate", "lr_scheduler_type", "warmup_steps", "weight_decay", "max_grad_norm")
    setting_names += ("adam_beta1", "adam_beta2", "adam_epsilon", "per_device_train_batch_size", "seed")
    settings = {name: args.to_dict()[name] for name in setting_names} | {"steps": trainer.state.global_step}
    if args.optim == "specprec":
        settings["specprec"] = unwrap_optimizer(trainer.optimizer).config.to_dict()
    on_gpu = args.device.type == "cuda"
    hardware = torch.cuda.get_device_name() if on_gpu else torch.cpu.get_capabilities()["cpu_name"]
    if dataset_name != hub_dataset:
        credit += " This run read a local copy, so its figures compare optimizers with each other, not with papers."
    sections = [
        f"---\n{card_data.to_yaml()}\n---",
        f"# {card_data.model_name}\n\n{trainer.model.num_parameters():,} parameters, trained from scratch.",
        "## Results\n\n" + "\n".join(f"- {name}: {value:.4f}" for name, value in metrics.items()),
        f"## Data\n\n{credit}",
        f"## Optimizer\n\n{_format_code_block(json.dumps(settings, indent=2))}",
        f"## Hardware\n\n{args.world_size} x {hardware}, {torch.get_num_threads()} CPU thread(s) each.",
        f"## Command\n\n{_format_code_block(shlex.join(['python', *sys.argv]))}",
    ]
    ModelCard("\n\n".join(sections) + "\n").save(Path(args.output_dir) / "README.md")


def _format_code_block(text: str) -> str:
    """Indent rather than fence, so that nothing in `text` can terminate the block."""
    return "\n".join(f"    {line}" for line in text.splitlines())
