"""Detect loss spikes."""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import median

_WINDOW_SIZE = 10


def find_spikes(losses: Sequence[float]) -> list[int]:
    """Return the indices at which a spike starts. Consecutive spikes count once.

    A loss is a spike if it is not finite, or exceeds the median of the previous ten by 5% and by five times their
    median absolute successive difference.
    """

    def is_spike(index: int) -> bool:
        recent_losses = [loss for loss in losses[max(0, index - _WINDOW_SIZE) : index] if math.isfinite(loss)]
        if not math.isfinite(losses[index]):
            return True
        if len(recent_losses) < 3:
            return False
        median_loss, median_change = (
            median(recent_losses),
            median(abs(current - previous) for previous, current in pairwise(recent_losses)),
        )
        return losses[index] - median_loss > max(0.05 * abs(median_loss), 5 * median_change)

    return [index for index in range(len(losses)) if is_spike(index) and not (index and is_spike(index - 1))]
