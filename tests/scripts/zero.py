"""DeepSpeed's ZeRO, with the real package."""

import os
import sys
from functools import partial
from unittest import mock

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import format_2
import peft
import state_edits
import torch
from accelerate import Accelerator, DeepSpeedPlugin
from accelerate.state import AcceleratorState, PartialState
from deepspeed.utils import safe_get_full_fp32_param
from helpers import (
    LR,
    WEIGHT_DECAY,
    create_arguments,
    create_llama,
    create_probe,
    flatten_parameters,
    precondition_tiny_heads,
    run_trainer,
)
from ranks import OUTPUT_DIRECTORY, RANK, TRAINER_SETTINGS, capture_error, compute_error, get_batch, run_scenarios
from transformers import Trainer, TrainingArguments, training_args
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from hf_specprec import create_optimizer
from hf_specprec.optim.sharded_state import ShardedState
from hf_specprec.trainer.compat import unwrap_optimizer

# DeepSpeed's shared-memory all-reduce takes minutes to compile, and gloo's suffices. Trainer allows bf16 only on a GPU.
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
training_args.is_torch_bf16_gpu_available = lambda: True
PartialState(backend="gloo")

AUTO_CONFIG = dict.fromkeys(
    ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto"
)
AUTO_CONFIG |= {"gradient_clipping": "auto", "bf16": {"enabled": "auto"}}
OPTIMIZER_SECTIONS = {
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto"),
    },
}
ACCUMULATION_SETTINGS = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}


def reset_global_state():
    unset_hf_deepspeed_config()
    AcceleratorState._reset_state()


def train(name, zero, resume=None, config_sections=None, create_model=create_llama, **changes):
    reset_global_state()
    model, config = create_model(), zero and AUTO_CONFIG | (config_sections or {}) | {"zero_optimization": dict(zero)}
    zero = zero or {"stage": 2}
    settings = TRAINER_SETTINGS | {"optim": "specprec", "use_cpu": False, "deepspeed": config} | changes
    args = create_arguments(
        OUTPUT_DIRECTORY / name, TrainingArguments, accelerator_config={"use_configured_state": True}, **settings
    )
    trainer = run_trainer(Trainer, model, args, resume and OUTPUT_DIRECTORY / resume / "checkpoint-7")
    assert trainer.model_wrapped.zero_optimization_stage() == zero["stage"]
    optimizer = unwrap_optimizer(trainer.optimizer)
    assert args.optim != "specprec" or optimizer.step_count == 12
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    gather = safe_get_full_fp32_param if zero["stage"] else torch.Tensor.detach
    return torch.cat([gather(weight).flatten() for weight in weights])


def train_and_resume(name, zero, **settings):
    """The final weights of an uninterrupted run, and of a run resumed from its checkpoint."""
    return train(name, zero, **settings), train("resumed", zero, name, **settings)


def create_lora_model():
    return peft.get_peft_model(create_llama(), peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))


def train_with_shipped_config():
    """Use the launcher's settings, then clear them, since each later run passes its own config."""
    weights = train("shipped", None)
    for name in [name for name in os.environ if name.startswith(("ACCELERATE_DEEPSPEED", "ACCELERATE_CONFIG_DS"))]:
        del os.environ[name]
    return weights


def train_each_stage():
    offload = {"offload_optimizer": {"device": "cpu"}}
    return {
        "0": train_and_resume("0", {"stage": 0}),
        "1": train_and_resume("1", {"stage": 1}),
        "2, offload, accumulation": train_and_resume("2", {"stage": 2} | offload, **ACCUMULATION_SETTINGS),
        "3, sub-groups, accumulation": train_and_resume(
            "3", {"stage": 3, "sub_group_size": 1_000}, **ACCUMULATION_SETTINGS
        ),
        "3, offload": train_and_resume("3o", {"stage": 3} | offload),
    }


def train_in_bf16():
    """Stage 0 steps once on zero gradients when it starts. `train` asserts that this step is not counted."""
    return {stage: train_and_resume(f"bf16-{stage}", {"stage": stage}, bf16=True) for stage in (0, 2, 3)}


def train_lean():
    return train_and_resume("lean", {"stage": 2}, optim_args="preset=lean")


def train_lora():
    return train_and_resume("lora", {"stage": 3}, create_model=create_lora_model)


def train_with_config_sections():
    unscheduled = train("unscheduled", {"stage": 2}, config_sections={"optimizer": OPTIMIZER_SECTIONS["optimizer"]})
    return unscheduled, train_and_resume("scheduled", {"stage": 3}, config_sections=OPTIMIZER_SECTIONS, warmup_steps=3)


def resume_from_adamw():
    return {
        stage: (
            train(f"adamw{stage}", {"stage": stage}, optim="adamw_torch"),
            train("resumed", {"stage": stage}, f"adamw{stage}"),
        )
        for stage in (2, 3)
    }


def resume_under_adamw():
    """From the checkpoints of `train_each_stage`."""
    return [
        train("resumed", {"stage": 1}, "1", optim="adamw_torch"),
        train("resumed", {"stage": 3, "sub_group_size": 1_000}, "3", optim="adamw_torch", **ACCUMULATION_SETTINGS),
    ]


def train_probe():
    adamw_weights = train("adamw_probe", {"stage": 2}, create_model=create_probe, optim="adamw_torch")
    return [*train_and_resume("probe", {"stage": 2}, create_model=create_probe), adamw_weights]


def collect_trainer_errors():
    return [
        capture_error(lambda: train("invalid", {"stage": 2}, config_sections={"optimizer": {"type": "Lamb"}})),
        capture_error(
            lambda: train(
                "invalid", {"stage": 3, "offload_optimizer": {"device": "nvme", "nvme_path": str(OUTPUT_DIRECTORY)}}
            )
        ),
        capture_error(lambda: train("invalid", {"stage": 1}, "1", optim_args="block_size=8")),
        capture_error(lambda: train("invalid", {"stage": 1}, "1", optim="adafactor")),
    ]


def prepare_loop(model, zero, config_sections=None, named_parameters=False, before_prepare=None):
    """The engine of a custom accelerate loop. With zero=None, the unprepared optimizer and scheduler."""
    reset_global_state()
    if zero:
        # The launcher sets it to "auto", which only Trainer resolves.
        os.environ.pop("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", None)
        config = {"train_micro_batch_size_per_gpu": 8, "gradient_clipping": 0.0} | (config_sections or {})
        # The default buckets have 5e8 elements.
        config["zero_optimization"] = {"reduce_bucket_size": 10_000} | zero
        accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False))
    param_groups = model.named_parameters() if named_parameters else None
    optimizer = create_optimizer(model, lr=LR, weight_decay=WEIGHT_DECAY, param_groups=param_groups)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 12)
    if before_prepare:
        before_prepare(model)
    if not zero:
        return optimizer, scheduler
    engine, _ = accelerator.prepare(model, optimizer)
    # The engine then steps, saves and loads it.
    engine.lr_scheduler = scheduler
    return engine


def step_engine(engine, steps):
    """Returns all of the model's weights."""
    for step in steps:
        batch = get_batch(step)
        engine.backward(engine(input_ids=batch, labels=batch).loss)
        engine.step()
    with deepspeed.zero.GatheredParameters(list(engine.parameters())):
        return flatten_parameters(engine).float()


def train_unsharded(model, before_step=lambda model, step: None, **settings):
    """The initial weights, and the weights after four steps without DeepSpeed."""
    initial_weights = flatten_parameters(model)
    optimizer, scheduler = prepare_loop(model, None, **settings)
    for step in range(4):
        before_step(model, step)
        model(input_ids=get_batch(step), labels=get_batch(step)).loss.backward()
        # Owners receive gradients in bf16, and the first bases amplify any rounding error.
        for weight in model.parameters():
            weight.grad = None if weight.grad is None else weight.grad.bfloat16().float()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return initial_weights, flatten_parameters(model)


def freeze_embedding(model):
    model.get_input_embeddings().requires_grad_(False)
    return model


def train_with_round_robin():
    """Maps the stage and whether a group is padded to the update's relative error."""
    errors = {}
    # ZeRO pads a parameter whose size is not a multiple of 16 bytes.
    for sizes in ({}, {"intermediate_size": 35, "mlp_bias": True}):
        reference = train_unsharded(create_llama(**sizes))
        for stage in (1, 2):
            zero = {"stage": stage, "round_robin_gradients": True, "parameter_alignment": True}
            engine = prepare_loop(create_llama(**sizes), zero)
            is_padded = any(map(any, engine.optimizer.round_robin_bit16_padding))
            errors[stage, is_padded] = compute_error(step_engine(engine, range(4)), *reference)
    return errors


def train_with_frozen_parameters():
    """For each case: the update's relative error, and whether a resumed run ends with the same weights."""
    results = {}
    builders = {"lora": create_lora_model, "embedding": lambda: freeze_embedding(create_llama())}
    cases = {f"{name}-{stage}": (builders[name], stage, {}) for name in builders for stage in (1, 2, 3)}
    cases["named_parameters"] = builders["embedding"], 2, {"named_parameters": True}
    cases["bf16"] = create_lora_model, 0, {"config_sections": {"bf16": {"enabled": True}}}
    for label, (build_model, stage, settings) in cases.items():
        reference = train_unsharded(build_model(), **settings)
        engine = prepare_loop(build_model(), {"stage": stage}, **settings)
        step_engine(engine, range(2))
        engine.save_checkpoint(OUTPUT_DIRECTORY / label)
        weights = step_engine(engine, range(2, 4))
        engine = prepare_loop(build_model(), {"stage": stage}, **settings)
        engine.load_checkpoint(OUTPUT_DIRECTORY / label)
        results[label] = compute_error(weights, *reference), torch.equal(step_engine(engine, range(2, 4)), weights)
    return results


def freeze_after_prepare():
    """The update's relative error when a layer is frozen for the third step."""

    def toggle_layer(model, step):
        model.model.layers[0].requires_grad_(step != 2)

    reference, engine = train_unsharded(create_llama(), toggle_layer), prepare_loop(create_llama(), {"stage": 2})
    for step in range(4):
        toggle_layer(engine.module, step)
        weights = step_engine(engine, [step])
    return compute_error(weights, *reference)


def collect_loop_errors():
    def resize_head(model):
        model.lm_head.weight.data = torch.zeros(44, 16)
        model.config.vocab_size = 44

    def train_one_step(model, stage, **settings):
        return capture_error(lambda: step_engine(prepare_loop(model, {"stage": stage}, **settings), [0]))

    autotp = {"tensor_parallel": {"autotp_size": 2}}
    return {
        "autotp": [train_one_step(create_llama(), stage, config_sections=autotp) for stage in (0, 2)],
        "resized": [train_one_step(create_llama(), stage, before_prepare=resize_head) for stage in (2, 3)],
        "frozen": [train_one_step(create_llama(), stage, before_prepare=freeze_embedding) for stage in (2, 3)],
        "unfrozen": [
            train_one_step(freeze_embedding(create_llama()), 2, before_prepare=torch.nn.Module.requires_grad_)
        ],
    }


def resume_format_2():
    """Maps each fixture to the resumed run's relative error."""
    errors = {}
    for name in format_2.DEEPSPEED_VARIANTS:
        reset_global_state()
        checkpoint = format_2.get_checkpoint(name)
        path = checkpoint / f"global_step7/zero_pp_rank_{RANK}_mp_rank_00_optim_states.pt"
        saved = torch.load(path, weights_only=False)["optimizer_state_dict"]
        loaded, errors[name] = format_2.resume_trainer(name, OUTPUT_DIRECTORY / name, safe_get_full_fp32_param)
        format_2.assert_state_is_loaded(saved.get("base_optimizer_state") or saved["optimizer_state_dict"], loaded)
    return errors


def precondition_head():
    """The weights of an uninterrupted and of a resumed run, and the error of a resume from format 2."""
    with precondition_tiny_heads():
        weights = train_and_resume("head", {"stage": 3})
    reset_global_state()
    return *weights, format_2.resume_with_preconditioned_head(
        "zero2", OUTPUT_DIRECTORY / "zero2", safe_get_full_fp32_param
    )


def create_run(model, stage):
    engine = prepare_loop(model, {"stage": stage})
    engine.lr_scheduler = None
    return state_edits.Run(engine.module, unwrap_optimizer(engine.optimizer), lambda step: step_engine(engine, [step]))


def edit_state():
    return {stage: state_edits.check_state_edits(partial(create_run, stage=stage)) for stage in (2, 3)}


def resume_with_other_owners():
    """Whether a checkpoint resumes exactly if the release that wrote it assigned the matrices to other ranks."""

    def list_state_keys(engine):
        return [sorted(unwrap_optimizer(engine.optimizer).state[parameter]) for parameter in engine.parameters()]

    with mock.patch.object(ShardedState, "get_state_bytes", lambda self, unit: unit.handle.param_index**3):
        step_engine(engine := prepare_loop(create_llama(), {"stage": 2}), range(2))
    engine.save_checkpoint(OUTPUT_DIRECTORY / "other_owners")
    expected, saved_keys = step_engine(engine, range(2, 4)), list_state_keys(engine)
    step_engine(engine := prepare_loop(create_llama(), {"stage": 2}), range(1))
    assert list_state_keys(engine) != saved_keys
    engine.load_checkpoint(OUTPUT_DIRECTORY / "other_owners")
    return torch.equal(step_engine(engine, range(2, 4)), expected)


run_scenarios(
    train_with_shipped_config,
    train_each_stage,
    train_in_bf16,
    train_lean,
    train_lora,
    train_with_config_sections,
    resume_from_adamw,
    resume_under_adamw,
    train_probe,
    resume_format_2,
    precondition_head,
    collect_trainer_errors,
    train_with_round_robin,
    train_with_frozen_parameters,
    freeze_after_prepare,
    edit_state,
    resume_with_other_owners,
    collect_loop_errors,
)
