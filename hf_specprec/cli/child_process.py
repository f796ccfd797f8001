"""Apply the `LaunchOptions` inside a launched program."""

from collections.abc import Callable
from functools import partial
from typing import Any

from transformers import Trainer, TrainingArguments

from ..trainer.arguments import OPTIMIZER_NAME
from ..trainer.compat import wrap_method
from . import baseline, trial
from .run import LaunchOptions


def install() -> None:
    options = LaunchOptions.from_environment()
    if options.optim:
        wrap_method(TrainingArguments, "__post_init__", partial(_wrap_post_init, options))
        wrap_method(Trainer, "train", partial(_wrap_train, options))
    if options.output_directory:
        trial.install(options)


def _wrap_post_init(options: LaunchOptions, original: Callable[..., None], args: TrainingArguments) -> None:
    _override_optimizer(options, args)
    original(args)


def _wrap_train(
    options: LaunchOptions, original: Callable[..., Any], trainer: Trainer, *args: Any, **kwargs: Any
) -> Any:
    # The program may have modified its arguments since `__post_init__`.
    _override_optimizer(options, trainer.args)
    return original(trainer, *args, **kwargs)


def _override_optimizer(options: LaunchOptions, args: TrainingArguments) -> None:
    """Keep the program's `optim_args` only with its own optimizer."""
    if options.optim == OPTIMIZER_NAME:
        args.optim, args.optim_args = (
            OPTIMIZER_NAME,
            options.optim_args or (args.optim_args if args.optim == OPTIMIZER_NAME else None),
        )
    elif options.optim:
        baseline.select_optimizer(options.optim, args)
