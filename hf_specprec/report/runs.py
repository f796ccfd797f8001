"""Load a run's records from its diagnostics file or from Trainer's `trainer_state.json`."""

import json
from pathlib import Path

from .records import FILE_NAME, Record, read_records, select_numbers, select_values

_STATE_FILE_NAME = "trainer_state.json"


def load_run(path: Path) -> list[Record]:
    """`path` is an output directory, a checkpoint directory, or either kind of file."""
    if not path.is_dir():
        records = read_records(path) if path.suffix.lower() == ".jsonl" else read_trainer_state(path)
    elif not (records := read_records(path) if (path / FILE_NAME).is_file() else []):
        records = _read_latest_trainer_state(path)
    if not records:
        raise ValueError(
            f"{path} has no logged step: the run has not reached `logging_steps`, or this is another file."
        )
    return records


def read_trainer_state(path: Path) -> list[Record]:
    """Trainer logs no timestamps, so `seconds` comes from the mean step time, which only a finished run has."""
    try:
        state = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not a valid {_STATE_FILE_NAME}: {error}") from None
    if not isinstance(state, dict) or not isinstance(state.get("log_history"), list):
        raise ValueError(f"{path} is not a {_STATE_FILE_NAME}: it has no `log_history` list.")
    records: list[Record] = []
    steps_per_second = 0.0
    for index, entry in enumerate(state["log_history"]):
        logs = select_numbers(entry) if isinstance(entry, dict) else {}
        if logs.get("step", 0.5) % 1:
            raise ValueError(f"{path}: entry {index} of `log_history` has no integer `step`.")
        steps_per_second = logs.get("train_steps_per_second", steps_per_second)
        if values := select_values(logs):
            records.append({"step": int(logs["step"]), "layers": {}} | values)
    records.sort(key=lambda record: record["step"])
    if steps_per_second > 0:
        for record in records:
            record["seconds"] = record["step"] / steps_per_second
    if records:
        records[0]["settings"] = select_numbers({"train_batch_size": state.get("train_batch_size")})
    return records


def _read_latest_trainer_state(directory: Path) -> list[Record]:
    paths = [
        path
        for path in directory.glob(f"checkpoint-*/{_STATE_FILE_NAME}")
        if path.parent.name.removeprefix("checkpoint-").isdecimal()
    ]
    paths.sort(key=lambda path: int(path.parent.name.removeprefix("checkpoint-")))
    # `save_state` writes the first, which may predate the checkpoints of a resumed run.
    paths = [*directory.glob(_STATE_FILE_NAME), *paths[-1:]]
    if not paths and not (directory / FILE_NAME).exists():
        raise ValueError(
            f"there is no {directory / FILE_NAME}, and no {_STATE_FILE_NAME} in {directory} or its checkpoints."
        )
    return max(map(read_trainer_state, paths), key=lambda run: run[-1]["step"] if run else -1, default=[])
