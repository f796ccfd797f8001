"""Fine-tunes of pretrained text generators, on TinyStories."""

from functools import cache, partial
from pathlib import Path

import peft
import tinystories
import torch
import trl
from common import select_first_rows
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, BitsAndBytesConfig

from .common import RECIPE_ARGS, Splits, Workload, build_sentence_datasets, create_splits, load_stories, load_tokenizer

GPT2, T5 = "distilbert/distilgpt2", "google-t5/t5-small"
_CONTEXT_LENGTH = 64
# TRL turns both on by default. They would only slow a CPU down.
_TRL_ARGS = {"bf16": False, "gradient_checkpointing": False}


def _load_distilgpt2(data_directory: Path, **kwargs) -> torch.nn.Module:
    return AutoModelForCausalLM.from_pretrained(GPT2, **kwargs)


def _create_lora_model(data_directory: Path, rank: int, quantized: bool = False) -> torch.nn.Module:
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4") if quantized else None
    config = peft.LoraConfig(
        r=rank, lora_alpha=2 * rank, target_modules="all-linear", fan_in_fan_out=not quantized, task_type="CAUSAL_LM"
    )
    return peft.get_peft_model(_load_distilgpt2(data_directory, quantization_config=nf4), config)


def _load_with_new_tokens(data_directory: Path) -> torch.nn.Module:
    model = _load_distilgpt2(data_directory)
    model.resize_token_embeddings(len(load_tokenizer(GPT2)) + 2)
    return model


@cache
def _load_packed_stories(data_directory: Path) -> Splits:
    train, validation = (
        tinystories.pack_sequences(select_first_rows(split, 1_000), load_tokenizer(GPT2), _CONTEXT_LENGTH)
        for split in load_stories(data_directory)
    )
    return create_splits(train, validation, 16, 32)


@cache
def _load_raw_stories(data_directory: Path) -> Splits:
    train, validation = load_stories(data_directory)
    return create_splits(select_first_rows(train, 256), validation, 16, 32)


@cache
def _load_marked_stories(data_directory: Path) -> Splits:
    """Each story starts with one new token, and has the other after its first sentence."""
    start = len(load_tokenizer(GPT2))

    def create_examples(story: list[str], story_index: int) -> list[dict]:
        opening, rest = load_tokenizer(GPT2)([story[0], " ".join(story[1:])]).input_ids
        ids = [start, *opening, start + 1, *rest][:_CONTEXT_LENGTH]
        return [{"input_ids": ids, "labels": ids}] * (len(ids) == _CONTEXT_LENGTH)

    return create_splits(*build_sentence_datasets(data_directory, create_examples), 16, 32)


@cache
def _load_preferences(data_directory: Path) -> Splits:
    """The sentence that follows is preferred to the same one with two neighbouring words swapped."""

    def create_examples(story: list[str], story_index: int) -> list[dict]:
        words = story[2].split()
        swapped = " ".join(words[:3] + words[4:2:-1] + words[5:])
        return [{"prompt": story[1], "chosen": f" {story[2]}", "rejected": f" {swapped}"}] * (len(words) > 5)

    train, validation = build_sentence_datasets(data_directory, create_examples)
    return create_splits(select_first_rows(train, 64), validation, 12, 24)


@cache
def _load_next_sentences(data_directory: Path) -> Splits:
    def create_examples(story: list[str], story_index: int) -> list[dict]:
        inputs = load_tokenizer(T5)(f"continue: {story[1]}", padding="max_length", truncation=True, max_length=20)
        target_ids = load_tokenizer(T5)(story[2], truncation=True, max_length=16).input_ids
        return [{**inputs, "labels": target_ids + [-100] * (16 - len(target_ids))}]

    return create_splits(*build_sentence_datasets(data_directory, create_examples), 64, 128)


def _load_t5(data_directory: Path) -> torch.nn.Module:
    return AutoModelForSeq2SeqLM.from_pretrained(T5)


_create_sft_workload = partial(
    Workload,
    load_data=_load_raw_stories,
    batch_size=4,
    lr=2e-4,
    training_args=_TRL_ARGS | {"max_length": _CONTEXT_LENGTH},
    trainer_class=trl.SFTTrainer,
    arguments_class=trl.SFTConfig,
    tokenizer_name=GPT2,
)
_create_dpo_workload = partial(
    Workload, training_args=_TRL_ARGS, trainer_class=trl.DPOTrainer, arguments_class=trl.DPOConfig, tokenizer_name=GPT2
)

WORKLOADS = {
    "lora": Workload(
        partial(_create_lora_model, rank=8),
        _load_packed_stories,
        batch_size=4,
        steps=60,
        lr=2e-4,
        training_args=RECIPE_ARGS,
    ),
    "sft": _create_sft_workload(partial(_create_lora_model, rank=16), steps=30),
    "qlora": _create_sft_workload(partial(_create_lora_model, rank=16, quantized=True), steps=12),
    "new-tokens": Workload(_load_with_new_tokens, _load_marked_stories, batch_size=4, steps=24, lr=5e-5),
    "t5": Workload(_load_t5, _load_next_sentences, batch_size=8, steps=30, lr=3e-4),
    "dpo": _create_dpo_workload(_load_distilgpt2, _load_preferences, batch_size=2, steps=16, lr=1e-6),
}
