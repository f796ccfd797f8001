"""With `curvature=hessian`: when the Hessian is measured, and how its products reach the buckets."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..algorithms.experimental.hessian import compute_hessian_products
from ..algorithms.schedule import get_phase
from ..distributed.dtensor import DTensor
from ..distributed.param_handle import ParamHandle
from ..distributed.replicas import sum_across_replicas_
from .planned_optimizer import PlannedOptimizer


def is_measurement_due(optimizer: PlannedOptimizer) -> bool:
    steps = {int(optimizer.state.get(handle.param, {}).get("step", 0)) for handle in _get_handles(optimizer)}
    return any(get_phase(step + 1, optimizer.config).update_factors for step in steps)


def measure_hessian_(optimizer: PlannedOptimizer, compute_loss: Callable[[], Tensor], seed: int) -> None:
    handles = _get_handles(optimizer)
    if any(handle.layout or isinstance(handle.param, DTensor) for handle in handles):
        raise ValueError("curvature=hessian needs second derivatives, which sharded weights do not pass on. Use DDP.")
    params, indices = [handle.param for handle in handles], [handle.param_index for handle in handles]
    probes, products = compute_hessian_products(compute_loss, params, seed)
    sum_across_replicas_(products, params)
    probe_by_index, product_by_index = (dict(zip(indices, tensors, strict=True)) for tensors in (probes, products))
    getters = (lambda h: probe_by_index.get(h.param_index)), (lambda h: product_by_index.get(h.param_index))
    with torch.no_grad():
        for group, _, state, (probe_views, product_views) in optimizer.get_plan().iter_buckets(*getters):
            if (phase := get_phase(group.step + 1, optimizer.config)).update_factors:
                group.rule.update_hessian_(state, probe_views, product_views, phase)


def _get_handles(optimizer: PlannedOptimizer) -> list[ParamHandle]:
    return [handle for handle in optimizer.get_handles() if handle.param.requires_grad and handle.spec.jacobi]
