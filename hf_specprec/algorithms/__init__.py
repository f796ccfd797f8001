"""From gradients to updates. `kronecker_update` is the default; `experimental` has the original methods."""

from ..config import SpecPrecConfig
from ..param_spec import MatrixSpec
from .experimental.base_update import PreconditionedBaseUpdate
from .experimental.oja_variants import OjaVariantUpdate
from .factored_update import FactoredUpdate
from .kronecker_update import KroneckerUpdate
from .protocol import UpdateRule


def get_rule_class(spec: MatrixSpec, config: SpecPrecConfig) -> type[UpdateRule]:
    if spec.factored:
        return FactoredUpdate
    if not spec.jacobi or config.curvature != "kronecker":
        return PreconditionedBaseUpdate
    if spec.oja and (config.oja_layout, config.oja_stage) != ("rows", "update"):
        return OjaVariantUpdate
    return KroneckerUpdate
