"""Real processes under `accelerate launch`, with the config files that ship."""

import peft
import pytest
import torch
from helpers import (
    ROOT,
    are_states_equal,
    are_weights_close,
    create_arguments,
    create_llama,
    flatten_parameters,
    launch_distributed,
    precondition_tiny_heads,
    run_trainer,
)
from scripts import format_1, format_2
from scripts.format_1 import STATE_DICT_TYPES
from transformers import Trainer, TrainerCallback

from hf_specprec import SpecPrecTrainer


class RankResults(dict):
    """One rank's results, by scenario. A failed scenario's result is its traceback."""

    def __getitem__(self, scenario):
        assert not isinstance(result := super().__getitem__(scenario), str), result
        return result


def run_script(name, output_directory, config, process_count=2):
    launch_distributed(ROOT / f"tests/scripts/{name}.py", output_directory, config=config, processes=process_count)
    return [RankResults(torch.load(output_directory / f"rank{rank}.pt")) for rank in range(process_count)]


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("distributed")


@pytest.fixture(scope="module")
def single_process(output_directory):
    """The final weights of one process, which also saves `single_process/checkpoint-7`."""
    args = create_arguments(output_directory / "single_process", save_strategy="steps", save_steps=7)
    return flatten_parameters(run_trainer(Trainer, create_llama(), args).model)


@pytest.fixture(scope="module")
def ddp(output_directory, single_process):
    return run_script("replicated", output_directory, "ddp.yaml")


@pytest.fixture(scope="module")
def fsdp2(output_directory, single_process):
    return run_script("sharded", output_directory, "fsdp2.yaml")


@pytest.fixture(scope="module")
def zero_ranks(output_directory):
    return run_script("zero", output_directory, "deepspeed.yaml")


@pytest.fixture(scope="module")
def zero(zero_ranks):
    return zero_ranks[0]


def test_ddp_ranks_stay_identical_and_match_one_process_when_only_one_logs(ddp, single_process):
    (wrapper, weights, state), (_, other_weights, other_state) = (results["train"] for results in ddp)
    assert wrapper == "DistributedDataParallel" and are_weights_close(weights, single_process)
    assert torch.equal(weights, other_weights) and are_states_equal(state, other_state)


def test_ddp_resumes_exactly_and_from_one_process(ddp, single_process):
    assert torch.equal(ddp[1]["resume"]["ddp"], ddp[0]["train"][1])
    assert are_weights_close(ddp[1]["resume"]["single_process"], single_process)


def test_ddp_supports_uneven_inputs_and_an_optimizer_that_one_rank_steps(ddp):
    step_counts, weights = zip(*(results["train_on_uneven_inputs"] for results in ddp), strict=True)
    assert step_counts == (2, 5) and torch.equal(*weights)
    assert [results["step_on_one_rank"] for results in ddp] == [True, False]


def test_a_probe_under_ddp_equals_adamw(ddp):
    torch.testing.assert_close(*ddp[1]["train_probe"], rtol=0, atol=1e-6)


def test_hessian_curvature_is_shared_under_ddp(ddp, tmp_path):
    trainer = run_trainer(SpecPrecTrainer, create_llama(), create_arguments(tmp_path, optim_args="curvature=hessian"))
    weights, other_weights = (results["train_with_hessian"] for results in ddp)
    assert torch.equal(weights, other_weights) and are_weights_close(weights, flatten_parameters(trainer.model))


@pytest.mark.parametrize("name", ["gpt2", "mixtral", "gpt_neox", "llama"])
def test_fsdp2_gives_the_unsharded_update_with_half_the_state(fsdp2, name):
    for results in fsdp2:
        error, state_fraction = results["compare_layouts"][name]
        assert error < 0.005 and state_fraction < 0.52


def test_triton_under_fsdp2_gives_the_unsharded_update(fsdp2):
    pytest.importorskip("triton", reason="Triton has builds for Linux only")
    assert all(results["compare_triton"] < 0.005 for results in fsdp2)


@pytest.mark.parametrize("state_dict_type", STATE_DICT_TYPES)
def test_fsdp2_through_trainer_matches_one_process_and_resumes(fsdp2, single_process, state_dict_type):
    uninterrupted, resumed = fsdp2[0]["train_and_resume"][state_dict_type]
    assert torch.equal(uninterrupted, resumed) and are_weights_close(uninterrupted, single_process)


def test_fsdp2_resumes_from_other_placements(fsdp2, single_process):
    *from_other_types, from_one_process = fsdp2[0]["resume_from_other_placements"]
    expected = fsdp2[0]["train_and_resume"][STATE_DICT_TYPES[0]][0]
    assert all(torch.equal(weights, expected) for weights in from_other_types)
    assert are_weights_close(from_one_process, single_process, 0.02)


@pytest.mark.parametrize("source", ["ddp", *STATE_DICT_TYPES])
def test_one_process_resumes_from_other_placements(source, ddp, fsdp2, output_directory, tmp_path):
    expected = ddp[0]["train"][1] if source == "ddp" else fsdp2[0]["train_and_resume"][source][0]
    checkpoint = output_directory / source / "checkpoint-7"
    trainer = run_trainer(Trainer, create_llama(), create_arguments(tmp_path), checkpoint)
    assert are_weights_close(flatten_parameters(trainer.model), expected, 0.02)


def test_fsdp2_resumes_exactly_from_a_torch_distributed_checkpoint(fsdp2):
    for results in fsdp2:
        is_exact = results["resume_with_torch_checkpoint"]
        assert len(is_exact) == 4 and all(is_exact.values()), is_exact


def test_sharded_runs_resume_from_adamw(fsdp2, zero):
    for adamw, specprec in [*fsdp2[0]["resume_from_adamw"].values(), *zero["resume_from_adamw"].values()]:
        assert are_weights_close(specprec, adamw, 0.3) and not are_weights_close(specprec, adamw, 0.01)


def test_sharded_checkpoints_resume_under_adamw_as_in_one_process(fsdp2, zero, output_directory, tmp_path):
    args = create_arguments(tmp_path, optim="adamw_torch")
    checkpoint = output_directory / STATE_DICT_TYPES[0] / "checkpoint-7"
    expected = flatten_parameters(run_trainer(Trainer, create_llama(), args, checkpoint).model)
    for weights in [*fsdp2[0]["resume_under_adamw"].values(), *zero["resume_under_adamw"]]:
        assert are_weights_close(weights, expected)


def test_a_sharded_probe_equals_adamw_and_resumes_exactly(fsdp2, zero):
    for uninterrupted, resumed, adamw in (fsdp2[0]["train_probe"], zero["train_probe"]):
        assert torch.equal(uninterrupted, resumed)
        torch.testing.assert_close(uninterrupted, adamw, rtol=0, atol=1e-6)


def test_unsupported_settings_raise_under_fsdp2(fsdp2):
    expected = 2 * ["its dtype"] + 2 * ["block_size was 256"] + 2 * ["written by SpecPrec"] + ["Use DDP"]
    for substring, message in zip(expected, fsdp2[1]["collect_errors"], strict=True):
        assert substring in message


def test_a_nan_in_one_shard_skips_the_step_on_every_rank(fsdp2):
    assert [results["inject_nan_on_one_rank"] for results in fsdp2] == [(1, True)] * 2


def test_sharded_state_can_be_copied_saved_deleted_and_zeroed_between_steps(fsdp2, zero_ranks):
    assert [results["edit_state"] for results in fsdp2] == [6, 6]
    assert [results["edit_state"] for results in zero_ranks] == [{2: 6, 3: 6}] * 2


def test_unfreezing_a_parameter_under_fsdp2_keeps_the_other_states(fsdp2):
    assert all(results["unfreeze_parameter"] < 0.1 for results in fsdp2)


@pytest.mark.parametrize("name", STATE_DICT_TYPES)
def test_format_1_resumes_under_fsdp2(fsdp2, name):
    (losses, loaded, weights), (_, _, resumed_weights) = fsdp2[0]["resume_format_1"][name]
    # Both fixtures are of the same run.
    format_1.assert_state_is_loaded(format_1.FIXTURE_DIRECTORY / "FULL_STATE_DICT/checkpoint-7/optimizer.bin", loaded)
    format_1.assert_loss_decreases(losses)
    assert torch.equal(resumed_weights, weights)


@pytest.mark.parametrize("name", format_2.FSDP_VARIANTS | format_2.PLAIN_LOOP_VARIANTS)
def test_format_2_resumes_under_fsdp2(fsdp2, name, tmp_path):
    loaded, error = fsdp2[1]["resume_format_2"][name]
    format_2.assert_state_is_loaded(format_2.read_fixture(name, tmp_path), loaded)
    assert error < format_2.get_tolerance(name)


@pytest.mark.parametrize("name", STATE_DICT_TYPES)
def test_accelerate_loads_format_2_under_fsdp2(fsdp2, name, tmp_path):
    loaded = fsdp2[1]["load_format_2_with_accelerate"][name]
    format_2.assert_state_is_loaded(format_2.read_fixture(name, tmp_path), loaded)


@pytest.mark.parametrize("name", format_2.DEEPSPEED_VARIANTS)
def test_format_2_resumes_under_zero(zero_ranks, name):
    assert all(results["resume_format_2"][name] < format_2.get_tolerance(name) for results in zero_ranks)


def test_a_preconditioned_head_matches_one_process_and_resumes(fsdp2, zero, tmp_path):
    with precondition_tiny_heads():
        expected = flatten_parameters(run_trainer(Trainer, create_llama(), create_arguments(tmp_path)).model)
    format_2_error = format_2.resume_with_preconditioned_head("full", tmp_path)
    (error, fsdp2_format_2_error), (weights, resumed, zero_format_2_error) = (
        fsdp2[0]["precondition_head"],
        zero["precondition_head"],
    )
    assert error < 0.005 and are_weights_close(weights, expected) and torch.equal(weights, resumed)
    assert [fsdp2_format_2_error, zero_format_2_error] == pytest.approx([format_2_error] * 2, rel=0.05)
    assert format_2_error < 1


def test_zero_resumes_exactly_from_a_checkpoint_with_other_owners(zero_ranks):
    assert all(results["resume_with_other_owners"] for results in zero_ranks)


@pytest.mark.parametrize("process_count", [2, 4], ids=["without FSDP2", "with FSDP2"])
def test_tensor_and_expert_parallelism_match_one_process(process_count, single_process, tmp_path):
    for results in run_script("parallel", tmp_path, "ddp.yaml", process_count):
        comparisons = results["compare_layouts"]
        assert all(error < 0.005 and fraction < 1.2 / process_count for error, fraction in comparisons.values())
        assert len(comparisons) == 4 and are_weights_close(results["train"], single_process)


def test_every_stage_of_zero_matches_one_process_and_resumes_exactly(zero, single_process):
    for name, (uninterrupted, resumed) in zero["train_each_stage"].items():
        assert are_weights_close(uninterrupted, single_process) and torch.equal(uninterrupted, resumed), name
    for stage, (uninterrupted, resumed) in zero["train_in_bf16"].items():
        assert are_weights_close(uninterrupted, single_process, 0.2) and torch.equal(uninterrupted, resumed), stage


def test_lean_resumes_exactly_under_fsdp2_and_zero(fsdp2, zero, tmp_path):
    assert all(torch.equal(*pair) for pair in (*fsdp2[0]["resume_lean"], zero["train_lean"]))
    trainer = run_trainer(SpecPrecTrainer, create_llama(), create_arguments(tmp_path, optim_args="preset=lean"))
    assert are_weights_close(zero["train_lean"][0], flatten_parameters(trainer.model), 0.1)


def test_lora_under_zero(zero, tmp_path):
    class GradientRounder(TrainerCallback):
        """Owners receive gradients in bf16, and the first bases amplify any rounding error."""

        def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
            for weight in model.parameters():
                weight.grad = None if weight.grad is None else weight.grad.bfloat16().float()

    def flatten_adapters(model):
        return torch.cat([weight.detach().flatten() for weight in model.parameters() if weight.requires_grad])

    model = peft.get_peft_model(create_llama(), peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))
    initial, (uninterrupted, resumed) = flatten_adapters(model), zero["train_lora"]
    run_trainer(Trainer, model, create_arguments(tmp_path), callbacks=[GradientRounder()])
    expected = flatten_adapters(model)
    assert torch.equal(uninterrupted, resumed)
    assert (uninterrupted - expected).norm() < 0.05 * (expected - initial).norm()


def test_round_robin_gradients_match_one_process_with_and_without_padding(zero):
    errors = zero["train_with_round_robin"]
    assert errors.keys() == {(stage, is_padded) for stage in (1, 2) for is_padded in (False, True)}
    assert max(errors.values()) < 0.05, errors


def test_frozen_parameters_in_a_custom_loop_match_one_process_and_resume_exactly(zero):
    assert len(zero["train_with_frozen_parameters"]) == 8
    for label, (error, resumes_exactly) in zero["train_with_frozen_parameters"].items():
        # Sharded updates are rounded to bf16, and four steps amplify that error to as much as 5%.
        assert error < (0.2 if label == "bf16" else 0.1) and resumes_exactly, label


def test_a_layer_frozen_after_prepare_matches_one_process(zero):
    assert zero["freeze_after_prepare"] < 0.05


@pytest.mark.parametrize(
    ("case", "substring"),
    [
        ("autotp", "does not support DeepSpeed's AutoTP"),
        ("resized", "lm_head.weight had shape (40, 16)"),
        ("frozen", "has not partitioned model.embed_tokens.weight"),
        ("unfrozen", "model.embed_tokens.weight was unfrozen"),
    ],
)
def test_unsupported_changes_raise_in_a_custom_loop_under_deepspeed(zero, case, substring):
    assert all(substring in message for message in zero["collect_loop_errors"][case])


def test_a_deepspeed_config_with_an_adamw_section_gives_specprec(zero, single_process):
    unscheduled, (scheduled, resumed) = zero["train_with_config_sections"]
    assert are_weights_close(zero["train_with_shipped_config"], single_process)
    assert are_weights_close(unscheduled, single_process)
    assert torch.equal(scheduled, resumed) and are_weights_close(scheduled, single_process, 0.5)


def test_unsupported_settings_raise_under_zero(zero):
    expected = ["type='Lamb'", "only to the CPU", "block_size was 256", "written by SpecPrec"]
    for substring, message in zip(expected, zero["collect_trainer_errors"], strict=True):
        assert substring in message


def test_lora_and_overwritten_checkpoints_resume_under_fsdp2(fsdp2):
    assert all(results["resume_lora"] and results["overwrite_checkpoint"] for results in fsdp2)


@pytest.mark.parametrize("state_dict_type", STATE_DICT_TYPES)
def test_an_fsdp2_lora_checkpoint_resumes_in_one_process(fsdp2, output_directory, state_dict_type, tmp_path):
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], modules_to_save=["lm_head"], task_type="CAUSAL_LM")
    model = peft.get_peft_model(create_llama(), config)
    checkpoint = output_directory / f"lora{state_dict_type}" / "checkpoint-7"
    run_trainer(Trainer, model, create_arguments(tmp_path, max_steps=8), checkpoint)
    torch.testing.assert_close(flatten_parameters(model), fsdp2[0]["resume_lora"][state_dict_type], atol=1e-4, rtol=0)
