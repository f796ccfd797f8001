"""Ablations: changes to the method that exist only to be measured, applied by patching its functions."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from unittest import mock

import torch
from torch import Tensor

from hf_specprec.algorithms.experimental import oja_filter, signed_inverse
from hf_specprec.algorithms.kronecker_update import KroneckerUpdate
from hf_specprec.algorithms.protocol import Bucket
from hf_specprec.algorithms.state import State
from hf_specprec.ops import jacobi, oja
from hf_specprec.ops.batched import row_norms

Patch = tuple[object, str, object]
"""The arguments of `mock.patch.object`."""

_ORIGINAL_GATE, _ORIGINAL_DIAGONALIZE = oja.compute_gate, jacobi.diagonalize
_ORIGINAL_INVERSE = signed_inverse.apply_signed_inverse


def _compute_gate_without_log(state: oja.GateState, width: Tensor, delta: float, tau: float) -> Tensor:
    return _ORIGINAL_GATE(state._replace(sample_count=state.sample_count * width.log()), width, delta, tau)


def _compute_hard_gate(state: oja.GateState, width: Tensor, delta: float, tau: float) -> Tensor:
    return (state.sample_count >= oja.compute_critical_sample_count(state.ratio, width, delta)).float()


def _compute_open_gate(state: oja.GateState, width: Tensor, delta: float, tau: float) -> Tensor:
    return torch.ones_like(state.gate)


def _compute_timed_gate(midpoint: int, state: oja.GateState, width: Tensor, delta: float, tau: float) -> Tensor:
    return torch.sigmoid((state.measurement_count / midpoint - 1) / tau)


def _shrink_without_tracking_(state: State, samples: Tensor, mask: Tensor, delta: float) -> None:
    eigenvector = state["oja_eigenvector"]
    oja.shrink_(samples, eigenvector, oja.project(samples, eigenvector), state["oja_gate"])


def _shrink_by_reciprocal_(state: State, samples: Tensor, mask: Tensor, delta: float) -> None:
    eigenvector = state["oja_eigenvector"]
    oja.update_eigenvector_(eigenvector, samples, oja.project(samples, eigenvector), mask, delta)
    coefficients = oja.project(samples, eigenvector).coefficients
    samples.addcmul_(coefficients * state["oja_gate"] / (state["oja_ratio"] + 1e-8), eigenvector, value=-1)


def _shrink_before_tracking_(state: State, samples: Tensor, mask: Tensor, delta: float) -> None:
    oja.apply_oja_(samples, state["oja_eigenvector"], state["oja_gate"], mask, delta)


def _diagonalize_from_identity(blocks: Tensor, basis: Tensor, *args) -> tuple[Tensor, Tensor, Tensor]:
    identity = torch.eye(blocks.shape[-1], dtype=blocks.dtype, device=blocks.device)
    return _ORIGINAL_DIAGONALIZE(blocks, identity.expand_as(blocks), *args)


def _apply_unsigned_inverse(vectors: Tensor, basis: Tensor, eigenvalues: Tensor, *args) -> Tensor:
    return _ORIGINAL_INVERSE(vectors, basis, eigenvalues.abs(), *args)


def _replace_gate(compute_gate: Callable[..., Tensor]) -> list[Patch]:
    return [(oja, "compute_gate", compute_gate)]


def _replace_correction(correct_samples_: Callable[[State, Tensor, Tensor, float], None]) -> list[Patch]:
    """Replace Oja's correction in both the experimental rules and the default one."""

    def apply_oja_(rule: KroneckerUpdate, bucket: Bucket, whitened: Tensor) -> oja.Direction:
        correct_samples_(bucket.state, whitened, bucket.grad.has_nonzero_grad, rule.config.oja_delta)
        return oja.Direction(whitened, row_norms(whitened))

    return [
        (oja_filter, "correct_samples_", correct_samples_),
        (KroneckerUpdate, "apply_oja_", apply_oja_),
        # The Triton kernels fuse the default correction into the weight update.
        (KroneckerUpdate, "supports_kernels", False),
    ]


_PATCHES: dict[str, list[Patch]] = {
    "no log d": _replace_gate(_compute_gate_without_log),
    "hard gate": _replace_gate(_compute_hard_gate),
    "always on": _replace_gate(_compute_open_gate),
    "random direction": _replace_gate(_compute_open_gate) + _replace_correction(_shrink_without_tracking_),
    "reciprocal shrink": _replace_correction(_shrink_by_reciprocal_),
    "old direction": _replace_correction(_shrink_before_tracking_),
    "cold start": [(jacobi, "diagonalize", _diagonalize_from_identity)],
    "unsigned": [(signed_inverse, "apply_signed_inverse", _apply_unsigned_inverse)],
    "raw signs": [(signed_inverse, "add_noise_margin", lambda eigenvalues, noise: eigenvalues)],
}


def _get_patches(name: str) -> list[Patch]:
    if name.startswith("ramp "):
        return _replace_gate(partial(_compute_timed_gate, int(name.removeprefix("ramp "))))
    if name not in _PATCHES:
        raise ValueError(f"Unknown variant {name!r}; expected 'ramp N' or one of {list(_PATCHES)}.")
    return _PATCHES[name]


@contextlib.contextmanager
def apply_variants(*names: str) -> Iterator[None]:
    """Apply the variants to every optimizer whose first step is in this context. `ramp N` half opens the gate at N."""
    with contextlib.ExitStack() as stack:
        for name in names:
            for patch in _get_patches(name):
                stack.enter_context(mock.patch.object(*patch))
        yield
