"""Load an optimizer's state from a checkpoint of any placement and release."""

from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor

from ..checkpoint import reader
from ..checkpoint.lazy_mapping import LazyMapping
from ..checkpoint.metadata import HEADER_KEY, get_header
from ..checkpoint.validation import GROUP_MISMATCH
from ..distributed.dtensor import DTensor, empty_sharded_like
from ..optim.optimizer import SpecPrec
from . import adamw_loading, compat, integrity, wrappers


def load_optimizer(optimizer: torch.optim.Optimizer, path: str | PathLike) -> None:
    """Load the state in a checkpoint directory of Trainer, accelerate or `torch.distributed.checkpoint`, or in a file.

    `optimizer` is SpecPrec, AdamW or a wrapper of them, and so is the optimizer that saved the state.
    """
    optimizer, path = wrappers.remove_accelerate_wrapper(optimizer), Path(path)
    state_path = find_optimizer_path(path) or (path if path.is_file() or (path / ".metadata").exists() else None)
    if state_path is None:
        raise FileNotFoundError(f"{path} holds none of optimizer.pt, optimizer.bin, optimizer_0 and .metadata.")
    with adamw_loading.convert_specprec_states(optimizer):
        load_path(optimizer, state_path)


def wrap_load_fsdp_optimizer(
    original: Callable[..., None],
    plugin: Any,
    accelerator: Any,
    optimizer: Any,
    model: Any,
    directory: str | PathLike,
    index: int = 0,
    **kwargs: Any,
) -> None:
    """`Accelerator.load_state` fills in a template, so it misses the keys of another format or optimizer."""
    # `save_state` leaves the other kind's files in a directory that it overwrites, so the plugin selects one.
    is_full = plugin.state_dict_type.name == "FULL_STATE_DICT"
    path = Path(directory, "optimizer" if is_full and not index else f"optimizer_{index}")
    path, inner = path.with_suffix(".bin") if is_full else path, wrappers.remove_accelerate_wrapper(optimizer)
    can_load = path.exists() and (isinstance(inner, SpecPrec) or reader.is_specprec_checkpoint(path))
    # Without a shared file system only the main process has a full checkpoint, which accelerate broadcasts.
    if all(gather_object([can_load])):
        with adamw_loading.convert_specprec_states(inner, model):
            return load_path(inner, path)
    return original(plugin, accelerator, optimizer, model, directory, index, **kwargs)


def load_path(optimizer: torch.optim.Optimizer, state_path: Path) -> None:
    integrity.check_path(state_path)
    is_file = state_path.is_file()
    optimizer.load_state_dict(reader.read_state_dict(state_path) if is_file else _read_sharded(optimizer, state_path))


def find_optimizer_path(directory: Path) -> Path | None:
    return _find_first(directory, "optimizer.pt", "optimizer.bin", "optimizer_0")


def has_specprec_state(directory: Path) -> bool:
    return (path := find_optimizer_path(directory)) is not None and reader.is_specprec_checkpoint(path)


def find_fsdp_weights_path(directory: Path) -> Path | None:
    return _find_first(directory, "pytorch_model_fsdp.bin", "pytorch_model_fsdp_0")


def _find_first(directory: Path, *names: str) -> Path | None:
    return next((directory / name for name in names if (directory / name).exists()), None)


def _read_sharded(optimizer: torch.optim.Optimizer, directory: Path) -> dict[str, Any]:
    sharded_reader = reader.ShardedReader(directory)
    candidates = _find_optimizer_dicts(sharded_reader.read_state_dict(lambda _, template: template), ())
    if len(candidates) != 1:
        raise ValueError(f"{directory} holds the state of {len(candidates)} optimizers; expected 1.")
    ((prefix, outline),) = candidates
    if get_header(outline) and not isinstance(compat.unwrap_optimizer(optimizer), SpecPrec):
        return _read_lazily(sharded_reader, prefix)
    names = [name for group in outline.get("param_groups", ()) for name in group.get("params", ())]
    handles = optimizer.get_handles() if isinstance(optimizer, SpecPrec) else []
    handle_by_name = {names[handle.param_index]: handle for handle in handles if handle.param_index < len(names)}

    def allocate(path: tuple, template: Tensor) -> Tensor:
        """Each rank reads only its own shards, and nothing but the optimizer's tensors."""
        if path[: len(prefix)] != prefix:
            return template
        path = path[len(prefix) :]
        handle = handle_by_name.get(path[1]) if path[0] == "state" else None
        if handle and handle.layout and isinstance(handle.tensor, DTensor) and template.ndim:
            is_param_shaped = path[2] in ("compensation", "remainder", "exp_avg", "exp_avg_sq")
            if handle.spec.matrix_specs and not is_param_shaped:
                return empty_sharded_like(template, handle.tensor)
            if template.shape == handle.tensor.shape:
                return torch.empty_like(handle.tensor, dtype=template.dtype)
        return reader.allocate_on_host(path, template)

    ((_, state_dict),) = _find_optimizer_dicts(sharded_reader.read_state_dict(allocate), ())
    return {"state": {}} | state_dict if "param_groups" in state_dict else _unflatten(state_dict, optimizer)


def _read_lazily(sharded_reader: reader.ShardedReader, prefix: tuple) -> dict[str, Any]:
    """A conversion for AdamW needs whole tensors on every rank, so it reads one parameter's state at a time."""

    def read_subtree(*keys: str) -> dict[str, Any]:
        def allocate(path: tuple, template: Tensor) -> Tensor:
            is_selected = path[: len(prefix) + len(keys)] == (*prefix, *keys)
            return reader.allocate_on_host(path, template) if is_selected else template

        return _find_optimizer_dicts(sharded_reader.read_state_dict(allocate), ())[0][1]

    outline: dict[str, Any] = {"state": {}} | read_subtree("param_groups")
    readers = {name: lambda name=name: read_subtree("state", name)["state"][name] for name in outline["state"]}
    return outline | {"state": LazyMapping(readers)}


def _find_optimizer_dicts(tree: Any, path: tuple) -> list[tuple[tuple, dict[str, Any]]]:
    if not isinstance(tree, dict):
        return []
    if any(str(key).partition(".")[0] == "param_groups" for key in tree):
        return [(path, tree)]
    return [found for key, value in tree.items() for found in _find_optimizer_dicts(value, (*path, key))]


def _unflatten(flat: dict[str, Any], optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Undo `flatten_optimizer_state_dict`, whose keys are `state.NAME.KEY` and `param_groups.NAME.KEY`."""
    if not isinstance(optimizer, SpecPrec):
        raise ValueError("load_optimizer reads a flattened optimizer state only into SpecPrec.")

    def collect_subtree(prefix: str) -> dict[str, Any]:
        tree: dict[str, Any] = {}
        for key in [key for key in flat if key.startswith(prefix)]:
            *parents, leaf = key.removeprefix(prefix).split(".")
            node = tree
            for parent in parents:
                node = node.setdefault(parent, {})
            node[leaf] = flat[key]
        return tree

    all_names = iter(spec.name for spec in optimizer.param_specs)
    names_by_group = [[next(all_names) for _ in group["params"]] for group in optimizer.param_groups]
    saved_groups = [collect_subtree(f"param_groups.{names[0]}.") if names else None for names in names_by_group]
    if {} in saved_groups:
        raise ValueError(GROUP_MISMATCH)
    # The flattened form has no record of an empty group.
    header = {key: value for group in saved_groups if group for key, value in group.items() if key == HEADER_KEY}
    return {
        "state": {name: collect_subtree(f"state.{name}.") for names in names_by_group for name in names},
        "param_groups": [
            (saved or {key: value for key, value in group.items() if key != HEADER_KEY} | header) | {"params": names}
            for saved, group, names in zip(saved_groups, optimizer.param_groups, names_by_group, strict=True)
        ],
    }
