"""Limit the cost of a trial's evaluations."""

import random
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, cast

from torch.utils.data import Dataset, IterableDataset, Subset
from transformers import Trainer
from transformers.trainer_utils import has_length

_DEFAULT_BATCH_COUNT = 50


def prepare_evaluation(trainer: Trainer, metric: str | None, batch_count: int | None) -> dict[str, int]:
    """Return `TrialResult.example_counts`, which is empty if the job has nothing to evaluate."""
    if (metric or trainer.args.metric_for_best_model or "loss").endswith("loss") and trainer.compute_metrics:
        trainer.compute_metrics, trainer.args.prediction_loss_only = None, True
    # `compute_metrics` may match predictions to references that it holds itself, so by default it gets whole sets.
    if batch_count is None and trainer.compute_metrics is None:
        batch_count = _DEFAULT_BATCH_COUNT
    datasets: Any = trainer.eval_dataset
    if datasets is None:
        # sentence-transformers can evaluate with an `evaluator` alone.
        return {"eval_": 0} if getattr(trainer, "evaluator", None) else {}
    if batch_count:
        # An RL trainer repeats each prompt `num_generations` times.
        repeat_count = getattr(trainer.args, "num_generations", None) or 1
        size = max(batch_count * trainer.args.eval_batch_size // repeat_count, trainer.args.eval_batch_size)
        if isinstance(datasets, dict):
            datasets = type(datasets)({name: _sample_dataset(dataset, size) for name, dataset in datasets.items()})
        else:
            datasets = _sample_dataset(datasets, size)
        trainer.eval_dataset = datasets
    if not isinstance(datasets, dict):
        return {"eval_": _count_examples(datasets)}
    return {f"eval_{name}_": _count_examples(dataset) for name, dataset in datasets.items()}


def _count_examples(dataset: Any) -> int:
    return len(dataset) if has_length(dataset) else 0


def _sample_dataset(dataset: Any, size: int) -> Any:
    """The same examples in every trial. They are random, since a dataset may be sorted by label."""
    if isinstance(dataset, IterableDataset) or not has_length(dataset):
        return dataset.take(size) if hasattr(dataset, "take") else _TruncatedDataset(dataset, size)
    if len(dataset) <= size:
        return dataset
    indices = sorted(random.Random(0).sample(range(len(dataset)), size))
    return dataset.select(indices) if hasattr(dataset, "select") else Subset(cast(Dataset, dataset), indices)


class _TruncatedDataset(IterableDataset):
    def __init__(self, dataset: Iterable[Any], size: int) -> None:
        self.dataset, self.size = dataset, size

    def __iter__(self) -> Iterator[Any]:
        return islice(self.dataset, self.size)
