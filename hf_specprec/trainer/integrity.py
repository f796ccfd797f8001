"""Keep a checkpoint directory from mixing two saves, and detect files that are truncated or from another step.

Trainer writes into an existing directory in place, with trainer_state.json last.
"""

import json
import shutil
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import Trainer

from ..optim.optimizer import SpecPrec
from . import compat

STEP_COUNTS_NAME = "specprec_step_counts.json"

# A save with other settings would not overwrite all of these, and a resume would read the stale ones.
_STATE_PATTERNS = (
    "optimizer.pt",
    "optimizer.bin",
    "optimizer_0",
    "scheduler.pt",
    "scaler.pt",
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model_fsdp.bin",
    "pytorch_model_fsdp_0",
    "latest",
    "global_step[0-9]*",
)
_ZIP_SIGNATURE = b"PK\x03\x04"


def prepare_directory(trainer: Trainer, directory: Path) -> None:
    """Before a save: mark `directory` as unfinished, remove its stale state, and record the step counts."""
    # trainer_state.json goes first, so that a kill at any later point leaves an unfinished checkpoint.
    for path in _find_paths(directory, ("trainer_state.json", STEP_COUNTS_NAME, *_STATE_PATTERNS)):
        if path.is_dir():
            # With `save_on_each_node` on a shared file system, several processes remove the same paths.
            shutil.rmtree(path, onexc=_ignore_missing_path)
        else:
            path.unlink(missing_ok=True)
    optimizer = compat.unwrap_optimizer(trainer.optimizer)
    if isinstance(optimizer, SpecPrec) and trainer.lr_scheduler is not None and not trainer.args.save_only_model:
        # These counts can differ: a GradScaler skips steps, and an optimizer can outlive one call of `train`.
        step_counts = {
            "trainer": trainer.state.global_step,
            "optimizer": optimizer.step_count,
            "scheduler": _get_scheduler_step(trainer.lr_scheduler.state_dict()),
        }
        directory.mkdir(parents=True, exist_ok=True)
        (directory / STEP_COUNTS_NAME).write_text(json.dumps(step_counts))


def check_step_counts(directory: Path, optimizer: SpecPrec, optimizer_path: Path) -> None:
    """After `optimizer` has loaded `optimizer_path`: raise if a file differs from the counts recorded at the save."""
    if not (directory / STEP_COUNTS_NAME).exists():
        return
    expected_counts = json.loads((directory / STEP_COUNTS_NAME).read_bytes())
    state_path, scheduler_path = directory / "trainer_state.json", directory / "scheduler.pt"
    actual_counts = [
        ("trainer", state_path, json.loads(state_path.read_bytes())["global_step"]),
        ("optimizer", optimizer_path, optimizer.step_count),
    ]
    # DeepSpeed stores its own schedulers in its own files.
    if scheduler_path.exists():
        scheduler_state = torch.load(scheduler_path, map_location="cpu", weights_only=True)
        actual_counts.append(("scheduler", scheduler_path, _get_scheduler_step(scheduler_state)))
    for component, path, actual_count in actual_counts:
        if actual_count != expected_counts[component]:
            raise ValueError(
                f"{path} is from step {actual_count}, but this checkpoint was saved with the {component} at step "
                f"{expected_counts[component]}, so resuming would mix two saves. Resume from another checkpoint or, "
                f"if you replaced the file deliberately, delete {directory / STEP_COUNTS_NAME}."
            )


def check_directory(directory: Path) -> None:
    """Raise if a file that a resume reads is empty or truncated."""
    for path in _find_paths(directory, (*_STATE_PATTERNS, STEP_COUNTS_NAME, "*.safetensors", "rng_state*.pth")):
        check_path(path)


def check_path(path: Path) -> None:
    """Raise if a file, or a file of a sharded checkpoint's directory, is empty or truncated."""
    if path.is_dir():
        for file in path.glob("*.pt"):
            check_path(file)
        if (path / ".metadata").exists() and torch.distributed.is_available():
            _check_shards(path)
    elif not _is_complete(path):
        raise _create_truncation_error(path)


def _is_complete(file: Path) -> bool:
    with file.open("rb") as stream:
        signature = stream.read(len(_ZIP_SIGNATURE))
    try:
        if file.suffix == ".safetensors":
            safe_open(file, framework="pt")
        elif file.suffix == ".json":
            json.loads(file.read_bytes())
        elif _ZIP_SIGNATURE.startswith(signature):
            # torch.save writes a zip archive, whose index is at the end. An empty file also gets here.
            zipfile.ZipFile(file).close()
    except (SafetensorError, json.JSONDecodeError, zipfile.BadZipFile):
        return False
    return True


def _check_shards(directory: Path) -> None:
    from torch.distributed.checkpoint import FileSystemReader

    try:
        metadata = FileSystemReader(directory).read_metadata()
    except (EOFError, UnpicklingError) as error:
        raise _create_truncation_error(directory / ".metadata") from error
    # A node without a shared file system has only its own shards.
    file_sizes = {file.name: file.stat().st_size for file in directory.glob("*.distcp")}
    for item in metadata.storage_data.values():
        if item.relative_path in file_sizes and file_sizes[item.relative_path] < item.offset + item.length:
            raise _create_truncation_error(directory / item.relative_path)


def _create_truncation_error(file: Path) -> ValueError:
    return ValueError(f"{file} is empty or truncated ({file.stat().st_size} bytes). Resume from another checkpoint.")


def _get_scheduler_step(scheduler_state: Any) -> int | None:
    step = scheduler_state.get("last_epoch") if isinstance(scheduler_state, dict) else None
    return step if isinstance(step, int) else None


def _find_paths(directory: Path, patterns: Iterable[str]) -> list[Path]:
    return [path for pattern in patterns for path in sorted(directory.glob(pattern))]


def _ignore_missing_path(function: Callable[..., Any], path: str, error: BaseException) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error
