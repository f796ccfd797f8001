"""What a trial's process reports to `compare`."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

_FILE_NAME = "result.json"


@dataclass
class TrialResult:
    steps: int
    learning_rate: float
    """The schedule's peak."""
    step_seconds: float = 0.0
    peak_memory: int = 0
    history: list[dict[str, float]] = field(default_factory=list)
    """For each logging step, `step` and all of its training and evaluation metrics."""
    example_counts: dict[str, int] = field(default_factory=dict)
    """By the key prefix of each evaluation set: `eval_`, or `eval_NAME_`. The count is 0 if unknown."""
    metric_for_best_model: str | None = None
    greater_is_better: bool | None = None
    failure: str | None = None
    """`diverged` or `failed`."""

    @property
    def seconds(self) -> float:
        return self.steps * self.step_seconds

    def save(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        (directory / _FILE_NAME).write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, directory: Path) -> "TrialResult | None":
        path = directory / _FILE_NAME
        return cls(**json.loads(path.read_bytes())) if path.exists() else None
