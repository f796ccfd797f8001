"""FSDP2."""

import math
import os
import sys
from pathlib import Path
from unittest import mock

os.environ["TRITON_INTERPRET"] = "1"
# The repository root, for `benchmarks`.
sys.path.append(str(Path(__file__).parents[2]))

import format_1
import format_2
import peft
import pytest
import state_edits
import torch
import torch.distributed as dist
from accelerate import Accelerator
from architectures import create_model_and_batch
from helpers import (
    LR,
    are_states_equal,
    copy_state,
    create_arguments,
    create_llama,
    create_probe,
    enable_fsdp2_on_cpu,
    flatten_parameters,
    precondition_tiny_heads,
    run_trainer,
)
from ranks import (
    OUTPUT_DIRECTORY,
    RANK,
    TRAINER_SETTINGS,
    WORLD_SIZE,
    capture_error,
    compare_with_unsharded,
    compute_error,
    gather_parameters,
    run_scenarios,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from transformers import Trainer, TrainingArguments

from benchmarks.interpreter import patch_interpreter
from hf_specprec import SpecPrecCallback, SpecPrecTrainer, create_optimizer, load_optimizer
from hf_specprec.distributed import owner_assignment
from hf_specprec.kernels.backend import load_triton_backend
from hf_specprec.optim.optimizer import SpecPrec

enable_fsdp2_on_cpu()
STATE_DICT_TYPES = format_1.STATE_DICT_TYPES


def train(
    name,
    state_dict_type,
    resume=None,
    trainer_class=Trainer,
    callbacks=None,
    dtype=torch.float32,
    create_model=create_llama,
    **changes,
):
    os.environ["FSDP_STATE_DICT_TYPE"] = state_dict_type
    args = create_arguments(OUTPUT_DIRECTORY / name, **TRAINER_SETTINGS, **changes)
    checkpoint = resume and OUTPUT_DIRECTORY / resume / "checkpoint-7"
    trainer = run_trainer(trainer_class, create_model().to(dtype), args, checkpoint, callbacks=callbacks)
    assert all(isinstance(parameter, DTensor) for parameter in trainer.model.parameters())
    return gather_parameters(trainer.model)


def train_and_resume():
    callback_settings = {"cls": TrainingArguments, "callbacks": [SpecPrecCallback()]}
    return {
        state_dict_type: (
            train(state_dict_type, state_dict_type),
            train("resumed", state_dict_type, state_dict_type, **callback_settings),
        )
        for state_dict_type in STATE_DICT_TYPES
    }


def resume_lean():
    settings = {"optim_args": "preset=lean", "dtype": torch.bfloat16}
    return [
        (train(f"lean-{name}", name, **settings), train("resumed", name, f"lean-{name}", **settings))
        for name in STATE_DICT_TYPES
    ]


def resume_from_other_placements():
    """From the other state dict type, and from one process."""
    return [
        train("resumed", STATE_DICT_TYPES[0], STATE_DICT_TYPES[1]),
        train("resumed", STATE_DICT_TYPES[1], STATE_DICT_TYPES[0]),
        train("resumed", STATE_DICT_TYPES[0], "single_process"),
    ]


def create_lora_model():
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], modules_to_save=["lm_head"], task_type="CAUSAL_LM")
    return peft.get_peft_model(create_llama(), config)


def resume_lora():
    """An adapter with `modules_to_save` resumes from each state dict type into each."""
    settings = {"create_model": create_lora_model, "max_steps": 8}
    final_weights = {}
    for saved_type in STATE_DICT_TYPES:
        name = "lora" + saved_type
        expected = final_weights[saved_type] = train(name, saved_type, **settings)
        assert not torch.equal(expected, flatten_parameters(create_lora_model()))
        for state_dict_type in STATE_DICT_TYPES:
            weights = train("resumed", state_dict_type, name, **settings)
            assert torch.equal(weights, expected), (saved_type, state_dict_type)
        with pytest.raises(ValueError, match="no value for 1 trainable.*model.norm.weight"):
            train("resumed", saved_type, name, create_model=create_model_with_unsaved_weight)
    return final_weights


def create_model_with_unsaved_weight():
    model = create_lora_model()
    model.base_model.model.model.norm.requires_grad_(True)
    return model


def overwrite_checkpoint():
    """A sharded save removes a full one's files, and a truncated shard is named."""
    directory = OUTPUT_DIRECTORY / "overwritten" / "checkpoint-7"
    train("overwritten", "FULL_STATE_DICT", max_steps=8, learning_rate=LR / 2)
    expected = train("overwritten", "SHARDED_STATE_DICT", max_steps=8)
    assert not any(
        (directory / name).exists() for name in ("pytorch_model_fsdp.bin", "optimizer.bin", "model.safetensors")
    )
    assert torch.equal(train("resumed", "SHARDED_STATE_DICT", "overwritten", max_steps=8), expected)
    for name in ("optimizer_0/__1_0.distcp", "optimizer_0/.metadata"):
        dist.barrier()
        if RANK == 0:
            os.truncate(directory / name, (directory / name).stat().st_size // 2)
        dist.barrier()
        with pytest.raises(ValueError, match=f"{name} is empty or truncated"):
            train("resumed", "SHARDED_STATE_DICT", "overwritten")
    return True


def resume_from_adamw():
    return {
        state_dict_type: (
            train("adamw" + state_dict_type, state_dict_type, optim="adamw_torch"),
            train("resumed", state_dict_type, "adamw" + state_dict_type),
        )
        for state_dict_type in STATE_DICT_TYPES
    }


def resume_under_adamw():
    """From the checkpoints of `train_and_resume`, each under the other state dict type."""
    saved_types = reversed(STATE_DICT_TYPES)
    return {
        saved_type: train("resumed", state_dict_type, saved_type, optim="adamw_torch")
        for saved_type, state_dict_type in zip(saved_types, STATE_DICT_TYPES, strict=True)
    }


def train_probe():
    settings = {"create_model": create_probe, "max_steps": 8}
    return [
        train("probe", STATE_DICT_TYPES[1], **settings),
        train("resumed", STATE_DICT_TYPES[1], "probe", **settings),
        train("adamw_probe", STATE_DICT_TYPES[1], optim="adamw_torch", **settings),
    ]


def collect_errors():
    messages = [
        capture_error(lambda each=state_dict_type: train("resumed", each, each, dtype=torch.bfloat16))
        for state_dict_type in STATE_DICT_TYPES
    ]
    messages += [
        capture_error(lambda each=state_dict_type: train("resumed", each, each, optim_args="block_size=8"))
        for state_dict_type in STATE_DICT_TYPES
    ]
    messages += [
        capture_error(lambda each=state_dict_type: train("resumed", each, each, optim="sgd"))
        for state_dict_type in STATE_DICT_TYPES
    ]
    return [
        *messages,
        capture_error(
            lambda: train("resumed", STATE_DICT_TYPES[0], None, SpecPrecTrainer, optim_args="curvature=hessian")
        ),
    ]


def shard_model(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (WORLD_SIZE,)))


# As at real sizes: experts in several work units, and several stages.
@mock.patch.multiple(owner_assignment, _UNIT_NUMEL=4_000, _STAGE_NUMEL=6_000)
def compare_layouts():
    cases = {
        "gpt2": ("targeted", torch.float32),
        "mixtral": ("full", torch.float32),
        "gpt_neox": ("full", torch.bfloat16),
        "llama": ("lean", torch.bfloat16),
    }
    return {
        name: compare_with_unsharded(
            create_model_and_batch(name)[0].to(dtype), shard_model(create_model_and_batch(name)[0].to(dtype)), preset
        )
        for name, (preset, dtype) in cases.items()
    }


def precondition_head():
    """The error against one process, and that of a resume from format 2."""
    with precondition_tiny_heads():
        error = compare_with_unsharded(create_llama(), shard_model(create_llama()))[0]
    os.environ["FSDP_STATE_DICT_TYPE"] = name = STATE_DICT_TYPES[1]
    return error, format_2.resume_with_preconditioned_head(name, OUTPUT_DIRECTORY / "head")


def inject_nan_on_one_rank():
    optimizer = create_optimizer(model := shard_model(create_llama()), lr=LR, weight_decay=0.1)
    before = gather_parameters(model)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    model.lm_head.weight.grad.to_local()[0, 0] = math.nan if RANK else 1
    optimizer.step()
    return optimizer.skipped_steps, torch.equal(before, gather_parameters(model))


def compare_triton():
    """Two steps, and a skipped one between them."""
    with mock.patch.object(SpecPrec, "get_backend", staticmethod(lambda _: load_triton_backend())), patch_interpreter():
        models = format_2.create_model(), shard_model(format_2.create_model())
        with mock.patch("hf_specprec.ops.matrix_views.MatrixViews.scatter_", side_effect=AssertionError("not Triton")):
            return compare_with_unsharded(*models, step_count=3, nonfinite_step=1)[0]


def edit_state():
    return state_edits.check_state_edits(lambda model: state_edits.create_run(shard_model(model)))


def unfreeze_parameter():
    """The relative error against one process. A new matrix changes the others' owners, but not their state."""

    def start_run(model):
        run = state_edits.create_run(model)
        model.get_parameter(name).requires_grad_(False)
        for step in range(2):
            run.run_step(step)
        return run

    name, final_weights = "model.layers.0.mlp.up_proj.weight", []
    expected_state = copy_state(start_run(shard_model(create_llama())).optimizer)
    for model in (create_llama(), shard_model(create_llama())):
        run = start_run(model)
        model.get_parameter(name).requires_grad_(True)
        run.optimizer.get_plan()
        # The unfrozen parameter's state is the last, so the others keep their indices.
        state = copy_state(run.optimizer)
        run.run_step(2)
        final_weights.append(run.run_step(3))
    assert len(state) > len(expected_state) and all(
        torch.equal(state[key], expected_state[key]) for key in expected_state
    )
    return compute_error(final_weights[1], flatten_parameters(create_llama()), final_weights[0])


def resume_format_1():
    results = {}
    for name in STATE_DICT_TYPES:
        directory, settings = OUTPUT_DIRECTORY / "format_1" / name, {"optim_args": "block_size=4"}
        with mock.patch.dict(os.environ, FSDP_TRANSFORMER_CLS_TO_WRAP="ViTLayer", FSDP_STATE_DICT_TYPE=name):
            results[name] = (
                format_1.run_trainer(directory, format_1.FIXTURE_DIRECTORY / name / "checkpoint-7", **settings),
                format_1.run_trainer(directory / "resumed", directory / "checkpoint-14", **settings),
            )
    return results


def resume_format_2():
    """Maps each fixture to the loaded state and the resumed run's relative error."""
    results = {}
    for name in STATE_DICT_TYPES:
        os.environ["FSDP_STATE_DICT_TYPE"] = name
        results[name] = format_2.resume_trainer(name, OUTPUT_DIRECTORY / "format_2" / name)
    for name in format_2.PLAIN_LOOP_VARIANTS:
        results[name] = format_2.resume_plain_loop(name, shard_model(format_2.create_model()))
    return results


def load_format_2_with_accelerate():
    """Maps each fixture to the state that `Accelerator.load_state` loads. That state then survives `save_state`."""
    results = {}
    for name in STATE_DICT_TYPES:
        os.environ["FSDP_STATE_DICT_TYPE"] = name
        states = []
        for checkpoint in (format_2.get_checkpoint(name), OUTPUT_DIRECTORY / "accelerate" / name):
            accelerator, model = Accelerator(), format_2.create_model()
            model, optimizer = accelerator.prepare(model, format_2.create_plain_optimizer(model))
            accelerator.load_state(str(checkpoint))
            states.append(format_2.copy_loaded_state(optimizer))
            accelerator.save_state(str(OUTPUT_DIRECTORY / "accelerate" / name))
        assert are_states_equal(states[0]["tensors"], states[1]["tensors"])
        results[name] = states[0]
    return results


def resume_with_torch_checkpoint():
    """Maps the nested and the flattened form, and each loader, to whether a resumed run ends with the same weights."""
    results = {}
    for name, settings in format_2.PLAIN_LOOP_VARIANTS.items():
        model, checkpoint = shard_model(format_2.create_model()), OUTPUT_DIRECTORY / name
        optimizer = format_2.create_plain_optimizer(model)
        format_2.run_plain_steps(model, optimizer, range(3))
        format_2.save_torch_checkpoint(model, optimizer, checkpoint, **settings)
        format_2.run_plain_steps(model, optimizer, range(3, 5))
        expected = gather_parameters(model)
        for loader in ("torch", "load_optimizer"):
            optimizer = format_2.create_plain_optimizer(model := shard_model(format_2.create_model()))
            format_2.load_model(model, checkpoint)
            if loader == "torch":
                format_2.load_optimizer_with_torch(model, optimizer, checkpoint, **settings)
            else:
                load_optimizer(optimizer, checkpoint)
            format_2.run_plain_steps(model, optimizer, range(3, 5))
            results[name, loader] = torch.equal(gather_parameters(model), expected)
    return results


run_scenarios(
    train_and_resume,
    resume_from_other_placements,
    resume_lean,
    resume_lora,
    overwrite_checkpoint,
    resume_from_adamw,
    resume_under_adamw,
    train_probe,
    collect_errors,
    compare_layouts,
    inject_nan_on_one_rank,
    edit_state,
    unfreeze_parameter,
    resume_format_1,
    resume_format_2,
    precondition_head,
    load_format_2_with_accelerate,
    resume_with_torch_checkpoint,
    compare_triton,
)
