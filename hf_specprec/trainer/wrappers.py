"""Find and replace the optimizers inside wrappers, such as Lookahead, SAM, or a container of several optimizers."""

from collections.abc import Iterator
from types import MethodType
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from torch.optim import Optimizer

from ..optim.optimizer import SpecPrec

# These hold an entry for each parameter, and never an optimizer.
_SKIPPED_ATTRIBUTES = ("state", "param_groups")


def find_optimizers(root: Any) -> list[Any]:
    """Return the innermost optimizers that `root` holds, or `root` itself if it holds none."""
    return list({id(node): node for node, children in _walk(root) if not children}.values())


def find_owners(root: Any, optimizer: Optimizer) -> list[Any]:
    """Return the objects from `root` inwards that hold `optimizer` directly."""
    return [node for node, children in _walk(root) if optimizer in children]


def remove_accelerate_wrapper(optimizer: Any) -> Any:
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer


def replace_references(owner: Any, old_optimizer: Optimizer, new_optimizer: Optimizer) -> None:
    """Point `owner` at `new_optimizer`, wherever it holds `old_optimizer`, its state, its groups or a method of it."""
    replacements = {id(getattr(old_optimizer, name)): getattr(new_optimizer, name) for name in _SKIPPED_ATTRIBUTES}
    replacements[id(old_optimizer)] = new_optimizer
    for name, value in vars(owner).items():
        if id(value) in replacements:
            vars(owner)[name] = replacements[id(value)]
        elif isinstance(value, MethodType) and value.__self__ is old_optimizer:
            vars(owner)[name] = getattr(new_optimizer, value.__name__)
        elif keys := [key for key, item in _get_items(value) if item is old_optimizer]:
            if isinstance(value, tuple):
                vars(owner)[name] = tuple(new_optimizer if item is old_optimizer else item for item in value)
            else:
                for key in keys:
                    value[key] = new_optimizer


def _walk(*path: Any) -> Iterator[tuple[Any, list[Any]]]:
    """Yield the last node of `path` and each node inside it, with its children. A reference back up is no child."""
    children = [child for child in _get_children(path[-1]) if not any(child is node for node in path)]
    yield path[-1], children
    for child in children:
        yield from _walk(*path, child)


def _get_children(node: Any) -> list[Any]:
    if isinstance(node, SpecPrec):
        return []
    if isinstance(node, AcceleratedOptimizer):
        # DeepSpeed's optimizers, and some users' wrappers, do not derive from torch's.
        return [node.optimizer]
    values = [value for name, value in getattr(node, "__dict__", {}).items() if name not in _SKIPPED_ATTRIBUTES]
    values += [item for value in values for _, item in _get_items(value)]
    return [value for value in values if isinstance(value, Optimizer)]


def _get_items(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, dict):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, list | tuple) else []
