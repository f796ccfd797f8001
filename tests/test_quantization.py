"""The 8-bit momentum and the 8-bit compensation, on every backend."""

import math

import pytest
import torch
from helpers import SingleMatrixHarness, are_states_equal, compute_rms, copy_state, copy_state_after_skip
from test_step import create_spec, create_test_optimizer
from torch import nn

from hf_specprec import create_optimizer
from hf_specprec.algorithms.momentum_state import read_momentum
from hf_specprec.ops import quantization
from hf_specprec.ops.weight_update import add_compensation


@pytest.mark.parametrize("shape", [(1, 1), (3, 256), (37, 41)])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_code_is_within_half_a_step_of_its_value(shape, transposed):
    values = torch.randn(2, *shape) * 10 ** (-4 * torch.rand(2, *shape))
    values = values.mT if transposed else values
    codes = torch.zeros_like(values, dtype=torch.int8)
    absmax = torch.zeros(2, quantization.get_block_count(values[0].numel()), 1)
    quantization.quantize_(codes, absmax, values, torch.tensor([True, False]))
    result = quantization.dequantize(codes, absmax)
    roots = [each[0].abs().sqrt() * each[0].sign() for each in (result, values)]
    assert (roots[0] - roots[1]).abs().max() <= 0.501 / 127 * values[0].abs().max().sqrt()
    assert not result[1].any() and result.stride() == codes.stride()


@pytest.mark.parametrize("transposed", [False, True])
def test_the_momentum_follows_its_definition_across_tiles_and_padding(transposed, device):
    """The rows' scales span two orders of magnitude, and the last step is skipped."""
    weights = [nn.Parameter(torch.zeros(61, 37, device=device)) for _ in range(2)]
    spec = create_spec(1, *(37, 61) if transposed else (61, 37), transposed=transposed)
    optimizer, expected = create_test_optimizer(weights, [spec], block_size=32, momentum_bits=8), 0
    for _ in range(2):
        gradient = torch.randn(61, 37) * torch.logspace(0, -2, 61)[:, None]
        weights[1].grad, expected = (
            (gradient / gradient.norm()).to(device),
            0.85 * expected + 0.15 * gradient / gradient.norm(),
        )
        optimizer.step()
    momentum = read_momentum(optimizer.state[weights[1]], spec)[0].cpu()
    errors = (momentum.T if transposed else momentum) - expected
    assert (errors.norm(dim=1) < 0.025 * expected.norm(dim=1)).all() and not weights[0].any()
    before, weights[0].grad = copy_state_after_skip(optimizer), weights[1].grad * math.inf
    optimizer.step()
    assert are_states_equal(before, copy_state(optimizer))


def test_an_element_whose_gradient_stops_comes_to_rest_beside_active_ones():
    harness, mask = SingleMatrixHarness(8, 8, momentum_bits=8), torch.rand(8, 8) < 0.5
    harness.compute_update(torch.randn(8, 8))
    for _ in range(60):
        update = harness.compute_update(torch.randn(8, 8) * mask)
    assert not update[~mask].any() and update[mask].all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_updates_below_a_weights_resolution_accumulate(dtype, device):
    """In a hidden matrix and in an embedding, which have different kernels."""
    values = []
    for bits in (16, 8):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(16, 16), nn.Linear(16, 16, bias=False))
        initial = [nn.init.uniform_(weight.detach(), -0.1, 0.1).to(dtype).float() for weight in model.parameters()]
        options = {"compensation_bits": bits, "embedding_lr_scale": 1, "update_rms": 8}
        optimizer = create_optimizer(model.to(device, dtype), options, lr=torch.finfo(dtype).eps / 200)
        for weight in model.parameters():
            weight.grad = torch.randn(16, 16).to(weight)
        for _ in range(2):
            optimizer.step()
        compensations = [optimizer.state[weight]["compensation"] for weight in model.parameters()]
        full = map(add_compensation, (weight.detach() for weight in model.parameters()), compensations)
        values.append([value.cpu() - start for value, start in zip(full, initial, strict=True)])
    assert all(compensation.dtype == torch.int8 for compensation in compensations)
    for expected, actual in zip(*values, strict=True):
        assert 0 < compute_rms(actual - expected) < 0.02 * compute_rms(expected)
    before, model[0].weight.grad = copy_state_after_skip(optimizer), model[0].weight.grad * math.inf
    optimizer.step()
    assert are_states_equal(before, copy_state(optimizer))
