"""Save a checkpoint that is safe to resume, choose the one to resume from, and load its optimizer."""

import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer

from ..optim.optimizer import SpecPrec
from . import adamw_loading, compat, integrity, optimizer_loading, optimizer_replacement, wrappers

logger = logging.getLogger(__name__)

_UNCHECKED_RESUME_ATTRIBUTE = "_specprec_unchecked_resume"


def wrap_train(
    original: Callable[..., Any], trainer: Trainer, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any
) -> Any:
    vars(trainer).pop(_UNCHECKED_RESUME_ATTRIBUTE, None)
    if resume_from_checkpoint and not optimizer_replacement.involves_specprec(trainer):
        vars(trainer)[_UNCHECKED_RESUME_ATTRIBUTE] = True
    elif resume_from_checkpoint is True:
        resume_from_checkpoint = _find_last_finished_checkpoint(Path(trainer.args.output_dir or ".")) or True
    elif (
        resume_from_checkpoint
        and (checkpoint_directory := Path(resume_from_checkpoint)).is_dir()
        and not _is_finished(checkpoint_directory)
    ):
        raise ValueError(
            f"{checkpoint_directory} is unfinished, or is not a checkpoint: its trainer_state.json is missing or "
            "truncated. If the run stopped while writing it, resume from an earlier checkpoint."
        )
    if (
        resume_from_checkpoint
        and resume_from_checkpoint is not True
        and _UNCHECKED_RESUME_ATTRIBUTE not in vars(trainer)
    ):
        integrity.check_directory(Path(resume_from_checkpoint))
    return original(trainer, resume_from_checkpoint, *args, **kwargs)


def wrap_save_checkpoint(
    original: Callable[..., None], trainer: Trainer, model: Any, trial: Any, *args: Any, **kwargs: Any
) -> None:
    if optimizer_replacement.involves_specprec(trainer):
        if trainer.args.should_save:
            directory = Path(trainer._get_output_dir(trial), f"checkpoint-{trainer.state.global_step}")
            integrity.prepare_directory(trainer, directory)
        # Only these backends write state from every rank. Under DDP one rank may save alone, as on SIGTERM.
        if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
            trainer.accelerator.wait_for_everyone()
    original(trainer, model, trial, *args, **kwargs)


def wrap_load_optimizer_and_scheduler(original: Callable[..., None], trainer: Trainer, checkpoint: str | None) -> None:
    if checkpoint is None:
        return original(trainer, checkpoint)
    checkpoint_directory, optimizer = Path(checkpoint), compat.unwrap_optimizer(trainer.optimizer)
    if trainer.is_deepspeed_enabled:
        # The engine has already loaded the optimizer, from the subdirectory that `latest` names.
        if isinstance(optimizer, SpecPrec) and (checkpoint_directory / "latest").exists():
            tag = (checkpoint_directory / "latest").read_text().strip()
            integrity.check_step_counts(checkpoint_directory, optimizer, checkpoint_directory / tag)
        return original(trainer, checkpoint)
    if (
        vars(trainer).pop(_UNCHECKED_RESUME_ATTRIBUTE, False)
        and isinstance(optimizer, SpecPrec)
        and not trainer.is_fsdp_enabled
    ):
        # A subclass created SpecPrec itself after `train` began, so run the skipped checks and reload the weights.
        integrity.check_directory(checkpoint_directory)
        trainer._load_from_checkpoint(checkpoint)
    optimizer_path = optimizer_loading.find_optimizer_path(checkpoint_directory)
    scheduler_path = checkpoint_directory / "scheduler.pt"
    involves_specprec = isinstance(optimizer, SpecPrec) or optimizer_loading.has_specprec_state(checkpoint_directory)
    if not involves_specprec or not optimizer_path or not scheduler_path.exists():
        return original(trainer, checkpoint)
    with adamw_loading.convert_specprec_states(trainer.optimizer, trainer.model):
        if optimizer is not wrappers.remove_accelerate_wrapper(trainer.optimizer):
            # The file has the user's wrapper's own form.
            return original(trainer, checkpoint)
        optimizer_loading.load_path(optimizer, optimizer_path)
    if isinstance(optimizer, SpecPrec):
        integrity.check_step_counts(checkpoint_directory, optimizer, optimizer_path)
    assert trainer.lr_scheduler is not None
    return trainer.lr_scheduler.load_state_dict(torch.load(scheduler_path, weights_only=True))


def _find_last_finished_checkpoint(output_dir: Path) -> str | None:
    """Trainer would select the newest directory even if the run was killed while writing it."""
    directories = [path for path in output_dir.glob("checkpoint-*") if path.name.removeprefix("checkpoint-").isdigit()]
    for directory in sorted(directories, key=lambda path: int(path.name.removeprefix("checkpoint-")), reverse=True):
        if _is_finished(directory):
            return str(directory)
        logger.warning("Skipping %s: its trainer_state.json is missing or truncated.", directory)
    if directories:
        raise ValueError(
            f"There is nothing to resume from: {', '.join(map(str, directories))} is unfinished, since the run stopped "
            "while writing it. Start without resume_from_checkpoint."
        )
    return None


def _is_finished(checkpoint_directory: Path) -> bool:
    """Trainer writes trainer_state.json last."""
    try:
        json.loads((checkpoint_directory / "trainer_state.json").read_bytes())
    except (FileNotFoundError, json.JSONDecodeError):
        return False
    return True
