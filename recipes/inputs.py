"""Loads text and image datasets, and validates them before training."""

import sys

import datasets
from common import load_splits, select_first_rows
from delimited_text import Quoting
from plain_text import TextUnit


def load_texts(
    name: str,
    column: str,
    max_row_counts: tuple[int | None, int | None],
    quoting: Quoting = "auto",
    text_unit: TextUnit = "auto",
) -> list[datasets.Dataset]:
    """Return the training and validation splits, with `column` renamed to `text` and without empty rows."""

    def extract_texts(batch: dict) -> dict:
        texts = (str(text).removeprefix("\ufeff") for text in batch[column] if text is not None)
        return {"text": [text for text in texts if text.strip()]}

    splits = load_splits(name, ["train", "validation"], [column], quoting, text_unit)
    splits = [select_first_rows(split, row_count) for split, row_count in zip(splits, max_row_counts, strict=True)]
    if not isinstance(splits[0].features[column], datasets.Value):
        sys.exit(f"The column {column!r} of {name} must contain strings; its type is {splits[0].features[column]}.")
    splits = [split.map(extract_texts, batched=True, remove_columns=split.column_names) for split in splits]
    check_not_empty(splits, "is empty.")
    return splits


def check_not_empty(splits: list[datasets.Dataset], message: str) -> None:
    for split_name, split in zip(("training", "validation"), splits, strict=True):
        if not len(split):
            sys.exit(f"The {split_name} set {message}")


def check_sequences(splits: list[datasets.Dataset], context_length: int) -> None:
    check_not_empty(
        splits, f"is too short: it does not fill one sequence of {context_length} tokens. Lower --context, or add text."
    )


def load_images(name: str, quoting: Quoting = "auto") -> tuple[list[datasets.Dataset], list[str]]:
    """Return the training and test splits, with the columns `img` and `label` (a class index), and the class names."""
    splits = load_splits(name, ["train", "test"], ["img", "label"], quoting)
    check_not_empty(splits, "is empty.")
    train_labels, test_labels = split_labels = [_get_labels(split) for split in splits]
    if None in train_labels or None in test_labels:
        sys.exit(f"Some images of {name} have no label.")
    classes = getattr(splits[0].features["label"], "names", None) or _sort_labels(set(train_labels))
    if unknown_labels := set(test_labels) - set(classes):
        sys.exit(f"The test images of {name} have classes that no training image has: {sorted(unknown_labels)}.")
    class_indices = {label: index for index, label in enumerate(classes)}
    indexed_splits = [
        split.remove_columns("label").add_column("label", [class_indices[label] for label in labels])
        for split, labels in zip(splits, split_labels, strict=True)
    ]
    return indexed_splits, list(map(str, classes))


def _get_labels(split: datasets.Dataset) -> list:
    names, labels = getattr(split.features["label"], "names", None), split["label"][:]
    return labels if names is None else [None if label is None or label < 0 else names[label] for label in labels]


def _sort_labels(labels: set) -> list:
    """CSV labels are strings, in which "10" would precede "2"."""
    return sorted(labels, key=int if all(str(label).isdecimal() for label in labels) else None)
