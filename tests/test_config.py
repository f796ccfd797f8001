import json
import pickle
from dataclasses import replace

import pytest
from helpers import PRESETS, SingleMatrixHarness, generate_gradients
from transformers import HfArgumentParser, TrainingArguments

from hf_specprec import SpecPrecConfig, SpecPrecTrainingArguments


@pytest.mark.parametrize("preset", PRESETS)
def test_json_round_trip(preset):
    config = SpecPrecConfig(preset=preset, bits=None, oja_targets=["q_proj", "k_proj"])
    assert SpecPrecConfig.from_json(config.to_json()) == config == SpecPrecConfig.from_dict(config.to_dict())
    assert SpecPrecConfig.from_json(config.to_json().encode("utf-8-sig")) == config


def test_optim_args_override_the_config_and_keep_the_rest():
    config = SpecPrecConfig(momentum=0.9, bits=4).with_optim_args("preset=lean, bits=12,")
    assert config == SpecPrecConfig(preset="lean", momentum=0.9, bits=12)
    assert config.momentum_bits == 8
    for bits in (8, 16):
        assert SpecPrecConfig(momentum_bits=bits).with_optim_args("preset=lean").momentum_bits == bits


def test_replace_never_keeps_a_stale_preset_value():
    with pytest.raises(ValueError, match="oja_targets='qk'.*new default, 'all'.*with_options"):
        replace(SpecPrecConfig(), preset="lean")
    expected = SpecPrecConfig(curvature="fisher", block_size=64, damping=0.1, oja_targets="mlp")
    assert replace(SpecPrecConfig(block_size=64, damping=0.1, oja_targets="mlp"), curvature="fisher") == expected
    config = replace(SpecPrecConfig(bits=4), momentum=0.9)
    assert config.with_options(preset="lean") == SpecPrecConfig(preset="lean", bits=4, momentum=0.9)


def test_pickling_keeps_the_hash_and_the_explicit_options():
    config = SpecPrecConfig("lean", oja_targets=["q_proj"])
    restored = pickle.loads(pickle.dumps(config))
    assert restored == config and hash(restored) == hash(config)
    assert restored.with_options(preset="full") == SpecPrecConfig(oja_targets=("q_proj",))


def test_cuda_graphs_is_a_boolean():
    assert SpecPrecConfig().cuda_graphs is False
    for text, expected in {"true": True, "TRUE": True, "false": False, "False": False}.items():
        config = SpecPrecConfig(cuda_graphs=not expected).with_optim_args(f"cuda_graphs={text}")
        assert config.cuda_graphs is expected
        assert SpecPrecConfig.from_json(config.to_json()).cuda_graphs is expected
    with pytest.raises(ValueError, match="cuda_graphs='false' must be true or false"):
        SpecPrecConfig(cuda_graphs="false")


def test_optim_args_values_may_contain_commas():
    config = SpecPrecConfig().with_optim_args(r"oja_targets=q_proj,k_proj,jacobi_targets=.*\.\d{1,2}\.mlp,bits=none")
    assert (config.oja_targets, config.jacobi_targets, config.bits) == ("q_proj,k_proj", r".*\.\d{1,2}\.mlp", None)


@pytest.mark.parametrize(
    ("optim_args", "message"),
    [
        ("bitz=8", "Unknown SpecPrec option 'bitz'. Did you mean 'bits'.*momentum"),
        ("bits=7", "bits=7 must be one of 4, 8, 12, none"),
        ("preset=fast", "full, targeted, lean, reference"),
        ("oja_tau=0.6", "from 0.1 to 0.5"),
        ("momentum=1", "from 0 to 0.9999"),
        ("damping=nan", "from 1e-08 to 1000"),
        ("damping=1e-50", "damping=1e-50 must be a number from 1e-08"),
        ("block_size=1000000000", "from 1 to 8,192"),
        ("curvature=fisher,block_size=512", "at most 256 with curvature=fisher"),
        ("block_size=2.5", "must be an integer"),
        ("refresh_every=0", "from 1 to"),
        ("oja_targets=", "name endings or a regex"),
        ("lean", "name=value"),
        ("rotations=4", "rotations=4 would have no effect: it needs pivots=greedy"),
        ("trust_radius=2", "no effect: it needs curvature=hessian"),
        ("oja_targets=none,oja_tau=0.2", "no effect"),
        ("bits=4,bits=8", "twice"),
        ("cuda_graphs=1", "cuda_graphs=1 must be true or false"),
        ("cuda_graphs=no", "cuda_graphs='no' must be true or false"),
        ("cuda_graphs=none", "cuda_graphs=None must be true or false"),
        ("refresh_every=true", "refresh_every=True must be"),
    ],
)
def test_rejects_invalid_options(optim_args, message):
    with pytest.raises(ValueError, match=message):
        SpecPrecConfig().with_optim_args(optim_args)


def test_training_arguments_reject_an_invalid_option(tmp_path):
    with pytest.raises(ValueError, match="Did you mean 'bits'"):
        TrainingArguments(tmp_path, optim="specprec", optim_args="bitz=8")


@pytest.mark.parametrize("arguments_class", [TrainingArguments, SpecPrecTrainingArguments])
def test_flag_from_the_command_line_and_from_json(arguments_class, tmp_path):
    parser = HfArgumentParser(arguments_class)
    (args,) = parser.parse_args_into_dataclasses(["--optim", "specprec", "--optim_args", "preset=lean,bits=12"])
    (tmp_path / "args.json").write_text(json.dumps({"optim": "specprec", "optim_args": args.optim_args}))
    (json_args,) = parser.parse_json_file(tmp_path / "args.json")
    assert args.optim == json_args.optim == json.loads(json_args.to_json_string())["optim"] == "specprec"
    assert parser.parse_args_into_dataclasses(["--optim", "sgd"])[0].optim == "sgd"
    with pytest.raises(ValueError, match="specpre is not a valid.*adamw_torch.*specprec"):
        arguments_class(optim="specpre")


LIMITS = {
    "momentum": (0, 0.9999),
    "update_rms": (1e-4, 1e3),
    "oja_delta": (1e-4, 1e4),
    "curvature_decay": (0, 0.9999),
    "tolerance": (0, 0.999),
    "damping": (1e-8, 1e3),
    "block_size": (1, 8_192),
    "curvature_every": (1, 10**9),
    "refresh_every": (1, 10**9),
}


@pytest.mark.parametrize(
    "options",
    [{name: limit} for name, limits in LIMITS.items() for limit in limits]
    + [{"curvature": "fisher", "damping": limit} for limit in LIMITS["damping"]],
    ids=str,
)
def test_updates_are_finite_at_each_limit(options):
    """A rank-one gradient leaves most eigenvalues at zero, where only the damping bounds the preconditioner."""
    harness = SingleMatrixHarness(10, 6, **options)
    for gradient in [generate_gradients(10, 6, 1)[0][:, :1].expand(10, 6)] * 4 + generate_gradients(10, 6, 4):
        update = harness.compute_update(gradient)
        assert update.isfinite().all() and update.any()
