"""The lines that are printed at the first step."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from math import prod

from ..distributed.param_handle import ParamHandle
from ..text_table import format_table


def format_summary(
    preset: str,
    handles: list[ParamHandle],
    peak_lrs: Sequence[float],
    lr_multipliers: Mapping[int, float],
    state_bytes: int,
    backend_names: list[str],
) -> str:
    by_role: dict[tuple[str, str], list[ParamHandle]] = defaultdict(list)
    for handle in sorted(handles, key=lambda handle: not handle.spec.is_hidden):
        by_role[handle.spec.role, handle.spec.method].append(handle)

    def format_lrs(members: list[ParamHandle]) -> str:
        lrs = sorted(peak_lrs[each.group_index] * lr_multipliers.get(each.param_index, 1) for each in members)
        return " to ".join(dict.fromkeys(f"{lr:.3g}" for lr in (lrs[0], lrs[-1])))

    rows = [
        (f"  {role}", str(len(members)), f"{sum(prod(m.spec.shape) for m in members):,}", method, format_lrs(members))
        for (role, method), members in by_role.items()
    ]
    adamw_bytes = sum(2 * prod(handle.spec.shape) * handle.tensor.dtype.itemsize for handle in handles)
    title = f"SpecPrec, preset {preset}"
    if not any(handle.spec.matrix_specs for handle in handles):
        title += f": no trainable hidden matrix to precondition, so every parameter uses {handles[0].spec.method}"
    return "\n".join(
        [
            title,
            format_table([("  role", "tensors", "weights", "method", "peak lr"), *rows]),
            f"  optimizer state: {state_bytes / 1e6:,.2f} MB (AdamW: {adamw_bytes / 1e6:,.2f} MB)",
            f"  kernels: {'; '.join(backend_names)}",
        ]
    )
