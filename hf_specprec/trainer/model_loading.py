"""Make Trainer load every weight of a checkpoint, on resume and for `load_best_model_at_end`.

`save_pretrained` writes some families (ViT, Swin, GPT-NeoX, mixtures of experts) under legacy names and layouts.
Trainer loads them without conversion, and skips the keys that do not match the model.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, cast

import torch
from accelerate.utils import is_peft_model
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import PreTrainedModel, Trainer
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from ..checkpoint import reader
from ..distributed.dtensor import DTensor, copy_local_
from . import compat, optimizer_loading, optimizer_replacement


def wrap_load_from_checkpoint(
    original: Callable[..., None], trainer: Trainer, resume_from_checkpoint: str, model: Any = None
) -> None:
    """Load a checkpoint's weights. The checkpoint and this run may each use FSDP2 or not."""
    checkpoint_directory = Path(resume_from_checkpoint)
    if not (
        optimizer_replacement.involves_specprec(trainer) or optimizer_loading.has_specprec_state(checkpoint_directory)
    ):
        original(trainer, resume_from_checkpoint, model)
    elif not (fsdp_file := optimizer_loading.find_fsdp_weights_path(checkpoint_directory)):
        with (
            _convert_and_verify_weights(trainer, checkpoint_directory),
            compat.override_attribute(trainer, "is_fsdp_enabled", False),
        ):
            original(trainer, resume_from_checkpoint, model)
    elif (
        trainer.is_fsdp_enabled
        and fsdp_file.is_file() == _saves_full_state(trainer)
        # accelerate loads an adapter with strict=False, which would hide a missing weight.
        and not is_peft_model(trainer.model)
    ):
        original(trainer, resume_from_checkpoint, model)
    else:
        with _convert_and_verify_weights(trainer, checkpoint_directory, convert_layout=False) as unwrapped_model:
            tensors = reader.read_state_dict(fsdp_file)
            _load_fsdp_weights(unwrapped_model, tensors.get("model", tensors))


def wrap_load_best_model(original: Callable[..., None], trainer: Trainer) -> None:
    checkpoint_directory = Path(trainer.state.best_model_checkpoint or "")
    # FSDP and DeepSpeed have their own files and loaders. A node that saves nothing has no best checkpoint.
    skip_conversion = (
        trainer.is_fsdp_enabled
        or trainer.is_deepspeed_enabled
        or not (checkpoint_directory.is_dir() or trainer.args.should_save)
    )
    with (
        _convert_and_verify_weights(trainer, checkpoint_directory)
        if optimizer_replacement.involves_specprec(trainer) and not skip_conversion
        else nullcontext()
    ):
        original(trainer)


def _load_fsdp_weights(model: nn.Module, tensors: dict[str, Tensor]) -> None:
    """accelerate saves an adapter under the model's keys, or under PEFT's, which omit the adapter's name."""
    if is_peft_model(model) and not tensors.keys() <= model.state_dict().keys():
        from peft import set_peft_model_state_dict

        set_peft_model_state_dict(model, tensors, adapter_name=cast(str, model.active_adapter))
    else:
        model.load_state_dict(tensors, strict=False)


def _saves_full_state(trainer: Trainer) -> bool:
    return trainer.accelerator.state.fsdp_plugin.state_dict_type.name == "FULL_STATE_DICT"


@contextmanager
def _convert_and_verify_weights(
    trainer: Trainer, checkpoint_directory: Path, convert_layout: bool = True
) -> Iterator[nn.Module]:
    """Convert and shard the tensors loaded in this context, then raise if a trainable weight was not written."""
    model = trainer.model
    assert model is not None
    unwrapped_model = trainer.accelerator.unwrap_model(model, keep_torch_compile=False)
    weight_files = (
        _find_weight_files(checkpoint_directory)
        if isinstance(unwrapped_model, PreTrainedModel) and convert_layout
        else []
    )
    unread_files = list(weight_files)

    def convert_state_dict(module: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
        model_state = module.state_dict()
        if weight_files:
            # Trainer loads each file separately. The first call reads all files, since one weight can span several.
            tensors = {name: tensor for file in unread_files for name, tensor in load_file(file).items()}
            unread_files.clear()
            state_dict.clear()
            converted_tensors = compat.convert_saved_weights(tensors, unwrapped_model, model_state)
            state_dict.update({prefix + name: tensor for name, tensor in converted_tensors.items()})
        for name, target in model_state.items():
            source = state_dict.get(prefix + name)
            if isinstance(target, DTensor) and type(source) is Tensor and source.shape == target.shape:
                state_dict[prefix + name] = copy_local_(torch.empty_like(target), source)

    previous_versions = {
        name: (weight, weight._version) for name, weight in unwrapped_model.named_parameters() if weight.requires_grad
    }
    with unwrapped_model.register_load_state_dict_pre_hook(convert_state_dict):
        yield unwrapped_model
    loaded_parameters = dict(unwrapped_model.named_parameters())
    missing_names = [
        name
        for name, (parameter, version) in previous_versions.items()
        if parameter._version == version and loaded_parameters.get(name) is parameter
    ]
    if missing_names:
        raise ValueError(
            f"{checkpoint_directory} holds no value for {len(missing_names)} trainable weight(s), such as "
            f"{', '.join(missing_names[:3])}, so loading it would mix two models. Build the model as in the run that "
            "saved it. With PEFT, only adapters and `modules_to_save` are saved."
        )


def _find_weight_files(checkpoint_directory: Path) -> list[Path]:
    if (checkpoint_directory / SAFE_WEIGHTS_NAME).exists():
        return [checkpoint_directory / SAFE_WEIGHTS_NAME]
    if not (checkpoint_directory / SAFE_WEIGHTS_INDEX_NAME).exists():
        return []
    shard_names = json.loads((checkpoint_directory / SAFE_WEIGHTS_INDEX_NAME).read_bytes())["weight_map"].values()
    return [checkpoint_directory / name for name in sorted(set(shard_names))]
