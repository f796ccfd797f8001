"""The patches applied to transformers, accelerate and torch on import. Without SpecPrec, each calls the original."""

from importlib import import_module

import accelerate.accelerator
import torch
import torch.distributed as dist
from transformers import Trainer, TrainingArguments

from . import adamw_loading, arguments, model_loading, optimizer_loading, optimizer_replacement, resume
from .compat import add_optimizer_name, disable_dtensor_check, wrap_method


def install() -> None:
    add_optimizer_name(arguments.OPTIMIZER_NAME)
    if not dist.is_available():
        disable_dtensor_check()
    wrap_method(TrainingArguments, "__post_init__", arguments.wrap_post_init)
    wrap_method(Trainer, "get_optimizer_cls_and_kwargs", optimizer_replacement.wrap_get_optimizer_cls_and_kwargs)
    wrap_method(Trainer, "create_optimizer", optimizer_replacement.wrap_create_optimizer)
    wrap_method(Trainer, "_prepare_for_training", optimizer_replacement.wrap_prepare_for_training)
    wrap_method(Trainer, "train", resume.wrap_train)
    wrap_method(Trainer, "_save_checkpoint", resume.wrap_save_checkpoint)
    wrap_method(Trainer, "_load_optimizer_and_scheduler", resume.wrap_load_optimizer_and_scheduler)
    wrap_method(Trainer, "_load_from_checkpoint", model_loading.wrap_load_from_checkpoint)
    wrap_method(Trainer, "_load_best_model", model_loading.wrap_load_best_model)
    wrap_method(accelerate.accelerator, "load_fsdp_optimizer", optimizer_loading.wrap_load_fsdp_optimizer)
    wrap_method(torch.optim.Adam, "load_state_dict", adamw_loading.wrap_load_state_dict)
    trainer_module = import_module("transformers.trainer")
    wrap_method(trainer_module, "deepspeed_load_checkpoint", adamw_loading.wrap_deepspeed_load_checkpoint)
