"""The state fits its budget, and a compact state trains and resumes as the standard one does."""

import copy
import itertools

import pytest
import torch
from helpers import SingleMatrixHarness, are_states_equal, compute_rms, copy_state, create_llama, generate_gradients
from test_state import create_model, train_model
from torch import nn

from benchmarks.state_size import compute_bytes_per_weight, create_meta_model
from hf_specprec import create_optimizer
from hf_specprec.ops import symmetric

COMPACT = {"max_bytes_per_weight": 1}


def create_meta_stack(shapes, dtype):
    """Repeats of `shapes`, with over a million weights in all."""
    repeat_count = 1 + 10**6 // sum(rows * columns for rows, columns in shapes)
    stack = nn.ModuleList(nn.Linear(columns, rows, False, "meta", dtype) for rows, columns in shapes * repeat_count)
    return nn.ModuleDict({"layers": stack, "head": nn.Linear(8, 2, device="meta", dtype=dtype)})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_default_state_is_no_larger_than_adamws_at_any_width_or_rank(dtype):
    blocks = [[(w, w)] * 4 + [(4 * w, w), (w, 4 * w)] for w in (48, 64, 100, 128, 192, 256, 257, 320, 384, 768)]
    blocks += [[(width, width)] for width in (96, 256, 300)]
    ranks = 4, 16, 31, 32, 48, 64, 128, 256, 512
    blocks += [[(rank, width), (width, rank)] for rank, width in itertools.product(ranks, (1_024, 4_096))]
    blocks += [[(rank, 16_384), (4_096, rank)] for rank in (1, 2)]
    for shapes in blocks:
        assert 2 < compute_bytes_per_weight(create_meta_stack(shapes, dtype)) <= 8, shapes


@pytest.mark.parametrize("name", ["t5-small", "BERT-base", "GPT-2-small", "Llama-8B"])
def test_the_state_of_published_models_fits_the_budget(name):
    model = create_meta_model(name)
    for dtype in (torch.float32, torch.bfloat16):
        assert 2 < compute_bytes_per_weight(model.to(dtype)) <= 8
        assert 1 < compute_bytes_per_weight(model, preset="lean") <= 2.1


@pytest.mark.parametrize("width", [768, 4_096])
def test_lean_fits_its_budget_on_adapters(width):
    for rank in (2, 4, 8, 16, 32, 64, 128, 256):
        model = create_meta_stack([(rank, width), (width, rank)], torch.float32)
        assert 1 < compute_bytes_per_weight(model, preset="lean") <= (2.1 if rank > 2 else 2.3), rank


def test_a_16_bit_model_that_is_mostly_embeddings_fits_the_budget():
    with torch.device("meta"):
        model = create_llama(vocab_size=100_000, hidden_size=128, intermediate_size=512).model.bfloat16()
    assert compute_bytes_per_weight(model) <= 8 < compute_bytes_per_weight(model, max_bytes_per_weight=None)


def test_blocks_shrink_only_as_far_as_the_budget_demands():
    def get_block_size(**options):
        model = create_meta_stack([(256, 256)], torch.float32)
        optimizer = create_optimizer(model, options, lr=1e-3)
        optimizer.get_plan()
        state = optimizer.state[model.layers[0].weight]
        return "standard" if "left_basis" in state else state["left_scaled_basis"].shape[-1]

    sizes = [get_block_size(max_bytes_per_weight=limit) for limit in (None, 15, 9, 8, 4, 1)]
    assert sizes == ["standard", "standard", 256, 128, 64, 4]
    assert get_block_size(block_size=512) == "standard"


@pytest.mark.parametrize("size", [1, 2, 7])
def test_a_packed_triangle_unpacks_to_the_same_matrices(size):
    noise, packed = torch.randn(2, 3, size, size), torch.empty(2, 3, size * (size + 1) // 2)
    symmetric.pack_triangle_(packed, noise + noise.mT)
    assert torch.equal(symmetric.unpack_triangle(packed), noise + noise.mT)


@pytest.mark.parametrize("columns", [8, 40], ids=["blocks", "diagonal"])
def test_a_compact_state_gives_the_standard_update_and_metrics(columns):
    harnesses = [SingleMatrixHarness(8, columns, block_size=4, **options) for options in ({}, COMPACT)]
    for gradient in generate_gradients(8, columns, 12):
        expected, actual = (harness.compute_update(gradient) for harness in harnesses)
    assert compute_rms(actual - expected) < 0.1 * compute_rms(expected)
    expected, actual = (harness.optimizer.diagnostics()["weight"] for harness in harnesses)
    assert actual.keys() == expected.keys() and actual["condition"] == pytest.approx(expected["condition"], rel=0.2)


@pytest.mark.parametrize(("saved_options", "options"), [(COMPACT, COMPACT), ({}, COMPACT), (COMPACT, {})], ids=str)
def test_a_checkpoint_keeps_its_layout_and_resumes_exactly(saved_options, options):
    model = create_model(torch.bfloat16)
    train_model(model, optimizer := create_optimizer(model, saved_options, lr=1e-3))
    resumed = create_optimizer(resumed_model := copy.deepcopy(model), options, lr=1e-3)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert torch.equal(train_model(resumed_model, resumed), train_model(model, optimizer))
    assert are_states_equal(copy_state(resumed), copy_state(optimizer))
    assert resumed.state_bytes() == sum(tensor.nbytes for tensor in copy_state(optimizer).values())


def test_a_compact_adamw_state_follows_the_standard_one(device):
    displacements = []
    for options in ({}, COMPACT):
        model = create_model(torch.bfloat16).to(device)
        weight, optimizer = model[0].weight, create_optimizer(model, options, lr=1e-3)
        nn.init.zeros_(weight)
        for gradient in generate_gradients(9, 8, 3):
            weight.grad = gradient.to(weight)
            optimizer.step()
        displacements.append(weight.detach().float())
    assert optimizer.state[weight]["exp_avg"].dtype == torch.bfloat16
    assert compute_rms(displacements[1] - displacements[0]) < 0.01 * compute_rms(displacements[0])
