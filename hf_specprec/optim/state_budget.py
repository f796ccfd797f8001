"""Choose the layout of new parameters' state, so that the whole state fits `max_bytes_per_weight`."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from math import prod

from ..checkpoint import schema
from ..config import SpecPrecConfig
from ..distributed.param_handle import ParamHandle

BlockRatios = dict[int, float | None]
"""The `block_ratio` of each parameter whose layout is decided, by parameter index."""

# From the most memory to the least: the standard layout, the compact one with the same blocks, and smaller blocks.
_BLOCK_RATIOS = (None, 4.0, *(fraction / 2**exponent for exponent in range(11) for fraction in (2.0, 1.5)), 0.0)


def choose_block_ratios(handles: list[ParamHandle], decided: BlockRatios, config: SpecPrecConfig) -> BlockRatios:
    """For the `handles` that are not `decided`: the first ratio that fits the budget, or else takes least memory."""
    new = [handle for handle in handles if handle.param_index not in decided]
    ratio, budget = None, config.get_state_budget(sum(prod(handle.spec.shape) for handle in handles))
    if new and budget is not None:
        budget -= count_state_bytes([handle for handle in handles if handle.param_index in decided], config)
        sizes = {}
        for ratio in _BLOCK_RATIOS:
            ratios = {handle.param_index: ratio for handle in new}
            sizes[ratio] = count_state_bytes(apply_block_ratios(new, ratios), config)
            if sizes[ratio] <= budget:
                break
        ratio = min(sizes, key=sizes.__getitem__)
    return {handle.param_index: ratio for handle in new}


def apply_block_ratios(handles: list[ParamHandle], ratios: Mapping[int, float | None]) -> list[ParamHandle]:
    """The `handles` that `ratios` lists must have standard specs."""
    return [handle._replace(spec=handle.spec.with_block_ratio(ratios.get(handle.param_index))) for handle in handles]


def count_state_bytes(handles: list[ParamHandle], config: SpecPrecConfig) -> int:
    """Summed over the ranks, if the state is sharded."""
    counts = Counter((handle.tensor.dtype, replace(handle.spec, name="")) for handle in handles)
    return sum(
        count * tensor.nbytes
        for (dtype, spec), count in counts.items()
        for tensor in schema.create_meta_state(dtype, spec, config).values()
    )
