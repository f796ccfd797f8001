"""The definition of a workload, and the datasets that several share."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

import cifar10
import torch
from common import TRAINING_DEFAULTS, load_splits, select_first_rows
from datasets import Dataset
from transformers import AutoTokenizer, Trainer, TrainingArguments

RECIPE_ARGS = {name: TRAINING_DEFAULTS[name] for name in ("weight_decay", "warmup_steps")}


class Splits(NamedTuple):
    train: Dataset
    tuning: Dataset
    """The split that selects hyperparameters."""
    report: Dataset


@dataclass(frozen=True)
class Workload:
    create_model: Callable[[Path], torch.nn.Module]
    load_data: Callable[[Path], Splits]
    batch_size: int
    steps: int
    """The length of the baselines' runs, whose final loss SpecPrec has to reach."""
    lr: float
    """The default learning rate, from a tutorial or the recipe."""
    training_args: dict = field(default_factory=dict)
    """Trainer's defaults have neither warm-up nor weight decay."""
    trainer_class: type[Trainer] = Trainer
    arguments_class: type[TrainingArguments] = TrainingArguments
    tokenizer_name: str | None = None


def create_splits(train: Dataset, validation: Dataset, tuning_size: int, report_size: int) -> Splits:
    tuning = validation.select(range(report_size, report_size + tuning_size))
    return Splits(train, tuning, select_first_rows(validation, report_size))


@cache
def load_tokenizer(name: str):
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


@cache
def load_stories(data_directory: Path) -> list[Dataset]:
    return load_splits(str(data_directory / "tinystories"), ["train", "validation"], ["text"])


def build_sentence_datasets(
    data_directory: Path, create_examples: Callable[[list[str], int], list[dict]]
) -> list[Dataset]:
    """The training and validation sets that `create_examples` builds from each story's sentences and index."""
    datasets = []
    for split in load_stories(data_directory):
        split_stories = (
            re.findall(r'\S[^.!?]*[.!?]"?', " ".join(text.split())) for text in select_first_rows(split, 3_000)["text"]
        )
        rows = [
            row
            for story_index, story in enumerate(split_stories)
            if len(story) >= 8
            for row in create_examples(story, story_index)
        ]
        datasets.append(Dataset.from_list(rows))
    return datasets


@cache
def load_images(data_directory: Path, report_size: int) -> Splits:
    train, test = load_splits(str(data_directory / "cifar10"), ["train", "test"], ["img", "label"])
    return create_splits(
        cifar10.prepare_images(train, cifar10.RecipeArguments.shift),
        cifar10.prepare_images(test),
        report_size // 2,
        report_size,
    )
