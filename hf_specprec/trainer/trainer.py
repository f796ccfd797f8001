"""SpecPrec as a Trainer, and as a mixin for Trainer's subclasses."""

from typing import TYPE_CHECKING, Any, cast

import torch
from transformers import Trainer

from ..config import SpecPrecConfig, as_config
from ..optim.optimizer import SpecPrec
from . import compat

if TYPE_CHECKING:
    _Base = Trainer
else:
    _Base = object


class SpecPrecTrainerMixin(_Base):
    """`class MyTrainer(SpecPrecTrainerMixin, SFTTrainer)`. `optim_args` overrides `specprec_config`."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if next(base for base in cls.__mro__ if base in (SpecPrecTrainerMixin, Trainer)) is Trainer:
            raise TypeError(f"List SpecPrecTrainerMixin before the other bases of {cls.__name__}, or it has no effect.")

    def __init__(
        self, *args: Any, specprec_config: SpecPrecConfig | dict[str, Any] | None = None, **kwargs: Any
    ) -> None:
        self.specprec_config = None if specprec_config is None else as_config(specprec_config)
        super().__init__(*args, **kwargs)

    def training_step(self, model: torch.nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Any:
        optimizer = compat.unwrap_optimizer(self.optimizer)
        if isinstance(optimizer, SpecPrec) and optimizer.needs_hessian_update and self.accelerator.sync_gradients:
            self._measure_hessian(optimizer, model, inputs, num_items_in_batch)
        return super().training_step(model, inputs, num_items_in_batch)

    def _measure_hessian(
        self, optimizer: SpecPrec, model: torch.nn.Module, inputs: dict[str, Any], num_items_in_batch: Any
    ) -> None:
        # Neither DDP nor a compiled graph supports double backward.
        unwrapped_model = self.accelerator.unwrap_model(model, keep_torch_compile=False).train()
        saved_buffers = [(buffer, buffer.clone()) for buffer in unwrapped_model.buffers()]
        with self.compute_loss_context_manager():
            optimizer.measure_hessian(
                lambda: cast(
                    torch.Tensor,
                    self.compute_loss(
                        unwrapped_model, self._prepare_inputs(inputs), num_items_in_batch=num_items_in_batch
                    ),
                )
            )
        # The extra forward pass must not update running statistics.
        for buffer, saved_value in saved_buffers:
            buffer.copy_(saved_value)


class SpecPrecTrainer(SpecPrecTrainerMixin, Trainer):
    """A drop-in replacement for Trainer that also takes `specprec_config`."""
