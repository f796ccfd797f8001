"""AdamW for many tensors in one launch, with compensation for 16-bit weights."""

from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from ..ops import dtypes
from ..ops.adamw import AdamWOperands
from .pointer_table import TRITON_DTYPES, has_own_memory
from .tiling import reduce_sum
from .weight_update import apply_update

_TINY_NORM = tl.constexpr(dtypes.TINY_NORM)
_BLOCK = tl.constexpr(2048)
# The norm reads this many blocks per program, which keeps its partial sums few.
_NORM_BLOCKS = tl.constexpr(8)


class TensorTable(NamedTuple):
    """A kernel argument. The upper-case fields are compile-time constants."""

    grad_addresses: Tensor
    rows: Tensor
    """For each tensor: its size, and the addresses of the parameter, its compensation and its two moments."""
    DTYPE: Any
    GRAD_DTYPE: Any
    COMPENSATION_DTYPE: Any
    EXP_AVG_DTYPE: Any
    HAS_COMPENSATION: Any
    ALIGNED: Any


class AdamWTable(NamedTuple):
    tensors: TensorTable
    blocks: Tensor
    """For each program: its tensor, and its index within that."""
    norm_blocks: Tensor
    first_blocks: Tensor
    """For each tensor its first program, and then the number of programs."""
    operands: AdamWOperands


def can_step(tensors: list[Tensor]) -> bool:
    return all(has_own_memory(tensor) and tensor.is_contiguous() for tensor in tensors)


def is_aligned(tensors: list[Tensor]) -> bool:
    return not any(tensor.data_ptr() % 16 or tensor.numel() % 8 for tensor in tensors)


def build_adamw_table(operands: AdamWOperands, grad_addresses: Tensor) -> AdamWTable:
    rows, tensors, device = [], [], operands.steps.device
    for index, compensation, moments in zip(operands.indices, operands.compensations, operands.moments, strict=True):
        param, gradient = operands.params[index], operands.gradients[index]
        assert param is not None and gradient is not None
        rows.append(
            [param.numel(), *(0 if each is None else each.data_ptr() for each in (param, compensation, *moments))]
        )
        tensors += [each for each in (param, gradient, compensation, *moments) if each is not None]
    dtypes = [
        None if each is None else TRITON_DTYPES[each.dtype] for each in (param, gradient, compensation, moments[0])
    ]
    table = TensorTable(
        grad_addresses,
        torch.tensor(rows, dtype=torch.int64, device=device),
        *map(tl.constexpr, (*dtypes, compensation is not None, is_aligned(tensors))),
    )

    def count_blocks(block_numel: int) -> list[int]:
        return [max(1, triton.cdiv(numel, block_numel)) for numel, *_ in rows]

    def enumerate_blocks(block_numel: int) -> Tensor:
        counts = count_blocks(block_numel)
        pairs = np.repeat(np.arange(len(counts)), counts), np.concatenate([np.arange(count) for count in counts])
        return torch.tensor(np.stack(pairs, 1), dtype=torch.int32, device=device)

    first_blocks = torch.tensor([0, *accumulate(count_blocks(_BLOCK.value))], dtype=torch.int32, device=device)
    blocks, norm_blocks = enumerate_blocks(_BLOCK.value), enumerate_blocks((_BLOCK * _NORM_BLOCKS).value)
    return AdamWTable(table, blocks, norm_blocks, first_blocks, operands)


def compute_grad_sq_norm_(table: AdamWTable, out: Tensor) -> None:
    partial_sums = out.new_empty(len(table.norm_blocks))
    tensor_sq_norm_kernel[(len(partial_sums),)](table.tensors, table.norm_blocks, partial_sums)
    torch.sum(partial_sums, 0, out=out)


def step_adamw_(table: AdamWTable, grads_are_finite: Tensor) -> None:
    steps, inputs = table.operands.steps, table.operands.hyperparameters
    steps.addcmul_(inputs.has_grad.view(-1), grads_are_finite)
    partial_sums = steps.new_empty(len(table.blocks))
    adamw_kernel[(len(table.blocks),)](
        table.tensors, table.blocks, steps, grads_are_finite, inputs.lr, inputs.decay_factor,
        inputs.one_minus_beta1, inputs.one_minus_beta2, inputs.log_beta1, inputs.log_beta2, inputs.eps, partial_sums,
    )  # fmt: skip
    if any(table.operands.is_controlled):
        segment_sum_kernel[(len(steps),)](partial_sums, table.first_blocks, inputs.alignment)


@triton.jit
def get_block(table, tensor, block):
    """The offsets of one block of a tensor, and the mask of the valid ones. None is valid without a gradient."""
    numel = tl.load(table.rows + 5 * tensor)
    if table.ALIGNED:
        numel = tl.multiple_of(numel, 8)
    offsets = block.to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    return offsets, (offsets < numel) & (tl.load(table.grad_addresses + tensor) != 0)


@triton.jit
def load_pointer(address, DTYPE: tl.constexpr, ALIGNED: tl.constexpr):
    pointer = tl.load(address).to(tl.pointer_type(DTYPE))
    if ALIGNED:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def compute_bias_correction(step, log_beta):
    """1 - β^step, by a series where the subtraction would cancel."""
    x = step * log_beta
    return tl.where(x > -0.1, -x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4 * (1 + x / 5)))), 1 - tl.exp(x))


@triton.jit
def tensor_sq_norm_kernel(table, blocks, partial_sums):
    tensor, first_block = tl.load(blocks + 2 * tl.program_id(0)), tl.load(blocks + 2 * tl.program_id(0) + 1)
    gradients = load_pointer(table.grad_addresses + tensor, table.GRAD_DTYPE, table.ALIGNED)
    sums = tl.zeros((_BLOCK,), tl.float32)
    for index in tl.static_range(_NORM_BLOCKS):
        offsets, mask = get_block(table, tensor, first_block * _NORM_BLOCKS + index)
        gradient = tl.load(gradients + offsets, mask, 0.0).to(tl.float32)
        sums += gradient * gradient
    tl.store(partial_sums + tl.program_id(0), tl.sum(sums))


@triton.jit
def segment_sum_kernel(values, starts, sums):
    start, stop = tl.load(starts + tl.program_id(0)), tl.load(starts + tl.program_id(0) + 1)
    tl.store(sums + tl.program_id(0), reduce_sum(values + start, stop - start))


@triton.jit
def adamw_kernel(
    table, blocks, steps, grads_are_finite, lrs, decay_factors, one_minus_beta1s, one_minus_beta2s, log_beta1s,
    log_beta2s, epsilons, partial_alignments,
):  # fmt: skip
    tensor, block = tl.load(blocks + 2 * tl.program_id(0)), tl.load(blocks + 2 * tl.program_id(0) + 1)
    offsets, mask = get_block(table, tensor, block)
    mask, row = mask & tl.load(grads_are_finite), table.rows + 5 * tensor
    gradients = load_pointer(table.grad_addresses + tensor, table.GRAD_DTYPE, table.ALIGNED) + offsets
    exp_avgs = load_pointer(row + 3, table.EXP_AVG_DTYPE, table.ALIGNED) + offsets
    exp_avg_sqs = load_pointer(row + 4, tl.float32, table.ALIGNED) + offsets
    gradient = tl.load(gradients, mask, 0.0).to(tl.float32)
    exp_avg, exp_avg_sq = tl.load(exp_avgs, mask, 0.0).to(tl.float32), tl.load(exp_avg_sqs, mask, 0.0)
    previous_direction = exp_avg / (tl.sqrt(exp_avg_sq) + _TINY_NORM)
    tl.store(partial_alignments + tl.program_id(0), tl.sum(gradient * previous_direction))
    exp_avg += tl.load(one_minus_beta1s + tensor) * (gradient - exp_avg)
    exp_avg_sq += tl.load(one_minus_beta2s + tensor) * (gradient * gradient - exp_avg_sq)

    step = tl.load(steps + tensor)
    step_size = tl.load(lrs + tensor) / compute_bias_correction(step, tl.load(log_beta1s + tensor))
    scale = 1 / tl.sqrt(compute_bias_correction(step, tl.load(log_beta2s + tensor)))
    update = step_size * exp_avg / (tl.sqrt(exp_avg_sq) * scale + tl.load(epsilons + tensor))
    weights, compensations = load_pointer(row + 1, table.DTYPE, table.ALIGNED) + offsets, None
    if table.HAS_COMPENSATION:
        compensations = load_pointer(row + 2, table.COMPENSATION_DTYPE, table.ALIGNED) + offsets
    apply_update(weights, compensations, mask, update, tl.load(decay_factors + tensor))
    tl.store(exp_avgs, exp_avg.to(table.EXP_AVG_DTYPE), mask)
    tl.store(exp_avg_sqs, exp_avg_sq, mask)
