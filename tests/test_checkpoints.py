import copy
import shutil
import signal

import pytest
import torch
from helpers import (
    LR,
    PRESETS,
    ROOT,
    are_states_equal,
    compute_cosine,
    copy_state,
    create_arguments,
    create_llama,
    create_sequences,
    flatten_parameters,
    flatten_state,
    run_python,
    run_trainer,
)
from transformers import Trainer, TrainingArguments

from benchmarks.timing import measure_peak_allocation
from hf_specprec import SpecPrecCallback, SpecPrecTrainer, create_optimizer
from hf_specprec.checkpoint.metadata import FORMAT_VERSION

parametrize_entry_points = pytest.mark.parametrize("entry_point", ["trainer", "callback"])


def train_model(entry_point, output_directory, checkpoint=None, dtype=torch.float32, **overrides):
    args = create_arguments(output_directory, TrainingArguments, save_strategy="steps", save_steps=7, **overrides)
    kwargs = {"callbacks": [SpecPrecCallback()]} if entry_point == "callback" else {}
    return run_trainer(
        SpecPrecTrainer if entry_point == "trainer" else Trainer, create_llama().to(dtype), args, checkpoint, **kwargs
    )


@pytest.fixture(scope="module")
def saved_checkpoint(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("saved")
    train_model("trainer", output_directory)
    return output_directory / "checkpoint-7"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("preset", PRESETS)
def test_resume_is_bit_exact_for_both_entry_points(preset, dtype, tmp_path):
    settings = {"dtype": dtype, "optim_args": f"preset={preset}"}
    uninterrupted = train_model("callback", tmp_path, **settings)
    state_dict = torch.load(tmp_path / "checkpoint-7" / "optimizer.pt", weights_only=True)
    assert state_dict["param_groups"][0]["specprec"]["format_version"] == FORMAT_VERSION
    for entry_point in ("trainer", "callback"):
        resumed = train_model(entry_point, tmp_path / entry_point, tmp_path / "checkpoint-7", **settings)
        assert torch.equal(flatten_parameters(resumed.model), flatten_parameters(uninterrupted.model))
        assert are_states_equal(copy_state(resumed.optimizer), copy_state(uninterrupted.optimizer))


@parametrize_entry_points
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_an_adamw_checkpoint_resumes_without_a_loss_spike(entry_point, dtype, tmp_path, caplog):
    settings = {"max_steps": 20, "logging_steps": 1, "dtype": dtype}
    adamw_trainer = train_model("plain_trainer", tmp_path, **settings)
    switched_trainer = train_model(entry_point, tmp_path / "switched", tmp_path / "checkpoint-7", **settings)
    assert "This checkpoint is AdamW's. SpecPrec continues from its step 7" in caplog.text
    adamw_history, history = (trainer.state.log_history[:20] for trainer in (adamw_trainer, switched_trainer))
    assert [record["learning_rate"] for record in history] == [record["learning_rate"] for record in adamw_history]
    # Step 8 has the same batch and weights in both runs, which then diverge slowly.
    assert history[7]["loss"] == adamw_history[7]["loss"]
    assert all(
        abs(record["loss"] - adamw_record["loss"]) < 0.15
        for record, adamw_record in zip(history, adamw_history, strict=True)
    )
    resumed = train_model(entry_point, tmp_path / "resumed", tmp_path / "switched/checkpoint-14", **settings)
    assert torch.equal(flatten_parameters(resumed.model), flatten_parameters(switched_trainer.model))


def test_adamw_moments_initialize_the_state():
    model = create_llama()
    optimizer = create_optimizer(model, lr=LR)
    adamw = torch.optim.AdamW([{"params": group["params"]} for group in optimizer.param_groups])
    for weight in model.parameters():
        weight.grad = torch.randn_like(weight)
    adamw.step()
    optimizer.load_state_dict(adamw.state_dict())
    head, hidden = model.lm_head.weight, model.model.layers[1].mlp.up_proj.weight
    assert all(torch.equal(optimizer.state[head][name], moment) for name, moment in adamw.state[head].items())
    assert compute_cosine(optimizer.state[hidden]["momentum_buffer"], hidden.grad) > 0.999


def test_rejects_another_optimizers_checkpoint(tmp_path):
    train_model("plain_trainer", tmp_path, optim="adafactor")
    with pytest.raises(ValueError, match="other than SpecPrec or AdamW.*from_pretrained"):
        train_model("trainer", tmp_path, tmp_path / "checkpoint-7")


def test_rejects_an_unfinished_checkpoint_without_a_predecessor(saved_checkpoint, tmp_path):
    (shutil.copytree(saved_checkpoint, tmp_path / "checkpoint-7") / "trainer_state.json").write_text('{"glo')
    for checkpoint in (True, str(tmp_path / "checkpoint-7")):
        with pytest.raises(ValueError, match="checkpoint-7 is unfinished"):
            SpecPrecTrainer(create_llama(), create_arguments(tmp_path), train_dataset=create_sequences()).train(
                checkpoint
            )


def test_loading_does_not_allocate_the_state_twice():
    model = torch.nn.Sequential(*(torch.nn.Linear(512, 512, bias=False) for _ in range(25)))
    model[-1].requires_grad_(False)
    first, second = (create_optimizer(model, {"block_size": 4}, lr=LR) for _ in range(2))
    model(torch.randn(512)).sum().backward()
    first.step()
    state_dict = first.state_dict()
    assert (
        measure_peak_allocation(lambda: [second.load_state_dict(state_dict), second.diagnostics()])
        < 1.25 * first.state_bytes()
    )


@parametrize_entry_points
def test_changed_options_are_applied_and_logged(entry_point, saved_checkpoint, tmp_path, caplog):
    changed = train_model(entry_point, tmp_path, saved_checkpoint, optim_args="momentum=0.5", learning_rate=1.0)
    assert "new options: momentum was 0.85 and is now 0.5" in caplog.text
    assert f"no effect: lr was {LR} and is now 1.0" in caplog.text
    assert not torch.equal(
        flatten_parameters(changed.model),
        flatten_parameters(train_model(entry_point, tmp_path, saved_checkpoint).model),
    )


@parametrize_entry_points
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"optim_args": "block_size=8"}, "block_size was 256 and is now 8"),
        ({"optim_args": "preset=targeted"}, "preset was 'full'"),
        ({"optim_args": "oja_stage=gradient"}, "oja_stage was 'update'"),
        ({"optim_target_modules": "mlp"}, "q_proj.weight.*optim_target_modules"),
        ({"dtype": torch.bfloat16}, "dtype"),
    ],
)
def test_rejects_changes_that_are_incompatible_with_the_state(
    entry_point, overrides, message, saved_checkpoint, tmp_path
):
    with pytest.raises(ValueError, match=message):
        train_model(entry_point, tmp_path, saved_checkpoint, **overrides)


@parametrize_entry_points
def test_rejects_a_newer_format_version(entry_point, saved_checkpoint, tmp_path):
    checkpoint = shutil.copytree(saved_checkpoint, tmp_path / "checkpoint-7")
    state_dict = torch.load(checkpoint / "optimizer.pt")
    state_dict["param_groups"][0]["specprec"]["format_version"] += 1
    torch.save(state_dict, checkpoint / "optimizer.pt")
    with pytest.raises(ValueError, match=f"format version {FORMAT_VERSION + 1}.*Upgrade"):
        train_model(entry_point, tmp_path, checkpoint)


@parametrize_entry_points
def test_warns_of_a_checkpoint_without_optimizer_state(entry_point, tmp_path, caplog):
    train_model(entry_point, tmp_path, save_only_model=True)
    train_model(entry_point, tmp_path, tmp_path / "checkpoint-7")
    assert "holds no optimizer state" in caplog.text


def test_loading_copies_tensors_and_a_failed_load_changes_nothing(saved_checkpoint):
    state_dict = torch.load(saved_checkpoint / "optimizer.pt")
    optimizer = create_optimizer(create_llama(), lr=LR)
    optimizer.load_state_dict(state_dict)
    before = copy_state(optimizer)
    for tensor in flatten_state(state_dict["state"]).values():
        tensor.zero_()
    del state_dict["state"][1]["momentum_buffer"]
    with pytest.raises(ValueError, match="q_proj.weight does not fit"):
        optimizer.load_state_dict(state_dict)
    assert are_states_equal(before, copy_state(optimizer))
    assert are_states_equal(before, copy_state(copy.deepcopy(optimizer)))


@pytest.mark.parametrize("seed", [0, 1])
def test_a_killed_run_resumes_to_the_same_weights(seed, tmp_path):
    """The script kills itself at a step chosen by `seed`: during the update, or while it writes a checkpoint."""
    killed_process = run_python(
        ROOT / "tests/scripts/killed.py", tmp_path, seed, check=False, PYTHONPATH=str(ROOT / "tests")
    )
    assert killed_process.returncode == -signal.SIGKILL, killed_process.stderr
    settings = {"max_steps": 40, "save_strategy": "steps", "save_steps": 3}
    resumed = SpecPrecTrainer(create_llama(), create_arguments(tmp_path, **settings), train_dataset=create_sequences())
    resumed.train(resume_from_checkpoint=True)
    uninterrupted = run_trainer(
        SpecPrecTrainer, create_llama(), create_arguments(tmp_path / "uninterrupted", max_steps=40)
    )
    assert torch.equal(flatten_parameters(resumed.model), flatten_parameters(uninterrupted.model))
