"""A job with nothing to precondition trains exactly as it does with AdamW."""

import peft
import pytest
import torch
from helpers import LR, create_arguments, create_llama, create_probe, create_sequences, flatten_parameters, run_trainer
from transformers import Trainer, TrainerCallback, default_data_collator

from hf_specprec import SpecPrecTrainer, create_optimizer, describe_targets
from hf_specprec.trainer.compat import unwrap_optimizer

SUMMARY = "no trainable hidden matrix to precondition, so every parameter uses AdamW"
# At this width an untrained head and the norms would get learning-rate multipliers.
WIDE = {"hidden_size": 64, "num_hidden_layers": 1}


def freeze_except(name, model):
    for parameter_name, parameter in model.named_parameters():
        parameter.requires_grad_(name in parameter_name)
    return model


def create_adapter(config_class, **options):
    return lambda: peft.get_peft_model(create_llama(**WIDE), config_class(task_type="CAUSAL_LM", **options))


JOBS = {
    "linear probe": create_probe,
    "tied embedding": lambda: freeze_except("embed_tokens", create_llama(**WIDE, tie_word_embeddings=True)),
    "prompt tuning": create_adapter(peft.PromptTuningConfig, num_virtual_tokens=2),
    "prefix tuning": create_adapter(peft.PrefixTuningConfig, num_virtual_tokens=2),
    "IA3": create_adapter(peft.IA3Config),
    "VeRA": create_adapter(peft.VeraConfig, r=8),
    "trainable tokens": create_adapter(peft.TrainableTokensConfig, token_indices=[3, 4, 5]),
}


@pytest.mark.parametrize("name", JOBS)
def test_a_job_equals_adamw_and_resumes_exactly(name, tmp_path, capsys):
    def train_model(checkpoint=None, **overrides):
        args = create_arguments(tmp_path, max_steps=4, logging_steps=2, **overrides)
        return flatten_parameters(run_trainer(Trainer, JOBS[name](), args, checkpoint).model)

    weights = train_model(save_strategy="steps", save_steps=3)
    assert capsys.readouterr().out.count(SUMMARY) == 1
    assert not torch.equal(weights, flatten_parameters(JOBS[name]()))
    torch.testing.assert_close(weights, train_model(optim="adamw_torch_fused"), rtol=0, atol=1e-7)
    assert torch.equal(weights, train_model(tmp_path / "checkpoint-3"))


@pytest.mark.parametrize("optim_args", ["preset=targeted", "curvature=hessian"])
def test_no_preset_needs_a_hidden_matrix(optim_args, tmp_path):
    weights, expected = (
        flatten_parameters(run_trainer(SpecPrecTrainer, create_probe(), create_arguments(tmp_path, **settings)).model)
        for settings in ({"max_steps": 2, "optim_args": optim_args}, {"max_steps": 2, "optim": "adamw_torch_fused"})
    )
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-7)


@pytest.mark.parametrize(
    "settings", [{"config": {"jacobi_targets": "mlp"}}, {"config": {"oja_targets": "qk"}}, {"target_modules": "q_proj"}]
)
def test_a_named_target_must_still_match(settings):
    with pytest.raises(ValueError, match="matches no trainable hidden matrix. This model has none"):
        create_optimizer(create_probe(), lr=LR, **settings)


def test_describe_targets_lists_no_multiplier():
    assert [(spec.role, spec.method, spec.lr_scale) for spec in describe_targets(create_probe())] == [
        ("head", "AdamW", 1)
    ]


def test_a_probe_followed_by_a_fine_tune(tmp_path, capsys):
    trainer = run_trainer(Trainer, model := create_probe(), create_arguments(tmp_path, max_steps=2))
    assert SUMMARY in capsys.readouterr().out
    model.requires_grad_(True)
    trainer.optimizer = None
    trainer.train()
    assert "Jacobi" in capsys.readouterr().out
    assert "left_factor" in unwrap_optimizer(trainer.optimizer).state[model.model.layers[0].mlp.up_proj.weight]


class ProbeThenFineTune(TrainerCallback):
    def on_step_begin(self, args, state, control, model, **kwargs):
        freeze_except("lm_head" if state.global_step < 3 else "", model)


def test_unfreezing_mid_run_starts_as_adamw_and_resumes_exactly_from_either_stage(tmp_path, capsys):
    def train_model(checkpoint=None, **overrides):
        args = create_arguments(tmp_path, **{"max_steps": 6, "lr_scheduler_type": "constant"} | overrides)
        trainer = run_trainer(Trainer, create_llama(**WIDE), args, checkpoint, callbacks=[ProbeThenFineTune()])
        return flatten_parameters(trainer.model)

    weights = train_model(save_strategy="steps", save_steps=2)
    output = capsys.readouterr().out
    assert output.count("SpecPrec, preset") == 2 and output.index(SUMMARY) < output.index("Jacobi")
    assert all(torch.equal(weights, train_model(tmp_path / f"checkpoint-{step}")) for step in (2, 4))
    expected = train_model(max_steps=3, optim="adamw_torch_fused")
    torch.testing.assert_close(train_model(max_steps=3), expected, rtol=0, atol=1e-7)


def test_a_group_added_to_a_probe_is_preconditioned():
    model, batch = create_probe(), default_data_collator(create_sequences(8))
    optimizer = create_optimizer(model, lr=LR, param_groups=model.lm_head.parameters())
    for step in range(2):
        if step:
            optimizer.add_param_group({"params": model.model.requires_grad_(True).parameters()})
        model(**batch).loss.backward()
        optimizer.step()
    assert "left_factor" in optimizer.state[model.model.layers[0].mlp.up_proj.weight]
