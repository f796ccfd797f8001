"""A parameter's state is a flat dict of tensors that callers may edit, and the plan follows their edits."""

import copy
import gc
import itertools
import weakref

import pytest
import torch
from architectures import create_model_and_batch
from helpers import LR, PRESETS, are_states_equal, copy_state, flatten_parameters
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from hf_specprec import create_optimizer
from hf_specprec.algorithms.schedule import get_phase

ADAMW_KEYS = {"step", "exp_avg", "exp_avg_sq"}
COMMON_KEYS = {"momentum_buffer", "grad_sq_norm_ema", "grad_count"}
KRONECKER_KEYS = COMMON_KEYS | {
    *("cosine_sum", "factor_bias_correction", "update_trace"),
    *("left_factor", "left_basis", "left_eigenvalues", "left_rotation_count", "left_inverse_sqrt"),
    *("right_factor", "right_basis", "right_eigenvalues", "right_rotation_count", "right_inverse_sqrt"),
}
LEAN_KEYS = {key.replace("basis", "scaled_basis") for key in KRONECKER_KEYS if not key.endswith(("values", "sqrt"))}
LEAN_KEYS |= {"momentum_absmax"}
FACTORED_KEYS = COMMON_KEYS | {"momentum_absmax", "row_sq_norm_ema", "column_sq_norm_ema"}
BASE_UPDATE_KEYS = COMMON_KEYS | {"second_moment", "update_count"}
FISHER_KEYS = {"block_factor", "block_basis", "block_eigenvalues", "block_rotation_count", "factor_bias_correction"}
OJA_KEYS = {
    *("oja_eigenvector", "oja_gate", "oja_ratio", "oja_ratio_history", "oja_measurement_count", "oja_sample_count")
}
# The keys of the query or key matrix, of the value matrix, and of an MLP matrix.
MATRIX_KEYS = {
    "full": [KRONECKER_KEYS | OJA_KEYS, KRONECKER_KEYS, KRONECKER_KEYS],
    "lean": [LEAN_KEYS | OJA_KEYS] * 3,
    "targeted": [BASE_UPDATE_KEYS | OJA_KEYS, BASE_UPDATE_KEYS, KRONECKER_KEYS],
    "reference": [BASE_UPDATE_KEYS | OJA_KEYS, BASE_UPDATE_KEYS, BASE_UPDATE_KEYS | FISHER_KEYS],
}

parametrize_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
parametrize_presets = pytest.mark.parametrize("preset", PRESETS)


def create_model(dtype=torch.float32):
    """An embedding, two hidden matrices that share a bucket, a third of another shape, biases and a head."""
    torch.manual_seed(0)
    layers = nn.Embedding(9, 8), nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 12), nn.Linear(12, 3)
    return nn.Sequential(*layers).to(dtype)


def create_specprec(model, preset="full"):
    # The multipliers are not part of `state`, and a new optimizer would compute them from the trained weights.
    options = {"preset": preset, "oja_targets": "all", "embedding_lr_scale": 1, "head_lr_scale": 1}
    return create_optimizer(model, options, lr=LR, weight_decay=0.1)


def train_model(model, optimizer, step_count=3, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for _ in range(step_count):
        for parameter in model.parameters():
            parameter.grad = torch.randn(parameter.shape, generator=generator).to(parameter.dtype)
        optimizer.step()
    return flatten_parameters(model)


def start_training(preset="full", dtype=torch.float32):
    model = create_model(dtype)
    train_model(model, optimizer := create_specprec(model, preset), seed=1)
    return model, optimizer


def edit_state(optimizer, edit, excluded_keys=()):
    for state in optimizer.state.values():
        for key in state.keys() - set(excluded_keys):
            edit(state, key)


def assert_same_training(actual, expected):
    """Both are (model, optimizer). The comparison uses `state_dict`, so a stale one fails."""
    assert torch.equal(train_model(*actual), train_model(*expected))
    assert are_states_equal(copy_state(actual[1]), copy_state(expected[1]))


def replace_with_clone(state, key):
    state[key] = state[key].clone()


def replace_data(state, key):
    state[key].data = state[key].clone()


ZEROING_EDITS = {
    "in_place": lambda state, key: state[key].zero_(),
    "through_data": lambda state, key: state[key].data.zero_(),
    "zeros_like": lambda state, key: state.update({key: torch.zeros_like(state[key])}),
}


@parametrize_dtypes
@parametrize_presets
def test_keys_are_those_of_format_3(preset, dtype):
    """Checkpoints contain these keys. A change needs a new FORMAT_VERSION and a migration."""
    model = create_model_and_batch("gpt2", num_hidden_layers=1)[0].to(dtype)
    train_model(model, optimizer := create_optimizer(model, {"preset": preset}, lr=LR), 1)
    state_dict = optimizer.state_dict()
    states = {optimizer.param_specs[index].name: state for index, state in state_dict["state"].items()}
    query_key_keys, value_keys, mlp_keys = MATRIX_KEYS[preset]
    fused_keys = query_key_keys | {f"{key}_1" for key in query_key_keys} | {f"{key}_2" for key in value_keys}
    expected = dict.fromkeys(dict(model.named_parameters()), ADAMW_KEYS) | {
        "transformer.h.0.attn.c_attn.weight": fused_keys,
        "transformer.h.0.attn.c_proj.weight": value_keys if preset in ("full", "lean") else ADAMW_KEYS,
        "transformer.h.0.mlp.c_fc.weight": mlp_keys,
        "transformer.h.0.mlp.c_proj.weight": mlp_keys,
    }
    if preset == "lean":
        expected |= dict.fromkeys(["transformer.wte.weight", "transformer.wpe.weight"], FACTORED_KEYS)
    extra_keys = {"step", "compensation"} if dtype == torch.bfloat16 else {"step"}
    assert {group["specprec"]["format_version"] for group in state_dict["param_groups"]} == {3}
    assert {name: set(state) for name, state in states.items()} == {
        name: keys | extra_keys for name, keys in expected.items()
    }
    for state in (*states.values(), *optimizer.state.values()):
        assert type(state) is dict and {type(value) for value in state.values()} == {torch.Tensor}


@pytest.mark.parametrize("edit", [replace_with_clone, replace_data])
@parametrize_dtypes
@parametrize_presets
def test_replacing_tensors_with_copies_changes_nothing(preset, dtype, edit):
    model, optimizer = start_training(preset, dtype)
    edit_state(optimizer, edit)
    assert_same_training((model, optimizer), start_training(preset, dtype))


@pytest.mark.parametrize("edit", [replace_with_clone, replace_data])
def test_any_single_tensor_can_be_replaced(edit):
    (model, optimizer), expected = start_training(dtype=torch.bfloat16), start_training(dtype=torch.bfloat16)
    for state in (optimizer.state[model[0].weight], optimizer.state[model[2].weight]):
        for key in list(state):
            edit(state, key)
            assert_same_training((model, optimizer), expected)


@pytest.mark.parametrize("edit", [dict.pop, *ZEROING_EDITS.values()], ids=["deleted", *ZEROING_EDITS])
@parametrize_dtypes
@parametrize_presets
def test_a_deleted_or_zeroed_state_trains_like_a_new_one(preset, dtype, edit, open_loop):
    model, optimizer = start_training(preset, dtype)
    model_copy = copy.deepcopy(model)
    edit_state(optimizer, edit)
    assert_same_training((model, optimizer), (model_copy, create_specprec(model_copy, preset)))


def zero_state_except_step(preset, edit):
    """Returns the edited (model, optimizer), and a copy of the model with a new optimizer at the same step."""
    model, optimizer = start_training(preset)
    reference = create_specprec(model_copy := copy.deepcopy(model), preset)
    for parameter in reference.get_params():
        reference.state[parameter]["step"] = torch.tensor(3.0)
    edit_state(optimizer, edit, excluded_keys=["step"])
    return (model, optimizer), (model_copy, reference)


@pytest.mark.parametrize("edit_name", ["in_place", "zeros_like"])
@parametrize_presets
def test_a_state_zeroed_except_for_step_trains_like_a_new_one_at_that_step(preset, edit_name, open_loop):
    assert_same_training(*zero_state_except_step(preset, ZEROING_EDITS[edit_name]))


@parametrize_presets
def test_a_state_zeroed_through_data_except_for_step_recovers_at_the_next_basis_update(preset, open_loop):
    """The host cannot detect this edit, since it changes neither a version counter nor `step`."""
    runs = zero_state_except_step(preset, ZEROING_EDITS["through_data"])
    basis_step = next(step for step in itertools.count(4) if get_phase(step, runs[0][1].config).update_basis)
    displacements = []
    for model, optimizer in runs:
        train_model(model, optimizer, basis_step - 3)
        initial_weights = [layer.weight.clone() for layer in model]
        assert train_model(model, optimizer, 20, seed=2).isfinite().all()
        displacements.append(
            [(layer.weight - initial_weights[index]).norm().item() for index, layer in enumerate(model)]
        )
        assert all(tensor.isfinite().all() for tensor in copy_state(optimizer).values())
    # Behind a zero Fisher basis, Adam averages zeros. Its updates then overshoot, as AdamW's do after the same edit.
    max_ratio = 3 if preset == "reference" else 1.2
    assert all(0.8 < actual / expected < max_ratio for actual, expected in zip(*displacements, strict=True))


@pytest.mark.parametrize("excluded_keys", [[], ["step"]], ids=["all", "except_step"])
@pytest.mark.parametrize("edit", ZEROING_EDITS.values(), ids=ZEROING_EDITS)
def test_zeroing_matches_adamw_for_parameters_without_hidden_matrices(edit, excluded_keys):
    model, optimizer = start_training()
    adamw_model = create_model()
    groups = [{"params": [adamw_model[0].weight], "weight_decay": 0.1}, {"params": [adamw_model[1].bias]}]
    train_model(adamw_model, adamw := torch.optim.AdamW(groups, LR, weight_decay=0), seed=1)
    for edited_model, edited_optimizer in ((model, optimizer), (adamw_model, adamw)):
        edit_state(edited_optimizer, edit, excluded_keys)
        train_model(edited_model, edited_optimizer)
    for name in ("0.weight", "1.bias"):
        torch.testing.assert_close(model.get_parameter(name), adamw_model.get_parameter(name))


def test_zeroing_one_state_does_not_affect_the_rest_of_its_bucket(open_loop):
    (model, optimizer), (expected_model, expected_optimizer) = start_training(), start_training()
    for tensor in optimizer.state[model[1].weight].values():
        tensor.zero_()
    train_model(model, optimizer)
    train_model(expected_model, expected_optimizer)
    assert torch.equal(model[2].weight, expected_model[2].weight)
    assert not torch.equal(model[1].weight, expected_model[1].weight)


@pytest.fixture
def disable_garbage_collection():
    """Memory that only the cycle collector frees would stay allocated for an unbounded time."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("disable_garbage_collection")
@pytest.mark.parametrize("edit", [replace_with_clone, dict.pop])
@pytest.mark.parametrize(
    ("name", "key"), [("1.weight", "momentum_buffer"), ("3.weight", "oja_gate"), ("0.weight", "exp_avg")]
)
def test_the_plan_is_released_as_soon_as_a_state_tensor_is_replaced(name, key, edit):
    model, optimizer = start_training()
    plan_reference = weakref.ref(optimizer.get_plan())
    assert plan_reference() is not None
    edit(optimizer.state[model.get_parameter(name)], key)
    assert plan_reference() is None


@pytest.mark.usefixtures("disable_garbage_collection")
@parametrize_presets
def test_offloading_the_state_frees_its_memory_before_the_next_step(preset):
    _, optimizer = start_training(preset, torch.bfloat16)
    references = [
        (key, StorageWeakRef(tensor.untyped_storage()))
        for state in optimizer.state.values()
        for key, tensor in state.items()
    ]
    edit_state(optimizer, replace_with_clone)
    assert {key for key, reference in references if not reference.expired()} == set()


@pytest.mark.parametrize(
    ("name", "key"),
    [
        *(("1.weight", key) for key in ("momentum_buffer", "left_factor", "oja_gate", "compensation", "step")),
        *(("0.weight", key) for key in ("exp_avg", "exp_avg_sq", "compensation", "step")),
    ],
)
def test_rejects_a_state_tensor_of_the_wrong_shape(name, key):
    model, optimizer = start_training(dtype=torch.bfloat16)
    state, weights = optimizer.state[model.get_parameter(name)], flatten_parameters(model)
    original = state[key].clone()
    state[key] = original.new_zeros(2)
    with pytest.raises(ValueError, match=rf"'{key}' of {name} has shape \(2,\); expected"):
        optimizer.step()
    assert torch.equal(flatten_parameters(model), weights)
    state[key] = original
    assert_same_training((model, optimizer), start_training(dtype=torch.bfloat16))


@parametrize_presets
def test_ordinary_steps_do_not_rebuild_the_plan(preset):
    model, optimizer = start_training(preset)
    plan, previous_gradients = optimizer.get_plan(), []
    for index, parameter in enumerate(model.parameters()):
        # The references force the allocator to give the next gradients new addresses.
        previous_gradients += [each.grad for each in model.parameters()]
        optimizer.zero_grad()
        model(torch.arange(9)).square().sum().backward()
        parameter.grad = None
        for group in optimizer.param_groups:
            group["lr"] = LR * 2 ** (index % 3 - 1)
        optimizer.step()
        optimizer.state_dict()
        optimizer.diagnostics()
        assert optimizer.get_plan() is plan


def move_memory(parameter):
    parameter.data = parameter.detach().clone()


def change_dtype(parameter):
    parameter.data, parameter.grad = parameter.detach().bfloat16(), parameter.grad.bfloat16()


def freeze_parameter(parameter):
    parameter.requires_grad_(False)


def transpose_gradient_layout(parameter):
    parameter.grad = parameter.grad.mT.contiguous().mT


@pytest.mark.parametrize("change", [move_memory, change_dtype, freeze_parameter, transpose_gradient_layout])
@pytest.mark.parametrize("name", ["1.weight", "0.weight"], ids=["hidden", "embedding"])
def test_a_changed_parameter_or_gradient_layout_rebuilds_the_plan_once(name, change):
    (model, optimizer), (expected_model, expected_optimizer) = start_training(), start_training()
    plans = [optimizer.get_plan()]
    change(model.get_parameter(name))
    change(expected_model.get_parameter(name))
    expected_optimizer.discard_plan()
    for _ in range(2):
        optimizer.step()
        expected_optimizer.step()
        plans.append(optimizer.get_plan())
    assert plans[0] is not plans[1] and plans[1] is plans[2]
    assert torch.equal(flatten_parameters(model), flatten_parameters(expected_model))
