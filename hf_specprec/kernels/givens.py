"""The elementwise work of a round of rotations."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..ops import givens
from ..ops.batched import frobenius_norm
from .tiling import split_program_id

_MAX_ROW_NORM = tl.constexpr(givens.MAX_ROW_NORM)
_MAX_TANGENT = tl.constexpr(givens.MAX_TANGENT)
_MAX_SPECTRAL_NORM = tl.constexpr(givens.MAX_SPECTRAL_NORM)


def compute_half_angles(rotated: Tensor, tolerance: float, damping: float, bits: int | None) -> tuple[Tensor, Tensor]:
    """Two passes: the first finds each row's scale, and the second writes the angles."""
    rotated, (count, size, _) = rotated.contiguous(), rotated.shape
    side = min(32, triton.next_power_of_2(size))
    strip_count = triton.cdiv(size, side)
    row_scales, skew = rotated.new_empty(count, size, dtype=torch.float32), torch.empty_like(rotated)
    rotation_counts, diagonal = row_scales.new_empty(count, strip_count), rotated.diagonal(dim1=1, dim2=2).contiguous()
    for write in (False, True):
        half_angle_kernel[(count * strip_count,)](
            rotated, diagonal, row_scales, skew, rotation_counts, float(tolerance), float(damping),
            write, 2**bits if bits else 0, size, side,
        )  # fmt: skip
    return skew, rotation_counts.sum(1)


def compute_cayley_terms_(skew: Tensor, square: Tensor, fourth_power: Tensor) -> Tensor:
    (count, size, _), first_term = skew.shape, torch.empty_like(skew)
    block = min(4096, max(128, triton.next_power_of_2(size * size)))
    cayley_terms_kernel[(count * triton.cdiv(size * size, block),)](
        skew, square, fourth_power, frobenius_norm(fourth_power), first_term, size, block
    )
    return first_term


@triton.jit
def half_angle_kernel(
    rotated, diagonals, row_scales, skew, rotation_counts, tolerance, damping,
    WRITE: tl.constexpr, QUANT_SCALE: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    block, strip = split_program_id((SIZE + BLOCK - 1) // BLOCK)
    entries, diagonal, scales = rotated + block * SIZE * SIZE, diagonals + block * SIZE, row_scales + block * SIZE
    p = (strip * BLOCK + tl.arange(0, BLOCK))[:, None]
    d_p = tl.load(diagonal + p, p < SIZE, 0.0).to(tl.float32)
    root_p = tl.sqrt(tl.abs(d_p) + damping)
    sums = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, SIZE, BLOCK):
        q = (start + tl.arange(0, BLOCK))[None, :]
        mask, is_upper = (p < SIZE) & (q < SIZE), p < q
        d_q = tl.load(diagonal + q, q < SIZE, 0.0).to(tl.float32)
        # Both halves of T come from the upper triangle, since rounding leaves R not quite symmetric.
        upper = tl.load(entries + (p * SIZE + q), mask & (start >= strip * BLOCK), 0.0)
        lower = tl.load(entries + (q * SIZE + p), mask & (start <= strip * BLOCK), 0.0)
        entry, gap = tl.where(is_upper, upper, lower).to(tl.float32), tl.where(is_upper, d_q - d_p, d_p - d_q)
        # The product is symmetric in p and q, so both halves select the same pairs.
        is_selected = (tl.abs(entry) > tolerance * (root_p * tl.sqrt(tl.abs(d_q) + damping))) & (p != q)
        tangent = tl.minimum(tl.maximum(tl.where(is_selected, 2 * entry / gap, 0.0), -_MAX_TANGENT), _MAX_TANGENT)
        cosine = tl.rsqrt(1 + tangent * tangent)
        t = tangent * cosine / (1 + cosine + tl.sqrt(2 + 2 * cosine))
        if WRITE:
            t *= tl.minimum(tl.load(scales + p, p < SIZE, 0.0), tl.load(scales + q, q < SIZE, 0.0))
            if QUANT_SCALE:
                t = tl.floor(t * QUANT_SCALE + 0.5) / QUANT_SCALE
            pointers = skew + block * SIZE * SIZE + (p * SIZE + q)
            tl.store(pointers, tl.where(is_upper, t, -t).to(skew.dtype.element_ty), mask)
            sums += tl.where(is_upper & (t != 0), 1.0, 0.0)
        else:
            sums += t * t
    if WRITE:
        tl.store(rotation_counts + tl.program_id(0), tl.sum(sums))
    else:
        sq_norm = tl.maximum(tl.sum(sums, 1, keep_dims=True), _MAX_ROW_NORM * _MAX_ROW_NORM)
        tl.store(scales + p, tl.rsqrt(sq_norm) * _MAX_ROW_NORM, p < SIZE)


@triton.jit
def cayley_terms_kernel(skew, square, fourth_power, norms, first_term, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    block, tile = split_program_id((SIZE * SIZE + BLOCK - 1) // BLOCK)
    indices = tile * BLOCK + tl.arange(0, BLOCK)
    offsets, mask = block * SIZE * SIZE + indices, indices < SIZE * SIZE
    bound = tl.sqrt(tl.sqrt(tl.load(norms + block).to(tl.float32)))
    scale = tl.floor(16 / tl.maximum(bound / _MAX_SPECTRAL_NORM, 1.0) + 1e-4) / 16
    scaled_square = tl.load(square + offsets, mask, 0.0).to(tl.float32) * (scale * scale)
    term = scaled_square - 2 * scale * tl.load(skew + offsets, mask, 0.0).to(tl.float32)
    term += tl.where(indices % (SIZE + 1) == 0, 1.0, 0.0)
    tl.store(first_term + offsets, term.to(first_term.dtype.element_ty), mask)
    if scale < 1:
        scaled_fourth = tl.load(fourth_power + offsets, mask, 0.0).to(tl.float32) * (scale * scale * scale * scale)
        tl.store(square + offsets, scaled_square.to(square.dtype.element_ty), mask)
        tl.store(fourth_power + offsets, scaled_fourth.to(fourth_power.dtype.element_ty), mask)
