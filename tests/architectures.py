"""Tiny models from transformers' auto classes, each with a batch."""

import torch
import transformers

SIZES = {
    "vocab_size": 60,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 32,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
    "num_local_experts": 4,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 24,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48,
    "ffn_dim": 48,
    "d_ff": 48,
    "decoder_layers": 1,
    "decoder_attention_heads": 4,
    "embedding_size": 16,
    "image_size": 16,
    "patch_size": 4,
}

CAUSAL_LM_TYPES = """llama mistral
qwen2 qwen3 gemma gemma2 gemma3_text phi phi3 gpt2 gpt_neo gpt_neox gptj gpt_bigcode codegen
bloom falcon falcon-grouped falcon-by-head mpt opt olmo olmo2 stablelm starcoder2 cohere granite glm persimmon
smollm3 xglm mixtral qwen2_moe qwen3_moe olmoe granitemoe gpt_oss deepseek_v3 mamba"""
MASKED_LM_TYPES = "bert roberta distilbert albert electra deberta-v2 modernbert mpnet"
SEQ2SEQ_TYPES = "t5 mt5 bart"
IMAGE_TYPES = "vit dinov2 beit swin resnet convnext"
TASKS = {
    "AutoModelForCausalLM": CAUSAL_LM_TYPES,
    "AutoModelForMaskedLM": MASKED_LM_TYPES,
    "AutoModelForSeq2SeqLM": SEQ2SEQ_TYPES,
    "AutoModelForImageClassification": IMAGE_TYPES,
    "AutoModelForSpeechSeq2Seq": "whisper",
}
ARCHITECTURES = {name: task for task, names in TASKS.items() for name in names.split()}

CONFIG_OVERRIDES = {
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "t5": {"decoder_start_token_id": 1},
    "gptj": {"rotary_dim": 4},
    "codegen": {"rotary_dim": 4},
    "gpt_bigcode": {"num_key_value_heads": 1},
    "falcon-grouped": {"model_type": "falcon", "new_decoder_architecture": True, "num_kv_heads": 2},
    "falcon-by-head": {"model_type": "falcon", "multi_query": False},
    "opt": {"word_embed_proj_dim": 32},
    "deepseek_v3": {
        **{"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8},
        **{"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "num_key_value_heads": 4},
    },
    "swin": {"embed_dim": 16, "depths": [1, 1], "num_heads": [2, 2], "window_size": 2, "num_attention_heads": None},
    "resnet": {"hidden_sizes": [16, 32], "depths": [1, 1]},
    "convnext": {"hidden_sizes": [16, 32], "depths": [1, 1], "num_stages": 2},
    "whisper": {"num_mel_bins": 8, "max_source_positions": 6, "num_key_value_heads": None, "begin_suppress_tokens": []},
}


def create_model_and_batch(name, **overrides):
    config_values = {"model_type": name} | CONFIG_OVERRIDES.get(name, {}) | overrides
    model_type = config_values.pop("model_type")
    default_config = transformers.AutoConfig.for_model(model_type)
    derived_keys = {key for key in SIZES if isinstance(getattr(type(default_config), key, None), property)}
    sizes = {key: value for key, value in SIZES.items() if hasattr(default_config, key) and key not in derived_keys}
    options = {key: value for key, value in (sizes | config_values).items() if value is not None}
    torch.manual_seed(0)
    task = ARCHITECTURES[name]
    model = getattr(transformers, task).from_config(transformers.AutoConfig.for_model(model_type, **options)).eval()
    tokens = torch.randint(3, 60, (4, 8))
    if "Image" in task:
        return model, {"pixel_values": torch.randn(4, 3, 16, 16), "labels": tokens[:, 0] % 2}
    inputs = {"input_features": torch.randn(4, 8, 12)} if "Speech" in task else {"input_ids": tokens}
    return model, inputs | {"labels": tokens}
