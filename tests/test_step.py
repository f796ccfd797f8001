"""One oracle for every path: the PyTorch backend in fp32 and in bf16, and the Triton kernels."""

import math
from functools import cache
from itertools import cycle

import oracle
import pytest
import torch
from helpers import SingleMatrixHarness, are_states_equal, compute_rms, copy_state
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from benchmarks.timing import set_step_count
from hf_specprec import SpecPrecConfig, create_optimizer
from hf_specprec.algorithms.state import create_oja_state
from hf_specprec.kernels.backend import TORCH_BACKEND
from hf_specprec.ops import givens
from hf_specprec.optim.optimizer import SpecPrec
from hf_specprec.param_spec import MatrixSpec, ParamSpec

BLOCK_SIZE = 6
pytestmark = pytest.mark.usefixtures("open_loop")
triton_only = pytest.mark.parametrize("device", ["Triton"], indirect=True)


@cache
def generate_stream(rows, columns, steps, seed=0):
    """Correlated noise, and a spike that rotates too fast for the blocks. The mean is steady, then alternates."""
    generator = torch.Generator().manual_seed(seed)

    def sample_normal(*shape):
        return torch.randn(shape, generator=generator)

    left, right = (torch.eye(n) + 0.3 * sample_normal(n, n) / n**0.5 for n in (rows, columns))
    drift, axes = sample_normal(rows, columns), sample_normal(2, columns)
    return [
        left @ sample_normal(rows, columns) @ right
        + 2 * sample_normal(rows, 1) * (math.cos(step / 15) * axes[0] + math.sin(step / 15) * axes[1])
        + 0.5 * drift * (1 if step < 12 else (-1) ** step)
        for step in range(steps)
    ]


def compute_oracle_updates(gradients, lr, **options):
    rows, columns = gradients[0].shape
    start = create_oja_state(1, columns, torch.device("cpu"))["oja_eigenvector"].double().numpy().ravel()
    blocks = math.ceil(rows / BLOCK_SIZE), math.ceil(columns / BLOCK_SIZE)
    updates = oracle.compute_default_updates([g.double().numpy() for g in gradients], start, lr, blocks, **options)
    return torch.stack([torch.from_numpy(update) for update in updates])


def compute_relative_errors(results, expected):
    return (results - expected).norm(dim=(1, 2)) / expected.norm(dim=(1, 2))


@pytest.mark.parametrize(
    ("lr", "steps", "options"),
    [(1e-5, 20, {}), (4.8e-4, 20, {}), (1.0, 90, {}), (4.8e-4, 8, {"max_bytes_per_weight": 4.5, "momentum_bits": 8})],
    ids=str,
)
def test_default_update_matches_the_oracle(lr, steps, options, device):
    harness = SingleMatrixHarness(18, 24, device, lr, block_size=BLOCK_SIZE, **options)
    gradients = generate_stream(18, 24, steps)
    expected = compute_oracle_updates(gradients, lr)
    errors = compute_relative_errors(
        torch.stack([harness.compute_update(gradient) for gradient in gradients]), expected
    )
    assert errors.mean() < 0.03 and errors.max() < 0.07
    if lr == 1:
        assert compute_relative_errors(compute_oracle_updates(gradients, lr, shrinks=False), expected).mean() > 0.25


def create_spec(count, rows, columns, **layout):
    return MatrixSpec(count, rows, columns, oja=True, jacobi=True, **layout)


INTERLEAVED = {"stacked": True, "transposed": True, "groups": 12}
# Each is a parameter's shape, how it is stored, and its specs.
LAYOUTS = {
    "Conv1D, fused": ((12, 36), None, [create_spec(1, 12, 12, transposed=True, row_offset=s) for s in (0, 12, 24)]),
    "q, k and v by head": ((36, 18), None, [create_spec(1, 12, 18, groups=3, row_offset=s) for s in (0, 4, 8)]),
    "experts": ((3, 12, 18), None, [create_spec(3, 12, 18, stacked=True)]),
    "interleaved experts": ((2, 12, 24), None, [create_spec(2, 12, 12, **INTERLEAVED, row_offset=s) for s in (0, 1)]),
    "odd sides": ((15, 5), None, [create_spec(1, 15, 5)]),
    "convolution": ((12, 3, 2, 2), None, [create_spec(1, 12, 12)]),
    "channels last": ((12, 3, 2, 2), lambda t: t.to(memory_format=torch.channels_last), [create_spec(1, 12, 12)]),
    "with gaps": ((12, 18), lambda t: t.repeat(1, 2)[:, 1:19], [create_spec(1, 12, 18)]),
}  # fmt: skip


def create_test_optimizer(weights, specs, lr=1e-4, weight_decay=0.0, **options):
    param_specs = {
        weight: ParamSpec(str(n), "mlp", tuple(weight.shape), tuple(specs), 1.0) for n, weight in enumerate(weights)
    }
    config = SpecPrecConfig(**{"block_size": BLOCK_SIZE} | options)
    return SpecPrec(
        weights, lambda _: param_specs, config, lr=lr, weight_decay=weight_decay, betas=(0.9, 0.999), eps=1e-8
    )


@pytest.mark.parametrize(
    ("layout", "dtype"),
    [
        *zip(LAYOUTS, cycle([torch.bfloat16, torch.float32]), strict=False),
        ("odd sides", torch.float16),
        ("Conv1D, fused", torch.float32),
    ],
    ids=str,
)
def test_every_layout_and_precision_matches_the_oracle(layout, dtype, device):
    """The third step is skipped, and the weight's neighbour in the batch has no gradient on the second."""
    shape, convert_layout, specs = LAYOUTS[layout]
    lr, decay, steps = 4.8e-4, 0.2, 4
    weights = [
        nn.Parameter((convert_layout or torch.clone)(torch.full(shape, 2.0**-11, dtype=dtype, device=device)))
        for _ in "ab"
    ]
    optimizer = create_test_optimizer(weights, specs, lr, decay / lr)
    matrices = [(spec, index) for spec in specs for index in range(spec.matrix_count)]
    streams = [generate_stream(spec.rows, spec.columns, steps, seed) for seed, (spec, _) in enumerate(matrices)]
    for step in range(steps):
        gradient = torch.empty(shape, dtype=dtype, device=device)
        for (spec, index), gradients in zip(matrices, streams, strict=True):
            spec.view(gradient)[index] = gradients[step].view_as(spec.view(gradient)[index]).to(gradient)
        weights[0].grad, weights[1].grad = None if step == 1 else gradient * 3, gradient
        if step == 2:
            before, weights[0].grad = (copy_state(optimizer), weights[1].clone()), gradient * math.inf
            optimizer.step()
            set_step_count(optimizer, step)
            assert are_states_equal(before[0], copy_state(optimizer)) and torch.equal(before[1], weights[1])
            weights[0].grad = gradient
        optimizer.step()
    value = (weights[1].float() + optimizer.state[weights[1]].get("compensation", 0)).cpu()
    for (spec, index), gradients in zip(matrices, streams, strict=True):
        decay_factors = (1 - decay) ** torch.arange(steps - 1, -1, -1).view(-1, 1, 1)
        displacement = -lr * (decay_factors * compute_oracle_updates(gradients, lr)).sum(0)
        result = spec.view(value)[index].reshape(displacement.shape) - 2.0**-11 * (1 - decay) ** steps
        assert compute_rms(result - displacement) < 0.04 * compute_rms(displacement)


@pytest.mark.parametrize(
    ("rows", "columns", "options"),
    [(4, 300, {}), (300, 4, {}), (1, 1, {}), (37, 41, {}), (600, 160, {"block_size": 150}),]
    + [(40, 1100, {"block_size": 50}), (20, 30, {"momentum": 0.95})]
    + [(20, 30, {"oja_targets": "none"}), (20, 30, {"preset": "targeted"})],
    ids=str,
)  # fmt: skip
@pytest.mark.parametrize("transposed", [False, True])
@triton_only
def test_adapters_padding_and_many_tiles_match_the_pytorch_backend(rows, columns, options, transposed, device):
    """No pair is rotated, since rounding changes which are."""

    def compute_displacement(target_device, use_pytorch):
        weight = nn.Parameter(torch.zeros((columns, rows) if transposed else (rows, columns), device=target_device))
        spec = MatrixSpec(
            1, rows, columns, transposed=transposed, oja=options.get("oja_targets") != "none", jacobi=True
        )
        optimizer = create_test_optimizer([weight], [spec], 4.8e-4, tolerance=0.999, **options)
        if use_pytorch:
            optimizer.get_backend = lambda device: TORCH_BACKEND
        for step, gradient in enumerate(generate_stream(rows, columns, 3)):
            weight.grad = (gradient.T if transposed else gradient).contiguous().to(target_device)
            optimizer.step()
            # Later steps are update-only, with the gate open.
            set_step_count(optimizer, 1_000 * (step + 1) + 2)
            optimizer.state[weight].get("oja_gate", torch.ones(1)).fill_(1)
        return weight.detach().cpu()

    result, expected = compute_displacement(device, False), compute_displacement("cpu", True)
    assert compute_rms(result - expected) < 0.015 * compute_rms(expected)


@triton_only
@pytest.mark.parametrize(("size", "bits"), [(2, 8), (7, None), (40, 12), (70, 4)])
def test_angles_match_the_pytorch_backend(size, bits, device):
    noise = torch.randn(2, size, size, generator=torch.Generator().manual_seed(0))
    rotated = (0.05 * (noise + noise.mT) + torch.diag(torch.arange(size) // 2 - 3.0)).bfloat16()
    rotated[0, 1, 1] = rotated[0, 0, 0]
    skew, rotation_count = SpecPrec.get_backend(torch.empty(0, device=device).device).compute_half_angles(
        rotated.to(device), 0.02, 0.003, bits
    )
    expected, count = givens.compute_half_angles(rotated, 0.02, 0.003, bits)
    assert torch.equal(skew, -skew.mT) and expected.any()
    assert (
        compute_rms(skew.cpu() - expected) < 0.01 * compute_rms(expected)
        and (rotation_count.cpu() - count).abs().max() <= 1
    )


@pytest.mark.parametrize(
    "options", [{}, {"oja_stage": "gradient"}, {"preset": "reference"}, {"jacobi_targets": "none"}], ids=str
)
@pytest.mark.parametrize("lr", [1e-4, 1e-3])
def test_an_element_that_never_has_a_gradient_only_decays(options, lr, device):
    layer, mask = nn.Linear(12, 18, bias=False, device=device), torch.rand(18, 12).to(device) < 0.5
    optimizer = create_optimizer(layer, {"oja_targets": "all"} | options, lr=lr, weight_decay=0.1 / lr)
    decayed = layer.weight.detach() * 0.9**4
    for gradient in generate_stream(18, 12, 4):
        layer.weight.grad = gradient.to(device) * mask
        optimizer.step()
    change = (layer.weight - decayed).abs()
    assert change[~mask].max() < 2e-7 and change[mask].median() > lr / 20


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_wrapper_subclass_trains_like_a_plain_tensor(dtype, device):
    """Its `data_ptr()` is 0, as that of torchao's float8 weights is."""

    def compute_update(wrap):
        layer = nn.Linear(12, 18, device=device, dtype=dtype)
        layer.weight, layer.bias = (nn.Parameter(wrap(torch.zeros_like(each))) for each in layer.parameters())
        # No pair is rotated, since rounding changes which are.
        optimizer = create_optimizer(layer, {"tolerance": 0.999}, lr=1e-3)
        for gradient in generate_stream(18, 12, 2):
            layer.weight.grad, layer.bias.grad = gradient.to(device, dtype), gradient[:, 0].to(device, dtype)
            optimizer.step()
        return torch.cat([getattr(each, "a", each).detach().flatten() for each in layer.parameters()])

    expected = compute_update(lambda tensor: tensor)
    assert compute_rms(
        compute_update(lambda tensor: TwoTensor(tensor, tensor.clone())) - expected
    ) < 0.05 * compute_rms(expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_adamw_matches_torch(dtype, device):
    """Aligned and odd sizes, several blocks, an empty tensor, a missing gradient, and a skipped step."""
    shapes, settings = [(), (7,), (0, 3), (16, 8), (3, 6_001)], {"lr": 1e-3, "weight_decay": 0.1, "betas": (0.8, 0.999)}
    params = [nn.Parameter(torch.randn(shape).mul(0.02).to(device, dtype)) for shape in shapes]
    references = [param.detach().cpu().double().requires_grad_() for param in params]
    specs = {param: ParamSpec("param", "other", tuple(param.shape), (), 1.0) for param in params}
    optimizer = SpecPrec(params, lambda _: specs, SpecPrecConfig(), eps=1e-8, **settings)
    reference_optimizer = torch.optim.AdamW(references, **settings)
    for step in range(4):
        for index, (param, reference) in enumerate(zip(params, references, strict=True)):
            param.grad = None if index == step else torch.randn(param.shape).to(param)
            reference.grad = None if param.grad is None else param.grad.cpu().double()
        if step == 2:
            params[-1].grad[0, 0] = math.nan
        else:
            reference_optimizer.step()
        optimizer.step()
    for param, reference in zip(params, references, strict=True):
        value = (param.float() + optimizer.state[param].get("compensation", 0)).cpu().double()
        torch.testing.assert_close(value, reference, rtol=0, atol=1e-7 if dtype == torch.float32 else 3e-6)
        assert optimizer.state[param]["step"] == reference_optimizer.state[reference]["step"].item()


@triton_only
@pytest.mark.parametrize("magnitude", [0.01, 0.3])
def test_cayley_terms_match_the_pytorch_backend(magnitude, device):
    noise = magnitude * torch.randn(3, 20, 20)
    skew = (noise - noise.mT).bfloat16()
    inputs = [skew, square := skew @ skew, square @ square]
    copies = [tensor.to(device, copy=True) for tensor in inputs]
    result = SpecPrec.get_backend(copies[0].device).compute_cayley_terms_(*copies)
    for actual, expected in zip([result, *copies], [givens.compute_cayley_terms_(*inputs), *inputs], strict=True):
        assert compute_rms(actual.cpu() - expected) < 0.01 * compute_rms(expected)
