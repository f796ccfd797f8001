"""The header that each parameter group of a state dict has, under `specprec`."""

import json
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from typing import Any

from ..param_spec import MatrixSpec, ParamSpec

HEADER_KEY = "specprec"
FORMAT_VERSION = 3

_LAYOUT_FIELDS = ("matrix_count", "rows", "columns", "stacked", "transposed", "groups", "row_offset")


@dataclass
class CheckpointMetadata:
    """Saved as JSON, under these field names."""

    step_count: int = 0
    options: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    """The learning rate and AdamW's settings, as given to the constructor."""
    skipped_step_counts: list[int] = field(default_factory=lambda: [0, 0])
    """In total, and consecutively."""
    compensation_count: int | None = None
    """How many parameters have one. A loader that fills in a template would otherwise hide a change of dtype."""
    adamw_switch_step: int | None = None
    """The step at which the run left AdamW, if it began there."""
    lr_scales: dict[int, float] = field(default_factory=dict)
    """The learning-rate multipliers of embeddings, heads and norms, by parameter index."""
    lr_ceilings: dict[int, float] = field(default_factory=dict)
    """Their `ParamSpec.lr_scale`, which depends on what was frozen when the optimizer was built."""
    new_param_indices: list[int] = field(default_factory=list)
    """The parameters that started untrained in a trained model."""
    peak_lrs: list[float] = field(default_factory=list)
    """The highest learning rate that each group has used."""
    constructor_lrs: list[float] = field(default_factory=list)
    is_from_scratch: bool | None = None
    """Whether the run began with an untrained model. None until the first step."""
    gradient_rank: int | None = None
    """Of the first gradient of such a model."""
    controller: dict[str, list[float]] = field(default_factory=dict)
    """The fields of `ControllerState`."""
    block_ratios: dict[int, float] = field(default_factory=dict)
    """Of the parameters whose state is compact, by parameter index."""
    layouts: list[dict[str, Any]] = field(default_factory=list)
    """The result of `encode_layouts`, with which the state is converted for AdamW without the model."""
    extra_state_keys: dict[int, list[str]] = field(default_factory=dict)
    """The keys that a wrapper or the user has added to a state, by parameter index."""

    def to_header(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, "description": json.dumps(asdict(self))}

    @classmethod
    def from_header(cls, header: dict[str, Any]) -> "CheckpointMetadata":
        fields = json.loads(header["description"])
        for name in ("lr_scales", "lr_ceilings", "block_ratios", "extra_state_keys"):
            fields[name] = {int(index): value for index, value in fields.get(name, {}).items()}
        return cls(**fields)


def get_header(state_dict: Any) -> dict[str, Any]:
    """Return the header of a state dict of SpecPrec, and an empty dict for any other object."""
    groups = state_dict.get("param_groups") if isinstance(state_dict, dict) else None
    return groups[0].get(HEADER_KEY, {}) if isinstance(groups, list) and groups else {}


def encode_layouts(specs: list[ParamSpec]) -> list[dict[str, Any]]:
    """Describe each distinct shape and split into matrices once, with the indices of the parameters that have it."""
    indices_by_layout = defaultdict(list)
    for index, spec in enumerate(specs):
        indices_by_layout[spec.shape, spec.matrix_specs].append(index)
    return [
        {
            "shape": shape,
            "matrices": [{name: getattr(spec, name) for name in _LAYOUT_FIELDS} for spec in matrix_specs],
            "param_indices": indices,
        }
        for (shape, matrix_specs), indices in indices_by_layout.items()
    ]


def decode_layouts(layouts: list[dict[str, Any]]) -> dict[int, ParamSpec]:
    """Return specs that have only a shape and matrices, by parameter index."""
    return {
        index: ParamSpec("", "other", tuple(layout["shape"]), tuple(MatrixSpec(**m) for m in layout["matrices"]), 1.0)
        for layout in layouts
        for index in layout["param_indices"]
    }
