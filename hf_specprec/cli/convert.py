"""`hf_specprec convert`: copy a checkpoint with AdamW's state in place of SpecPrec's."""

import argparse
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from ..checkpoint import reader
from ..checkpoint.adamw_export import AdamWExport
from ..checkpoint.metadata import get_header
from ..trainer import integrity


def add_command(commands: Any) -> None:
    command = commands.add_parser("convert", help="copy a checkpoint so that AdamW resumes it without this package")
    command.add_argument("checkpoint", type=Path, help="a checkpoint directory of Trainer or accelerate")
    command.add_argument("output", type=Path, help="the directory to create")


def run_command(options: argparse.Namespace) -> None:
    convert_checkpoint(options.checkpoint, options.output)
    print(options.output)


def convert_checkpoint(checkpoint_directory: Path, output_directory: Path) -> None:
    if not checkpoint_directory.is_dir():
        raise NotADirectoryError(f"{checkpoint_directory} is not a directory.")
    if output_directory.exists():
        raise FileExistsError(f"{output_directory} exists. Name a new directory.")
    if output_directory.resolve().is_relative_to(checkpoint_directory.resolve()):
        raise ValueError(f"{output_directory} is inside {checkpoint_directory}. Name a directory outside it.")
    if (checkpoint_directory / "latest").exists():
        raise ValueError(
            f"{checkpoint_directory} is DeepSpeed's, which cannot be converted without its ranks. Resume it with "
            "`hf_specprec run ... --optim adamw_torch`: that run saves checkpoints of AdamW."
        )
    integrity.check_directory(checkpoint_directory)
    state_paths = list(filter(reader.is_specprec_checkpoint, checkpoint_directory.glob("optimizer*")))
    if not state_paths:
        raise ValueError(f"{checkpoint_directory} holds no optimizer state of SpecPrec.")
    skipped_paths = {*state_paths, checkpoint_directory / integrity.STEP_COUNTS_NAME}

    output_directory.parent.mkdir(parents=True, exist_ok=True)
    # A failed conversion leaves nothing that a run could resume from.
    with TemporaryDirectory(dir=output_directory.parent) as temporary_directory:
        (staging_directory := Path(temporary_directory, "checkpoint")).mkdir()
        for path in state_paths:
            _write_state(_convert_tree(reader.read_state_dict(path)), staging_directory / path.name, path.is_dir())
        shutil.copytree(
            checkpoint_directory,
            staging_directory,
            ignore=lambda directory, names: [name for name in names if Path(directory, name) in skipped_paths],
            dirs_exist_ok=True,
        )
        staging_directory.rename(output_directory)


def _convert_tree(tree: Any) -> Any:
    """A wrapper nests the state dicts of its optimizers in its own."""
    if get_header(tree):
        export = AdamWExport(tree)
        states = {key: state for key, state in export.iter_states() if state}
        # Saved groups replace the optimizer's. With a GradScaler, Trainer's default AdamW fails unless they are fused.
        is_fused = not any(state["exp_avg"].is_complex() for state in states.values() if "exp_avg" in state)
        settings = {"fused": is_fused, "foreach": None, "capturable": False, "differentiable": False}
        groups = [group | settings for group in export.param_groups]
        return tree | {"state": states | export.unassigned_state, "param_groups": groups}
    if isinstance(tree, dict):
        return {key: _convert_tree(value) for key, value in tree.items()}
    return type(tree)(map(_convert_tree, tree)) if type(tree) in (list, tuple) else tree


def _write_state(state_dict: dict[str, Any], path: Path, is_sharded: bool) -> None:
    if is_sharded:
        import torch.distributed.checkpoint as dcp

        dcp.save(state_dict, checkpoint_id=path, no_dist=True)
    else:
        torch.save(state_dict, path)
