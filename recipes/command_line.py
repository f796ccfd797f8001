"""Parses a recipe's arguments from flags or from one JSON config file."""

import argparse
import difflib
import inspect
import json
import math
import sys
from pathlib import Path
from typing import Any, get_args, get_origin, get_type_hints

import torch
from common import TRAINING_DEFAULTS
from transformers import HfArgumentParser

from hf_specprec import SpecPrecTrainingArguments

# Trainer accepts a boolean for these, although their flags are parsed as strings.
_BOOLEAN_OR_STRING_KEYS = ("resume_from_checkpoint", "fsdp", "trackio_static_space_id")


def parse_arguments(recipe_class: type, presets: dict[str, dict], preset_flag: str = "size") -> tuple:
    """Return instances of `recipe_class` and SpecPrecTrainingArguments. `preset_flag` selects the defaults."""
    argument_classes = (recipe_class, SpecPrecTrainingArguments)
    # HfArgumentParser narrows the fields' types, but not the annotations.
    type_hints = get_type_hints(recipe_class) | get_type_hints(SpecPrecTrainingArguments)
    parser = HfArgumentParser(argument_classes, exit_on_error=False)
    preset_parser = argparse.ArgumentParser(add_help=False, exit_on_error=False)
    preset_parser.add_argument(f"--{preset_flag}", dest="preset", choices=presets, default=next(iter(presets)))
    # Without use_cpu, several processes on a machine with no accelerator would train unrelated models.
    defaults = TRAINING_DEFAULTS | {"use_cpu": not torch.accelerator.is_available()}
    flags, structured_values, source = sys.argv[1:], {}, "the command line"
    try:
        if len(flags) == 1 and flags[0].lower().endswith(".json") and not flags[0].startswith("-"):
            source = flags[0]
            flags, structured_values = _convert_config(_read_config(Path(source)), type_hints)
        parser.set_defaults(**defaults | presets[preset_parser.parse_known_args(flags)[0].preset] | structured_values)
        recipe, args = parser.parse_args_into_dataclasses(flags)
        _check_finite(vars(recipe) | vars(args))
    except (argparse.ArgumentError, OSError, ValueError) as error:
        sys.exit(f"Error in {source}: {error}")
    return recipe, args


def _check_finite(values: dict[str, Any]) -> None:
    for key, value in values.items():
        # An infinite max_grad_norm disables clipping.
        if isinstance(value, float) and not math.isfinite(value) and (key, value) != ("max_grad_norm", math.inf):
            raise ValueError(f"{key} must be finite; got {value}.")


def _read_config(path: Path) -> dict[str, Any]:
    config = json.loads(path.read_bytes(), object_pairs_hook=_reject_duplicate_keys)
    if not isinstance(config, dict):
        raise ValueError(f"expected a JSON object that maps flag names to values; got {type(config).__name__}.")
    return _reject_duplicate_keys([(key.replace("-", "_"), value) for key, value in config.items()])


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"duplicate key {key!r}.")
        mapping[key] = value
    return mapping


def _convert_config(config: dict[str, Any], type_hints: dict[str, Any]) -> tuple[list[str], dict[str, Any]]:
    """Return `config` as flags, so that argparse validates it, and the values that no flag can express."""
    flags, structured_values = [], {}
    for key, value in config.items():
        if key not in type_hints or key.startswith("_"):
            suggestions = difflib.get_close_matches(key, type_hints, n=1)
            raise ValueError(f"unknown key {key!r}." + "".join(f" Did you mean {name!r}?" for name in suggestions))
        hint = type_hints[key]
        allowed_types = {get_origin(member) or member for member in (hint, *get_args(hint))}
        match value:
            case bool() if key in _BOOLEAN_OR_STRING_KEYS:
                structured_values[key] = value
            case bool() if bool not in allowed_types:
                raise ValueError(f"{key} is not a boolean option; got {json.dumps(value)}.")
            case str() | int() | float():
                flags.append(f"--{key}={value}")
            case dict() if dict in allowed_types and str in allowed_types:
                flags.append(f"--{key}={json.dumps(value)}")
            case dict() if dict in allowed_types and all(isinstance(item, bool) for item in value.values()):
                structured_values[key] = value
            case list() if list in allowed_types and all(isinstance(item, str) for item in value):
                structured_values[key] = value
            case None if type(None) in allowed_types:
                structured_values[key] = None
            case _:
                raise ValueError(f"{key} must be of type {inspect.formatannotation(hint)}; got {json.dumps(value)}.")
    return flags, structured_values
