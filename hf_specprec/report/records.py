"""The diagnostics file: one JSON line for each logging step."""

import json
import logging
import os
import re
from collections.abc import Iterator, Mapping
from numbers import Real
from pathlib import Path
from typing import Any, BinaryIO

logger = logging.getLogger(__name__)

FILE_NAME = "specprec_diagnostics.jsonl"
METRIC_PREFIX = "specprec/"
ROLE_METRICS = ("update_rms_over_lr", "update_rms_over_weight_rms")
"""These are averaged by role, and logged as `specprec/METRIC/ROLE`."""

_MAX_LAYER_RECORDS = 256
_RECORDED_KEY = re.compile(
    rf"loss|reward|learning_rate|{METRIC_PREFIX}({'|'.join(ROLE_METRICS)})/.+|eval_.+_loss"
    r"|eval_(?!.*(runtime|_per_second|_time|num_tokens|_std)$)[^/]+"
)

Record = dict[str, Any]


def select_numbers(logs: Mapping[str, Any]) -> dict[str, float]:
    return {key: float(value) for key, value in logs.items() if isinstance(value, Real)}


def select_values(logs: Mapping[str, Any]) -> dict[str, float]:
    """The entries of one of Trainer's logs that the report plots."""
    return {key: value for key, value in select_numbers(logs).items() if _RECORDED_KEY.fullmatch(key)}


def append_record(
    output_directory: Path, step: int, seconds: float, values: Record, layer_metrics: dict[str, dict[str, float]]
) -> None:
    """`values` holds the result of `select_values` and, in a run's first record, its settings."""
    rounded_metrics = {
        name: {metric: float(f"{value:.4g}") for metric, value in metrics.items()}
        for name, metrics in layer_metrics.items()
    }
    record = {"step": step, "seconds": round(seconds, 3)} | values | {"layers": rounded_metrics}
    output_directory.mkdir(parents=True, exist_ok=True)
    with (output_directory / FILE_NAME).open("a+b") as file:
        # A failed write may have left the last line unterminated.
        file.seek(max(0, file.seek(0, os.SEEK_END) - 1))
        separator = "" if file.read(1) in (b"", b"\n") else "\n"
        file.write(f"{separator}{json.dumps(record, default=str)}\n".encode())


def read_records(path: Path) -> list[Record]:
    """Read the file at `path`, or inside it. To bound memory, only evenly spaced records keep their `layers`."""
    records: list[Record] = []
    layer_records: list[Record] = []
    stride, layer_record_count = 1, 0
    with (path / FILE_NAME if path.is_dir() else path).open("rb") as file:
        for record in _iter_records(file):
            # The step decreases where a run restarted and could not truncate the file.
            while records and records[-1]["step"] > record["step"]:
                records.pop()
            records.append(record)
            if record["layers"]:
                if layer_record_count % stride:
                    record["layers"] = {}
                else:
                    layer_records.append(record)
                layer_record_count += 1
            if len(layer_records) > _MAX_LAYER_RECORDS:
                for dropped_record in layer_records[1::2]:
                    dropped_record["layers"] = {}
                layer_records, stride = layer_records[::2], 2 * stride
    return records


def get_series(records: list[Record], key: str) -> list[float]:
    return [record[key] for record in records if key in record]


def truncate_records(output_directory: Path, step: int) -> float:
    """Delete the records after `step`, which a resumed run rewrites, and return the elapsed seconds up to it."""
    if not (output_directory / FILE_NAME).exists():
        return 0.0
    size, seconds = 0, 0.0
    with (output_directory / FILE_NAME).open("r+b") as file:
        for record in _iter_records(file) if step else ():
            if record["step"] > step:
                break
            size, seconds = file.tell(), record["seconds"]
        file.truncate(size)
    return seconds


def _iter_records(file: BinaryIO) -> Iterator[Record]:
    """Parse one line at a time, so that memory does not grow with the file."""
    for line_number, line in enumerate(file, 1):
        try:
            record = json.loads(line)
        except ValueError:
            record = None
        match record:
            case {"step": int() | float() as step, "seconds": int() | float() as seconds} if step % 1 == 0:
                tables = {key: record[key] for key in ("settings", "layers") if isinstance(record.get(key), dict)}
                yield {"step": int(step), "seconds": seconds, "layers": {}} | select_values(record) | tables
            case _ if line.strip():
                message = "Skipping line %d of %s: it is not a JSON object with numeric `step` and `seconds`."
                logger.warning(message, line_number, file.name)
