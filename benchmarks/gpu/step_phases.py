"""The cost of `optimizer.step()` in each phase: wall-clock, host and device time, and launches."""

import time
from collections import defaultdict
from statistics import fmean

import torch
from torch.autograd import DeviceType

from hf_specprec.algorithms.schedule import get_phase
from hf_specprec.optim.optimizer import SpecPrec

from ..timing import LATE_STEP, get_synchronized_time, set_step_count


def measure_phases(optimizer: torch.optim.Optimizer, step_count: int) -> dict:
    """`ms` is the mean wall-clock time of `step_count` steps, each from an idle device to an idle device.

    SpecPrec's steps start at about step 1,000. Device time is the sum of the kernels' durations in one profiled step.
    """
    optimizer.step()
    if isinstance(optimizer, SpecPrec):
        set_step_count(optimizer, LATE_STEP)
    # Two cycles, since each phase runs eagerly once and is captured at its second step.
    for _ in range(2 * _get_cycle_length(optimizer) + 1):
        optimizer.step()

    timings = defaultdict(list)
    for _ in range(step_count):
        phase, start = _get_next_phase(optimizer), get_synchronized_time()
        optimizer.step()
        host_seconds = time.perf_counter() - start
        timings[phase].append((get_synchronized_time() - start, host_seconds))

    phases = {}
    for _ in range(step_count):
        if (phase := _get_next_phase(optimizer)) in phases or phase not in timings:
            optimizer.step()
            continue
        wall_ms, host_ms = (round(1e3 * fmean(column), 2) for column in zip(*timings[phase], strict=True))
        phases[phase] = {"steps": len(timings[phase]), "wall ms": wall_ms, "host ms": host_ms} | _profile_step(
            optimizer
        )
    mean_ms = 1e3 * fmean(wall for pairs in timings.values() for wall, _ in pairs)
    return {"ms": round(mean_ms, 2), "phases": dict(sorted(phases.items(), key=lambda item: -item[1]["steps"]))}


def _get_cycle_length(optimizer: torch.optim.Optimizer) -> int:
    return optimizer.config.refresh_every + 1 if isinstance(optimizer, SpecPrec) else 1


def _get_next_phase(optimizer: torch.optim.Optimizer) -> str:
    if not isinstance(optimizer, SpecPrec):
        return "update"
    phase = get_phase(optimizer.step_count + 1, optimizer.config)
    return "update" + " + factors" * phase.update_factors + " + basis" * phase.update_basis


def _profile_step(optimizer: torch.optim.Optimizer) -> dict:
    get_synchronized_time()
    with torch.profiler.profile() as profile:
        optimizer.step()
        get_synchronized_time()
    events = [event for event in profile.profiler.kineto_results.events() if not event.is_user_annotation()]
    kernels = [event for event in events if event.device_type() == DeviceType.CUDA]
    launches = [event for event in events if event.device_type() == DeviceType.CPU and "Launch" in event.name()]
    device_ms = sum(event.duration_ns() for event in kernels) / 1e6
    return {"device ms": round(device_ms, 2), "kernels": len(kernels), "launches": len(launches)}
