"""Checkpoints that the releases of formats 1 and 2 wrote, resumed in one process."""

import json

import pytest
import torch
from scripts import format_1, format_2
from torch.distributed.checkpoint import CheckpointException, DefaultLoadPlanner
from transformers import Trainer, TrainingArguments

from hf_specprec import SpecPrecCallback, load_optimizer

FORMAT_1_CHECKPOINT = format_1.FIXTURE_DIRECTORY / "full/checkpoint-7"


@pytest.mark.parametrize("entry_point", ["trainer", "callback"])
@pytest.mark.parametrize("preset", format_1.SINGLE_PROCESS_DTYPES)
def test_format_1_loads_every_tensor_and_its_next_checkpoint_resumes_exactly(preset, entry_point, tmp_path):
    settings = {"dtype": format_1.SINGLE_PROCESS_DTYPES[preset], "optim_args": f"preset={preset},block_size=4"}
    if entry_point == "callback":
        settings |= {"trainer_class": Trainer, "cls": TrainingArguments, "callbacks": [SpecPrecCallback()]}
    checkpoint = format_1.FIXTURE_DIRECTORY / preset / "checkpoint-7"
    losses, loaded, weights = format_1.run_trainer(tmp_path, checkpoint, **settings)
    format_1.assert_state_is_loaded(checkpoint / "optimizer.pt", loaded)
    format_1.assert_loss_decreases(losses)
    assert torch.equal(format_1.run_trainer(tmp_path / "resumed", tmp_path / "checkpoint-14", **settings)[2], weights)


def test_format_1_keeps_its_learning_rate_multipliers(tmp_path):
    format_1.run_trainer(tmp_path, FORMAT_1_CHECKPOINT, optim_args="block_size=4")
    header = torch.load(tmp_path / "checkpoint-14/optimizer.pt")["param_groups"][0]["specprec"]
    lr_scales = json.loads(header["description"])["lr_scales"]
    assert header["format_version"] == 3 and sorted(lr_scales.values()) == [4] * 4 + [32] * 2


def test_format_1_with_other_targets_raises(tmp_path):
    with pytest.raises(ValueError, match="does not fit.*optim_target_modules|does not fit.*was"):
        format_1.run_trainer(tmp_path, FORMAT_1_CHECKPOINT, optim_args="block_size=4", optim_target_modules="mlp")


@pytest.mark.parametrize("name", format_1.STATE_DICT_TYPES)
def test_format_1_of_fsdp2_resumes_in_one_process(name, tmp_path):
    checkpoint = format_1.FIXTURE_DIRECTORY / name / "checkpoint-7"
    losses, loaded, _ = format_1.run_trainer(tmp_path, checkpoint, optim_args="block_size=4")
    format_1.assert_state_is_loaded(format_1.FIXTURE_DIRECTORY / "FULL_STATE_DICT/checkpoint-7/optimizer.bin", loaded)
    format_1.assert_loss_decreases(losses)


@pytest.mark.parametrize("device", ["fp32 products", "bf16 products"], indirect=True)
@pytest.mark.parametrize(
    "name", format_2.SINGLE_PROCESS_VARIANTS | format_2.FSDP_VARIANTS | format_2.PLAIN_LOOP_VARIANTS
)
def test_format_2_loads_every_tensor_and_continues_its_trajectory(name, device, tmp_path):
    if name in format_2.PLAIN_LOOP_VARIANTS:
        loaded, error = format_2.resume_plain_loop(name, format_2.create_model())
    else:
        loaded, error = format_2.resume_trainer(name, tmp_path)
    format_2.assert_state_is_loaded(format_2.read_fixture(name, tmp_path), loaded)
    assert error < format_2.get_tolerance(name)
    assert name != "lr_scales" or max(loaded["lr_scales"].values()) > 1


def test_format_2_with_another_preset_raises(tmp_path):
    with pytest.raises(ValueError, match="preset was 'full' and is now 'targeted'"):
        format_2.run_trainer(tmp_path, format_2.get_checkpoint("full"), optim_args="preset=targeted")


@pytest.mark.parametrize("name", format_2.PLAIN_LOOP_VARIANTS)
def test_the_torch_loader_raises_on_format_2_even_if_it_allows_missing_keys(name):
    optimizer = format_2.create_plain_optimizer(model := format_2.create_model())
    arguments, options = (model, optimizer, format_2.get_checkpoint(name)), format_2.PLAIN_LOOP_VARIANTS[name]
    with pytest.raises(CheckpointException, match="Missing key"):
        format_2.load_optimizer_with_torch(*arguments, **options)
    with pytest.raises(ValueError, match=r"format version 2.*hf_specprec\.load_optimizer"):
        format_2.load_optimizer_with_torch(*arguments, DefaultLoadPlanner(allow_partial_load=True), **options)
    load_optimizer(optimizer, format_2.get_checkpoint(name))
    assert optimizer.step_count == format_2.CHECKPOINT_STEP
