"""Make a launched program train with the optimizer that `--baseline` names."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import Trainer, TrainingArguments
from transformers.trainer_pt_utils import LayerWiseDummyOptimizer
from transformers.training_args import OptimizerNames

from ..optim.optimizer import SpecPrec
from ..trainer import deepspeed
from ..trainer.arguments import OPTIMIZER_NAME
from ..trainer.compat import unwrap_optimizer, wrap_method
from .muon import MuonWithAdamW

ADAMW, MUON = "adamw", "muon"


def check_name(name: str) -> None:
    names = [ADAMW, MUON, *(member.value for member in OptimizerNames if member != OPTIMIZER_NAME)]
    if name not in names:
        raise ValueError(f"--baseline must be one of {', '.join(names)}; got {name!r}.")


def select_optimizer(name: str, args: TrainingArguments) -> None:
    """`adamw` keeps the program's own variant of AdamW."""
    if args.optim != name and not (name == ADAMW and ADAMW in args.optim):
        args.optim = OptimizerNames.ADAMW_TORCH_FUSED if name in (ADAMW, MUON) else OptimizerNames(name)
        args.optim_args = None


def install(name: str, trainer: Trainer) -> None:
    """`args.optim` has no effect on an optimizer that the program or its DeepSpeed config builds, so replace that."""
    if name == ADAMW:
        return
    if name == MUON and (trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled):
        raise ValueError("--baseline muon needs whole matrices on each rank, so it cannot run under FSDP or DeepSpeed.")
    if trainer.is_deepspeed_enabled:
        deepspeed.pop_optimizer_config(trainer)
    wrap_method(trainer, "create_optimizer", partial(_wrap_create_optimizer, name, trainer))


def check_optimizer(optimizer: Any) -> None:
    if isinstance(unwrap_optimizer(optimizer), SpecPrec):
        raise ValueError("This program selects SpecPrec in its own code, so it cannot be run with another optimizer.")


def _wrap_create_optimizer(name: str, trainer: Trainer, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    optimizer = unwrap_optimizer(original(*args, **kwargs) or trainer.optimizer)
    check_optimizer(optimizer)
    if isinstance(optimizer, LayerWiseDummyOptimizer | MuonWithAdamW):
        return trainer.optimizer
    optimizer_class, settings = trainer.get_optimizer_cls_and_kwargs(trainer.args, trainer.model)  # type: ignore[arg-type]
    if name != MUON and isinstance(optimizer, optimizer_class):
        return trainer.optimizer
    groups = [
        {key: group[key] for key in ("params", "lr", "weight_decay") if key in group}
        for group in optimizer.param_groups
    ]
    if name == MUON:
        assert trainer.model is not None
        defaults = optimizer.defaults if isinstance(optimizer, torch.optim.Adam) else settings
        adamw_settings = {key: defaults[key] for key in ("lr", "betas", "eps")}
        trainer.optimizer = MuonWithAdamW(groups, trainer.model, weight_decay=0.0, **adamw_settings)
    elif settings.keys() & {"model", "params"}:
        raise ValueError(f"--baseline {name} defines its own parameter groups, but this program builds its optimizer.")
    else:
        # sentence-transformers returns its parameter groups under this key.
        settings.pop("optimizer_dict", None)
        trainer.optimizer = optimizer_class(groups, **settings)
    return trainer.optimizer
