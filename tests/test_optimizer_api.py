"""The behavior that SpecPrec shares with every torch optimizer."""

import copy
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import (
    LR,
    are_states_equal,
    are_weights_close,
    copy_state,
    create_llama,
    create_sequences,
    flatten_parameters,
)
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from transformers import default_data_collator

from hf_specprec import create_optimizer

BATCH = default_data_collator(create_sequences(8))


def train_model(model, optimizer, step_count=3):
    for _ in range(step_count):
        model(**BATCH).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return flatten_parameters(model)


def start_training(model=None, **kwargs):
    model = model or create_llama()
    train_model(model, optimizer := create_optimizer(model, lr=LR, **kwargs))
    return model, optimizer


def does_resume_exactly(model, optimizer, **kwargs):
    model_copy = copy.deepcopy(model)
    resumed = create_optimizer(model_copy, lr=LR, **{name: factory(model_copy) for name, factory in kwargs.items()})
    resumed.load_state_dict(optimizer.state_dict())
    return torch.equal(train_model(model_copy, resumed), train_model(model, optimizer))


@pytest.mark.parametrize("copy_function", [copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))])
def test_a_copy_trains_independently_and_saves_its_own_state(copy_function):
    original = start_training()
    copied, before = copy_function(original), copy_state(original[1])
    weights = train_model(*copied)
    assert are_states_equal(before, copy_state(original[1])) and torch.equal(weights, train_model(*original))
    assert does_resume_exactly(*copied)


@pytest.mark.parametrize(
    "reset_state", [dict.pop, lambda state, weight: state[weight].clear(), lambda state, _: state.clear()]
)
def test_a_removed_state_is_reinitialized(reset_state, open_loop):
    model, optimizer = start_training()
    weight, fresh_model = model.model.layers[0].self_attn.v_proj.weight, copy.deepcopy(model)
    reset_state(optimizer.state, weight)
    train_model(model, optimizer, 1)
    train_model(fresh_model, create_optimizer(fresh_model, lr=LR), 1)
    torch.testing.assert_close(weight, fresh_model.model.layers[0].self_attn.v_proj.weight)
    assert does_resume_exactly(model, optimizer)


@pytest.mark.parametrize("create_groups", [lambda model: None, lambda model: [{"params": model.parameters()}]])
def test_a_block_that_is_unfrozen_later_trains(create_groups):
    model = create_llama()
    block = model.model.layers[0].requires_grad_(False)
    _, optimizer = start_training(model, param_groups=create_groups(model))
    assert not any(weight in optimizer.state for weight in block.parameters())
    before = flatten_parameters(block.requires_grad_(True))
    train_model(model, optimizer)
    assert (flatten_parameters(block) != before).float().mean() > 0.99 and "left_factor" in optimizer.state[
        block.mlp.up_proj.weight
    ]
    assert does_resume_exactly(model, optimizer, param_groups=create_groups)


def test_a_group_that_is_added_later_gets_its_spec_and_lr():
    def create_groups(model):
        return [{"params": layer.parameters(), "lr": lr} for layer, lr in zip(model.model.layers, (LR, 0), strict=True)]

    model = create_llama()
    _, optimizer = start_training(model, param_groups=create_groups(model)[:1])
    optimizer.add_param_group(create_groups(model)[1])
    model.zero_grad()
    train_model(model, optimizer)
    added_layer = model.model.layers[1]
    state = optimizer.state[added_layer.mlp.up_proj.weight]
    assert "left_factor" in state and (state["step"], optimizer.step_count) == (3, 6)
    assert torch.equal(flatten_parameters(added_layer), flatten_parameters(create_llama().model.layers[1]))
    assert does_resume_exactly(model, optimizer, param_groups=create_groups)


GROUP_FORMATS = {
    "a generator": lambda model: model.parameters(),
    "names": lambda model: model.named_parameters(),
    "a group of names": lambda model: [{"params": model.named_parameters(), "custom_key": "value"}],
    "a bare tensor in each group": lambda model: ({"params": weight} for weight in model.parameters()),
    "an empty group": lambda model: [{"params": []}, {"params": list(model.parameters())}],
    "a tensor as the lr": lambda model: [{"params": list(model.parameters()), "lr": torch.tensor(LR)}],
}


@pytest.mark.parametrize("create_groups", GROUP_FORMATS.values(), ids=GROUP_FORMATS)
def test_every_group_format_gives_the_same_weights(create_groups):
    model = create_llama()
    _, optimizer = start_training(model, param_groups=create_groups(model))
    assert are_weights_close(flatten_parameters(model), flatten_parameters(start_training()[0]))
    assert does_resume_exactly(model, optimizer, param_groups=create_groups)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    "option", [None, "full_state_dict", "cpu_offload", "flatten_optimizer_state_dict", "ignore_frozen_params"]
)
def test_distributed_checkpoint_resumes_exactly(option, tmp_path):
    options, (model, optimizer) = StateDictOptions(**{option: True} if option else {}), start_training()
    dcp.save(get_optimizer_state_dict(model, optimizer, options=options), checkpoint_id=tmp_path)
    resumed = create_optimizer(model_copy := copy.deepcopy(model), lr=LR)
    dcp.load(template := get_optimizer_state_dict(model_copy, resumed, options=options), checkpoint_id=tmp_path)
    set_optimizer_state_dict(model_copy, resumed, template, options=options)
    assert torch.equal(train_model(model_copy, resumed), train_model(model, optimizer))


def test_hooks_and_a_closure():
    (model, optimizer), hook_calls = start_training(), []
    optimizer.register_step_post_hook(lambda *_: hook_calls.append("step"))
    optimizer.register_load_state_dict_post_hook(lambda loaded: hook_calls.append(len(loaded.state)))
    assert optimizer.step(lambda: model(**BATCH).loss.backward() or 1.5) == 1.5
    optimizer.load_state_dict(optimizer.state_dict())
    assert hook_calls == ["step", len(list(model.parameters()))]


def test_a_compiled_step_equals_the_eager_one():
    optimizer = create_optimizer(model := create_llama(), lr=LR)
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    assert (
        torch.equal(train_model(model, optimizer), flatten_parameters(start_training()[0]))
        and optimizer.step_count == 3
    )


@pytest.mark.parametrize(
    ("initial_dtype", "final_dtype"), [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)], ids=str
)
def test_training_continues_after_a_change_of_dtype(initial_dtype, final_dtype):
    model, optimizer = start_training(create_llama().to(initial_dtype))
    assert does_resume_exactly(model.to(final_dtype), optimizer)
    assert are_weights_close(flatten_parameters(model), train_model(*start_training()), 0.2)
