"""Fine-tunes on which no default was chosen."""

from functools import cache
from pathlib import Path

import peft
import tinystories
import torch
from common import select_first_rows
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM

from .common import Splits, Workload, build_sentence_datasets, create_splits, load_stories, load_tokenizer

SMOLLM, DISTILBERT = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilbert-base-uncased"
_SEQUENCE_LENGTH = 32


def _create_smollm_lora(data_directory: Path) -> torch.nn.Module:
    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))


@cache
def _load_packed_stories(data_directory: Path) -> Splits:
    train, validation = (
        tinystories.pack_sequences(select_first_rows(split, 300), load_tokenizer(SMOLLM), 64)
        for split in load_stories(data_directory)
    )
    return create_splits(train, validation, 12, 24)


def _load_distilbert(data_directory: Path) -> torch.nn.Module:
    return AutoModelForMaskedLM.from_pretrained(DISTILBERT)


@cache
def _load_masked_stories(data_directory: Path) -> Splits:
    """Every sixth token is masked."""

    def create_examples(story: list[str], story_index: int) -> list[dict]:
        ids = load_tokenizer(DISTILBERT)(" ".join(story[1:8]), truncation=True, max_length=_SEQUENCE_LENGTH).input_ids
        masked_indices = range(1 + story_index % 6, _SEQUENCE_LENGTH - 1, 6)
        inputs = [
            load_tokenizer(DISTILBERT).mask_token_id if index in masked_indices else token_id
            for index, token_id in enumerate(ids)
        ]
        labels = [token_id if index in masked_indices else -100 for index, token_id in enumerate(ids)]
        return [{"input_ids": inputs, "labels": labels}] * (len(ids) == _SEQUENCE_LENGTH)

    return create_splits(*build_sentence_datasets(data_directory, create_examples), 96, 192)


WORKLOADS = {
    "smollm": Workload(_create_smollm_lora, _load_packed_stories, batch_size=2, steps=32, lr=2e-4),
    "masked-lm": Workload(_load_distilbert, _load_masked_stories, batch_size=8, steps=32, lr=2e-5),
}
