"""The workloads. Every optimizer gets the same model, data order, schedule shape, weight decay and precision."""

from . import encoders, generators, held_out, scratch, vision
from .common import Workload

FROM_SCRATCH = scratch.WORKLOADS
FINE_TUNES = generators.WORKLOADS | encoders.WORKLOADS | vision.WORKLOADS | held_out.WORKLOADS
WORKLOADS: dict[str, Workload] = FROM_SCRATCH | FINE_TUNES
