"""Compile a target option's value into a predicate on hidden matrices."""

import re
from collections.abc import Callable, Sequence
from itertools import accumulate

from .parameter_info import ParameterInfo

Predicate = Callable[[ParameterInfo, str], bool]

_ROLE_GROUPS = {
    "all": ("qk", "attention", "mlp", "conv"),
    "all-linear": ("qk", "attention", "mlp"),
    "qk": ("qk",),
    "attention": ("qk", "attention"),
    "mlp": ("mlp",),
    "none": (),
}
_NAME_LIST = re.compile(r"[\w.-]+(\s*,\s*[\w.-]+)*")


def compile_selector(
    option: str,
    selector: str | Sequence[str],
    hidden_matrices: list[tuple[ParameterInfo, str]],
    match_substring: bool = False,
    must_match: bool = True,
) -> Predicate:
    """Return a predicate on (info, role) pairs. With `must_match`, each entry must match one of `hidden_matrices`.

    A plain name matches a suffix of a module's name, as in PEFT. With `match_substring` it matches any substring, as
    in Trainer's `optim_target_modules`.
    """
    entries = [
        entry.strip()
        for item in ([selector] if isinstance(selector, str) else selector)
        for entry in (item.split(",") if _NAME_LIST.fullmatch(item) else [item])
    ]
    predicates = [_compile_entry(option, entry, match_substring) for entry in entries]
    for entry, predicate in zip(entries, predicates, strict=True):
        if must_match and entry not in ("all", "none") and not any(predicate(*each) for each in hidden_matrices):
            roles = [
                name for name, members in _ROLE_GROUPS.items() if any(role in members for _, role in hidden_matrices)
            ]
            layer_names = sorted({info.layer_name for info, _ in hidden_matrices})
            available = f"the roles {', '.join(roles)} and the names {', '.join(layer_names)}" if roles else "none"
            raise ValueError(
                f"{option}={entry!r} matches no trainable hidden matrix. This model has {available}. "
                "Embeddings, heads and routers stay on AdamW."
            )
    return lambda info, role: any(predicate(info, role) for predicate in predicates)


def _compile_entry(option: str, entry: str, match_substring: bool) -> Predicate:
    if entry in _ROLE_GROUPS:
        return lambda info, role: role in _ROLE_GROUPS[entry]
    if _NAME_LIST.fullmatch(entry):
        entry = f".*{re.escape(entry)}.*" if match_substring else rf"(.*\.)?{re.escape(entry)}"
    try:
        pattern = re.compile(entry)
    except re.error as error:
        raise ValueError(f"{option}={entry!r} is neither a role, a name nor a valid regex: {error}.") from None
    return lambda info, role: any(pattern.fullmatch(name) for name in _get_name_prefixes(info))


def _get_name_prefixes(info: ParameterInfo) -> set[str]:
    """A module's name selects all of its parameters, with or without the segments that PEFT inserts."""
    return {prefix for name in (info.name, info.layer_path) for prefix in accumulate(name.split("."), "{}.{}".format)}
