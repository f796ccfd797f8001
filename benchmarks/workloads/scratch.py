"""Models trained from scratch."""

from functools import cache, partial
from pathlib import Path

import cifar10
import tinystories
import torch
from transformers import BertConfig, BertForSequenceClassification, GPT2Config, GPT2LMHeadModel

from .common import RECIPE_ARGS, Splits, Workload, build_sentence_datasets, create_splits, load_images, load_stories

_VOCAB_SIZE, _CONTEXT_LENGTH, _SENTENCE_LENGTH = tinystories.RecipeArguments.vocab_size, 128, 20


@cache
def _train_tokenizer(data_directory: Path):
    return tinystories.train_tokenizer(load_stories(data_directory)[0], _VOCAB_SIZE)


@cache
def _load_packed_stories(data_directory: Path) -> Splits:
    train, validation = (
        tinystories.pack_sequences(split, _train_tokenizer(data_directory), _CONTEXT_LENGTH)
        for split in load_stories(data_directory)
    )
    return create_splits(train, validation, 128, 384)


@cache
def _load_story_endings(data_directory: Path) -> Splits:
    """Is this a story's last sentence? One in four is."""

    def create_examples(story: list[str], story_index: int) -> list[dict]:
        index = (-1, 1, 3, 5)[story_index % 4]
        ids = _train_tokenizer(data_directory)(story[index]).input_ids
        return [{"input_ids": ([0, *ids] + [0] * _SENTENCE_LENGTH)[:_SENTENCE_LENGTH], "labels": int(index < 0)}]

    return create_splits(*build_sentence_datasets(data_directory, create_examples), 300, 600)


def _create_llama(data_directory: Path, **shape: int) -> torch.nn.Module:
    return tinystories.build_model(tinystories.RecipeArguments(**shape), _train_tokenizer(data_directory))


def _create_gpt2(data_directory: Path) -> torch.nn.Module:
    dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    sizes = {"vocab_size": _VOCAB_SIZE, "n_positions": _CONTEXT_LENGTH, "n_embd": 192, "n_layer": 2, "n_head": 6}
    config = GPT2Config(**sizes, **dropout, activation_function="gelu", bos_token_id=0, eos_token_id=0)
    return GPT2LMHeadModel(config)


def _create_bert(data_directory: Path) -> torch.nn.Module:
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    return BertForSequenceClassification(
        BertConfig(vocab_size=_VOCAB_SIZE, max_position_embeddings=_SENTENCE_LENGTH, **sizes)
    )


def _create_image_model(data_directory: Path, **shape) -> torch.nn.Module:
    return cifar10.build_model(cifar10.RecipeArguments(**shape), list("0123456789"))


_load_images = partial(load_images, report_size=5_000)
_create_recipe_workload = partial(Workload, training_args=RECIPE_ARGS)

WORKLOADS = {
    "tinystories": _create_recipe_workload(_create_llama, _load_packed_stories, batch_size=16, steps=300, lr=2e-3),
    "long": _create_recipe_workload(_create_llama, _load_packed_stories, batch_size=16, steps=1_500, lr=2e-3),
    "wide": _create_recipe_workload(
        partial(_create_llama, width=256, layers=2), _load_packed_stories, batch_size=32, steps=120, lr=2e-3
    ),
    "gpt2": _create_recipe_workload(_create_gpt2, _load_packed_stories, batch_size=16, steps=200, lr=2e-3),
    "cifar10": _create_recipe_workload(_create_image_model, _load_images, batch_size=128, steps=300, lr=1e-3),
    "mlp": _create_recipe_workload(
        partial(_create_image_model, model="mlp", mlp_width=288), _load_images, batch_size=128, steps=300, lr=1e-3
    ),
    "classifier": Workload(_create_bert, _load_story_endings, batch_size=16, steps=750, lr=3e-4),
}
