"""Edits of `optimizer.state` between steps, which a sharded run must treat as AdamW would."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from helpers import LR, WEIGHT_DECAY, are_states_equal, copy_state, create_llama, disable_step_control
from ranks import RANK, gather_parameters, get_batch

from hf_specprec import create_optimizer

STEP_COUNT = 4
# One parameter with a hidden matrix, and one that AdamW updates.
RESET_NAMES = ("model.layers.0.mlp.up_proj.weight", "lm_head.weight")


class Run(NamedTuple):
    model: torch.nn.Module
    optimizer: torch.optim.Optimizer
    run_step: Callable[[int], torch.Tensor]
    """Takes the step's index, and returns all of the model's weights."""


def create_run(model):
    optimizer = create_optimizer(model, lr=LR, weight_decay=WEIGHT_DECAY)

    def run_step(step):
        model(input_ids=get_batch(step), labels=get_batch(step)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return gather_parameters(model)

    return Run(model, optimizer, run_step)


def replace_with_copies(run, step):
    for state in run.optimizer.state.values():
        state.update({key: tensor.clone() for key, tensor in state.items()})


def replace_with_copies_on_one_rank(run, step):
    if step % 2 == RANK:
        replace_with_copies(run, step)


def save_state(run, step):
    run.optimizer.state_dict()


def delete_state(run, step):
    for name in RESET_NAMES if step == STEP_COUNT - 1 else ():
        del run.optimizer.state[run.model.get_parameter(name)]


def zero_state(run, step):
    for name in RESET_NAMES if step == STEP_COUNT - 1 else ():
        for tensor in run.optimizer.state[run.model.get_parameter(name)].values():
            tensor.zero_()


def save_and_zero_state(run, step):
    """Under FSDP2 a save leaves the state in DTensors."""
    save_state(run, step)
    zero_state(run, step)


def train_with_edit(run, edit):
    """The weights before and after the last step, and the final state."""
    weights = []
    for step in range(STEP_COUNT):
        edit(run, step)
        weights.append(run.run_step(step))
    return *weights[-2:], copy_state(run.optimizer)


@disable_step_control()
def check_state_edits(create_sharded_run):
    """`create_sharded_run` takes a model. Returns how many edits were checked. A reset leaves the multipliers."""
    previous, unedited, expected_state = train_with_edit(create_sharded_run(create_llama()), lambda run, step: None)
    neutral_edits = replace_with_copies, replace_with_copies_on_one_rank, save_state
    for edit in neutral_edits:
        _, weights, state = train_with_edit(create_sharded_run(create_llama()), edit)
        assert torch.equal(weights, unedited) and are_states_equal(state, expected_state), edit.__name__

    # A parameter whose state is reset takes a new optimizer's first step, and the others are unaffected.
    model = create_llama()
    is_reset = torch.cat([torch.full([each.numel()], name in RESET_NAMES) for name, each in model.named_parameters()])
    torch.nn.utils.vector_to_parameters(previous, model.parameters())
    expected = create_sharded_run(model).run_step(STEP_COUNT - 1).where(is_reset, unedited)
    assert not torch.equal(expected, unedited)
    resetting_edits = delete_state, zero_state, save_and_zero_state
    for edit in resetting_edits:
        assert torch.equal(train_with_edit(create_sharded_run(create_llama()), edit)[1], expected), edit.__name__
    return len(neutral_edits + resetting_edits)
