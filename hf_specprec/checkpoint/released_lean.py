"""A run that began with the `lean` preset of formats 1 and 2 keeps that preset's storage, so no state is lost."""

from dataclasses import replace
from typing import Any

from ..config import SpecPrecConfig
from ..param_spec import ParamSpec

STORAGE_OPTIONS = {"momentum_bits": 16, "compensation_bits": 16, "factored_embeddings": False}
"""The values that formats 1 and 2, which predate these options, imply."""


def adopt_saved_storage(
    config: SpecPrecConfig, specs: list[ParamSpec], saved_options: dict[str, Any]
) -> tuple[SpecPrecConfig, list[ParamSpec]]:
    """The config and the specs with which to resume. The options that the user has set keep their values."""
    has_released_storage = STORAGE_OPTIONS.items() <= saved_options.items()
    if not has_released_storage or not config.preset == saved_options["preset"] == "lean":
        return config, specs
    config = config.with_defaults(**STORAGE_OPTIONS, block_size=saved_options["block_size"], max_bytes_per_weight=None)
    if not config.factored_embeddings:
        specs = [replace(spec, matrix_specs=()) if spec.factored else spec for spec in specs]
    return config, specs
