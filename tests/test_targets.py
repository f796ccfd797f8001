"""The role and methods of each parameter, across model families, fused layouts and adapters."""

import re

import peft
import pytest
import torch
import transformers
from architectures import ARCHITECTURES, create_model_and_batch
from helpers import create_llama, flatten_parameters
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations

from hf_specprec import SpecPrecConfig, create_optimizer, describe_targets

NEVER_HIDDEN = r"embeddings$|lm_head|classifier|predictions|router|\.gate\.|expert_gate|bias|norm|A_log|conv1d|token"


def get_specs_by_name(model, *config, **kwargs):
    return {spec.name: spec for spec in describe_targets(model, *config, **kwargs)}


def find_layers_with(method, model, *config, **kwargs):
    specs = describe_targets(model, *config, **kwargs)
    return {re.sub(r"\.weight|\.lora_.*", "", spec.name).rpartition(".")[2] for spec in specs if getattr(spec, method)}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_architecture_is_planned_and_trains(name):
    model, batch = create_model_and_batch(name)
    specs = describe_targets(model)
    assert [spec.name for spec in specs] == [name for name, p in model.named_parameters() if p.requires_grad]

    non_hidden_weights = {m.weight for m in model.modules() if isinstance(m, nn.Embedding)}
    non_hidden_weights |= {getattr(model.get_output_embeddings(), "weight", None)}
    for spec in specs:
        parameter = model.get_parameter(spec.name)
        if parameter in non_hidden_weights or re.search(NEVER_HIDDEN, spec.name):
            assert not spec.jacobi and not spec.oja, spec
        elif parameter.ndim == 2 and re.search(r"\.\d+\..*weight", spec.name):
            assert spec.jacobi and spec.oja == (spec.role in ("qk", "qkv")), spec
        coverage_counts = torch.zeros(spec.shape)
        for matrix_spec in spec.matrix_specs:
            matrix_spec.view(coverage_counts).add_(1)
        assert (coverage_counts == bool(spec.matrix_specs)).all(), spec
    if any("Attention" in type(module).__name__ for module in model.modules()):
        assert any(spec.role in ("qk", "qkv") for spec in specs)
    assert any(spec.role in ("head", "tied embedding") for spec in specs)

    optimizer, losses = create_optimizer(model, lr=1e-3), []
    for _ in range(4):
        losses.append(model(**batch).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0]


FUSED_QKV_ARCHITECTURES = [
    "gpt2",
    "gpt_neox",
    "bloom",
    "falcon",
    "falcon-grouped",
    "falcon-by-head",
    "phi3",
    "gpt_bigcode",
    "codegen",
    "mpt",
]


@pytest.mark.parametrize("name", FUSED_QKV_ARCHITECTURES)
def test_q_and_k_are_found_inside_a_fused_weight(name):
    """With v at zero, attention's output is zero whatever q and k are: only v's rows have a gradient."""
    model, batch = create_model_and_batch(name)
    spec = next(spec for spec in describe_targets(model, {"preset": "targeted"}) if spec.role == "qkv")
    weight = model.get_parameter(spec.name)
    (value,) = [matrix_spec for matrix_spec in spec.matrix_specs if not matrix_spec.oja]
    query, key = [matrix_spec for matrix_spec in spec.matrix_specs if matrix_spec.oja]
    value.view(weight.data).zero_()
    model(**batch).loss.backward()
    assert value.view(weight.grad).any(-1).all()
    assert not query.view(weight.grad).any() and not key.view(weight.grad).any()

    # With k at zero, the gradient of q is zero and that of k is not.
    nn.init.normal_(weight, std=0.1)
    key.view(weight.data).zero_()
    model.zero_grad()
    model(**batch).loss.backward()
    assert key.view(weight.grad).any(-1).all() and not query.view(weight.grad).any()


def test_q_and_k_have_separate_eigenvectors_and_v_uses_adamw():
    (specprec_model, batch), (adamw_model, _) = create_model_and_batch("gpt2"), create_model_and_batch("gpt2")
    optimizer = create_optimizer(specprec_model, {"preset": "targeted"}, lr=1e-2)
    for model, current_optimizer in (
        (specprec_model, optimizer),
        (adamw_model, torch.optim.AdamW(adamw_model.parameters(), 1e-2, weight_decay=0)),
    ):
        model(**batch).loss.backward()
        current_optimizer.step()
    weight, adamw_weight = (model.transformer.h[0].attn.c_attn.weight for model in (specprec_model, adamw_model))
    assert not torch.equal(*(optimizer.state[weight][key] for key in ("oja_eigenvector", "oja_eigenvector_1")))
    torch.testing.assert_close(weight.chunk(3, dim=1)[2], adamw_weight.chunk(3, dim=1)[2])


def test_a_fused_cross_attention_weight_contains_only_k_and_v():
    specs = get_specs_by_name(create_model_and_batch("gpt2", add_cross_attention=True)[0], {"preset": "targeted"})
    assert [spec.oja for spec in specs["transformer.h.0.crossattention.c_attn.weight"].matrix_specs] == [True, False]
    assert specs["transformer.h.0.crossattention.q_attn.weight"].role == "qk"


@pytest.mark.parametrize(
    ("name", "query_key", "mlp"),
    [
        ("llama", {"q_proj", "k_proj"}, {"gate_proj", "up_proj", "down_proj"}),
        ("gpt_neo", {"q_proj", "k_proj"}, {"c_fc", "c_proj"}),
        ("distilbert", {"q_lin", "k_lin"}, {"lin1", "lin2"}),
        ("t5", {"q", "k"}, {"wi", "wo"}),
        ("vit", {"q_proj", "k_proj"}, {"fc1", "fc2"}),
        ("whisper", {"q_proj", "k_proj"}, {"fc1", "fc2"}),
        ("mixtral", {"q_proj", "k_proj"}, {"gate_up_proj", "down_proj"}),
    ],
)
def test_targeted_preset(name, query_key, mlp):
    model, config = create_model_and_batch(name)[0], SpecPrecConfig(preset="targeted")
    assert (find_layers_with("oja", model, config), find_layers_with("jacobi", model, config)) == (query_key, mlp)


@pytest.mark.parametrize("name", ["vit", "dinov2", "swin", "resnet", "convnext"])
def test_a_patch_projection_is_a_matrix(name):
    (spec,) = [
        spec
        for spec in describe_targets(create_model_and_batch(name)[0])
        if spec.shape[1:2] == (3,) and len(spec.shape) == 4
    ]
    assert (spec.role, spec.jacobi, spec.lr_scale) == ("conv", True, 1)


def test_berts_two_output_layers_have_different_roles():
    specs = get_specs_by_name(create_model_and_batch("bert")[0])
    assert specs["bert.encoder.layer.0.attention.output.dense.weight"].role == "attention"
    assert specs["bert.encoder.layer.0.output.dense.weight"].role == "mlp"


@pytest.mark.parametrize(("name", "gate_rows"), [("mixtral", slice(0, 48)), ("gpt_oss", slice(0, None, 2))])
def test_each_expert_has_separate_gate_and_up_matrices(name, gate_rows):
    model = create_model_and_batch(name)[0]
    spec = get_specs_by_name(model)["model.layers.0.mlp.experts.gate_up_proj"]
    weight = model.get_parameter(spec.name)
    assert [(matrix_spec.matrix_count, matrix_spec.rows, matrix_spec.columns) for matrix_spec in spec.matrix_specs] == [
        (4, 48, 32)
    ] * 2
    assert torch.equal(
        spec.matrix_specs[0].view(weight).reshape(4, 48, 32), (weight.mT if name == "gpt_oss" else weight)[:, gate_rows]
    )


def test_roles_in_a_plain_module():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Embedding(9, 8)
            self.stem = nn.Conv2d(3, 8, 3).to(memory_format=torch.channels_last)
            self.mix = nn.MultiheadAttention(8, 2)
            self.gate = nn.Linear(8, 8)
            self.frozen = nn.Linear(8, 8).requires_grad_(False)
            self.last = nn.Linear(8, 3)

    model = Net()
    roles = {name: spec.role for name, spec in get_specs_by_name(model).items() if "weight" in name}
    assert list(roles.values()) == ["embedding", "conv", "qkv", "attention", "mlp", "head"]
    before, optimizer = model.stem.weight.clone(), create_optimizer(model, lr=0.1)
    model.stem(torch.randn(2, 3, 5, 5)).square().sum().backward()
    optimizer.step()
    assert ((before - model.stem.weight) * model.stem.weight.grad).sum() > 0


@pytest.mark.parametrize("quantized", [False, True])
def test_lora_trains_only_its_adapters(quantized, tmp_path):
    base_model, batch = create_model_and_batch("llama", hidden_size=64, intermediate_size=64, head_dim=16)
    if quantized:
        base_model.save_pretrained(tmp_path)
        nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        base_model = type(base_model).from_pretrained(tmp_path, quantization_config=nf4, device_map="cpu").train()
        assert base_model.model.layers[0].mlp.up_proj.weight.dtype == torch.uint8
    model = peft.get_peft_model(
        base_model, peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj", "lm_head", "embed_tokens"])
    )
    assert find_layers_with("jacobi", model) == {"q_proj", "up_proj"}
    assert (
        find_layers_with("oja", model, {"oja_targets": "qk"})
        == find_layers_with("oja", model, {"oja_targets": "q_proj"})
        == {"q_proj"}
    )

    before = {name: parameter.clone() for name, parameter in model.named_parameters()}
    optimizer, initial_loss = create_optimizer(model, lr=1e-2, weight_decay=0.1), model(**batch).loss
    for _ in range(6):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert model(**batch).loss < initial_loss - 0.05
    assert all(torch.equal(before[name], p) != ("lora_" in name) for name, p in model.named_parameters())


ADAPTERS = {
    "DoRA": (peft.LoraConfig, {"use_dora": True}, r"lora_[AB]"),
    "AdaLoRA": (peft.AdaLoraConfig, {"total_step": 9, "task_type": "CAUSAL_LM"}, r"lora_[AB]"),
    "LoHa": (peft.LoHaConfig, {}, r"hada_w"),
    "LoKr": (peft.LoKrConfig, {}, r"lokr_w"),
}


@pytest.mark.parametrize("name", ADAPTERS)
def test_every_low_rank_adapter_type_is_whitened_and_outperforms_adamw(name):
    config_class, options, factor_pattern = ADAPTERS[name]

    def create_adapted_model():
        return peft.get_peft_model(
            create_model_and_batch("llama")[0], config_class(target_modules=["q_proj", "up_proj"], **options)
        )

    def measure_loss_decrease(model, optimizer):
        initial_loss = model(**batch).loss
        for _ in range(20):
            model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return initial_loss - model(**batch).loss

    batch, model, model_copy = create_model_and_batch("llama")[1], create_adapted_model(), create_adapted_model()
    assert all(spec.jacobi == bool(re.search(factor_pattern, spec.name)) for spec in describe_targets(model))
    assert all(
        spec.oja == (spec.jacobi and "q_proj" in spec.name) for spec in describe_targets(model, {"oja_targets": "qk"})
    )
    assert {
        matrix_spec.adapter_factor_count for spec in describe_targets(model) for matrix_spec in spec.matrix_specs
    } == {2 if name == "DoRA" else 3}
    assert (
        measure_loss_decrease(model, create_optimizer(model, lr=1e-3))
        > measure_loss_decrease(model_copy, torch.optim.AdamW(model_copy.parameters()))
        > 0
    )


def list_roles(model):
    return sorted((spec.role, spec.shape, spec.lr_scale) for spec in describe_targets(model) if spec.role != "other")


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "parametrize_layer",
    [parametrizations.weight_norm, parametrizations.spectral_norm, nn.utils.weight_norm, nn.utils.spectral_norm],
)
@pytest.mark.parametrize("name", ["llama", "resnet"])
def test_a_parametrized_matrix_keeps_its_role(name, parametrize_layer):
    model = create_model_and_batch(name)[0]
    expected = list_roles(model)
    for layer in [module for module in model.modules() if isinstance(module, nn.Linear | nn.Conv2d)]:
        parametrize_layer(layer)
    assert list_roles(model) == expected


@pytest.mark.parametrize("order", [1, -1])
def test_several_models_in_one_module_keep_their_own_roles(order):
    models = [create_model_and_batch(name)[0] for name in ("bert", "vit", "llama")[::order]]
    container = nn.ModuleDict({f"part_{letter}": model for letter, model in zip("abc", models, strict=True)})
    assert [spec.role for spec in describe_targets(container)] == [
        spec.role for model in models for spec in describe_targets(model)
    ]


@pytest.mark.parametrize("label", ["embedder", "router_model", "attention_pooler_backbone"])
def test_a_container_name_does_not_affect_roles(label):
    assert list_roles(nn.ModuleDict({label: create_model_and_batch("mixtral")[0]})) == list_roles(
        create_model_and_batch("mixtral")[0]
    )


@pytest.mark.parametrize("wrap_module", [torch.compile, checkpoint_wrapper])
def test_wrappers_change_neither_roles_nor_selectors(wrap_module):
    model = create_llama()
    model.lm_head, model.model.layers[0] = wrap_module(model.lm_head), wrap_module(model.model.layers[0])
    assert list_roles(wrap_module(model)) == list_roles(create_llama())
    assert find_layers_with("jacobi", wrap_module(model), {"jacobi_targets": "layers.0.mlp.up_proj"}) == {"up_proj"}


def test_a_head_in_modules_to_save_keeps_its_role():
    model = transformers.LlamaForSequenceClassification(create_llama().config)
    specs = describe_targets(peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS")))
    assert [spec.role for spec in specs if "score" in spec.name] == ["head"]


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        ("attention", {"q_proj", "k_proj", "v_proj", "o_proj"}),
        ("v_proj,up_proj", {"v_proj", "up_proj"}),
        (["qk", "mlp.down_proj"], {"q_proj", "k_proj", "down_proj"}),
        (r".*\.1\..*(o|up)_proj", {"o_proj", "up_proj"}),
        ("none", set()),
    ],
)
def test_selectors(selector, expected):
    assert find_layers_with("jacobi", create_llama(), {"jacobi_targets": selector}) == expected


@pytest.mark.parametrize("modules", ["q_proj,k_proj", ["q_proj,k_proj"], ["attn.q", "k_proj"], ".*[qk]_proj"])
def test_optim_target_modules_limits_both_methods(modules):
    for method in ("oja", "jacobi"):
        assert find_layers_with(method, create_llama(), target_modules=modules) == {"q_proj", "k_proj"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"oja_targets": "q_proj,kproj"}, "oja_targets='kproj' matches no.*roles.*qk.*names.*k_proj"),
        ({"jacobi_targets": "lm_head"}, "heads and routers stay on AdamW"),
        ({"jacobi_targets": "(q"}, "valid regex"),
        ({"jacobi_targets": "none", "oja_targets": "none"}, "which is AdamW"),
    ],
)
def test_rejects_invalid_targets(options, message):
    with pytest.raises(ValueError, match=message):
        describe_targets(create_llama(), options)


def test_tied_weights_appear_once_and_the_table_prints():
    specs = describe_targets(create_llama(tie_word_embeddings=True))
    assert [spec.role for spec in specs if spec.shape == (40, 16)] == ["tied embedding"]
    assert re.search(r"q_proj.weight +16x16 +qk +Jacobi \+ Oja", str(specs))


def test_planning_and_stepping_preserve_the_rng_state_and_gradients():
    model, batch = create_model_and_batch("llama")
    model(**batch).loss.backward()
    random_state, gradients, weights = (
        torch.get_rng_state(),
        [p.grad.clone() for p in model.parameters()],
        flatten_parameters(model),
    )
    create_optimizer(model, lr=1e-3).step()
    assert torch.equal(random_state, torch.get_rng_state()) and not torch.equal(weights, flatten_parameters(model))
    assert all(torch.equal(old, p.grad) for old, p in zip(gradients, model.parameters(), strict=True))
