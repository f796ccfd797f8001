"""From SpecPrec back to AdamW, and from 8-bit and paged AdamW to SpecPrec."""

import json
import shutil
from unittest import mock

import bitsandbytes
import pytest
import torch
import torch.distributed.checkpoint as dcp
from architectures import create_model_and_batch
from helpers import LR, PRESETS, compute_cosine, create_arguments, create_llama, flatten_parameters, run_trainer
from scripts import format_1, format_2
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.utils._pytree import tree_map_only
from transformers import LlamaForCausalLM, Trainer

from hf_specprec import create_optimizer, load_optimizer
from hf_specprec.__main__ import main
from hf_specprec.checkpoint.quantized_adamw import dequantize_state
from hf_specprec.trainer.adamw_loading import convert_specprec_states
from hf_specprec.trainer.compat import unwrap_optimizer

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:Paged optimizers")


def train_model(output_directory, checkpoint=None, dtype=torch.float32, **overrides):
    # bitsandbytes quantizes only tensors of 4,096 elements or more.
    model = create_llama(hidden_size=64, intermediate_size=70, num_hidden_layers=1).to(dtype)
    model.batches = []
    model.register_forward_pre_hook(lambda _, args, batch: model.batches.append(batch["input_ids"]), with_kwargs=True)
    settings = {"save_strategy": "steps", "save_steps": 7, "logging_steps": 1, "warmup_steps": 2} | overrides
    return run_trainer(Trainer, model, create_arguments(output_directory, **settings), checkpoint)


def assert_continues(resumed, uninterrupted):
    history, expected = (trainer.state.log_history[7:12] for trainer in (resumed, uninterrupted))
    for key in ("step", "learning_rate"):
        assert [record[key] for record in history] == [record[key] for record in expected]
    assert history[0]["loss"] == expected[0]["loss"]
    assert torch.equal(torch.stack(resumed.model.batches), torch.stack(uninterrupted.model.batches[7:]))
    # No loss spike: each later batch has a lower loss than it has under the checkpoint's weights.
    saved_model = LlamaForCausalLM.from_pretrained(f"{uninterrupted.args.output_dir}/checkpoint-7")
    for record, batch in zip(history[1:], resumed.model.batches[1:], strict=True):
        assert record["loss"] < saved_model(batch, labels=batch).loss


@pytest.fixture(autouse=True)
def reset_bitsandbytes_overrides():
    """Trainer registers each embedding for 32 bits in a global, by its index."""
    bitsandbytes.optim.GlobalOptimManager.get_instance().initialize()


@pytest.fixture(scope="module")
def specprec_run(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("specprec")
    return train_model(output_directory), output_directory / "checkpoint-7"


@pytest.mark.parametrize("optim", ["adamw_torch", "adamw_torch_fused", "paged_adamw_8bit"])
def test_a_specprec_checkpoint_resumes_under_adamw(optim, specprec_run, tmp_path, caplog):
    uninterrupted, checkpoint = specprec_run
    resumed = train_model(tmp_path, checkpoint, optim=optim)
    assert "This checkpoint is SpecPrec's. AdamW continues from its step 7" in caplog.text
    assert_continues(resumed, uninterrupted)
    optimizer = unwrap_optimizer(resumed.optimizer)
    assert {int(state["step"]) for state in optimizer.state.values()} == {12}
    assert all(bool(group.get("fused")) == ("fused" in optim) for group in optimizer.param_groups)
    assert "specprec" not in optimizer.param_groups[0]
    if optim == "paged_adamw_8bit":
        assert optimizer.state[resumed.model.model.layers[0].mlp.up_proj.weight]["state2"].dtype == torch.uint8


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_resumes_under_adamw_in_bf16(preset, tmp_path):
    uninterrupted = train_model(tmp_path, dtype=torch.bfloat16, optim_args=f"preset={preset}")
    resumed = train_model(tmp_path / "resumed", tmp_path / "checkpoint-7", torch.bfloat16, optim="adamw_torch")
    assert_continues(resumed, uninterrupted)


@pytest.mark.parametrize(
    ("name", "options"),
    [("gpt2", {"momentum_bits": 8}), ("gpt_neox", {"max_bytes_per_weight": 8}), ("gpt_oss", {}), ("resnet", {})],
)
def test_the_estimated_moments_are_close_to_adamws(name, options):
    """Each layout of matrices gets gradients whose mean and scale differ by element."""
    model = create_model_and_batch(name, **{} if name == "resnet" else {"num_hidden_layers": 1})[0]
    # A block size that divides no side pads the momentum.
    specprec = create_optimizer(model, {"block_size": 29} | options, lr=0.0, param_groups=model.parameters())
    adamw, converted = (torch.optim.AdamW(model.parameters(), 0.0) for _ in range(2))
    means = [torch.randn_like(weight) for weight in model.parameters()]
    for mean in (mean for mean in means if mean.ndim > 1):
        for dim in (0, 1):
            mean.transpose(dim, -1).mul_(torch.randn(mean.shape[dim]).mul(0.7).exp())
    for _ in range(20):
        for weight, mean in zip(model.parameters(), means, strict=True):
            weight.grad = mean + mean.square().mean().sqrt() * 0.1 * torch.randn_like(mean)
        specprec.step()
        adamw.step()
    # A sharded checkpoint does not keep the strides.
    converted.load_state_dict(tree_map_only(torch.Tensor, torch.Tensor.contiguous, specprec.state_dict()))
    for weight, spec in zip(model.parameters(), specprec.param_specs, strict=True):
        state, expected = converted.state[weight], adamw.state[weight]
        assert state["step"] == 20 and compute_cosine(state["exp_avg"], expected["exp_avg"]) > 0.99, spec.name
        assert 0.9 < state["exp_avg"].norm() / expected["exp_avg"].norm() < 1.1, spec.name
        assert compute_cosine(state["exp_avg_sq"], expected["exp_avg_sq"]) > 0.8, spec.name
        assert 0.9 < state["exp_avg_sq"].sum() / expected["exp_avg_sq"].sum() < 2, spec.name


def test_a_matrix_that_has_had_no_gradient_starts_adamw_at_step_0():
    model = create_llama()
    specprec = create_optimizer(model, lr=LR, param_groups=model.parameters())
    model.lm_head.weight.grad = torch.ones_like(model.lm_head.weight)
    specprec.step()
    (adamw := torch.optim.AdamW(model.parameters())).load_state_dict(specprec.state_dict())
    assert [int(adamw.state[weight]["step"]) for weight in model.parameters() if weight.grad is None] == [0] * 20


@pytest.mark.parametrize("name", ["full", "reference", "SHARDED_STATE_DICT"])
def test_format_2_resumes_under_adamw(name, tmp_path):
    trainer = format_2.run_trainer(tmp_path, format_2.get_checkpoint(name), optim="adamw_torch", save_strategy="no")
    optimizer = unwrap_optimizer(trainer.optimizer)
    assert {int(state["step"]) for state in optimizer.state.values()} == {format_2.STEP_COUNT}
    assert format_2.compute_resume_error(name, 0, flatten_parameters(trainer.model)) < 0.2


def test_format_1_resumes_under_adamw_with_the_weights_that_were_saved_under_older_names(tmp_path):
    checkpoint = format_1.FIXTURE_DIRECTORY / "full/checkpoint-7"
    losses, *_ = format_1.run_trainer(tmp_path, checkpoint, trainer_class=Trainer, optim="adamw_torch")
    expected, *_ = format_1.run_trainer(tmp_path / "specprec", checkpoint, optim_args="block_size=4")
    assert losses[7] == expected[7] and losses == pytest.approx(expected, abs=0.1)


def test_a_head_that_an_earlier_format_saved_as_a_matrix_keeps_its_moments(tmp_path):
    def find_head_paths(matrices):
        return {info.layer_path for info in matrices if info.layer_name in ("c_proj", "lm_head")}

    with mock.patch("hf_specprec.targets.roles.find_head_paths", find_head_paths):
        optimizer = format_2.create_plain_optimizer(model := format_2.create_model())
    load_optimizer(optimizer, format_2.get_checkpoint("dcp"))
    state = optimizer.state[model.transformer.h[0].mlp.c_proj.weight]
    assert state["step"] == 7 and state["exp_avg"].any() and state["exp_avg_sq"].all()


@pytest.mark.parametrize(
    ("saved_settings", "optim", "message"),
    [
        ({}, "adafactor", "written by SpecPrec, and Adafactor cannot continue"),
        ({}, "lion_8bit", "written by SpecPrec, and Lion cannot continue"),
        ({"optim_args": "curvature=fisher,base_optimizer=sgd"}, "adamw_torch", "base_optimizer=sgd"),
        ({"optim": "lion_8bit"}, "specprec", "other than SpecPrec or AdamW"),
        ({"optim": "ademamix_8bit"}, "specprec", "other than SpecPrec or AdamW"),
    ],
)
def test_an_impossible_switch_raises(saved_settings, optim, message, tmp_path):
    train_model(tmp_path, max_steps=1, **saved_settings)
    with pytest.raises(ValueError, match=message):
        train_model(tmp_path, tmp_path / "checkpoint-1", optim=optim)


@pytest.mark.parametrize(("sizes", "message"), [({}, "trainable parameters"), ({"num_hidden_layers": 1}, "has shape")])
def test_adamw_rejects_the_state_of_another_model(sizes, message, specprec_run, tmp_path):
    adamw = Trainer(create_llama(**sizes), create_arguments(tmp_path, optim="adamw_torch")).create_optimizer()
    with pytest.raises(ValueError, match=message):
        load_optimizer(adamw, specprec_run[1])
    assert not adamw.state


def test_a_converted_checkpoint_needs_nothing_from_this_package(specprec_run, tmp_path):
    checkpoint, converted = specprec_run[1], tmp_path / "adamw/checkpoint-7"
    original_bytes = (checkpoint / "optimizer.pt").read_bytes()
    main(["convert", str(checkpoint), str(converted)])
    assert (checkpoint / "optimizer.pt").read_bytes() == original_bytes
    assert b"specprec" not in (converted / "optimizer.pt").read_bytes()
    assert list(converted.parent.iterdir()) == [converted] and not list(converted.glob("specprec*"))
    with mock.patch.object(torch.optim.Adam, "load_state_dict", torch.optim.Optimizer.load_state_dict):
        resumed = train_model(tmp_path, converted, optim="adamw_torch_fused")
    expected = train_model(tmp_path, checkpoint, optim="adamw_torch_fused")
    assert torch.equal(flatten_parameters(resumed.model), flatten_parameters(expected.model))


def test_a_converted_distributed_checkpoint_fills_adamws_template(tmp_path):
    specprec = format_2.create_plain_optimizer(model := format_2.create_model())
    format_2.run_plain_steps(model, specprec, range(2))
    dcp.save({"optimizer": get_optimizer_state_dict(model, specprec)}, checkpoint_id=tmp_path / "saved/optimizer_0")
    main(["convert", str(tmp_path / "saved"), str(tmp_path / "converted")])
    adamw, expected = (torch.optim.AdamW([{"params": g["params"]} for g in specprec.param_groups]) for _ in range(2))
    template = {"optimizer": get_optimizer_state_dict(model, adamw)}
    dcp.load(template, checkpoint_id=tmp_path / "converted/optimizer_0")
    set_optimizer_state_dict(model, adamw, template["optimizer"])
    load_optimizer(expected, tmp_path / "saved")
    torch.testing.assert_close(adamw.state_dict()["state"], expected.state_dict()["state"], rtol=0, atol=0)


def test_convert_rejects_what_it_cannot_convert_and_writes_nothing(specprec_run, tmp_path):
    checkpoint, output = specprec_run[1], tmp_path / "output/checkpoint"
    truncated = shutil.copytree(checkpoint, tmp_path / "truncated")
    (truncated / "optimizer.pt").write_bytes((checkpoint / "optimizer.pt").read_bytes()[:100])
    for source, target, message in [
        (tmp_path / "missing", output, "is not a directory"),
        (checkpoint.parent, output, "holds no optimizer state of SpecPrec"),
        (checkpoint, truncated, "exists"),
        (checkpoint, checkpoint / "inner", "is inside"),
        (truncated, output, "empty or truncated"),
        (format_2.get_checkpoint("zero2"), output, "is DeepSpeed's"),
        (format_2.get_checkpoint("full"), output, "format version 2"),
    ]:
        with pytest.raises(SystemExit, match=message):
            main(["convert", str(source), str(target)])
    assert not list(output.parent.iterdir())


@pytest.mark.parametrize("optim", ["adamw_8bit", "paged_adamw_32bit"])
def test_a_bitsandbytes_checkpoint_resumes_under_specprec(optim, tmp_path):
    uninterrupted = train_model(tmp_path, optim=optim)
    resumed = train_model(tmp_path / "resumed", tmp_path / "checkpoint-7")
    assert_continues(resumed, uninterrupted)
    header = torch.load(tmp_path / "resumed/checkpoint-12/optimizer.pt")["param_groups"][0]["specprec"]
    assert json.loads(header["description"])["step_count"] == 12


def test_8_bit_moments_are_dequantized_and_quantized_again():
    model = create_llama(vocab_size=100, hidden_size=64, intermediate_size=70, num_hidden_layers=1)
    quantized, requantized = (bitsandbytes.optim.AdamW8bit(model.parameters(), 0.0) for _ in range(2))
    adamw = torch.optim.AdamW(model.parameters(), 0.0)
    for weight in model.parameters():
        weight.grad = torch.randn_like(weight)
    quantized.step()
    adamw.step()
    specprec = create_optimizer(model, lr=LR, param_groups=model.parameters())
    specprec.load_state_dict(quantized.state_dict())
    hidden, embedding = model.model.layers[0].mlp.up_proj.weight, model.model.embed_tokens.weight
    assert compute_cosine(specprec.state[hidden]["momentum_buffer"], hidden.grad) > 0.999
    with convert_specprec_states(requantized):
        requantized.load_state_dict(specprec.state_dict())
    assert quantized.state[embedding]["state1"].dtype == requantized.state[embedding]["state1"].dtype == torch.uint8
    for state in (specprec.state[embedding], dequantize_state(requantized.state[embedding])):
        for key in ("exp_avg", "exp_avg_sq"):
            assert (state[key] - adamw.state[embedding][key]).norm() < 0.02 * state[key].norm()


@pytest.mark.parametrize("block_size", [256, 2048])
def test_dequantization_equals_bitsandbytes_at_the_block_size_of_any_release(block_size):
    codes, scaling = bitsandbytes.functional.quantize_blockwise(torch.randn(70, 65), blocksize=block_size)
    fields = {"state": codes, "absmax": scaling.absmax, "qmap": scaling.code}
    state = dequantize_state({"step": 1} | {name + order: value for name, value in fields.items() for order in "12"})
    torch.testing.assert_close(state["exp_avg"], bitsandbytes.functional.dequantize_blockwise(codes, scaling))
