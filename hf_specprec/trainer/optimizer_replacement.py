"""Let Trainer build AdamW with its usual parameter groups, then replace that optimizer with SpecPrec."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from transformers import Trainer, TrainingArguments
from transformers.training_args import OptimizerNames

from ..config import SpecPrecConfig, as_config
from ..optim.optimizer import SpecPrec
from . import compat, deepspeed, logging_callbacks, wrappers
from .arguments import OPTIMIZER_NAME, SpecPrecArgumentsMixin
from .callback import SpecPrecCallback
from .factory import FACTORY_SETTINGS, SpecPrecOptimizerFactory, create_optimizer, get_factory_config
from .trainer import SpecPrecTrainerMixin


class PlaceholderAdamW(torch.optim.AdamW):
    """The optimizer class for `optim="specprec"`. It holds the groups until Trainer replaces it with SpecPrec."""

    def step(self, closure: Any = None) -> Any:
        raise ValueError(
            'optim="specprec" takes effect inside Trainer, and this optimizer was stepped outside it. For a custom '
            "training loop, use hf_specprec.create_optimizer(model, lr=..., param_groups=...)."
        )


def involves_specprec(trainer: Trainer) -> bool:
    """Whether the run uses any of this package's entry points. If not, the patches leave it unchanged."""
    return (
        trainer.args.optim == OPTIMIZER_NAME
        or isinstance(trainer, SpecPrecTrainerMixin)
        or isinstance(compat.unwrap_optimizer(trainer.optimizer), SpecPrec)
        or _get_factory_kwargs(trainer) is not None
        or bool(_get_specprec_callbacks(trainer))
    )


def should_use_specprec(trainer: Trainer) -> bool:
    """With SpecPrecArgumentsMixin, `optim` decides. With other arguments, SpecPrecTrainerMixin selects SpecPrec."""
    args, is_installed = trainer.args, isinstance(compat.unwrap_optimizer(trainer.optimizer), SpecPrec)
    if (
        args.optim == OPTIMIZER_NAME
        or is_installed
        or _get_specprec_callbacks(trainer)
        or _get_factory_kwargs(trainer) is not None
    ):
        return True
    if not isinstance(trainer, SpecPrecTrainerMixin) or isinstance(args, SpecPrecArgumentsMixin):
        return False
    if args.optim in (OptimizerNames.ADAMW_TORCH, OptimizerNames.ADAMW_TORCH_FUSED):
        return True
    raise ValueError(
        f"{type(trainer).__name__} trains with SpecPrec, but its arguments have optim={args.optim}. Leave optim at "
        "its default, or use SpecPrecTrainingArguments, whose optim selects the optimizer."
    )


def wrap_get_optimizer_cls_and_kwargs(
    original: Callable[..., Any], args: TrainingArguments, *extra_args: Any, **kwargs: Any
) -> Any:
    if args.optim != OPTIMIZER_NAME:
        return original(args, *extra_args, **kwargs)
    return PlaceholderAdamW, {
        "lr": args.learning_rate,
        "betas": (args.adam_beta1, args.adam_beta2),
        "eps": args.adam_epsilon,
    }


def wrap_create_optimizer(original: Callable[..., Any], trainer: Trainer, *args: Any, **kwargs: Any) -> Any:
    """Call `create_optimizer` of Trainer or a subclass, and replace the AdamW that it creates."""
    if not should_use_specprec(trainer):
        return original(trainer, *args, **kwargs)
    optimizer_kwargs = None
    if (factory_kwargs := _get_factory_kwargs(trainer)) is not None:
        optimizer_kwargs = {"target_modules": trainer.args.optim_target_modules, "config": _resolve_config(trainer)}
        optimizer_kwargs |= {name: factory_kwargs[name] for name in FACTORY_SETTINGS if name in factory_kwargs}
    with (
        compat.override_attribute(trainer, "optimizer_cls_and_kwargs", (SpecPrecOptimizerFactory, optimizer_kwargs))
        if optimizer_kwargs
        else nullcontext()
    ):
        created_optimizer = original(trainer, *args, **kwargs)
    trainer.optimizer = trainer.optimizer or created_optimizer
    for adamw in _find_replaceable_optimizers(trainer):
        _replace_adamw(trainer, adamw)
    return trainer.optimizer


def wrap_prepare_for_training(original: Callable[..., Any], trainer: Trainer, *args: Any, **kwargs: Any) -> Any:
    """Wrap the method in which Trainer creates, shards and loads its optimizer."""
    if involves_specprec(trainer):
        logging_callbacks.attach_metrics_callbacks(trainer)
    if not should_use_specprec(trainer):
        return original(trainer, *args, **kwargs)
    original_create_optimizer, user_optimizer = trainer.create_optimizer, trainer.optimizer
    if trainer.is_deepspeed_enabled:
        deepspeed.pop_optimizer_config(trainer)

    def create_specprec(*args: Any, **kwargs: Any) -> Any:
        if trainer.is_deepspeed_enabled and _get_factory_kwargs(trainer) is None:
            # Under DeepSpeed, Trainer has just discarded the optimizer passed in `optimizers`.
            trainer.optimizer = (
                user_optimizer if isinstance(user_optimizer, SpecPrec) else deepspeed.create_adamw_from_config(trainer)
            )
        return wrap_create_optimizer(lambda _: original_create_optimizer(*args, **kwargs), trainer)

    with compat.override_attribute(trainer, "create_optimizer", create_specprec):
        return original(trainer, *args, **kwargs)


def _find_replaceable_optimizers(trainer: Trainer) -> list[torch.optim.Adam]:
    """Each AdamW in `trainer.optimizer` unless that has SpecPrec already, and each placeholder that Trainer holds."""
    optimizers, config = wrappers.find_optimizers(trainer.optimizer), _resolve_config(trainer)
    placeholders = [each for each in wrappers.find_optimizers(trainer) if isinstance(each, PlaceholderAdamW)]
    if installed := [each for each in optimizers if isinstance(each, SpecPrec)]:
        if config is not None and any(each.config != config for each in installed):
            raise ValueError("SpecPrec is already installed, with options other than this Trainer's. Set them once.")
        return list(placeholders)
    if not (adamw_optimizers := list(filter(_is_adamw, optimizers))):
        raise ValueError(
            f"SpecPrec replaces torch's AdamW, but this Trainer has another optimizer, {type(optimizers[0]).__name__}, "
            "from `optim`, `optimizers`, `optimizer_cls_and_kwargs` or its own create_optimizer. Remove one of the two."
        )
    return list(dict.fromkeys(adamw_optimizers + placeholders))


def _is_adamw(optimizer: Any) -> bool:
    return isinstance(optimizer, torch.optim.AdamW) or (
        isinstance(optimizer, torch.optim.Adam) and not any(group["weight_decay"] for group in optimizer.param_groups)
    )


def _replace_adamw(trainer: Trainer, adamw: torch.optim.Adam) -> None:
    assert trainer.model is not None
    settings = {name: adamw.defaults[name] for name in ("lr", "betas", "eps")}
    settings |= {"weight_decay": max(group["weight_decay"] for group in adamw.param_groups)}
    adamw_state = adamw.state_dict() if adamw.state else None
    specprec = create_optimizer(
        trainer.model,
        _resolve_config(trainer),
        param_groups=adamw.param_groups,
        target_modules=trainer.args.optim_target_modules,
        **settings,
    )
    if adamw_state:
        specprec.load_state_dict(adamw_state)
    for owner in dict.fromkeys(
        owner for root in (trainer, trainer.optimizer) for owner in wrappers.find_owners(root, adamw)
    ):
        if isinstance(owner, AcceleratedOptimizer):
            compat.replace_wrapped_optimizer(owner, specprec)
        else:
            wrappers.replace_references(owner, adamw, specprec)
    compat.share_param_groups(adamw, specprec)


def _resolve_config(trainer: Trainer) -> SpecPrecConfig | None:
    """Return None if no options are set. Not cached: a hyperparameter search changes the arguments between trials."""
    candidates = [
        getattr(trainer, "specprec_config", None),
        *(callback.config for callback in _get_specprec_callbacks(trainer)),
    ]
    if (kwargs := _get_factory_kwargs(trainer)) and kwargs.keys() - set(FACTORY_SETTINGS):
        candidates.append(get_factory_config(kwargs))
    configs = {
        as_config(config).with_optim_args(trainer.args.optim_args) for config in candidates if config is not None
    }
    if len(configs) > 1:
        raise ValueError(
            "SpecPrec has conflicting options in `specprec_config`, SpecPrecCallback or `optimizer_cls_and_kwargs`. "
            "Set them once."
        )
    return next(
        iter(configs), SpecPrecConfig().with_optim_args(trainer.args.optim_args) if trainer.args.optim_args else None
    )


def _get_specprec_callbacks(trainer: Trainer) -> list[SpecPrecCallback]:
    return [callback for callback in trainer.callback_handler.callbacks if isinstance(callback, SpecPrecCallback)]


def _get_factory_kwargs(trainer: Trainer) -> dict[str, Any] | None:
    factory_class, kwargs = trainer.optimizer_cls_and_kwargs or (None, None)
    return kwargs if factory_class is SpecPrecOptimizerFactory else None
