"""Which heads are preconditioned, which embeddings are factored, and how their rows are divided into matrices."""

from math import ceil
from typing import Any

from ..param_spec import MatrixSpec
from .parameter_info import ParameterInfo

# A classifier's few rows have no shared curvature worth its cost.
_MIN_VOCABULARY_SIZE = 1_024
# A larger matrix would need as much more working memory.
_MAX_MATRIX_NUMEL = 2**26
# With fewer rows or columns, as in a classifier's head, AdamW's moments take little memory.
_MIN_FACTORED_LENGTH = 8


def split_vocabulary(info: ParameterInfo, role: str) -> tuple[MatrixSpec, ...]:
    """Return consecutive ranges of the rows of a head that has one row per token, and nothing for other parameters."""
    if role not in ("head", "tied embedding") or info.is_adapter or len(info.shape) != 2:
        return ()
    size, width = info.shape
    if size < max(_MIN_VOCABULARY_SIZE, 2 * width) or not width:
        return ()
    return _split_rows(size, width, jacobi=True, vocabulary=True)


def split_factored(info: ParameterInfo, role: str) -> tuple[MatrixSpec, ...]:
    """Return the matrices of an embedding or a head for `factored_embeddings`, and nothing for other parameters."""
    if role not in ("embedding", "tied embedding", "head") or len(info.shape) != 2 or info.parameter.is_complex():
        return ()
    return _split_rows(info.shape[0], info.shape[1], factored=True) if min(info.shape) >= _MIN_FACTORED_LENGTH else ()


def _split_rows(size: int, width: int, **methods: Any) -> tuple[MatrixSpec, ...]:
    min_count = ceil(size * width / _MAX_MATRIX_NUMEL)
    # Equal matrices can have different owners when the parameter is sharded.
    counts = range(min_count, size // _MIN_VOCABULARY_SIZE + 1) if min_count > 1 else ()
    if count := next((count for count in counts if size % count == 0), None):
        return (MatrixSpec(count, size // count, width, stacked=True, **methods),)
    rows = ceil(size / min_count)
    return tuple(
        MatrixSpec(1, min(rows, size - offset), width, row_offset=offset, **methods) for offset in range(0, size, rows)
    )
