"""The configs of large models, which the benchmarks build on the meta device."""

from transformers import LlamaConfig, MixtralConfig

_LLAMA_3 = {"vocab_size": 128_256, "num_key_value_heads": 8}

LLAMA_8B = LlamaConfig(**_LLAMA_3, intermediate_size=14_336)
LLAMA_70B = LlamaConfig(
    **_LLAMA_3, hidden_size=8_192, intermediate_size=28_672, num_hidden_layers=80, num_attention_heads=64
)
LLAMA_WIDTH_1024 = LlamaConfig(hidden_size=1_024, intermediate_size=2_816, num_hidden_layers=24, num_attention_heads=16)
MIXTRAL_8X7B = MixtralConfig()
