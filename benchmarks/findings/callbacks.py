"""Callbacks that measure one property of a run, and store it in `result`."""

import contextlib
from collections import deque
from itertools import islice

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry
from transformers import TrainerCallback

from hf_specprec import describe_targets
from hf_specprec.ops import jacobi, kronecker
from hf_specprec.report.loss_spikes import find_spikes

BLOCK_SIZE = 32
_COVARIANCE_BATCH_COUNT = 32


def _get_mlp_weights(model: torch.nn.Module) -> list[Tensor]:
    return [model.get_parameter(target.name) for target in describe_targets(model) if target.role == "mlp"]


class SpikeCallback(TrainerCallback):
    """With a log at every step: the loss spikes, and the step at which the mean gate is first half open."""

    def on_train_end(self, args, state, control, **kwargs):
        logs = [entry for entry in state.log_history if "loss" in entry]
        gates = [entry.get("specprec/gate", 0) for entry in logs]
        self.result = {
            "spikes": len(find_spikes([entry["loss"] for entry in logs])),
            "opens": next((step for step, gate in enumerate(gates, 1) if gate >= 0.5), None),
        }


class ExplosionCounter:
    """An update explodes if its norm, in a block of 32 weights, is over ten times the median of the previous ten."""

    def __init__(self):
        self.recent_norms, self.exploded_count, self.total_count = deque(maxlen=10), 0, 0

    def add_update(self, update: Tensor) -> None:
        norms = update.reshape(-1, BLOCK_SIZE).norm(dim=1)
        if len(self.recent_norms) == self.recent_norms.maxlen:
            is_bounded = norms <= 10 * torch.stack(list(self.recent_norms)).median(0).values
            self.exploded_count, self.total_count = (
                self.exploded_count + int((~is_bounded).sum()),
                self.total_count + len(norms),
            )
        self.recent_norms.append(norms)

    @property
    def per_million(self) -> float:
        return round(1e6 * self.exploded_count / self.total_count, 1)


class ExplosionCallback(TrainerCallback):
    """Exploding updates of the MLP weights, and the fraction of their blocks that end indefinite."""

    def on_train_begin(self, args, state, control, model, **kwargs):
        self.counter, self.weights = ExplosionCounter(), _get_mlp_weights(model)

    def on_pre_optimizer_step(self, args, state, control, **kwargs):
        self.previous_weights = torch.nn.utils.parameters_to_vector(self.weights).detach()

    def on_optimizer_step(self, args, state, control, optimizer, **kwargs):
        if lr := optimizer.param_groups[0]["lr"]:
            self.counter.add_update(
                (torch.nn.utils.parameters_to_vector(self.weights).detach() - self.previous_weights) / lr
            )

    def on_train_end(self, args, state, control, optimizer, **kwargs):
        self.result = {
            "explosions": self.counter.per_million,
            "indefinite": compute_indefinite_fraction(optimizer, self.weights),
        }


def compute_indefinite_fraction(optimizer: torch.optim.Optimizer, weights: list[Tensor]) -> float:
    """The fraction of the blocks that have a negative eigenvalue. It is 0 for an optimizer without blocks."""
    eigenvalues = [optimizer.state[weight].get("block_eigenvalues", torch.ones(1, 1, 1)) for weight in weights]
    return round(torch.cat([(each < 0).any(-1).flatten() for each in eigenvalues]).float().mean().item(), 4)


class _FlopCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        output = function(*args, **(kwargs or {}))
        if formula := flop_registry.get(function.overloadpacket):
            self.count += formula(*args, **(kwargs or {}), out_val=output)
        elif {torch.Tag.pointwise, torch.Tag.reduction} & set(function.tags):
            self.count += max(value.numel() for value in (output, *args) if isinstance(value, Tensor))
        return output


class FlopCallback(TrainerCallback):
    """The mean FLOPs of a training step: matrix products, and one per element in other arithmetic."""

    def on_train_begin(self, args, state, control, **kwargs):
        self.counter, self.stack = _FlopCounter(), contextlib.ExitStack()
        for manager in (self.counter, sdpa_kernel(SDPBackend.MATH)):
            self.stack.enter_context(manager)

    def on_train_end(self, args, state, control, **kwargs):
        self.stack.close()
        self.result = {"flops": self.counter.count // state.global_step}


class CovarianceCallback(TrainerCallback):
    """The first MLP weight's final residual: on the optimizer's own estimate, and on new gradients' covariance.

    `floor` is what the exact eigenvectors of a second, equally large sample leave of that covariance.
    """

    def on_train_end(self, args, state, control, model, optimizer, train_dataloader, **kwargs):
        weight = _get_mlp_weights(model)[0]
        param_state = optimizer.state[weight]
        prefix = "block" if "block_basis" in param_state else "right"
        basis, covariances = param_state[f"{prefix}_basis"][0], []
        for batch in islice(train_dataloader, 2 * _COVARIANCE_BATCH_COUNT):
            (gradient,) = torch.autograd.grad(model(**batch).loss, weight)
            if prefix == "block":
                vectors = (gradient / gradient.norm()).view(-1, BLOCK_SIZE, 1)
                covariances.append(vectors @ vectors.mT)
            else:
                whitened = kronecker.precondition(param_state["left_inverse_sqrt"], gradient[None], None)
                factor = torch.zeros_like(param_state["right_factor"], dtype=torch.float32)
                kronecker.update_factor_(factor, whitened.mT, rate=factor.new_ones(1, 1, 1))
                covariances.append(factor[0])
        measured, second_sample = torch.stack(covariances).unflatten(0, (2, -1)).mean(1)
        pairs = {
            "own": (param_state[f"{prefix}_factor"][0].float(), basis),
            "measured": (measured, basis),
            "floor": (measured, torch.linalg.eigh(second_sample).eigenvectors.mT),
        }
        self.result = {key: round(jacobi.compute_residual(*pair).mean().item(), 3) for key, pair in pairs.items()}


CALLBACKS = {
    "spikes": SpikeCallback,
    "explosions": ExplosionCallback,
    "flops": FlopCallback,
    "covariance": CovarianceCallback,
}
