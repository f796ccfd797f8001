"""Every entry point gives the same weights, and Trainer's other features keep working."""

import sys
from dataclasses import dataclass
from functools import partial

import datasets
import pytest
import torch
import transformers
import trl
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.state import PartialState
from helpers import (
    LR,
    WEIGHT_DECAY,
    are_weights_close,
    copy_state,
    create_arguments,
    create_llama,
    create_sequences,
    create_tokenizer,
    flatten_parameters,
    run_trainer,
)
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, Trainer, TrainerCallback, TrainingArguments

from hf_specprec import (
    SpecPrecArgumentsMixin,
    SpecPrecCallback,
    SpecPrecConfig,
    SpecPrecOptimizerFactory,
    SpecPrecTrainer,
    SpecPrecTrainerMixin,
    SpecPrecTrainingArguments,
    create_optimizer,
)
from hf_specprec.optim.optimizer import SpecPrec
from hf_specprec.trainer import compat


class Seq2SeqArguments(SpecPrecArgumentsMixin, Seq2SeqTrainingArguments):
    pass


class MixinSeq2SeqTrainer(SpecPrecTrainerMixin, Seq2SeqTrainer):
    pass


@dataclass
class SFTArguments(SpecPrecArgumentsMixin, trl.SFTConfig):
    pass


class MixinSFTTrainer(SpecPrecTrainerMixin, trl.SFTTrainer):
    pass


FACTORY_KWARGS = {"optimizer_cls_and_kwargs": (SpecPrecOptimizerFactory, {"lr": LR, "weight_decay": WEIGHT_DECAY})}
CALLBACK_KWARGS = {"callbacks": [SpecPrecCallback()]}
ENTRY_POINTS = {
    "the flag alone": (Trainer, partial(TrainingArguments, optim="specprec"), {}),
    "the flag on a subclass": (Seq2SeqTrainer, partial(Seq2SeqTrainingArguments, optim="specprec"), {}),
    "trainer with plain arguments": (SpecPrecTrainer, TrainingArguments, {}),
    "flag on a plain trainer": (Trainer, SpecPrecTrainingArguments, {}),
    "callback": (Trainer, TrainingArguments, CALLBACK_KWARGS),
    "factory": (Trainer, TrainingArguments, FACTORY_KWARGS),
    "seq2seq mixins": (MixinSeq2SeqTrainer, Seq2SeqArguments, {}),
    "trainer and callback": (SpecPrecTrainer, SpecPrecTrainingArguments, CALLBACK_KWARGS),
    "trainer and factory": (SpecPrecTrainer, SpecPrecTrainingArguments, FACTORY_KWARGS),
    "flag and callback": (Trainer, SpecPrecTrainingArguments, CALLBACK_KWARGS),
    "factory and callback": (Trainer, TrainingArguments, FACTORY_KWARGS | CALLBACK_KWARGS),
}


@pytest.fixture(scope="module")
def expected_weights(tmp_path_factory):
    return flatten_parameters(
        run_trainer(SpecPrecTrainer, create_llama(), create_arguments(tmp_path_factory.mktemp("run"))).model
    )


def get_optimizer(trainer):
    return compat.unwrap_optimizer(trainer.optimizer)


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_same_weights_and_one_summary(entry_point, expected_weights, tmp_path, capsys):
    trainer_class, arguments_class, kwargs = ENTRY_POINTS[entry_point]
    trainer = run_trainer(trainer_class, create_llama(), create_arguments(tmp_path, arguments_class), **kwargs)
    assert torch.equal(flatten_parameters(trainer.model), expected_weights)
    output = capsys.readouterr().out
    assert output.count("SpecPrec, preset full") == 1
    size = sum(tensor.nbytes for tensor in copy_state(get_optimizer(trainer)).values())
    assert f"optimizer state: {size / 1e6:.2f} MB (AdamW: {8 * len(expected_weights) / 1e6:.2f} MB)" in output


def test_plain_accelerate_loop(expected_weights, tmp_path):
    model, recorded = create_llama(), []
    model.register_forward_pre_hook(lambda _, args, batch: recorded.append(batch), with_kwargs=True)
    run_trainer(SpecPrecTrainer, model, create_arguments(tmp_path))

    accelerator, model = Accelerator(cpu=True), create_llama()
    optimizer = create_optimizer(model, lr=LR, weight_decay=WEIGHT_DECAY)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 0, 12)
    model, optimizer, schedule = accelerator.prepare(model, optimizer, schedule)
    for batch in recorded:
        accelerator.backward(model(**batch).loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    assert torch.equal(flatten_parameters(model), expected_weights)


def test_trl_mixins(expected_weights, tmp_path):
    data = datasets.Dataset.from_list([{"input_ids": row["input_ids"].tolist()} for row in create_sequences()])

    def train_model(trainer_class, arguments_class, **kwargs):
        args = create_arguments(tmp_path, arguments_class, bf16=False)
        trainer = trainer_class(create_llama(), args, train_dataset=data, processing_class=create_tokenizer(), **kwargs)
        trainer.train()
        assert isinstance(get_optimizer(trainer), SpecPrec)
        return flatten_parameters(trainer.model)

    mixin_weights = train_model(MixinSFTTrainer, SFTArguments)
    assert torch.equal(mixin_weights, train_model(trl.SFTTrainer, trl.SFTConfig, **CALLBACK_KWARGS))
    assert torch.equal(mixin_weights, train_model(trl.SFTTrainer, partial(trl.SFTConfig, optim="specprec")))
    assert are_weights_close(train_model(trl.SFTTrainer, SpecPrecTrainingArguments), expected_weights, 0.1)
    # TRL rounds the loss differently from Trainer, under AdamW too.
    assert are_weights_close(mixin_weights, expected_weights, 0.1)


def test_another_optim_value_selects_that_optimizer(expected_weights, tmp_path):
    specprec_trainer = run_trainer(SpecPrecTrainer, create_llama(), create_arguments(tmp_path, optim="adamw_torch"))
    plain_trainer = run_trainer(
        Trainer, create_llama(), create_arguments(tmp_path, TrainingArguments, optim="adamw_torch")
    )
    assert torch.equal(
        flatten_parameters(specprec_trainer.model), flatten_parameters(plain_trainer.model)
    ) and not torch.equal(flatten_parameters(specprec_trainer.model), expected_weights)


def test_options_reach_the_optimizer(tmp_path):
    config, overrides = SpecPrecConfig(momentum=0.9, bits=4), {"optim_args": "preset=lean,bits=12", "adam_beta2": 0.9}
    for trainer in (
        run_trainer(SpecPrecTrainer, create_llama(), create_arguments(tmp_path, **overrides), specprec_config=config),
        run_trainer(
            SpecPrecTrainer,
            create_llama(),
            create_arguments(tmp_path, **overrides),
            callbacks=[SpecPrecCallback(config)],
        ),
        run_trainer(
            Trainer,
            create_llama(),
            create_arguments(tmp_path, TrainingArguments, **overrides),
            callbacks=[SpecPrecCallback(config)],
        ),
    ):
        assert get_optimizer(trainer).config == SpecPrecConfig(preset="lean", momentum=0.9, bits=12)
        assert trainer.optimizer.param_groups[0]["betas"] == (0.9, 0.9)


def test_the_factory_takes_optim_args(tmp_path):
    trainer = run_trainer(
        Trainer, create_llama(), create_arguments(tmp_path, TrainingArguments, optim_args="bits=4"), **FACTORY_KWARGS
    )
    assert get_optimizer(trainer).config == SpecPrecConfig(bits=4)


def test_a_run_without_specprec_is_unaffected(tmp_path):
    trainer = run_trainer(Trainer, create_llama(), create_arguments(tmp_path, TrainingArguments, logging_steps=1))
    assert type(get_optimizer(trainer)) is torch.optim.AdamW and not list(tmp_path.iterdir())
    assert not any("hf_specprec" in type(callback).__module__ for callback in trainer.callback_handler.callbacks)


def test_rejects_conflicting_settings(tmp_path):
    model = create_llama()
    with pytest.raises(ValueError, match="another optimizer, SGD"):
        run_trainer(
            SpecPrecTrainer, model, create_arguments(tmp_path), optimizers=(torch.optim.SGD(model.parameters()), None)
        )
    with pytest.raises(ValueError, match="have optim=.*SGD|have optim=sgd"):
        run_trainer(SpecPrecTrainer, model, create_arguments(tmp_path, TrainingArguments, optim="sgd"))
    with pytest.raises(ValueError, match="replaces torch's AdamW"):
        run_trainer(Trainer, model, create_arguments(tmp_path, TrainingArguments, optim="sgd"), **CALLBACK_KWARGS)
    with pytest.raises(ValueError, match="already installed"):
        run_trainer(
            Trainer,
            model,
            create_arguments(tmp_path, optim_args="bits=4"),
            optimizers=(create_optimizer(model, lr=LR), None),
        )
    with pytest.raises(ValueError, match="conflicting options in `specprec_config`"):
        run_trainer(
            SpecPrecTrainer,
            model,
            create_arguments(tmp_path),
            specprec_config={"bits": 12},
            callbacks=[SpecPrecCallback({"bits": 4})],
        )
    with pytest.raises(ValueError, match="add 'lr'"):
        run_trainer(
            Trainer,
            model,
            create_arguments(tmp_path, TrainingArguments),
            optimizer_cls_and_kwargs=(SpecPrecOptimizerFactory, {}),
        )
    with pytest.raises(TypeError, match="before the other bases"):
        type("WrongBaseOrder", (Seq2SeqTrainer, SpecPrecTrainerMixin), {})
    with pytest.raises(TypeError, match="before the other bases"):
        type("WrongBaseOrder", (TrainingArguments, SpecPrecArgumentsMixin), {})
    assert torch.equal(flatten_parameters(model), flatten_parameters(create_llama()))


def test_weight_decay_and_its_exclusions_match_trainer():
    model = create_llama(attention_bias=True)
    torch.nn.init.ones_(model.model.layers[0].self_attn.q_proj.bias)
    before, optimizer = (
        {n: p.clone() for n, p in model.named_parameters()},
        create_optimizer(model, lr=0.1, weight_decay=0.5),
    )
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(parameter, before[name] * (1 if "norm" in name or "bias" in name else 0.95))


def test_accumulation_and_gradient_checkpointing(expected_weights, tmp_path):
    accumulation_args = create_arguments(tmp_path, per_device_train_batch_size=4, gradient_accumulation_steps=2)
    accumulated = flatten_parameters(run_trainer(SpecPrecTrainer, create_llama(), accumulation_args).model)
    assert are_weights_close(accumulated, expected_weights)
    assert torch.equal(
        flatten_parameters(
            run_trainer(SpecPrecTrainer, create_llama(), create_arguments(tmp_path, gradient_checkpointing=True)).model
        ),
        expected_weights,
    )


@pytest.mark.parametrize("entry_point", ["flag on a plain trainer", "callback"])
def test_torch_compile(entry_point, expected_weights, tmp_path):
    trainer_class, arguments_class, kwargs = ENTRY_POINTS[entry_point]
    args = create_arguments(tmp_path, arguments_class, torch_compile=True, torch_compile_backend="eager")
    trainer = run_trainer(trainer_class, create_llama(), args, **kwargs)
    assert isinstance(trainer.model_wrapped, torch._dynamo.OptimizedModule)
    assert are_weights_close(flatten_parameters(trainer.model), expected_weights)


@pytest.mark.parametrize("schedule", [schedule.value for schedule in transformers.SchedulerType])
def test_every_schedule_is_followed(schedule, tmp_path):
    scheduler_kwargs = {"cosine_with_min_lr": {"min_lr": 1e-4}, "cosine_warmup_with_min_lr": {"min_lr": 1e-4}}
    scheduler_kwargs |= {
        "warmup_stable_decay": {"num_decay_steps": 2},
        "reduce_lr_on_plateau": {"mode": "max", "patience": 0},
    }
    overrides = {
        "lr_scheduler_type": schedule,
        "lr_scheduler_kwargs": scheduler_kwargs.get(schedule, {}),
        "warmup_steps": 2,
    }
    overrides |= {"max_steps": 6, "logging_steps": 1, "eval_strategy": "steps", "metric_for_best_model": "loss"}

    def train_model(trainer_class, **kwargs):
        args = create_arguments(tmp_path, TrainingArguments, **overrides)
        trainer = run_trainer(trainer_class, create_llama(), args, eval_dataset=create_sequences(8), **kwargs)
        return flatten_parameters(trainer.model), [
            record["learning_rate"] for record in trainer.state.log_history if "loss" in record
        ]

    (weights, lrs), (callback_weights, _) = train_model(SpecPrecTrainer), train_model(Trainer, **CALLBACK_KWARGS)
    assert torch.equal(weights, callback_weights)
    assert lrs == train_model(Trainer)[1]


@pytest.mark.parametrize("kwargs", [{}, CALLBACK_KWARGS], ids=["trainer", "callback"])
def test_model_init_and_hyperparameter_search(kwargs, tmp_path):
    recorded = []

    class OptimizerRecorder(TrainerCallback):
        def on_train_end(self, args, state, control, optimizer, **context):
            optimizer = compat.unwrap_optimizer(optimizer)
            recorded.append((optimizer.defaults["lr"], optimizer.config.bits, optimizer.step_count))

    trainer = (Trainer if kwargs else SpecPrecTrainer)(
        model_init=lambda: create_llama(),
        args=create_arguments(tmp_path, TrainingArguments, max_steps=3),
        train_dataset=create_sequences(),
        eval_dataset=create_sequences(8),
        callbacks=[*kwargs.get("callbacks", []), OptimizerRecorder()],
    )
    trials = [{"learning_rate": 1e-3, "optim_args": "bits=4"}, {"learning_rate": 2e-3, "optim_args": "bits=12"}]
    trainer.hyperparameter_search(lambda trial: trials[trial.number], n_trials=2, backend="optuna")
    assert recorded == [(1e-3, 4, 3), (2e-3, 12, 3)]


@pytest.mark.parametrize("entry_point", ["trainer with plain arguments", "callback"])
def test_auto_find_batch_size(entry_point, expected_weights, tmp_path):
    def raise_out_of_memory(module, args, batch):
        if len(batch["input_ids"]) > 8:
            raise RuntimeError("CUDA out of memory.")

    trainer_class, arguments_class, kwargs = ENTRY_POINTS[entry_point]
    model = create_llama()
    model.register_forward_pre_hook(raise_out_of_memory, with_kwargs=True)
    args = create_arguments(tmp_path, arguments_class, auto_find_batch_size=True, per_device_train_batch_size=9)
    assert torch.equal(flatten_parameters(run_trainer(trainer_class, model, args, **kwargs).model), expected_weights)


def test_changed_upstream_internals_raise():
    with pytest.raises(RuntimeError, match="Trainer._renamed, which has changed"):
        compat.wrap_method(Trainer, "_renamed", print)

    Accelerator(cpu=True)
    adamw = torch.optim.AdamW(create_llama().parameters())
    wrapper = AcceleratedOptimizer(adamw)
    wrapper.a_new_cache = adamw.step
    with pytest.raises(RuntimeError, match="optimizer wrapper, which has changed"):
        compat.replace_wrapped_optimizer(wrapper, create_optimizer(create_llama(), lr=LR))


@pytest.mark.parametrize(("backend", "name"), [("FSDP", "FSDP1"), ("MEGATRON_LM", "Megatron")])
def test_rejects_backends_that_flatten_parameters(backend, name):
    Accelerator(cpu=True).state.fsdp_plugin = type("Plugin", (), {"fsdp_version": 1})
    PartialState().distributed_type = backend
    with pytest.raises(ValueError, match=f"cannot run under {name}.*FSDP2"):
        create_optimizer(create_llama(), lr=LR)


def test_rejects_parameters_flattened_after_construction():
    model = create_llama()
    optimizer = create_optimizer(model, lr=LR)
    weight = model.model.layers[0].mlp.up_proj.weight
    weight.data = weight.data.flatten()
    weight.grad = torch.ones_like(weight)
    with pytest.raises(
        ValueError, match=r"model.layers.0.mlp.up_proj.weight has shape \(576,\); expected \(36, 16\).*FSDP2"
    ):
        optimizer.step()


@pytest.mark.skipif(sys.version_info < (3, 14), reason="Annotations are evaluated eagerly before Python 3.14.")
def test_an_arguments_subclass_accepts_a_forward_reference(tmp_path):
    @dataclass
    class CustomArguments(SpecPrecTrainingArguments):
        teacher: TeacherConfig | None = None  # noqa: F821

    class TeacherConfig:
        pass

    args = create_arguments(tmp_path, CustomArguments, teacher=(teacher := TeacherConfig()))
    assert args.optim == "specprec" and args.teacher is teacher
