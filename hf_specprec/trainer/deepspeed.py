"""Check a DeepSpeed config, and adapt it and the parameter groups to SpecPrec."""

from collections.abc import Iterable
from itertools import compress
from typing import Any

import torch
from accelerate.state import AcceleratorState, is_initialized
from accelerate.utils import DistributedType
from torch import Tensor, nn
from transformers import Trainer

_OPTIMIZER_CONFIG_ATTRIBUTE = "_specprec_optimizer_config"


def _get_config() -> dict[str, Any] | None:
    if not is_initialized() or AcceleratorState().distributed_type != DistributedType.DEEPSPEED:
        return None
    return AcceleratorState().deepspeed_plugin.deepspeed_config


def prepare_zero_config() -> bool:
    """Validate and adapt the DeepSpeed config, if any. Return whether ZeRO will partition the optimizer state."""
    if (config := _get_config()) is None:
        return False
    if (autotp_size := config.get("tensor_parallel", {}).get("autotp_size", 0)) > 1:
        raise ValueError(
            f"SpecPrec does not support DeepSpeed's AutoTP (tensor_parallel.autotp_size is {autotp_size}). Remove "
            "`tensor_parallel` from the DeepSpeed config, or use transformers' tensor parallelism without DeepSpeed."
        )
    zero_config = config.get("zero_optimization", {})
    offload_config = zero_config.get("offload_optimizer") or {}
    if (
        offload_config.get("device") == "nvme"
        or offload_config.get("ratio", 1) != 1
        or offload_config.get("super_offload")
    ):
        raise ValueError(
            "SpecPrec supports ZeRO's offload_optimizer only to the CPU and as a whole: NVMe, `ratio` and "
            "`super_offload` step with DeepSpeed's own AdamW."
        )
    # Otherwise accelerate replaces any optimizer with DeepSpeed's AdamW under offload.
    config["zero_force_ds_cpu_optimizer"] = False
    return zero_config.get("stage", 0) > 0


def drops_frozen_parameters() -> bool:
    """Whether DeepSpeed is going to replace the groups' parameters with fp32 copies of the trainable ones."""
    config = _get_config() or {}
    is_16_bit = any(config.get(name, {}).get("enabled") for name in ("fp16", "bf16", "bfloat16"))
    return is_16_bit or config.get("zero_optimization", {}).get("stage", 0) > 0


def remove_frozen_parameters(param_groups: Iterable[Any]) -> tuple[list[dict[str, Any]], list[Tensor]]:
    """Return the groups without frozen parameters or empty groups, as in DeepSpeed, and the removed parameters.

    ZeRO 1 and 2 fail on a group that is all frozen, and removing a group later would shift the groups' indices.
    """
    groups, removed_parameters = torch.optim.Optimizer(param_groups, {}).param_groups, []
    for group in groups:
        mask = [_is_trainable(parameter) for parameter in group["params"]]
        removed_parameters += [parameter for parameter in group["params"] if not _is_trainable(parameter)]
        for key in group.keys() & {"params", "param_names"}:
            group[key] = list(compress(group[key], mask))
    return [group for group in groups if group["params"]], removed_parameters


def register_unfreeze_check(
    optimizer: torch.optim.Optimizer, model: nn.Module, removed_parameters: list[Tensor]
) -> None:
    """Make a step raise if a removed parameter has become trainable, since it would never be updated."""
    if not removed_parameters:
        return
    names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}

    def check_frozen(*_: Any) -> None:
        if unfrozen_names := [
            names.get(parameter, "A parameter") for parameter in removed_parameters if _is_trainable(parameter)
        ]:
            raise ValueError(
                f"{unfrozen_names[0]} was unfrozen after the optimizer was created, and DeepSpeed trains only "
                "the parameters that were trainable then. Unfreeze it before create_optimizer."
            )

    optimizer.register_step_pre_hook(check_frozen)


def _is_trainable(parameter: Tensor) -> bool:
    """DeepSpeed's criterion. Under ZeRO 3, `ds_numel` is the size before partitioning."""
    return parameter.requires_grad and getattr(parameter, "ds_numel", parameter.numel()) > 0


def pop_optimizer_config(trainer: Trainer) -> None:
    plugin = trainer.accelerator.state.deepspeed_plugin
    if optimizer_config := plugin.deepspeed_config.get("optimizer"):
        if "adam" not in optimizer_config["type"].lower():
            raise ValueError(
                f"This run selects SpecPrec, but its DeepSpeed config has optimizer.type={optimizer_config['type']!r}. "
                "Remove one of the two."
            )
        vars(plugin)[_OPTIMIZER_CONFIG_ATTRIBUTE] = plugin.deepspeed_config.pop("optimizer")


def create_adamw_from_config(trainer: Trainer) -> torch.optim.AdamW | None:
    """Create the AdamW that DeepSpeed would have built: one group, with the settings of the config's `optimizer`."""
    optimizer_config: dict[str, Any] | None = vars(trainer.accelerator.state.deepspeed_plugin).get(
        _OPTIMIZER_CONFIG_ATTRIBUTE
    )
    if optimizer_config is None:
        return None
    assert trainer.model is not None
    settings: dict[str, Any] = {
        name: value
        for name, value in optimizer_config.get("params", {}).items()
        if name in ("lr", "betas", "eps", "weight_decay")
    }
    settings = {"lr": trainer.args.learning_rate, "weight_decay": 0.0} | settings
    trainable_parameters = [parameter for parameter in trainer.model.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(trainable_parameters, **settings)
