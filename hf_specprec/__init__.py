"""A faster optimizer for the Hugging Face Trainer: `--optim specprec`."""

from .config import SpecPrecConfig
from .targets import describe_targets
from .trainer import patches
from .trainer.arguments import SpecPrecArgumentsMixin, SpecPrecTrainingArguments
from .trainer.callback import SpecPrecCallback
from .trainer.factory import SpecPrecOptimizerFactory, create_optimizer
from .trainer.optimizer_loading import load_optimizer
from .trainer.trainer import SpecPrecTrainer, SpecPrecTrainerMixin

patches.install()

__all__ = [
    "SpecPrecArgumentsMixin",
    "SpecPrecCallback",
    "SpecPrecConfig",
    "SpecPrecOptimizerFactory",
    "SpecPrecTrainer",
    "SpecPrecTrainerMixin",
    "SpecPrecTrainingArguments",
    "create_optimizer",
    "describe_targets",
    "load_optimizer",
]
