"""Where each parameter's learning-rate multiplier starts, and the range in which the controller may move it."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..algorithms import KroneckerUpdate, get_rule_class
from ..config import SpecPrecConfig
from ..distributed.param_handle import ParamHandle
from ..ops.step_size import get_gain_cutoff_lr
from ..param_spec import ParamSpec

ROLES = ("hidden", "embedding", "head", "norm")
"""The parameters of one role share a multiplier, which pools their evidence."""
MAX_STEP_RATIO = 7.0
"""How far a matrix's update may move from `update_rms`. A seventh of the default is AdamW's RMS on pure noise."""
MAX_GROWN_RMS = 1.5e-3
"""The controller does not lengthen a hidden update past this RMS. A run's first steps would always favour that."""
_FULL_SIDE_LENGTH = 128


class StepRange(NamedTuple):
    """In multiples of the learning rate of the parameter's group."""

    start: float
    minimum: float
    maximum: float
    max_gain: float = 0.0


def get_role_index(spec: ParamSpec, config: SpecPrecConfig) -> int | None:
    """The index in `ROLES` of a parameter that the controller governs."""
    if spec.is_hidden:
        return 0 if _is_whitened(spec, config) else None
    if config.base_optimizer != "adamw" or (spec.lr_scale <= 1 and not _is_whitened(spec, config)):
        return None
    return ROLES.index("head" if spec.role == "tied embedding" else spec.role)


def compute_step_ranges(
    handles: list[ParamHandle],
    lr_ranges: Mapping[int, tuple[float, float]],
    peak_lrs: Sequence[float],
    config: SpecPrecConfig,
) -> dict[int, StepRange]:
    """By parameter index. `lr_ranges` has the first multiplier and the ceiling of embeddings, heads and norms."""
    ranges = {}
    for handle in handles:
        spec, peak_lr = handle.spec, peak_lrs[handle.group_index]
        start, maximum = lr_ranges.get(handle.param_index, (1.0, 1.0))
        minimum, max_gain, is_whitened = min(1.0, start), 0.0, _is_whitened(spec, config)
        # The multiplier at which a matrix's update has the RMS `MAX_GROWN_RMS`.
        reference = MAX_GROWN_RMS / (config.update_rms * peak_lr) if peak_lr else math.inf
        if is_whitened:
            minimum *= min(1.0, reference) / MAX_STEP_RATIO
        if is_whitened and spec.is_hidden:
            # A short side, such as an adapter's, has fewer directions to share an update among.
            sides = spec.matrix_specs[0].rows, spec.matrix_specs[0].columns
            start = math.sqrt(math.prod(min(1, side / _FULL_SIDE_LENGTH) for side in sides))
            minimum, maximum = minimum * start, max(start, min(MAX_STEP_RATIO, reference))
            max_gain = max(0.0, 1 - peak_lr / get_gain_cutoff_lr(spec.matrix_specs[0]))
        if get_role_index(spec, config) is None:
            minimum = maximum = start
        multipliers = start, minimum, maximum
        if (bound := config.max_update_rms) is not None:
            # AdamW's update has an RMS of up to about 1, and is never made shorter than it is.
            limit = bound / config.update_rms if is_whitened else max(1.0, bound)
            multipliers, max_gain = (min(start, limit), min(minimum, limit), min(maximum, limit)), 0.0
        ranges[handle.param_index] = StepRange(*multipliers, max_gain)
    return ranges


def _is_whitened(spec: ParamSpec, config: SpecPrecConfig) -> bool:
    """A fused parameter counts only if all its matrices do, since they share a learning rate."""
    rule_classes = [get_rule_class(matrix_spec, config) for matrix_spec in spec.matrix_specs]
    return bool(rule_classes) and all(issubclass(rule_class, KroneckerUpdate) for rule_class in rule_classes)
