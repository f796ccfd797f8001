"""One pass over the sample: the alignment, the update's norm, and the new trace."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..ops import dtypes, update_trace
from ..ops.momentum import MomentumOutput
from ..ops.update_trace import TraceOutput
from ..ops.weight_update import Update
from .grad_norm import PARTIAL_SUM_COUNT
from .tiling import Tiling, get_batch_offsets, split_program_id
from .weight_update import load_update

_TINY, _TRACE_DECAY = tl.constexpr(dtypes.TINY), tl.constexpr(update_trace.TRACE_DECAY)
_BLOCK, _PARTIAL_SUM_COUNT = tl.constexpr(1024), tl.constexpr(PARTIAL_SUM_COUNT)


def update_trace_(
    trace: Tensor, update: Update, momentum: MomentumOutput, beta: float, lr: Tensor, mask: Tensor, out: TraceOutput
) -> None:
    assert trace.is_contiguous() and trace.dtype == torch.bfloat16
    direction, numel = update.direction, trace.shape[1:].numel()
    program_count = min(PARTIAL_SUM_COUNT, triton.cdiv(numel, _BLOCK.value))
    update_trace_kernel[(len(trace) * program_count,)](
        trace, Tiling.create(update.momentum), direction.matrices, direction.coefficients, direction.removed,
        update.row_scale, update.momentum, update.momentum_scale, momentum.nesterov, lr, mask, *out, float(beta), numel,
        trace.shape[2], program_count, *update_trace.get_sample_strides(*update.momentum.shape[1:]),
    )  # fmt: skip


@triton.jit(do_not_specialize=["traces", "lrs", "masks", "numel", "column_count", "program_count"])
def update_trace_kernel(
    traces, tiling, directions, coefficients, removed, row_scales, momentums, momentum_scales, nesterovs, lrs, masks,
    alignments, update_sq_norms, beta, numel, column_count, program_count,
    ROW_STRIDE: tl.constexpr, COLUMN_STRIDE: tl.constexpr,
):  # fmt: skip
    matrix, program = split_program_id(program_count)
    is_updated, lr = tl.load(masks + matrix), tl.maximum(tl.load(lrs + matrix), _TINY)
    dots, squares = tl.zeros((_BLOCK,), tl.float32), tl.zeros((_BLOCK,), tl.float32)
    for start in range(program * _BLOCK, numel, program_count * _BLOCK):
        indices = start + tl.arange(0, _BLOCK)
        rows, columns = indices // column_count * ROW_STRIDE, indices % column_count * COLUMN_STRIDE
        whitened, momentum = load_update(
            tiling, directions, coefficients, removed, row_scales, momentums, matrix, rows, columns
        )
        offsets, mask = get_batch_offsets(tiling, matrix, rows, columns)
        previous = tl.load(traces + matrix * numel + indices, mask, 0.0).to(tl.float32)
        dots += (tl.load(nesterovs + offsets, mask, 0.0).to(tl.float32) - beta * momentum) * previous
        update = whitened + tl.load(momentum_scales + matrix) * momentum
        squares += update * update
        trace = _TRACE_DECAY * previous + whitened / lr
        tl.store(traces + matrix * numel + indices, trace.to(tl.bfloat16), mask & is_updated)
    tl.store(alignments + matrix * _PARTIAL_SUM_COUNT + program, tl.where(is_updated, tl.sum(dots) / (1 - beta), 0.0))
    tl.store(update_sq_norms + matrix * _PARTIAL_SUM_COUNT + program, tl.sum(squares))
