"""Which steps update the curvature factors, and which update the basis."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ..config import SpecPrecConfig

# Curvature changes fastest at the start, so the interval at step n is n divided by this, up to the configured one.
_STEPS_PER_INTERVAL = 12
# With an integer interval, a weight that has a gradient on every second step could miss every update.
_IRRATIONAL_OFFSET = 1 / math.pi


@dataclass(frozen=True)
class IntervalSchedule:
    """Events that are eventually about `every` steps apart, with no fixed period."""

    every: int
    warmup: bool = True

    def get_interval(self, step: int) -> float:
        """The mean distance between events around `step`."""
        final_interval = self.every + _IRRATIONAL_OFFSET * (self.every > 1)
        return min(final_interval, max(1, step / _STEPS_PER_INTERVAL)) if self.warmup else final_interval

    def includes(self, step: int) -> bool:
        return step == 1 or int(self._count_events(step)) > int(self._count_events(step - 1))

    def _count_events(self, step: int) -> float:
        """The integral of 1/interval."""
        interval = self.get_interval(step)
        return step / interval + self.warmup * _STEPS_PER_INTERVAL * math.log(interval)


class StepPhase(NamedTuple):
    """What a step does besides the update."""

    step: int
    """Counted from 1 since the matrices' state was created."""
    update_factors: bool
    update_basis: bool
    factor_interval: float
    """How many steps one update of the factors stands for."""
    factor_rate: float
    """The weight of that update in a moving average whose memory, in steps, does not depend on the interval."""


def get_phase(step: int, config: SpecPrecConfig) -> StepPhase:
    factors = IntervalSchedule(config.curvature_every)
    basis = IntervalSchedule(config.refresh_every, warmup=config.pivots == "threshold")
    interval = factors.get_interval(step)
    return StepPhase(step, factors.includes(step), basis.includes(step), interval, 1 - config.curvature_decay**interval)
