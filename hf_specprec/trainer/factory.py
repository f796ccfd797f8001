"""Build the optimizer from a model. Every entry point calls `create_optimizer`."""

import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, cast

from accelerate.utils import extract_model_from_parallel
from torch import Tensor, nn
from transformers import Trainer

from ..config import SpecPrecConfig, as_config
from ..optim.optimizer import SpecPrec
from ..optim.zero_optimizer import ZeroSpecPrec
from ..param_spec import ParamSpec
from ..targets.builder import build_param_specs
from . import backends, deepspeed

FACTORY_SETTINGS = ("lr", "weight_decay", "betas", "eps", "target_modules", "param_groups")


def create_optimizer(
    model: nn.Module,
    config: SpecPrecConfig | dict[str, Any] | None = None,
    *,
    lr: float,
    weight_decay: float = 0.0,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    target_modules: str | Sequence[str] | None = None,
    param_groups: Iterable[Any] | None = None,
) -> SpecPrec:
    """Create SpecPrec for accelerate or a custom training loop. Set `lr` to the value that you would use for AdamW.

    `betas` and `eps` apply to the parameters that use AdamW. `param_groups` has the forms that torch.optim accepts.
    Without it, biases and norms are excluded from weight decay as in Trainer.
    """
    backends.check_backend(model)
    model, resolved_config = extract_model_from_parallel(model, keep_torch_compile=False), as_config(config)
    if param_groups is None or hasattr(model, "peft_config"):
        # Raise if a named target matches nothing. Frozen matrices count only in `param_groups`, and without PEFT.
        build_param_specs(model, resolved_config, target_modules)
    if param_groups is None:
        param_groups = _create_decay_groups(
            model, [p for p in model.parameters() if p.is_floating_point() or p.requires_grad]
        )
    model_reference = weakref.ref(model)

    def get_param_specs(parameters: Collection[Tensor]) -> Mapping[Tensor, ParamSpec]:
        if (referenced_model := model_reference()) is None:
            return {}
        return build_param_specs(referenced_model, resolved_config, target_modules, parameters)

    optimizer_class = ZeroSpecPrec if deepspeed.prepare_zero_config() else SpecPrec
    removed_parameters: list[Tensor] = []
    if deepspeed.drops_frozen_parameters():
        param_groups, removed_parameters = deepspeed.remove_frozen_parameters(param_groups)
    optimizer = optimizer_class(
        param_groups, get_param_specs, resolved_config, lr=lr, weight_decay=weight_decay, betas=betas, eps=eps
    )
    deepspeed.register_unfreeze_check(optimizer, model, removed_parameters)
    return optimizer


class SpecPrecOptimizerFactory:
    """For `Trainer(optimizer_cls_and_kwargs=(SpecPrecOptimizerFactory, {"lr": 3e-3, "weight_decay": 0.1}))`.

    The keyword arguments are those of `create_optimizer`, and any of SpecPrecConfig's options.
    """

    def __call__(self, model: nn.Module, **kwargs: Any) -> SpecPrec:
        if "lr" not in kwargs:
            raise ValueError("Trainer does not pass its learning_rate to a factory: add 'lr' to the factory's kwargs.")
        settings = {name: kwargs[name] for name in FACTORY_SETTINGS if name in kwargs}
        if settings.get("param_groups") is None:
            settings["param_groups"] = _create_decay_groups(model, [p for p in model.parameters() if p.requires_grad])
        return create_optimizer(model, get_factory_config(kwargs), **settings)


def get_factory_config(kwargs: dict[str, Any]) -> SpecPrecConfig:
    options = {name: value for name, value in kwargs.items() if name not in ("config", *FACTORY_SETTINGS)}
    return as_config(kwargs.get("config")).with_options(**options)


def _create_decay_groups(model: nn.Module, parameters: Sequence[Tensor]) -> list[dict[str, Any]]:
    """Create Trainer's decay and no-decay groups. `get_decay_parameter_names` does not use its `self` argument."""
    decay_names = set(Trainer.get_decay_parameter_names(cast(Trainer, None), model))
    decay_parameters = {parameter for name, parameter in model.named_parameters() if name in decay_names}
    return [
        {"params": [parameter for parameter in parameters if parameter in decay_parameters]},
        {"params": [parameter for parameter in parameters if parameter not in decay_parameters], "weight_decay": 0.0},
    ]
