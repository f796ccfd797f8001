"""The time and the memory of `optimizer.step()`."""

import time
from collections.abc import Callable
from itertools import count

import torch

from hf_specprec.algorithms.schedule import get_phase
from hf_specprec.optim.optimizer import SpecPrec

_WARMUP_STEPS, LATE_STEP = 3, 1_000


def get_synchronized_time() -> float:
    """The time, once the device has caught up."""
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()


def set_step_count(optimizer: SpecPrec, step_count: int) -> None:
    """Move the schedule of the hidden matrices, so that the next step is number `step_count` + 1."""
    optimizer.step_count = step_count
    optimizer.get_plan().steps.fill_(step_count)


def measure_late_step_seconds(
    optimizer: torch.optim.Optimizer, set_gradients: Callable[[int], None], step_count: int
) -> float:
    """The mean of `step_count` steps. SpecPrec's is of one whole cycle of basis updates, from about step 1,000."""
    seconds = []
    for step in count():
        if isinstance(optimizer, SpecPrec) and step == _WARMUP_STEPS - 1:
            set_step_count(optimizer, LATE_STEP)
            step_count = optimizer.config.refresh_every
        if step == _WARMUP_STEPS + step_count:
            break
        set_gradients(step)
        start = get_synchronized_time()
        optimizer.step()
        seconds.append(get_synchronized_time() - start)
    return sum(seconds[_WARMUP_STEPS:]) / step_count


def measure_working_memory(optimizer: torch.optim.Optimizer, step_count: int = 1) -> int:
    """The most bytes that steps allocate beyond the state. SpecPrec's step updates the factors and the basis."""
    if isinstance(optimizer, SpecPrec):
        phases = (get_phase(step, optimizer.config) for step in count(2))
        set_step_count(optimizer, next(each.step for each in phases if each.update_factors and each.update_basis) - 1)
        optimizer.get_plan()
    return measure_peak_allocation(lambda: [optimizer.step() for _ in range(step_count)])


def measure_peak_allocation(work: Callable[[], object]) -> int:
    if torch.accelerator.is_available():
        torch.accelerator.reset_peak_memory_stats()
        before = torch.accelerator.memory_allocated()
        work()
        return torch.accelerator.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = torch.tensor([0] + [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])
    return int(changes.cumsum(0).max())
