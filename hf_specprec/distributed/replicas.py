"""Ranks that each hold the whole model, as under DDP. A step sends nothing, since all compute the same update."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def is_main_process() -> bool:
    return not is_distributed() or dist.get_rank() == 0


def sum_across_replicas_(tensors: list[Tensor], params: list[Tensor]) -> None:
    """Sum each tensor over the ranks if they hold the same `params`. Ranks with separate models share nothing."""
    if not is_distributed():
        return
    checksums: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(checksums, sum(param.sum(dtype=torch.float32).item() for param in params))
    if len(set(checksums)) == 1:
        for tensor in tensors:
            dist.all_reduce(tensor)
