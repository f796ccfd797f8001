"""A resume never mixes the files of two saves, and names a file that is damaged."""

import os
import shutil

import pytest
import torch
from helpers import LR, create_arguments, create_llama, create_sequences, flatten_parameters, run_trainer
from transformers import Trainer

from hf_specprec import create_optimizer, load_optimizer
from hf_specprec.trainer.compat import unwrap_optimizer
from hf_specprec.trainer.integrity import STEP_COUNTS_NAME

SETTINGS = {"max_steps": 5, "save_strategy": "steps", "save_steps": 2}


def train_model(output_directory, checkpoint=None, **overrides):
    return run_trainer(Trainer, create_llama(), create_arguments(output_directory, **SETTINGS | overrides), checkpoint)


@pytest.fixture(scope="module")
def original_directory(tmp_path_factory):
    train_model(directory := tmp_path_factory.mktemp("original"))
    return directory


@pytest.fixture
def output_directory(original_directory, tmp_path):
    return shutil.copytree(original_directory, tmp_path / "run")


def test_an_interrupted_overwrite_leaves_an_unfinished_checkpoint(output_directory):
    class InterruptedTrainer(Trainer):
        def _save_optimizer_and_scheduler(self, output_dir):
            if self.state.global_step == 4:
                raise InterruptedError
            super()._save_optimizer_and_scheduler(output_dir)

    shutil.rmtree(output_directory / "checkpoint-5")
    args = create_arguments(output_directory, **SETTINGS, learning_rate=LR / 2)
    with pytest.raises(InterruptedError):
        run_trainer(InterruptedTrainer, create_llama(), args)
    with pytest.raises(ValueError, match="checkpoint-4 is unfinished"):
        run_trainer(Trainer, create_llama(), args, output_directory / "checkpoint-4")
    resumed = Trainer(create_llama(), args, train_dataset=create_sequences())
    resumed.train(resume_from_checkpoint=True)
    expected = train_model(output_directory / "uninterrupted", learning_rate=LR / 2)
    assert torch.equal(flatten_parameters(resumed.model), flatten_parameters(expected.model))


def test_an_overwrite_removes_stale_state_and_keeps_other_files(output_directory):
    checkpoint = output_directory / "checkpoint-4"
    (checkpoint / "notes.txt").write_text("baseline")
    train_model(output_directory, save_only_model=True)
    file_names = {file.name for file in checkpoint.iterdir()}
    assert not file_names & {"optimizer.pt", "scheduler.pt", STEP_COUNTS_NAME}
    assert file_names >= {"notes.txt", "model.safetensors", "trainer_state.json"}


@pytest.mark.parametrize("file_name", ["optimizer.pt", "scheduler.pt", "trainer_state.json"])
def test_a_file_from_another_step_is_named(file_name, output_directory):
    checkpoint = output_directory / "checkpoint-4"
    shutil.copy(output_directory / "checkpoint-2" / file_name, checkpoint)
    with pytest.raises(ValueError, match=f"checkpoint-4/{file_name} is from step 2.*at step 4"):
        train_model(output_directory / "resumed", checkpoint)
    (checkpoint / STEP_COUNTS_NAME).unlink()
    assert train_model(output_directory / "resumed", checkpoint).state.global_step == 5


@pytest.mark.parametrize("size_fraction", [0, 0.9])
@pytest.mark.parametrize(
    "file_name", ["optimizer.pt", "scheduler.pt", "model.safetensors", "rng_state.pth", STEP_COUNTS_NAME]
)
def test_a_truncated_file_is_named(file_name, size_fraction, output_directory):
    file = output_directory / "checkpoint-4" / file_name
    os.truncate(file, int(file.stat().st_size * size_fraction))
    with pytest.raises(ValueError, match=f"checkpoint-4/{file_name} is empty or truncated"):
        train_model(output_directory, file.parent)


def test_load_optimizer_names_an_empty_file(tmp_path):
    (tmp_path / "optimizer.bin").touch()
    with pytest.raises(ValueError, match="optimizer.bin is empty or truncated"):
        load_optimizer(create_optimizer(create_llama(), lr=LR), tmp_path)


def test_an_optimizer_behind_global_step_resumes(output_directory):
    (output_directory / "checkpoint-2" / "optimizer.pt").unlink()
    expected = train_model(output_directory, output_directory / "checkpoint-2")
    resumed = train_model(output_directory / "resumed", output_directory / "checkpoint-4")
    assert unwrap_optimizer(resumed.optimizer).step_count == 3 and torch.equal(
        flatten_parameters(resumed.model), flatten_parameters(expected.model)
    )


def test_an_optimizer_ahead_of_global_step_resumes(tmp_path):
    model = create_llama()
    optimizer = create_optimizer(model, lr=LR)
    for _ in range(2):
        run_trainer(Trainer, model, create_arguments(tmp_path, **SETTINGS), optimizers=(optimizer, None))
    resumed = train_model(tmp_path / "resumed", tmp_path / "checkpoint-4")
    assert unwrap_optimizer(resumed.optimizer).step_count == 10 and resumed.state.global_step == 5
