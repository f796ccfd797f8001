"""Runs at interpreter startup, and defers importing SpecPrec until the program first uses Trainer or its arguments.

This preserves the program's import order, and subprocesses that never train do not import torch.
"""

import os
import sys
from collections.abc import Sequence
from functools import wraps
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

_CHILD_PROCESS_MODULE = "hf_specprec.cli.child_process"
_TRIAL_SEED = os.environ.get("HF_SPECPREC_TRIAL_SEED", "")
_TRIGGER_METHODS = {
    "transformers.hf_argparser": ("HfArgumentParser", "__init__"),
    # TRL has its own copy of that parser.
    "trl.scripts._hf_argparser": ("HfArgumentParser", "__init__"),
    "transformers.training_args": ("TrainingArguments", "__post_init__"),
    "transformers.trainer": ("Trainer", "__init__"),
}


def _import_on_first_call(owner: type, name: str) -> None:
    original = getattr(owner, name)

    @wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if _CHILD_PROCESS_MODULE in sys.modules:
            return original(*args, **kwargs)
        import_module(_CHILD_PROCESS_MODULE).install()
        return getattr(owner, name)(*args, **kwargs)

    setattr(owner, name, wrapper)


def _patch_module(module: ModuleType) -> None:
    if module.__name__ == "torch":
        # A model that is built before the TrainingArguments must also be initialized identically in paired trials.
        module.manual_seed(int(_TRIAL_SEED))
    else:
        class_name, method_name = _TRIGGER_METHODS[module.__name__]
        _import_on_first_call(getattr(module, class_name), method_name)


class _PatchingFinder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        is_patched = name in _TRIGGER_METHODS or (name == "torch" and _TRIAL_SEED)
        spec = PathFinder.find_spec(name, path) if is_patched else None
        if spec and spec.loader:
            exec_module = spec.loader.exec_module

            def exec_and_patch_module(module: ModuleType) -> None:
                exec_module(module)
                _patch_module(module)

            vars(spec.loader)["exec_module"] = exec_and_patch_module
        return spec


def _run_shadowed_sitecustomize() -> None:
    search_paths = [entry for entry in sys.path if Path(entry) != Path(__file__).parent]
    if (spec := PathFinder.find_spec("sitecustomize", search_paths)) and spec.loader:
        spec.loader.exec_module(module_from_spec(spec))


sys.meta_path.insert(0, _PatchingFinder())
_run_shadowed_sitecustomize()
