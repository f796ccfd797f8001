"""Which methods each parameter gets: the interface between `targets` and the optimizer."""

from dataclasses import dataclass, replace

from torch import Tensor

SCALED_ROLES = ("embedding", "tied embedding", "head", "norm")
"""The roles that can have a learning-rate multiplier."""
# Oja's eigenvector takes 4 / rows bytes a weight.
_MIN_COMPACT_OJA_ROWS = 8


@dataclass(frozen=True)
class MatrixSpec:
    """`matrix_count` matrices of `rows` outputs and `columns` inputs inside one parameter, and their methods."""

    matrix_count: int
    rows: int
    columns: int
    stacked: bool = False
    """The first dimension divides into the matrices: experts, or ranges of tokens. These begin at `matrix_offset`."""
    matrix_offset: int = 0
    transposed: bool = False
    groups: int = 1
    """The parameter's rows repeat a pattern this many times. These matrices start at `row_offset` in each repeat."""
    row_offset: int = 0
    adapter_factor_count: int = 1
    """How many trained factors multiply to change the layer: 2 in LoRA, and 3 for any more."""
    oja: bool = False
    jacobi: bool = False
    vocabulary: bool = False
    """Each row belongs to a token, as in a language model's head."""
    factored: bool = False
    """Neither method, but Adam with a factored second moment."""
    block_ratio: float | None = None
    """If set, the state is compact, and a side's blocks are at most this many times the other side's length."""

    def view(self, tensor: Tensor) -> Tensor:
        """View a tensor shaped like the parameter as (matrix_count, groups, rows / groups, *input_dims)."""
        if self.stacked and tensor.ndim == 2:
            tensor = tensor.unflatten(0, (-1, self.rows))
        tensor = tensor.narrow(0, self.matrix_offset, self.matrix_count) if self.stacked else tensor.unsqueeze(0)
        tensor = tensor.mT if self.transposed else tensor
        return tensor.unflatten(1, (self.groups, -1)).narrow(2, self.row_offset, self.rows // self.groups)


@dataclass(frozen=True)
class ParamSpec:
    """A parameter with no `matrix_specs` uses `base_optimizer`, at up to `lr_scale` times the learning rate.

    A fused parameter counts as having a method if any of its matrices does.
    """

    name: str
    role: str
    shape: tuple[int, ...]
    matrix_specs: tuple[MatrixSpec, ...]
    lr_scale: float
    base_optimizer: str = "AdamW"
    is_compact: bool = False
    """The state has the layout that saves memory. See `MatrixSpec.block_ratio`."""

    def with_block_ratio(self, block_ratio: float | None) -> "ParamSpec":
        """The compact form of a standard spec. A ratio of 0 also drops Oja from matrices of few rows."""
        if block_ratio is None:
            return self
        min_oja_rows = 0 if block_ratio else _MIN_COMPACT_OJA_ROWS
        matrix_specs = tuple(
            replace(spec, block_ratio=block_ratio, oja=spec.oja and (spec.rows >= min_oja_rows or not spec.jacobi))
            for spec in self.matrix_specs
        )
        return replace(self, matrix_specs=matrix_specs, is_compact=True)

    @property
    def is_hidden(self) -> bool:
        """Whether it has matrices, and is neither an embedding nor a head."""
        return bool(self.matrix_specs) and self.role not in SCALED_ROLES

    @property
    def oja(self) -> bool:
        return any(spec.oja for spec in self.matrix_specs)

    @property
    def jacobi(self) -> bool:
        return any(spec.jacobi for spec in self.matrix_specs)

    @property
    def factored(self) -> bool:
        return any(spec.factored for spec in self.matrix_specs)

    @property
    def method(self) -> str:
        if self.factored:
            return "factored AdamW"
        return " + ".join(["Jacobi" if self.jacobi else self.base_optimizer] + ["Oja"] * self.oja)
