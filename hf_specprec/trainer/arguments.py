"""TrainingArguments support for `optim="specprec"`."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from transformers import TrainingArguments
from transformers.training_args import OptimizerNames

from ..config import parse_optim_args

OPTIMIZER_NAME = "specprec"


def _has_annotations(cls: type) -> bool:
    if sys.version_info >= (3, 14):
        import annotationlib

        # The default format evaluates the annotations, which raises NameError for a forward reference.
        return bool(annotationlib.get_annotations(cls, format=annotationlib.Format.FORWARDREF))
    return bool(inspect.get_annotations(cls))


@dataclass
class SpecPrecArgumentsMixin:
    """Makes `specprec` the default `optim`. List it first among the bases."""

    optim: OptimizerNames | str = field(
        default=OPTIMIZER_NAME, metadata={"help": "specprec, or the name of any of Trainer's optimizers."}
    )

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        bases = [base for base in cls.__mro__ if base in (SpecPrecArgumentsMixin, TrainingArguments)]
        if bases[0] is not SpecPrecArgumentsMixin:
            raise TypeError(f"List SpecPrecArgumentsMixin before the other bases of {cls.__name__}.")
        if not _has_annotations(cls):
            # Without `dataclass`, the class would inherit this mixin's constructor, which accepts only `optim`.
            dataclass(cls)


@dataclass
class SpecPrecTrainingArguments(SpecPrecArgumentsMixin, TrainingArguments):
    """TrainingArguments with `optim="specprec"` as the default. Any other `optim` selects that built-in optimizer."""


def wrap_post_init(original: Callable[..., None], args: TrainingArguments) -> None:
    """Validate `optim_args` in `__post_init__`, so that an invalid option raises before a model is loaded."""
    if args.optim == OPTIMIZER_NAME:
        parse_optim_args(args.optim_args)
    original(args)
    if args.optim == OPTIMIZER_NAME:
        # Store a str, not the enum member, so that training_args.bin unpickles without this package.
        args.optim = OPTIMIZER_NAME
