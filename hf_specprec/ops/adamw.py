"""PyTorch's fused AdamW, for every parameter that has no preconditioned matrix."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from .dtypes import TINY_NORM, get_accumulation_dtype
from .grad_norm import compute_tensor_sq_norms
from .hyperparameters import Hyperparameters
from .weight_update import apply_update_

# Tensors that the fused operator cannot take directly are copied, this many elements at a time.
_CHUNK_NUMEL = 2**22


class AdamWSettings(NamedTuple):
    lr: float
    decay: float
    """The fraction of the weight that one step removes. It does not grow with a learning-rate multiplier."""
    beta1: float
    beta2: float
    eps: float


class AdamWOperands(NamedTuple):
    """Parameters of one dtype on one device. `indices` selects from `params` and `gradients`."""

    params: Sequence[Tensor | None]
    gradients: Sequence[Tensor | None]
    indices: Sequence[int]
    settings: list[AdamWSettings]
    compensations: Sequence[Tensor | None]
    moments: Sequence[list[Tensor]]
    steps: Tensor
    hyperparameters: Hyperparameters
    """`settings`, on the device."""
    is_controlled: Sequence[bool]
    """Such a parameter's learning rate is known only on the device, and it reports its alignment."""


class _Operand(NamedTuple):
    param: Tensor
    gradient: Tensor
    compensation: Tensor | None
    step: Tensor
    moments: list[Tensor]
    lr: Tensor | None = None
    """Of a controlled parameter, as is `alignment`."""
    alignment: Tensor | None = None


def compute_grad_sq_norm_(operands: AdamWOperands, out: Tensor) -> None:
    gradients = [gradient for index in operands.indices if (gradient := operands.gradients[index]) is not None]
    out.copy_(compute_tensor_sq_norms(gradients).sum() if gradients else out.new_zeros(()))


def step_adamw_(operands: AdamWOperands, grads_are_finite: Tensor) -> None:
    for settings, batch in _group_by_settings(operands).items():
        direct: list[_Operand] = []
        staged: list[_Operand] = []
        for operand in batch:
            (direct if operand.lr is None and _is_dense(operand) else staged).append(operand)
        if direct:
            _run_adamw_(direct, settings, grads_are_finite)
        _step_in_chunks_(_run_adamw_, staged, settings, grads_are_finite)


def step_sgd_(operands: AdamWOperands, grads_are_finite: Tensor) -> None:
    """SGD with AdamW's first beta as its momentum, and decoupled weight decay."""
    for settings, batch in _group_by_settings(operands).items():
        _step_in_chunks_(_run_sgd_, batch, settings, grads_are_finite)


def _group_by_settings(operands: AdamWOperands) -> dict[AdamWSettings, list[_Operand]]:
    batches = defaultdict(list)
    columns = operands.indices, operands.settings, operands.compensations, operands.steps.unbind(), operands.moments
    inputs = operands.hyperparameters
    for position, (index, settings, compensation, step, moments) in enumerate(zip(*columns, strict=True)):
        param, gradient = operands.params[index], operands.gradients[index]
        if param is not None and gradient is not None:
            if param.is_complex():
                param, gradient, *moments = map(torch.view_as_real, (param, gradient.resolve_conj(), *moments))
            operand = _Operand(param, gradient, compensation, step, moments)
            if operands.is_controlled[position]:
                operand = operand._replace(lr=inputs.lr[position, 0, 0], alignment=inputs.alignment[position, 0, 0])
                settings = settings._replace(lr=1.0)
            batches[settings].append(operand)
    return batches


def _run_adamw_(batch: list[_Operand], settings: AdamWSettings, grads_are_finite: Tensor) -> None:
    params, gradients, _, steps, moments, *_ = map(list, zip(*batch, strict=True))
    exp_avgs, exp_avg_sqs = map(list, zip(*moments, strict=True))
    adamw(
        params, gradients, exp_avgs, exp_avg_sqs, [], steps,
        fused=True, found_inf=(~grads_are_finite).float(), amsgrad=False, maximize=False,
        lr=settings.lr, weight_decay=settings.decay and settings.decay / settings.lr,
        beta1=settings.beta1, beta2=settings.beta2, eps=settings.eps,
    )  # fmt: skip


def _run_sgd_(batch: list[_Operand], settings: AdamWSettings, grads_are_finite: Tensor) -> None:
    params, gradients, _, _, moments, *_ = map(list, zip(*batch, strict=True))
    sgd(
        params, gradients, [buffer if settings.beta1 else None for (buffer,) in moments],
        fused=True, found_inf=(~grads_are_finite).float(), nesterov=False, maximize=False,
        lr=settings.lr, weight_decay=0.0, momentum=settings.beta1, dampening=0.0,
    )  # fmt: skip


def _is_dense(operand: _Operand) -> bool:
    """The fused operator walks memory, and would pair the wrong elements if the layouts differed or had gaps."""
    dtype, tensors = get_accumulation_dtype(operand.param.dtype), (operand.param, operand.gradient, *operand.moments)
    return all(tensor.dtype == dtype and tensor.is_contiguous() for tensor in tensors)


def _step_in_chunks_(run_: Callable, batch: list[_Operand], settings: AdamWSettings, grads_are_finite: Tensor) -> None:
    for chunk in _split_into_chunks(batch):
        copies = list(map(_copy_to_dense, chunk))
        for operand, copy in zip(chunk, copies, strict=True):
            if operand.alignment is not None:
                operand.alignment.add_(_compute_alignment(copy).where(grads_are_finite, 0.0))
        # Stepping a zero tensor at a negated learning rate leaves the update in it.
        run_(copies, settings._replace(lr=-settings.lr, decay=0.0), grads_are_finite)
        for operand, copy in zip(chunk, copies, strict=True):
            torch._foreach_copy_(operand.moments, copy.moments)
            if operand.lr is not None:
                copy.param.mul_(operand.lr)
        params, _, compensations, *_ = map(list, zip(*chunk, strict=True))
        decay_factors = [1 - settings.decay * grads_are_finite.float()] * len(chunk) if settings.decay else None
        apply_update_(params, compensations, [copy.param for copy in copies], decay_factors, grads_are_finite)
    for operand in batch:
        operand.step.add_(grads_are_finite)


def _compute_alignment(operand: _Operand) -> Tensor:
    """The gradient's dot product with the direction of the previous update."""
    exp_avg, exp_avg_sq = operand.moments
    direction = exp_avg_sq.sqrt().add_(TINY_NORM)
    return torch.div(exp_avg, direction, out=direction).mul_(operand.gradient).sum()


def _copy_to_dense(operand: _Operand) -> _Operand:
    dtype = get_accumulation_dtype(operand.param.dtype)
    gradient, *moments = (tensor.to(dtype).contiguous() for tensor in (operand.gradient, *operand.moments))
    # The fused operator increments the step, and a parameter can span several chunks.
    return _Operand(torch.zeros_like(moments[0]), gradient, None, operand.step.clone(), moments)


def _split_into_chunks(batch: list[_Operand]) -> Iterator[list[_Operand]]:
    chunk: list[_Operand] = []
    numel = 0
    for param, gradient, compensation, step, moments, *control in batch:
        row_count = len(torch.atleast_1d(param))
        length = max(1, _CHUNK_NUMEL * row_count // max(1, param.numel()))
        for start in range(0, row_count, length):
            rows = slice(start, start + length) if param.ndim else ...
            compensation_rows = None if compensation is None else compensation[rows]
            moment_rows = [moment[rows] for moment in moments]
            chunk.append(_Operand(param[rows], gradient[rows], compensation_rows, step, moment_rows, *control))
            if (numel := numel + chunk[-1].param.numel()) >= _CHUNK_NUMEL // 2:
                yield chunk
                chunk, numel = [], 0
    if chunk:
        yield chunk
