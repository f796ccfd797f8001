"""SpecPrec's options: their defaults, presets and validation."""

import copy
import difflib
import json
import re
from collections.abc import Callable, Collection
from dataclasses import InitVar, dataclass, field, fields
from typing import Any

Selector = str | tuple[str, ...]

_TARGETED: dict[str, Any] = {
    "oja_targets": "qk",
    "oja_layout": "flat",
    "jacobi_targets": "mlp",
    "embedding_lr_scale": 1.0,
    "head_lr_scale": 1.0,
    "norm_lr_scale": 1.0,
    "max_bytes_per_weight": None,
}
# Each preset's overrides of the field defaults.
PRESETS: dict[str, dict[str, Any]] = {
    "full": {},
    "targeted": _TARGETED,
    "lean": {
        "max_bytes_per_weight": 2.1,
        "momentum_bits": 8,
        "compensation_bits": 8,
        "factored_embeddings": True,
        "precondition_head": False,
        # Small blocks leave a matrix's dominant direction in its update.
        "oja_targets": "all",
    },
    "reference": _TARGETED
    | {"oja_stage": "gradient", "curvature": "fisher", "block_size": 32, "pivots": "greedy"}
    | {"damping": 0.01, "curvature_every": 1, "refresh_every": 100},
}
_MAX_COORDINATE_BLOCK_SIZE = 256
_DEFAULT_BLOCK_SIZE, _ADAMW_BYTES_PER_WEIGHT = 256, 8.0
# The state of a smaller model is a few megabytes, and its narrow matrices need whole-side blocks most.
_MAX_UNBUDGETED_WEIGHT_COUNT = 10**6

# Options that have an effect only under a condition: the condition's description and its predicate.
_PRECONDITIONS: dict[str, tuple[str, Callable[["SpecPrecConfig"], bool]]] = {
    "oja_layout oja_stage oja_delta oja_tau": ("oja_targets other than none", lambda c: c.oja_targets != "none"),
    "curvature block_size curvature_decay curvature_every refresh_every bits pivots tolerance rotations damping "
    "trust_radius momentum momentum_bits update_rms": (
        "jacobi_targets other than none",
        lambda c: c.jacobi_targets != "none",
    ),
    "momentum momentum_bits update_rms": ("curvature=kronecker", lambda c: c.curvature == "kronecker"),
    "factored_embeddings": ("base_optimizer=adamw", lambda c: c.base_optimizer == "adamw"),
    "trust_radius": ("curvature=hessian", lambda c: c.curvature == "hessian"),
    "tolerance": ("pivots=threshold", lambda c: c.pivots == "threshold"),
    "rotations": ("pivots=greedy", lambda c: c.pivots == "greedy"),
}


def _create_field(default: Any, expected: str, is_valid: Callable[[Any], bool]) -> Any:
    return field(default=default, metadata={"expected": expected, "is_valid": is_valid})


def _choice_field(default: Any, choices: Collection[Any]) -> Any:
    expected = "one of " + ", ".join("none" if choice is None else str(choice) for choice in choices)
    return _create_field(
        default, expected, lambda value: any(type(value) is type(item) and value == item for item in choices)
    )


def _number_field(default: Any, minimum: float, maximum: float) -> Any:
    expected = f"a number from {minimum:g} to {maximum:g}"
    return _create_field(default, expected, lambda value: type(value) in (int, float) and minimum <= value <= maximum)


def _optional_number_field(default: Any, minimum: float, maximum: float) -> Any:
    metadata = _number_field(default, minimum, maximum).metadata
    return _create_field(
        default, metadata["expected"] + ", or none", lambda value: value is None or metadata["is_valid"](value)
    )


def _integer_field(default: Any, maximum: int = 10**9) -> Any:
    expected = f"an integer from 1 to {maximum:,}"
    return _create_field(default, expected, lambda value: type(value) is int and 1 <= value <= maximum)


def _boolean_field(default: bool) -> Any:
    return _create_field(default, "true or false", lambda value: type(value) is bool)


def _selector_field(default: str) -> Any:
    def is_valid(value: Any) -> bool:
        entries = value if isinstance(value, tuple | list) else (value,)
        return bool(entries) and all(isinstance(entry, str) and entry for entry in entries)

    return _create_field(default, "qk, attention, mlp, all, none, name endings or a regex", is_valid)


@dataclass(frozen=True, init=False)
class SpecPrecConfig:
    """SpecPrec's options; docs/options.md explains each. `preset` supplies the values of omitted options."""

    preset: str = _choice_field("full", PRESETS)

    base_optimizer: str = _choice_field("adamw", ("adamw", "sgd"))
    momentum: float = _number_field(0.85, 0, 0.9999)
    update_rms: float = _number_field(1.4, 1e-4, 1e3)
    max_update_rms: float | None = _optional_number_field(None, 1e-4, 1e4)
    embedding_lr_scale: float = _number_field(32.0, 1e-6, 1e4)
    head_lr_scale: float = _number_field(8.0, 1e-6, 1e4)
    norm_lr_scale: float = _number_field(4.0, 1e-6, 1e4)
    max_skipped_steps: int = _integer_field(20)

    oja_targets: Selector = _selector_field("qk")
    oja_layout: str = _choice_field("rows", ("rows", "flat"))
    oja_stage: str = _choice_field("update", ("gradient", "update"))
    oja_delta: float = _number_field(1.0, 1e-4, 1e4)
    oja_tau: float = _number_field(0.25, 0.1, 0.5)

    jacobi_targets: Selector = _selector_field("all")
    precondition_head: bool = _boolean_field(True)
    curvature: str = _choice_field("kronecker", ("kronecker", "fisher", "hessian"))
    block_size: int = _integer_field(_DEFAULT_BLOCK_SIZE, 8_192)
    curvature_decay: float = _number_field(0.95, 0, 0.9999)
    curvature_every: int = _integer_field(5)
    refresh_every: int = _integer_field(40)
    bits: int | None = _choice_field(8, (4, 8, 12, None))
    pivots: str = _choice_field("threshold", ("threshold", "greedy"))
    tolerance: float = _number_field(0.02, 0, 0.999)
    rotations: int = _integer_field(8, 10_000)
    damping: float = _number_field(0.003, 1e-8, 1e3)
    trust_radius: float = _number_field(1.0, 1e-6, 1e9)

    cuda_graphs: bool = _boolean_field(False)

    max_bytes_per_weight: float | None = _optional_number_field(_ADAMW_BYTES_PER_WEIGHT, 1, 1e4)
    momentum_bits: int = _choice_field(16, (8, 16))
    compensation_bits: int = _choice_field(16, (8, 16))
    factored_embeddings: bool = _boolean_field(False)

    # `dataclasses.replace` passes an InitVar's attribute to the constructor, and `fields` does not list it.
    _explicit_options: InitVar[Any] = None

    def __init__(self, *args: Any, _explicit_options: dict[str, Any] | None = None, **options: Any) -> None:
        positional_names = [option.name for option in fields(self)][: len(args)]
        options = dict(**dict(zip(positional_names, args, strict=True)), **options)
        _validate_options(options)
        options = {name: tuple(value) if isinstance(value, list) else value for name, value in options.items()}
        if _explicit_options is not None:
            options = _get_options_after_replace(_explicit_options, options)
        defaults = _resolve_defaults(options)
        vars(self).update(defaults | options, _explicit_options=options)
        self._validate_combination(defaults)

    def _validate_combination(self, defaults: dict[str, Any]) -> None:
        for names, (condition, predicate) in _PRECONDITIONS.items():
            for name in names.split():
                if (value := getattr(self, name)) != defaults[name] and not predicate(self):
                    raise ValueError(f"SpecPrec option {name}={value!r} would have no effect: it needs {condition}.")
        if self.curvature != "kronecker" and self.block_size > _MAX_COORDINATE_BLOCK_SIZE:
            raise ValueError(
                f"SpecPrec option block_size={self.block_size} must be at most {_MAX_COORDINATE_BLOCK_SIZE} with "
                f"curvature={self.curvature}, whose state takes 8 * block_size bytes per weight."
            )
        if self.base_optimizer == "sgd" and self.curvature == "kronecker" and self.jacobi_targets != "none":
            raise ValueError(
                "base_optimizer=sgd needs curvature=fisher or curvature=hessian: the kronecker update takes steps of "
                "AdamW's size, for which SGD's learning rate is far too high."
            )

    def get_state_budget(self, weight_count: int) -> float | None:
        """The bytes that the state may take. The default limit exempts small models, and a raised `block_size`."""
        is_exempt = weight_count <= _MAX_UNBUDGETED_WEIGHT_COUNT or self.block_size > _DEFAULT_BLOCK_SIZE
        if self.max_bytes_per_weight is None or (is_exempt and self.max_bytes_per_weight == _ADAMW_BYTES_PER_WEIGHT):
            return None
        return self.max_bytes_per_weight * weight_count

    def with_options(self, **options: Any) -> "SpecPrecConfig":
        """Return a copy with `options` overridden. A new preset does not change explicitly set options."""
        return SpecPrecConfig(**vars(self)["_explicit_options"] | options)

    def with_defaults(self, **options: Any) -> "SpecPrecConfig":
        """Return a copy in which `options` replace the preset's values, but not those that were set explicitly."""
        config = copy.copy(self)
        vars(config).update(options | vars(self)["_explicit_options"])
        return config

    def with_optim_args(self, optim_args: str | None) -> "SpecPrecConfig":
        return self.with_options(**parse_optim_args(optim_args))

    def to_dict(self) -> dict[str, Any]:
        return {option.name: getattr(self, option.name) for option in fields(self)}

    def to_json(self) -> str:
        """Serialize the options that were set explicitly. `to_dict` returns all options."""
        explicit_options = vars(self)["_explicit_options"]
        return json.dumps({name: value for name, value in self.to_dict().items() if name in explicit_options}, indent=2)

    @classmethod
    def from_dict(cls, options: dict[str, Any]) -> "SpecPrecConfig":
        return cls(**options)

    @classmethod
    def from_json(cls, text: str | bytes) -> "SpecPrecConfig":
        return cls(**json.loads(text))


def _resolve_defaults(options: dict[str, Any]) -> dict[str, Any]:
    """Return every option's default under the `preset`, `jacobi_targets` and `curvature` in `options`."""
    defaults = {option.name: option.default for option in fields(SpecPrecConfig)}
    defaults |= PRESETS[options.get("preset", "full")]
    whitens_all = options.get("jacobi_targets", "all") == "all" and options.get("curvature", "kronecker") == "kronecker"
    if not whitens_all and "oja_targets" not in PRESETS[options.get("preset", "full")]:
        # Without whitening, nothing else removes a matrix's dominant direction.
        defaults["oja_targets"] = "all"
    if options.get("curvature", defaults["curvature"]) in ("fisher", "hessian"):
        # Per-coordinate blocks take 8 * block_size bytes per weight, and the inverse needs more damping than its root.
        defaults |= {"block_size": 32, "damping": 0.01}
    return defaults


def _get_options_after_replace(old_options: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """Return the explicit options after `dataclasses.replace`, which passes the `values` of all fields."""
    old_values = _resolve_defaults(old_options) | old_options
    options = old_options | {name: value for name, value in values.items() if value != old_values[name]}
    for name, value in (_resolve_defaults(options) | options).items():
        if value != values[name]:
            raise ValueError(
                f"dataclasses.replace cannot tell whether {name}={values[name]!r} is explicit or should change to the "
                f"new default, {value!r}. Use config.with_options(...) to change preset or curvature."
            )
    return options


def as_config(config: SpecPrecConfig | dict[str, Any] | None) -> SpecPrecConfig:
    if isinstance(config, SpecPrecConfig):
        return config
    if config is None or isinstance(config, dict):
        return SpecPrecConfig(**(config or {}))
    raise TypeError(f"Expected a SpecPrecConfig or a dict of its options; got {config!r}.")


def parse_optim_args(optim_args: str | None) -> dict[str, Any]:
    """Parse Trainer's `name=value,name=value` and validate each option separately. A value may contain commas."""
    options: dict[str, Any] = {}
    for item in filter(None, re.split(r"\s*,\s*(?=\w+\s*=)", (optim_args or "").strip(" ,"))):
        name, separator, text = (part.strip() for part in item.partition("="))
        if not separator:
            raise ValueError(f"optim_args takes name=value pairs, such as 'preset=lean,bits=12'; got {item!r}.")
        if name in options:
            raise ValueError(f"optim_args sets {name!r} twice.")
        options[name] = text if name.endswith("_targets") else _parse_value(text)
    _validate_options(options)
    return options


def _validate_options(options: dict[str, Any]) -> None:
    metadata = {option.name: option.metadata for option in fields(SpecPrecConfig)}
    for name, value in options.items():
        if name not in metadata:
            hint = "".join(f" Did you mean {match!r}?" for match in difflib.get_close_matches(name, metadata, 1))
            raise ValueError(f"Unknown SpecPrec option {name!r}.{hint} The options are: {', '.join(metadata)}.")
        if not metadata[name]["is_valid"](value):
            raise ValueError(f"SpecPrec option {name}={value!r} must be {metadata[name]['expected']}.")


def _parse_value(text: str) -> Any:
    for number_type in (int, float):
        try:
            return number_type(text)
        except ValueError:
            continue
    return {"none": None, "true": True, "false": False}.get(text.lower(), text)
