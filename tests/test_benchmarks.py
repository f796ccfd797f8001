"""The benchmark code behind the published figures."""

import json
import math
import shutil

import pytest
import torch
from architectures import create_model_and_batch
from helpers import ROOT, SingleMatrixHarness, create_llama, create_sequences, generate_gradients, run_python

from benchmarks import baselines, cache, runner, tables
from benchmarks.findings import callbacks, jacobi_cifar10, oja_synthetic, trials
from benchmarks.findings.indefinite import HESSIAN_OPTIONS
from benchmarks.findings.variants import apply_variants
from benchmarks.search import bracket_target_loss, tune_hyperparameters
from benchmarks.workloads import WORKLOADS
from benchmarks.workloads.common import Splits, Workload
from hf_specprec import SpecPrecConfig
from hf_specprec.report.time_to_loss import compute_cost_to_reach

# The experiments' update rules, with intervals short enough for 20 steps.
RULES = {
    # A spike that spans several blocks survives whitening, and opens the gate.
    "default": "block_size=4,oja_targets=all",
    "described Oja": "preset=reference,jacobi_targets=none,oja_targets=all",
    "described Jacobi": f"{jacobi_cifar10.DESCRIBED_OPTIONS},jacobi_targets=all,refresh_every=5",
    "Hessian": f"{HESSIAN_OPTIONS},jacobi_targets=all,block_size=4".replace("every=5", "every=1"),
}
OJA_VARIANTS = ["no log d", "hard gate", "always on", "ramp 5", "reciprocal shrink"]
OJA_RULES = ["default", "described Oja"]


def compute_updates(rule, variant_names):
    torch.manual_seed(0)
    harness = SingleMatrixHarness(16, 32, **SpecPrecConfig().with_optim_args(RULES[rule]).to_dict())
    signs, spike, updates = torch.randn(16, 32).sign(), torch.randn(16, 1) * torch.randn(32), []
    with apply_variants(*variant_names):
        for gradient in generate_gradients(16, 32, 20):
            harness.optimizer.measure_hessian(lambda: (signs * harness.layer.weight.square()).sum())
            updates.append(harness.compute_update(gradient + torch.randn(()) * spike))
    return torch.stack(updates)


@pytest.mark.parametrize(
    ("rule", "base_variants", "variant"),
    [
        *((rule, [], variant) for rule in OJA_RULES for variant in OJA_VARIANTS),
        *((rule, ["always on"], "random direction") for rule in OJA_RULES),
        ("described Oja", [], "old direction"),
        ("default", [], "cold start"),
        ("described Jacobi", [], "cold start"),
        ("Hessian", [], "raw signs"),
        ("Hessian", ["raw signs"], "unsigned"),
    ],
)
def test_variant_changes_the_update_only_within_its_context(rule, base_variants, variant):
    original = compute_updates(rule, base_variants)
    changed = compute_updates(rule, [*base_variants, variant])
    assert changed.isfinite().all() and (changed - original).norm() > 1e-3 * original.norm()
    assert compute_updates(rule, base_variants).equal(original)


def test_unknown_variant_raises():
    with pytest.raises(ValueError, match="Unknown variant 'soft gate'"), apply_variants("soft gate"):
        pass


@pytest.fixture
def run_trial(tmp_path, monkeypatch):
    """Runs a Trainer trial of four steps, with a tiny Llama in place of the TinyStories workload."""
    dataset = create_sequences(8)
    workload = Workload(lambda _: create_llama(), lambda _: Splits(*[dataset] * 3), batch_size=2, steps=4, lr=1e-3)
    monkeypatch.setitem(WORKLOADS, "tinystories", workload)
    monkeypatch.setattr(trials, "TRIALS", tmp_path / "trials.jsonl")
    monkeypatch.setattr(callbacks, "_COVARIANCE_BATCH_COUNT", 2)
    trial = trials.create_trainer_trial(tmp_path)
    return lambda **settings: trial(runner.create_run("tinystories", "specprec", lr=1e-2) | settings)


def test_trial_applies_its_variant(run_trial):
    assert run_trial(lr=0.3, variant=["always on"])["loss"] != run_trial(lr=0.3)["loss"]


@pytest.mark.parametrize("rule", ["default", "described Jacobi"])
def test_covariance_callback_reads_the_basis(run_trial, rule):
    result = run_trial(callback="covariance", optim_args=RULES[rule])
    assert 0 < result["own"] < 1 and all(math.isfinite(result[key]) for key in ("measured", "floor"))


def test_explosion_callback_reads_the_eigenvalues(run_trial):
    options = {"optim_args": HESSIAN_OPTIONS, "variant": ["raw signs"]}
    assert run_trial(callback="explosions", steps=11, **options)["indefinite"] > 0.5


def test_unknown_run_key_raises(run_trial):
    with pytest.raises(ValueError, match=r"unknown keys: \['warmup_steps'\]"):
        run_trial(warmup_steps=0)


def test_sweep_leaves_diverging_lrs_and_stops_at_a_local_minimum():
    assert tune_hyperparameters(lambda run: math.inf if run["lr"] > 4 else abs(run["lr"] - 1), {"lr": 64}) == {"lr": 1}


def test_cost_is_interpolated_between_runs_and_bounded_beyond_them():
    runs = [{"steps": 100, "loss": 3}, {"steps": 400, "loss": 2}]
    assert [compute_cost_to_reach(runs, loss, "steps") for loss in (4, 2.5, 1)] == [(">", 100), ("", 200), ("<", 400)]


@pytest.mark.parametrize(("target", "expected"), [(0.3, [2, 4, 8]), (0.1, [8, 16]), (5, [1, 2, 4, 8])])
def test_runs_shorten_or_lengthen_until_they_bracket_the_target(target, expected):
    runs = bracket_target_loss(lambda steps: 1 / steps, [1, 2, 4, 8, 16, 32], 8, target)
    assert [run["steps"] for run in runs] == expected


def step_baseline(name, create_gradient, **settings):
    """Each of GPT-2's parameters before and after one step."""
    model, _ = create_model_and_batch("gpt2")
    initial = {param_name: param.detach().clone() for param_name, param in model.named_parameters()}
    optimizer = baselines.create_baseline(name, model, **settings)
    for param in model.parameters():
        param.grad = create_gradient(param)
    optimizer.step()
    return {param_name: (initial[param_name], param.detach()) for param_name, param in model.named_parameters()}


@pytest.mark.parametrize("name", ["adamw", "adamw-8bit", "muon", "muon-rows", "soap"])
def test_baseline_decay_is_independent_of_the_lr(name):
    params = step_baseline(name, torch.zeros_like, decay=0.01, lr=0.1, embedding=3.0, head=0.002)
    for param_name, (initial, final) in params.items():
        torch.testing.assert_close(final, initial * (0.99 if initial.ndim > 1 else 1), msg=param_name)


def test_muon_splits_qkv_and_can_equalize_row_norms():
    def compute_update(name):
        params = step_baseline(name, lambda p: torch.randn_like(p) * torch.logspace(0, 1, p.shape[-1]), decay=0, lr=1.0)
        return torch.sub(*params["transformer.h.0.attn.c_attn.weight"])

    norms = [matrix.norm().item() for matrix in compute_update("muon").chunk(3, dim=1)]
    assert max(norms) < 1.1 * min(norms)
    plain, equalized = (compute_update(name)[:, :32].norm(dim=0) for name in ("muon", "muon-rows"))
    assert equalized.std() < 1e-4 < plain.std()
    assert equalized.norm().item() == pytest.approx(plain.norm().item(), rel=1e-3)


def test_kl_soap_gets_its_momentum():
    code = "import torch; from benchmarks.baselines import create_library_optimizer as create\n"
    code += "print(create('kl-soap', [torch.ones(2, 2, requires_grad=True)], 0.6).param_groups[0]['betas'][0])"
    assert run_python("-c", code).stdout.split()[-1] == "0.6"


@pytest.fixture
def source_root(tmp_path, monkeypatch):
    """An empty directory in which source patterns are resolved, without memoization."""
    monkeypatch.setattr(cache, "ROOT", tmp_path)
    monkeypatch.setattr(cache, "hash_sources", cache.hash_sources.__wrapped__)
    return tmp_path


def test_result_is_reused_only_for_the_same_code(source_root):
    def get_loss(source, measured_loss):
        (source_root / "code.py").write_text(source)
        path, code_hash = source_root / "results.jsonl", cache.hash_sources("*.py")
        return cache.get_or_measure(path, {"lr": 1}, code_hash, lambda: {"loss": measured_loss})["loss"]

    assert [get_loss("x = 1", 1), get_loss('"""Doc."""\nx = (1)  # Comment.', 2), get_loss("x = 2", 3)] == [1, 1, 3]


def test_source_pattern_without_matches_raises(source_root):
    (source_root / "code.py").touch()
    with pytest.raises(FileNotFoundError, match=r"'renamed/\*\.py' matches no file"):
        cache.hash_sources("*.py", "renamed/*.py")


def test_source_change_invalidates_only_the_runs_that_execute_it(source_root):
    for directory in ("hf_specprec", "benchmarks", "recipes"):
        shutil.copytree(ROOT / directory, source_root / directory, ignore=shutil.ignore_patterns("*.jsonl", "*.pyc"))
    # Empty files are quick to hash.
    for path in source_root.rglob("*.py"):
        path.write_text("")
    runs = {name: runner.create_run("mlp", name) for name in ("specprec", "muon", "adamw")}
    runs["tuned adamw"] = runner.create_run("mlp", "adamw", head=1e-2)

    def find_invalidated_runs(path):
        hashes = {name: cache.hash_code(run) for name, run in runs.items()}
        (source_root / path).write_text("changed = True")
        return {name for name, run in runs.items() if cache.hash_code(run) != hashes[name]}

    for package in ("ops", "algorithms", "kernels", "optim"):
        for path in list((source_root / "hf_specprec" / package).rglob("*.py")):
            assert find_invalidated_runs(path) == {"specprec"}, path
    assert find_invalidated_runs("hf_specprec/config.py") == {"specprec"}
    assert find_invalidated_runs("benchmarks/baselines.py") == {"muon", "tuned adamw"}
    assert find_invalidated_runs("benchmarks/workloads/scratch.py") == set(runs)
    assert find_invalidated_runs("benchmarks/workloads/vision.py") == set()


def test_model_hash_of_a_baseline_ignores_specprec_options(tmp_path, monkeypatch):
    def hash_model(optimizer, **settings):
        return cache.hash_model(tmp_path, runner.create_run("mlp", optimizer, **settings))

    assert hash_model("specprec") != hash_model("specprec", optim_args="oja_targets=all")
    monkeypatch.setattr(cache, "describe_targets", None)
    assert hash_model("muon") != hash_model("adamw")


def test_tables_use_each_workloads_last_record(tmp_path, monkeypatch):
    records = [{"workload": name, "baselines": index} for index, name in enumerate(["mlp", "gpt2", "mlp"])]
    (tmp_path / "results.jsonl").write_text("\n".join(map(json.dumps, records)))
    monkeypatch.setattr(tables, "RESULTS", tmp_path)
    assert list(tables.read_results_by_workload("results").items()) == [("gpt2", 1), ("mlp", 2)]


def test_only_the_block_with_a_tenfold_norm_counts_as_exploding():
    counter = callbacks.ExplosionCounter()
    for scales in [[1.0, 100.0]] * 10 + [[11.0, 900.0]]:
        counter.add_update(torch.tensor(scales).repeat_interleave(callbacks.BLOCK_SIZE))
    assert counter.per_million == 500_000


def test_predicted_overlap_solves_its_equation():
    early, late = (oja_synthetic.predict_overlap(2, 512, sample_count) for sample_count in (999.5, 1000.5))
    overlap = (early + late) / 2
    assert 512 * (late - early) == pytest.approx(overlap * (3 - 6 * overlap), rel=1e-3)
    assert oja_synthetic.predict_overlap(2, 512, 0) == pytest.approx(1 / 512)


def test_muon_multiplies_in_fp32_on_a_cpu_without_bf16(monkeypatch):
    """Emulated bf16 would make this baseline tens of times slower than it is."""
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    weight = torch.zeros(8, 8, requires_grad=True)
    weight.grad = torch.randn(8, 8)
    baselines.Muon([weight], lr=1.0).step()
    assert weight.any() and not torch.equal(weight, weight.bfloat16().float())
