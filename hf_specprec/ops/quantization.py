"""8-bit blockwise codes for a batch of matrices: x = absmax·sign(code)·(code / 127)².

A block is `BLOCK_NUMEL` consecutive elements of one matrix, in memory order. Whitening amplifies the small elements
of a block, which a quadratic code resolves down to 1/16,000 of the largest.
"""

import math

from torch import Tensor
from torch.nn.functional import pad

from .batched import assign_where, is_column_major
from .dtypes import TINY

BLOCK_NUMEL = 256
MAX_CODE = 127
DECAY_ROUNDING_OFFSET = 0.01
"""Rounding to nearest would hold a decaying element at a small code forever. This truncates, up to fp32's error."""


def get_block_count(numel: int) -> int:
    return math.ceil(numel / BLOCK_NUMEL)


def dequantize(codes: Tensor, absmax: Tensor) -> Tensor:
    """In fp32, with the layout of `codes`. `absmax` is shaped (count, block_count, 1)."""
    blocks = _split_into_blocks(codes).float()
    return _merge_blocks(blocks.mul_(blocks.abs()).mul_(absmax / MAX_CODE**2), codes)


def quantize_(codes: Tensor, absmax: Tensor, values: Tensor, mask: Tensor, is_decaying: Tensor | None = None) -> None:
    """Overwrite the matrices in `mask`. `values` and `is_decaying` have the layout of `codes`."""
    blocks = _split_into_blocks(values)
    magnitudes = blocks.abs()
    assign_where(mask, absmax, magnitudes.amax(-1, keepdim=True))
    magnitudes.div_(absmax.clamp(min=TINY)).sqrt_().mul_(MAX_CODE).add_(0.5)
    if is_decaying is not None:
        magnitudes.add_(_split_into_blocks(is_decaying), alpha=DECAY_ROUNDING_OFFSET - 0.5)
    # The conversion to int8 truncates.
    assign_where(mask, codes, _merge_blocks(magnitudes.copysign_(blocks), codes))


def _split_into_blocks(matrices: Tensor) -> Tensor:
    flat = (matrices.mT if is_column_major(matrices) else matrices).flatten(1)
    padding = -flat.shape[1] % BLOCK_NUMEL
    return (pad(flat, (0, padding)) if padding else flat).unflatten(1, (-1, BLOCK_NUMEL))


def _merge_blocks(blocks: Tensor, like: Tensor) -> Tensor:
    flat = blocks.flatten(1)[:, : like[0].numel()].contiguous()
    return flat.view(like.mT.shape).mT if is_column_major(like) else flat.view(like.shape)
