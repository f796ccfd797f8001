"""Loads a dataset from a file, a directory or the Hugging Face Hub."""

import glob
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import datasets
import delimited_text
import fsspec
import plain_text
from datasets.fingerprint import Hasher
from delimited_text import Quoting
from huggingface_hub import dataset_info, is_offline_mode
from plain_text import TextUnit

_BUILDER_NAMES = {
    ".txt": "text",
    ".csv": "csv",
    ".tsv": "csv",
    ".json": "json",
    ".jsonl": "json",
    ".parquet": "parquet",
}


def load_source(
    name: str, columns: list[str], quoting: Quoting, text_unit: TextUnit
) -> tuple[datasets.DatasetDict, bool]:
    """Return the splits of `name`, and whether they are plain text, whose row order is significant."""
    path = Path(name)
    if not path.exists() and not is_offline_mode():
        try:
            # One request, whereas load_dataset would retry for half a minute.
            dataset_info(name, timeout=10)
        except Exception as error:
            sys.exit(
                f"{name} is not a local file or directory, and the Hugging Face Hub is unreachable or does not serve "
                f"it ({error}). Pass a local path as --dataset_name, or set HF_HUB_OFFLINE=1 to use a cached copy."
            )
    if path.is_file() and path.suffix.lower() not in _BUILDER_NAMES:
        sys.exit(f"{name} must have one of the extensions {', '.join(_BUILDER_NAMES)}.")
    try:
        if path.exists():
            return _load_local(path, columns, quoting, text_unit)
        splits = datasets.load_dataset(name)
        return splits, next(iter(splits.values())).info.builder_name == "text"
    except (datasets.exceptions.DatasetsError, ValueError, OSError) as error:
        sys.exit(f"Cannot read {name}: {_describe_error(error.__cause__ or error)}")


def _describe_error(error: BaseException) -> str:
    return f"{error}. Save the file as UTF-8." if isinstance(error, UnicodeError) else str(error)


def _load_local(
    path: Path, columns: list[str], quoting: Quoting, text_unit: TextUnit
) -> tuple[datasets.DatasetDict, bool]:
    if path.is_file():
        builder_name, split_paths = _BUILDER_NAMES[path.suffix.lower()], {"train": [path]}
        with path.open("rb") as file:
            if not any(line.strip() for line in file):
                raise ValueError("the file is empty.")
        load_with_builder = partial(datasets.load_dataset, builder_name, data_files=glob.escape(str(path)))
    else:
        builder = datasets.load_dataset_builder(str(path))
        builder_name, load_with_builder = builder.name, partial(datasets.load_dataset, str(path))
        split_paths = {str(split): list(map(Path, files)) for split, files in (builder.config.data_files or {}).items()}

    if builder_name == "imagefolder":
        split_paths = {
            split: [each for each in paths if each.name == "metadata.csv"] for split, paths in split_paths.items()
        }
        if not all(split_paths.values()):
            return load_with_builder(), False
        columns = ["file_name", "label"]
    elif builder_name == "text":
        columns = ["text"]
    elif builder_name != "csv":
        return load_with_builder(), False
    parse = partial(_parse_files, builder_name=builder_name, columns=columns, quoting=quoting, text_unit=text_unit)
    splits = datasets.DatasetDict({split: parse(paths, path) for split, paths in split_paths.items()})
    if builder_name == "imagefolder":
        splits = splits.rename_column("file_name", "image").cast_column("image", datasets.Image())
    return splits, builder_name == "text"


def _parse_files(
    paths: list[Path], root: Path, *, builder_name: str, columns: list[str], quoting: Quoting, text_unit: TextUnit
) -> datasets.Dataset:
    """Stream `paths` into the Arrow cache, so that a file may be larger than memory."""

    def read_file(path: Path) -> Iterator[dict]:
        if builder_name == "text":
            with _open_text(path) as file:
                yield from ({"text": text} for text in plain_text.read_texts(file, text_unit))
            return
        delimiter = "\t" if ".tsv" in map(str.lower, path.suffixes) else ","
        for record in delimited_text.read_records(partial(_open_text, path), columns, delimiter, quoting):
            if builder_name == "imagefolder":
                image_path = path.parent / record["file_name"].strip().replace("\\", "/")
                if not image_path.is_file():
                    raise ValueError(f"file_name {record['file_name']!r} does not exist.")
                record = {"file_name": str(image_path), "label": record["label"].strip() or None}
            yield record

    def generate_records() -> Iterator[dict]:
        is_empty = True
        for path in paths:
            try:
                for record in read_file(path):
                    is_empty = False
                    yield record
            except ValueError as error:
                raise ValueError(("" if path == root else f"{path}: ") + _describe_error(error)) from None
        if is_empty:
            raise ValueError(f"no data rows in {', '.join(path.name for path in paths)}.")

    # The cache entry must not outlive a change to the data or to a parser.
    dependencies = [*paths, *map(Path, (__file__, delimited_text.__file__, plain_text.__file__))]
    versions = [(str(path.resolve()), path.stat().st_mtime_ns, path.stat().st_size) for path in dependencies]
    return datasets.Dataset.from_generator(
        generate_records,
        features=datasets.Features(dict.fromkeys(columns, datasets.Value("string"))),
        fingerprint=Hasher.hash((versions, builder_name, columns, quoting, text_unit)),
    )


def _open_text(path: Path) -> fsspec.core.OpenFile:
    return fsspec.open(str(path), "rt", compression="infer", encoding="utf-8-sig", expand=False)
