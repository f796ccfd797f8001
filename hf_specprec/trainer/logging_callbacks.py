"""Write the optimizer's metrics to Trainer's logs, its reporting integrations and the diagnostics file."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerCallback, TrainerState, TrainingArguments

from ..optim.optimizer import SpecPrec
from ..report import records
from ..report.records import METRIC_PREFIX, ROLE_METRICS
from . import compat

logger = logging.getLogger(__name__)

_RECORDED_ARGUMENTS = (
    "learning_rate",
    "lr_scheduler_type",
    "warmup_steps",
    "weight_decay",
    "train_batch_size",
    "world_size",
)


def summarize_metrics(layer_metrics: dict[str, dict[str, float]], roles: dict[str, str]) -> dict[str, float]:
    """Average each metric over the parameters that have it, and those of `ROLE_METRICS` by role."""
    values_by_key = defaultdict(list)
    for name, metrics in layer_metrics.items():
        for metric, value in metrics.items():
            suffix = f"/{roles.get(name, 'other')}" if metric in ROLE_METRICS else ""
            values_by_key[METRIC_PREFIX + metric + suffix].append(value)
    # `fmean` raises on infinities of opposite signs.
    return {key: sum(values) / len(values) for key, values in values_by_key.items()}


class MetricsCallback(TrainerCallback):
    """Adds the metrics to the logs. Runs before all other callbacks, so that reporting integrations receive them."""

    def __init__(self, output_directory: Path) -> None:
        self.output_directory = output_directory
        self.start_time: float | None = None
        self.settings: dict[str, Any] = {}
        self.layer_metrics: dict[str, dict[str, float]] = {}
        self.optimizer_logs: dict[str, float] = {}
        self.failed_actions: set[str] = set()

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: Any, **kwargs: Any) -> None:
        optimizer = compat.unwrap_optimizer(kwargs["optimizer"])
        if isinstance(optimizer, SpecPrec) and state.global_step and not optimizer.step_count:
            logger.warning("The checkpoint holds no optimizer state, so SpecPrec's state is reinitialized.")
        self.start_time = time.monotonic()
        self.settings = {"optimizer": type(optimizer).__name__}
        if isinstance(optimizer, SpecPrec):
            self.settings = {"optimizer": "SpecPrec"} | optimizer.config.to_dict()
        if state.is_world_process_zero:
            with self._warn_on_failure(f"write {self.output_directory / records.FILE_NAME}"):
                self.start_time -= records.truncate_records(self.output_directory, state.global_step)

    def collect_metrics(self, optimizer: SpecPrec) -> None:
        handles = optimizer.get_active_handles()
        # With sharded parameters `diagnostics` is a collective, and a rank that skipped it would block the others.
        is_sharded = any(handle.layout is not None for handle in handles)
        with self._warn_on_failure("compute SpecPrec's diagnostics", () if is_sharded else (Exception,)):
            self.layer_metrics = optimizer.diagnostics()
            self.optimizer_logs = summarize_metrics(
                self.layer_metrics, {handle.spec.name: handle.spec.role for handle in handles}
            )
            self.optimizer_logs[METRIC_PREFIX + "skipped_steps"] = optimizer.skipped_steps

    def on_log(self, args: TrainingArguments, state: TrainerState, control: Any, **kwargs: Any) -> None:
        if self.start_time is None:
            return
        # Trainer has already copied `logs` into the history.
        for record in (kwargs["logs"], *state.log_history[-1:]):
            record.update(self.optimizer_logs)
        layer_metrics, self.layer_metrics, self.optimizer_logs = self.layer_metrics, {}, {}
        values: records.Record = records.select_values(kwargs["logs"])
        if state.is_world_process_zero and values:
            if self.settings:
                arguments = {name: getattr(args, name) for name in _RECORDED_ARGUMENTS}
                values["settings"] = {"optimizer": None} | arguments | self.settings
            with self._warn_on_failure(f"write {self.output_directory / records.FILE_NAME}"):
                seconds = time.monotonic() - self.start_time
                records.append_record(self.output_directory, state.global_step, seconds, values, layer_metrics)
                self.settings = {}

    @contextmanager
    def _warn_on_failure(self, action: str, error_types: tuple[type[Exception], ...] = (OSError,)) -> Iterator[None]:
        """Diagnostics must not abort training. Each `action` warns once, and is retried at the next logging step."""
        try:
            yield
        except error_types as error:
            if action not in self.failed_actions:
                logger.warning("Could not %s (%s). Training continues.", action, error)
            self.failed_actions.add(action)


class MetricsCleanupCallback(TrainerCallback):
    """Computes the metrics, and removes them from the logs before those are printed.

    Runs after DefaultFlowCallback has set `should_log`, and after the reporting integrations.
    """

    def __init__(self, metrics_callback: MetricsCallback) -> None:
        self.metrics_callback = metrics_callback

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: Any, **kwargs: Any) -> None:
        # `diagnostics` is a collective. Every rank calls this hook, whereas a script may call `log` on one rank only.
        if control.should_log and isinstance(optimizer := compat.unwrap_optimizer(kwargs["optimizer"]), SpecPrec):
            self.metrics_callback.collect_metrics(optimizer)

    on_epoch_end = on_step_end

    def on_log(self, args: TrainingArguments, state: TrainerState, control: Any, **kwargs: Any) -> None:
        logs = kwargs["logs"]
        for key in [key for key in logs if key.startswith(METRIC_PREFIX)]:
            if key != METRIC_PREFIX + "skipped_steps" or not logs[key]:
                del logs[key]


def attach_metrics_callbacks(trainer: Trainer) -> None:
    """Insert one MetricsCallback and one MetricsCleanupCallback around the current callbacks of `trainer`."""
    handler = trainer.callback_handler
    # Each trial of a hyperparameter search has a subdirectory, which also holds its checkpoints.
    output_directory = Path(trainer._get_output_dir(getattr(trainer, "_trial", None)) or ".")
    callbacks = [
        callback for callback in handler.callbacks if not isinstance(callback, MetricsCallback | MetricsCleanupCallback)
    ]
    console_callbacks = [callback for callback in callbacks if isinstance(callback, PrinterCallback | ProgressCallback)]
    other_callbacks = [callback for callback in callbacks if callback not in console_callbacks]
    handler.callbacks = [
        metrics_callback := MetricsCallback(output_directory),
        *other_callbacks,
        MetricsCleanupCallback(metrics_callback),
        *console_callbacks,
    ]
