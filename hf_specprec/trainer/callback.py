"""Enable SpecPrec on a Trainer without changing `args.optim`."""

from typing import Any

from transformers import TrainerCallback

from ..config import SpecPrecConfig, as_config


class SpecPrecCallback(TrainerCallback):
    """`Trainer(..., callbacks=[SpecPrecCallback()])` is equivalent to `optim="specprec"`, with `config` as options."""

    def __init__(self, config: SpecPrecConfig | dict[str, Any] | None = None) -> None:
        self.config = None if config is None else as_config(config)
