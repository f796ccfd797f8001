"""The training defaults and dataset splits that the recipes and the benchmarks share."""

import sys

import datasets
from data_sources import load_source
from delimited_text import Quoting
from plain_text import TextUnit

TRAINING_DEFAULTS = {"weight_decay": 0.1, "warmup_steps": 0.05, "report_to": "none", "save_total_limit": 2}
_VALIDATION_FRACTION = 0.05


def load_splits(
    name: str, splits: list[str], columns: list[str], quoting: Quoting = "auto", text_unit: TextUnit = "auto"
) -> list[datasets.Dataset]:
    """Return the training and validation splits. If `name` has no validation split, 5% of its rows are held out."""
    source, is_ordered = load_source(name, columns, quoting, text_unit)
    source = datasets.DatasetDict({key: _normalize_columns(split, columns, name) for key, split in source.items()})
    if splits[0] not in source or not all(set(columns) <= set(split.column_names) for split in source.values()):
        sys.exit(f"{name} needs a split {splits[0]!r} with the columns {columns}; it has {source.column_names}.")
    train = source[splits[0]]
    if validation_key := next((key for key in (splits[1], "validation", "test") if key in source), None):
        return [train, source[validation_key]]
    # Empty rows must not affect which rows are held out.
    if isinstance(train.features[columns[0]], datasets.Value):
        train = train.filter(lambda value: value is not None and bool(str(value).strip()), input_columns=columns[0])
    if len(train) < 2:
        sys.exit(f"{name} has {len(train)} row(s); a training and a validation split need at least 2.")
    return list(train.train_test_split(_VALIDATION_FRACTION, shuffle=not is_ordered, seed=0).values())


def _normalize_columns(split: datasets.Dataset, columns: list[str], dataset_name: str) -> datasets.Dataset:
    """Rename the columns that differ from `columns` only in case or surrounding whitespace, and `image` to `img`."""
    for column in columns:
        matches = [name for name in split.column_names if name.strip().casefold() == column.casefold()]
        if column == "img" and not matches:
            matches = [name for name in split.column_names if name.strip().casefold() == "image"]
        if len(matches) > 1:
            sys.exit(f"{dataset_name} has more than one column named {column!r}: {matches}.")
        if matches and matches != [column]:
            split = split.rename_column(matches[0], column)
    return split


def select_first_rows(dataset: datasets.Dataset, count: int | None) -> datasets.Dataset:
    return dataset if count is None else dataset.select(range(min(count, len(dataset))))
