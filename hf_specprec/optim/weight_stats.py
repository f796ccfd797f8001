"""What a sample of a parameter shows: whether it is newly initialized, and the rank of its gradient."""

from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from ..distributed.param_handle import ParamHandle

_MAX_SAMPLE_SIDE, _MAX_RANK_SAMPLE_SIDE = 1024, 256
_DUPLICATE_COSINE = 0.999


class WeightStats(NamedTuple):
    is_untrained: bool
    rms: float


def sample_weight_stats(handle: ParamHandle) -> WeightStats:
    """Every rank that shards the parameter must call it."""
    if not prod(handle.spec.shape):
        return WeightStats(True, 0.0)
    sample = _sample_matrix(handle, _MAX_SAMPLE_SIDE)
    is_untrained = looks_untrained(sample if len(handle.spec.shape) > 1 else sample[0])
    return WeightStats(is_untrained, sample.square().mean().sqrt().item())


def estimate_gradient_rank(handle: ParamHandle, gradient: Tensor) -> int:
    """It is the number of examples or tokens in a batch, if they are few. `gradient` is this rank's shard."""
    sample = _sample_matrix(handle._replace(tensor=gradient), _MAX_RANK_SAMPLE_SIDE).cpu().nan_to_num(0.0, 0.0, 0.0)
    return int(torch.linalg.matrix_rank(sample, rtol=torch.finfo(torch.bfloat16).eps / 2))


def _sample_matrix(handle: ParamHandle, max_side: int) -> Tensor:
    shape, specs = handle.spec.shape, handle.spec.matrix_specs if handle.spec.is_hidden else ()
    template = torch.empty(shape, device="meta")
    matrix = specs[0].view(template)[0] if specs else template.view(1, -1, shape[-1] if shape else 1)
    offsets = [
        torch.arange(n, device="cpu") * stride for n, stride in zip(matrix.shape[:2], matrix.stride(), strict=False)
    ]
    rows = (offsets[0].unsqueeze(1) + offsets[1]).flatten() + int(matrix.storage_offset())
    columns = torch.arange(min(max_side, prod(matrix.shape[2:])), device="cpu") * matrix.stride(-1)
    return handle.take(rows[:: max(1, len(rows) // max_side), None] + columns).real.float()


def looks_untrained(weights: Tensor) -> bool:
    """Whether a vector or matrix is constant, or has the spectrum of independent noise."""
    if not weights.numel() or weights.amin() == weights.amax():
        return True
    if weights.ndim < 2:
        return False
    matrix = torch.nn.functional.normalize(weights[weights.any(1)], dim=1)
    # `resize_token_embeddings` appends copies of the mean row, which say nothing about training.
    matrix = matrix[~((matrix @ matrix.T).tril(-1) > _DUPLICATE_COSINE).any(1)]
    rows, columns = matrix.shape
    pair_count = rows * (rows - 1) / 2
    if not pair_count:
        return True
    # Independent rows have a mean squared cosine of 1/columns, with a relative deviation of sqrt(2/pair_count).
    correlation = (matrix @ matrix.T).triu(1).square().sum().item() / pair_count * columns
    return correlation < 1.05 + 6 * (2 / pair_count) ** 0.5
