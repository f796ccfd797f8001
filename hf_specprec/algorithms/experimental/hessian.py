"""Hessian-vector products with random probes."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel


def compute_hessian_products(
    compute_loss: Callable[[], Tensor], params: list[Tensor], seed: int
) -> tuple[list[Tensor], list[Tensor]]:
    """Random signs z for each parameter, and its part of H·z. Gradients and random streams are unchanged."""
    generator = torch.Generator().manual_seed(seed)
    probes = [(torch.randint(2, param.shape, generator=generator) * 2 - 1).to(param) for param in params]
    accelerators = {param.device for param in params if param.device.type != "cpu"}
    # The fused attention kernels have no second derivative.
    with torch.random.fork_rng(accelerators), torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):
        gradients = torch.autograd.grad(compute_loss(), params, create_graph=True, materialize_grads=True)
        slope = sum((gradient * z).sum().to(params[0].device) for gradient, z in zip(gradients, probes, strict=True))
        assert isinstance(slope, Tensor)
        products = torch.autograd.grad(slope, params, materialize_grads=True)
    return probes, [product.detach().clone(memory_format=torch.contiguous_format) for product in products]
