"""The runs whose checkpoints are in tests/format_2: a one-layer GPT-2, which has a fused q/k/v weight.

Commit c72db17 wrote them. Each variant's directory has `checkpoint-7`, and `final_weights.pt`: `model.parameters()`
after step 14 of the uninterrupted run, as one flat fp32 tensor. Changing a run's settings invalidates its fixture.
"""

import copy
import json
import os
import re
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from helpers import gather_tensor, precondition_tiny_heads
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from transformers import GPT2Config, GPT2LMHeadModel, TrainerCallback

from hf_specprec import SpecPrecTrainer, SpecPrecTrainingArguments, create_optimizer, load_optimizer
from hf_specprec.trainer.compat import unwrap_optimizer

FIXTURE_DIRECTORY = Path(__file__).parent.parent / "format_2"
STEP_COUNT, CHECKPOINT_STEP, GLOBAL_BATCH_SIZE = 14, 7, 8
VOCABULARY_SIZE, SEQUENCE_LENGTH, BLOCK_SIZE = 16, 8, 4
# The learning rate is low enough for the gain to be active.
LEARNING_RATE, WEIGHT_DECAY = 3e-4, 0.1


def create_deepspeed_config(stage):
    keys = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    return dict.fromkeys(keys, "auto") | {"bf16": {"enabled": "auto"}, "zero_optimization": {"stage": stage}}


# Keyword arguments of `run_trainer`, by fixture name.
SINGLE_PROCESS_VARIANTS = {
    "full": {},
    "bf16": {"dtype": torch.bfloat16},
    "targeted": {"optim_args": "preset=targeted"},
    "reference": {"optim_args": "preset=reference"},
    "lean": {"optim_args": "preset=lean", "dtype": torch.bfloat16, "block_size": None},
    "hessian_sgd": {"optim_args": "curvature=hessian,base_optimizer=sgd", "learning_rate": 0.1},
    # At width 8 the default multipliers are clamped to 1, so only this fixture has saved learning rate multipliers.
    "lr_scales": {"optim_args": "embedding_lr_scale=256,head_lr_scale=512,norm_lr_scale=128"},
}
# Two processes. The caller enables FSDP2 and sets the environment variable FSDP_STATE_DICT_TYPE to the fixture name.
FSDP_VARIANTS = {"FULL_STATE_DICT": {}, "SHARDED_STATE_DICT": {}}
# Two processes. The caller initializes accelerate's PartialState with the gloo backend.
DEEPSPEED_VARIANTS = {
    f"zero{stage}": {
        "deepspeed": create_deepspeed_config(stage),
        "use_cpu": False,
        "accelerator_config": {"use_configured_state": True},
    }
    for stage in (2, 3)
}
TRAINER_VARIANTS = SINGLE_PROCESS_VARIANTS | FSDP_VARIANTS | DEEPSPEED_VARIANTS
# `run_plain_steps` in one process. Keyword arguments of `save_torch_checkpoint`, by fixture name.
PLAIN_LOOP_VARIANTS = {"dcp": {}, "dcp_flat": {"flatten_optimizer_state_dict": True}}

# Regular expressions for the keys of format 2, and the keys of format 3 that hold the same values.
RENAMED_KEYS = {
    "remainder": "compensation",
    "(momentum/)?average": "momentum_buffer",
    "momentum/agreement": "cosine_sum",
    "(momentum/)?usual/energy": "grad_sq_norm_ema",
    "(momentum/)?usual/gradients": "grad_count",
    r"\w+/blocks/weight": "factor_bias_correction",
    "^outputs/": "left_",
    "^inputs/": "right_",
    "estimate/variance": "hessian_variance",
    "^estimate/": "block_",
    "blocks/curvature": "factor",
    "blocks/basis": "basis",
    "blocks/diagonal": "eigenvalues",
    "blocks/rotations": "rotation_count",
    "root": "inverse_sqrt",
    "spike/direction": "oja_eigenvector",
    "spike/window": "oja_ratio_history",
    "spike/ratio": "oja_ratio",
    "spike/(measurement|sample)s": r"oja_\1_count",
    "spike/opening": "oja_gate",
    "adam/variance": "second_moment",
    "adam/steps": "update_count",
}


def create_model(dtype=torch.float32):
    torch.manual_seed(0)
    config = GPT2Config(
        vocab_size=VOCABULARY_SIZE,
        n_positions=SEQUENCE_LENGTH,
        n_embd=8,
        n_layer=1,
        n_head=2,
        # An MLP matrix has 1,088 elements: FSDP2 shards only state tensors with over 1,024 elements per matrix.
        n_inner=136,
        embd_pdrop=0.0,
        attn_pdrop=0.0,
        resid_pdrop=0.0,
        bos_token_id=0,
        eos_token_id=0,
    )
    return GPT2LMHeadModel(config).to(dtype)


def create_input_ids():
    """One epoch of arithmetic sequences modulo VOCABULARY_SIZE, one sequence per row."""
    generator, shape = torch.Generator().manual_seed(1), (STEP_COUNT * GLOBAL_BATCH_SIZE, 1)
    starts = torch.randint(VOCABULARY_SIZE, shape, generator=generator)
    strides = torch.randint(1, 3, shape, generator=generator)
    return (starts + strides * torch.arange(SEQUENCE_LENGTH)) % VOCABULARY_SIZE


def run_trainer(
    output_directory, checkpoint=None, dtype=torch.float32, callbacks=(), block_size=BLOCK_SIZE, **argument_changes
):
    """Train up to STEP_COUNT and return the Trainer. `optim_args` is appended to any `block_size`."""
    defaults = {
        "max_steps": STEP_COUNT,
        "learning_rate": LEARNING_RATE,
        "weight_decay": WEIGHT_DECAY,
        "per_device_train_batch_size": GLOBAL_BATCH_SIZE // int(os.environ.get("WORLD_SIZE", "1")),
        "logging_steps": 1,
        "save_strategy": "steps",
        "save_steps": CHECKPOINT_STEP,
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": True,
    }
    # Transformers modifies `deepspeed` and `accelerator_config` in place.
    settings = defaults | copy.deepcopy(argument_changes)
    settings["optim_args"] = ",".join(
        filter(None, (block_size and f"block_size={block_size}", settings.get("optim_args")))
    )
    trainer = SpecPrecTrainer(
        create_model(dtype),
        SpecPrecTrainingArguments(output_dir=str(output_directory), **settings),
        train_dataset=[{"input_ids": row, "labels": row} for row in create_input_ids()],
        callbacks=list(callbacks),
    )
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    return trainer


def create_plain_optimizer(model):
    return create_optimizer(model, {"block_size": BLOCK_SIZE}, lr=LEARNING_RATE, weight_decay=WEIGHT_DECAY)


def run_plain_steps(model, optimizer, steps):
    for step in steps:
        input_ids = create_input_ids().split(GLOBAL_BATCH_SIZE)[step]
        model(input_ids=input_ids, labels=input_ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def save_torch_checkpoint(model, optimizer, checkpoint, **options):
    optimizer_state = get_optimizer_state_dict(model, optimizer, options=StateDictOptions(**options))
    dcp.save({"model": model.state_dict(), "optim": optimizer_state}, checkpoint_id=checkpoint)


def load_model(model, checkpoint):
    dcp.load(state := {"model": model.state_dict()}, checkpoint_id=checkpoint)
    model.load_state_dict(state["model"])


def load_optimizer_with_torch(model, optimizer, checkpoint, planner=None, **options):
    state = {"optim": get_optimizer_state_dict(model, optimizer, options=StateDictOptions(**options))}
    dcp.load(state, checkpoint_id=checkpoint, planner=planner)
    set_optimizer_state_dict(model, optimizer, state["optim"], options=StateDictOptions(**options))


def get_checkpoint(name):
    return FIXTURE_DIRECTORY / name / f"checkpoint-{CHECKPOINT_STEP}"


def gather_weights(model, gather=gather_tensor):
    return torch.cat([gather(parameter).detach().float().flatten() for parameter in model.parameters()])


def compute_resume_error(name, initial_weights, weights):
    """The distance from the fixture's final weights, relative to their displacement since the checkpoint."""
    expected = torch.load(FIXTURE_DIRECTORY / name / "final_weights.pt")
    return ((weights - expected).norm() / (expected - initial_weights).norm()).item()


def get_tolerance(name):
    """Of `compute_resume_error`. Since format 2, the whitened update's length and Oja's targets have changed."""
    return 0.01 if name in ("reference", "hessian_sgd") else 0.35


def copy_loaded_state(optimizer):
    """The state that the next step would use. The tensors are keyed by parameter index and state key."""
    (optimizer := unwrap_optimizer(optimizer)).get_plan()
    states = optimizer.state_dict()["state"].items()
    return {
        "tensors": {
            (index, key): gather_tensor(value).clone() for index, each in states for key, value in each.items()
        },
        "names": [spec.name for spec in optimizer.param_specs],
        "step_count": optimizer.step_count,
        "lr_scales": dict(optimizer.lr_scaling.lr_scales),
    }


def resume_trainer(name, output_directory, gather=gather_tensor):
    """The state that was loaded from a fixture, and the resumed run's relative error."""
    recorded = []

    class StateRecorder(TrainerCallback):
        def on_step_begin(self, args, state, control, model, optimizer, **kwargs):
            if not recorded:
                recorded.extend([copy_loaded_state(optimizer), gather_weights(model, gather)])

    settings = TRAINER_VARIANTS[name] | {"callbacks": [StateRecorder()], "save_strategy": "no"}
    trainer = run_trainer(output_directory, get_checkpoint(name), **settings)
    loaded, initial_weights = recorded
    assert unwrap_optimizer(trainer.optimizer).lr_scaling.lr_scales == loaded["lr_scales"]
    return loaded, compute_resume_error(name, initial_weights, gather_weights(trainer.model, gather))


def resume_with_preconditioned_head(name, output_directory, gather=gather_tensor):
    """The relative error. Format 2 has AdamW's moments for the tied embedding, which now initialize a matrix."""
    with precondition_tiny_heads():
        loaded, error = resume_trainer(name, output_directory, gather)
    assert (loaded["names"].index("transformer.wte.weight"), "exp_avg") not in loaded["tensors"]
    return error


def resume_plain_loop(name, model):
    """The state that `load_optimizer` loaded from a fixture, and the resumed run's relative error."""
    load_model(model, get_checkpoint(name))
    load_optimizer(optimizer := create_plain_optimizer(model), get_checkpoint(name))
    loaded, initial_weights = copy_loaded_state(optimizer), gather_weights(model)
    run_plain_steps(model, optimizer, range(CHECKPOINT_STEP, STEP_COUNT))
    return loaded, compute_resume_error(name, initial_weights, gather_weights(model))


def read_fixture(name, temporary_directory):
    """The optimizer's state dict as it was saved, read with torch alone."""
    checkpoint, converted_path = get_checkpoint(name), temporary_directory / "converted.pt"
    for path in checkpoint.glob("optimizer.*"):
        return torch.load(path)
    dcp_to_torch_save(checkpoint if name in PLAIN_LOOP_VARIANTS else checkpoint / "optimizer_0", converted_path)
    return torch.load(converted_path)["optim" if name in PLAIN_LOOP_VARIANTS else "optimizer"]


def iter_leaves(tree, prefix=""):
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        if isinstance(value, dict | list):
            yield from iter_leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def assert_state_is_loaded(saved, loaded):
    """Every value of `saved`, a nested or flattened state dict, is in `loaded`, which has no other tensor."""
    leaves, tensors, checked_keys = dict(iter_leaves(saved)), loaded["tensors"], set()
    assert {value for path, value in leaves.items() if path.endswith(".format_version")} == {2}
    description = json.loads(next(value for path, value in leaves.items() if path.endswith(".description")))
    assert loaded["step_count"] == description["steps"] == CHECKPOINT_STEP
    saved_scales = {int(index): scale for index, scale in description["scales"].items()}
    assert saved_scales.items() <= loaded["lr_scales"].items()
    assert all(scale == saved_scales.get(index, 1) for index, scale in loaded["lr_scales"].items())
    for path, expected in leaves.items():
        if not (match := re.fullmatch(r"state\.(.+?)(?:\.matrices\.(\d+)(@\d+)?)?\.([^.]+)", path)):
            continue
        name, spec_index, owner_suffix, key = match.groups("")
        index = int(name) if name.isdigit() else loaded["names"].index(name)
        suffix = (f"_{spec_index}" if spec_index not in ("", "0") else "") + owner_suffix
        for pattern, replacement in RENAMED_KEYS.items():
            key = re.sub(pattern, replacement, key)
        if key == "momentum/length":
            # Format 3 computes this norm from the momentum, which is rounded to bf16.
            norms = tensors[index, "momentum_buffer" + suffix].float().norm(dim=(1, 2), keepdim=True)
            torch.testing.assert_close(norms, expected.float(), rtol=0.01, atol=0)
            continue
        if key == "born":
            key, expected = "step", torch.tensor(CHECKPOINT_STEP - expected, dtype=torch.float32)
        if key.startswith("oja_") and (index, "oja_gate" + suffix) not in tensors:
            # Only q and k have Oja by default now.
            assert "c_attn" not in loaded["names"][index] or spec_index == "2"
            continue
        is_diagonal = f"{key.partition('_')[0]}_basis{suffix}" not in {key for each, key in tensors if each == index}
        if is_diagonal and key.endswith(("basis", "eigenvalues", "rotation_count")):
            # Format 3 keeps only the factor of a diagonal side, and its inverse square root.
            assert key.endswith("eigenvalues") or expected.unique().tolist() == [key.endswith("basis")]
            continue
        checked_keys.add((index, key + suffix))
        if key.endswith("rotation_count"):
            # Format 3 counts per block.
            torch.testing.assert_close(tensors[index, key + suffix].sum(1), expected.flatten())
        else:
            assert torch.equal(tensors[index, key + suffix], expected), path
    traces = {key for key in tensors if key[1].startswith("update_trace")}
    assert not any(tensors[key].any() for key in traces)
    assert checked_keys == tensors.keys() - traces, checked_keys ^ tensors.keys()
