"""Fine-tunes of pretrained text encoders, on sentences from TinyStories."""

from functools import cache
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize
from transformers import AutoModel, AutoModelForSequenceClassification, AutoModelForTokenClassification

from .common import Splits, Workload, build_sentence_datasets, create_splits, load_tokenizer

DISTILBERT, MINILM = "distilbert/distilbert-base-uncased", "sentence-transformers/all-MiniLM-L6-v2"
ROBERTA, _SEQUENCE_LENGTH = "FacebookAI/roberta-base", 32
_PADDING_ARGS = {"padding": "max_length", "truncation": True, "max_length": 16, "return_token_type_ids": False}


def _load_distilbert(data_directory: Path) -> torch.nn.Module:
    return AutoModelForSequenceClassification.from_pretrained(DISTILBERT, n_layers=2, num_labels=3)


@cache
def _load_sentence_positions(data_directory: Path) -> Splits:
    """Is this sentence from near the start, the middle or the end of its story?"""

    def create_examples(story: list[str], story_index: int) -> list[dict]:
        sentence = story[(2, len(story) // 2, -2)[story_index % 3]]
        return [{**load_tokenizer(DISTILBERT)(sentence, **_PADDING_ARGS), "labels": story_index % 3}]

    return create_splits(*build_sentence_datasets(data_directory, create_examples), 300, 600)


class _SentencePairModel(torch.nn.Module):
    """Mean-pooled sentence vectors, with the batch's other sentences as negatives."""

    def __init__(self, data_directory: Path):
        super().__init__()
        self.encoder = AutoModel.from_pretrained(MINILM)

    def forward(self, input_ids: Tensor, attention_mask: Tensor, return_loss: bool = True) -> dict:
        mask = attention_mask.flatten(0, 1)
        states = self.encoder(input_ids.flatten(0, 1), mask).last_hidden_state
        first, second = normalize((states * mask.unsqueeze(-1)).sum(1)).unflatten(0, (-1, 2)).unbind(1)
        return {"loss": cross_entropy(20 * first @ second.T, torch.arange(len(first), device=first.device))}


@cache
def _load_sentence_pairs(data_directory: Path) -> Splits:
    def create_examples(story: list[str], story_index: int) -> list[dict]:
        return [{**load_tokenizer(MINILM)(story[3:5], **_PADDING_ARGS)}]

    return create_splits(*build_sentence_datasets(data_directory, create_examples), 256, 512)


def _load_roberta(data_directory: Path) -> torch.nn.Module:
    return AutoModelForTokenClassification.from_pretrained(ROBERTA, num_hidden_layers=3, num_labels=3)


@cache
def _load_unpunctuated_text(data_directory: Path) -> Splits:
    """For each word of bare lower-case text: did a comma follow it, a sentence's end, or neither?"""

    def create_examples(story: list[str], story_index: int) -> list[dict]:
        words = " ".join(story[1:8]).replace('"', "").lower().split()
        marks = [{",": 1, ".": 2, "!": 2, "?": 2}.get(word[-1], 0) for word in words]
        tokenizer = load_tokenizer(ROBERTA)
        pieces = tokenizer([f" {word.rstrip(',.!?')}" for word in words], add_special_tokens=False).input_ids
        ids = [tokenizer.bos_token_id, *(token for piece in pieces for token in piece)]
        labels = [-100] + [mark for piece, mark in zip(pieces, marks, strict=True) for _ in piece]
        example = {"input_ids": ids[:_SEQUENCE_LENGTH], "labels": labels[:_SEQUENCE_LENGTH]}
        return [example] if len(ids) >= _SEQUENCE_LENGTH else []

    return create_splits(*build_sentence_datasets(data_directory, create_examples), 96, 192)


WORKLOADS = {
    "distilbert": Workload(_load_distilbert, _load_sentence_positions, batch_size=16, steps=90, lr=5e-5),
    "minilm": Workload(_SentencePairModel, _load_sentence_pairs, batch_size=16, steps=40, lr=2e-5),
    "roberta": Workload(_load_roberta, _load_unpunctuated_text, batch_size=8, steps=48, lr=2e-5),
}
