"""Saved results, keyed by the run's configuration and by a hash of the code that produced them."""

import ast
import contextlib
import hashlib
import inspect
import io
import json
import sys
import time
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from pathlib import Path

import cifar10
import tinystories
import torch
from common import TRAINING_DEFAULTS, select_first_rows

from hf_specprec import SpecPrecConfig, describe_targets

from . import workloads
from .baselines import describe_assignment
from .runner import run_training, uses_default_adamw
from .saved import RESULTS, ROOT, append_record, read_records

LOSSES = RESULTS / "losses.jsonl"

_COMMON_SOURCES = ("benchmarks/runner.py", "benchmarks/workloads/common.py", "recipes/pixel_mlp.py")
_COMMON_PACKAGES = ("torch", "transformers", "trl", "peft")
_RECIPE_FUNCTIONS = (
    select_first_rows,
    *(tinystories.train_tokenizer, tinystories.pack_sequences, tinystories.build_model),
    *(cifar10.augment_images, cifar10.convert_to_inputs, cifar10.prepare_images, cifar10.build_model),
)
_BASELINE_PACKAGES = {"soap": ["pytorch-optimizer"], "heavyball-soap": ["heavyball"], "kl-soap": ["heavyball"]}
_BASELINE_PACKAGES |= {"adamw-8bit": ["bitsandbytes"]}
_SPECPREC_SOURCES = (
    *(f"hf_specprec/{package}/**/*.py" for package in ("ops", "algorithms", "kernels", "optim", "distributed")),
    *(f"hf_specprec/{module}.py" for module in ("config", "param_spec", "checkpoint/schema", "trainer/factory")),
)


@cache
def hash_sources(*patterns: str) -> str:
    """A hash of the code that the glob `patterns` match, which ignores comments, docstrings and formatting."""
    paths = set()
    for pattern in patterns:
        if not (matches := set(ROOT.glob(pattern))):
            raise FileNotFoundError(f"The source pattern {pattern!r} matches no file in {ROOT}.")
        paths |= matches
    return _hash_values([_normalize_source(path.read_bytes()) for path in sorted(paths)])


def hash_code(run: dict, *extra_patterns: str) -> str:
    """A hash of the code that `run` executes: its own optimizer's and its own workload module's, and no other's."""
    patterns, optimizer = [*_COMMON_SOURCES, *extra_patterns], run["optimizer"]
    patterns += [
        f"benchmarks/workloads/{Path(module.__file__).name}"
        for module in vars(workloads).values()
        if run.get("workload") in getattr(module, "WORKLOADS", ())
    ]
    if optimizer == "specprec":
        patterns += _SPECPREC_SOURCES
    elif not uses_default_adamw(run):
        patterns.append("benchmarks/baselines.py")
    return _hash_values(hash_sources(*patterns), _hash_environment(optimizer))


def hash_model(data_directory: Path, run: dict) -> str:
    """A hash of the model's shapes, and of how the run's optimizer treats each parameter, if it distinguishes them."""
    optimizer = None if uses_default_adamw(run) else run["optimizer"]
    return _hash_model(data_directory, run["workload"], optimizer, run.get("optim_args"))


def get_or_measure(path: Path, run: dict, code_hash: str, measure: Callable[[], dict]) -> dict:
    """The record in `path` for `run` and `code_hash`. A missing one is measured and saved."""
    for record in read_records(path):
        if record["run"] == run and record.get("code") == code_hash:
            return record
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        append_record(path, record := {"run": run, "code": code_hash} | measure())
    print(json.dumps(run), record.get("loss", ""), f"in {time.perf_counter() - start:.0f} s", file=sys.stderr)
    return record


def get_losses(data_directory: Path, run: dict) -> dict:
    """The run's final loss on the tuning split (`tuning`) and on the reported split (`loss`)."""

    def measure_losses() -> dict:
        result = run_training(data_directory, run)
        return {name: result[name] for name in ("tuning", "loss")}

    return get_or_measure(LOSSES, run, hash_code(run) + hash_model(data_directory, run), measure_losses)


@cache
def _hash_environment(optimizer: str) -> str:
    versions = [version(name) for name in (*_COMMON_PACKAGES, *_BASELINE_PACKAGES.get(optimizer, ()))]
    recipe_sources = [_normalize_source(inspect.getsource(function)) for function in _RECIPE_FUNCTIONS]
    return _hash_values(versions, TRAINING_DEFAULTS, recipe_sources)


@cache
def _hash_model(data_directory: Path, workload: str, optimizer: str | None, optim_args: str | None) -> str:
    with torch.random.fork_rng([]):
        model = workloads.WORKLOADS[workload].create_model(data_directory)
    shapes = [(name, tuple(param.shape), param.requires_grad) for name, param in model.named_parameters()]
    if optimizer == "specprec":
        return _hash_values(shapes, list(describe_targets(model, SpecPrecConfig().with_optim_args(optim_args))))
    return _hash_values(shapes, describe_assignment(model) if optimizer else None)


def _hash_values(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:10]


def _normalize_source(source: str | bytes) -> str:
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(getattr(node, "body", None), list):
            node.body = [statement for statement in node.body if not _is_docstring(statement)]
    return ast.unparse(tree)


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
