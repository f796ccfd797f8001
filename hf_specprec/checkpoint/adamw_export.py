"""Convert a state dict of SpecPrec, of any release, to one of AdamW."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ..distributed.dtensor import DTensor
from ..param_spec import ParamSpec
from . import migration
from .adamw_moments import convert_to_adamw_state
from .metadata import HEADER_KEY, CheckpointMetadata, decode_layouts, get_header
from .schema import ParamState
from .validation import RESTART_ADVICE

# These select an implementation, so they are those of the optimizer that loads the state.
_IMPLEMENTATION_KEYS = ("fused", "foreach", "capturable", "differentiable")
_ADAMW_SETTINGS: dict[str, Any] = {"amsgrad": False, "maximize": False, "decoupled_weight_decay": True}


class AdamWExport:
    """It converts one parameter at a time, since AdamW's state is several times as large as SpecPrec's."""

    def __init__(self, state_dict: dict[str, Any], specs_by_group: list[list[ParamSpec]] | None = None) -> None:
        """Formats 1 and 2 need `specs_by_group`, since they do not record where a parameter's matrices are."""
        if (version := get_header(state_dict)["format_version"]) <= 2 and specs_by_group is None:
            raise ValueError(
                f"This checkpoint has SpecPrec format version {version}, which cannot be converted for AdamW without "
                "its model. Resume it with Trainer, in a program that imports hf_specprec."
            )
        state_dict, self.unassigned_state = migration.split_unassigned_state(state_dict)
        state_dict = migration.migrate(state_dict, specs_by_group or [])
        self.metadata, self._states = CheckpointMetadata.from_header(get_header(state_dict)), state_dict["state"]
        if self.metadata.options.get("base_optimizer") == "sgd":
            raise ValueError(
                "This checkpoint was written with base_optimizer=sgd, so it has neither AdamW's moments nor its "
                f"learning rate. Resume it with SpecPrec. {RESTART_ADVICE}"
            )
        self._specs = decode_layouts(self.metadata.layouts)
        if version <= 2:
            self._specs = dict(enumerate(spec for specs in specs_by_group or () for spec in specs))
        self.param_groups = [
            {key: value for key, value in group.items() if key not in (HEADER_KEY, *_IMPLEMENTATION_KEYS)}
            | _ADAMW_SETTINGS
            for group in state_dict["param_groups"]
        ]

    def iter_states(self) -> Iterator[tuple[Any, ParamState]]:
        """Yield every parameter's key and AdamW state, which is empty if it has none. Sharded tensors are gathered."""
        entries = [(key, group["betas"]) for group in self.param_groups for key in group["params"]]
        for index, (key, betas) in enumerate(entries):
            state = {name: _gather_tensor(value) for name, value in self._states.get(key, {}).items()}
            extra_state = {name: state.pop(name) for name in self.metadata.extra_state_keys.get(index, ())}
            if state:
                state = convert_to_adamw_state(state, self._specs[index], betas, self.metadata.step_count)
            yield key, state | extra_state


def _gather_tensor(value: Any) -> Tensor:
    return value.full_tensor() if isinstance(value, DTensor) else value
