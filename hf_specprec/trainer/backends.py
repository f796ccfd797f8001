"""Reject distributed backends that do not expose the weight matrices to the optimizer, before the first step."""

import torch.distributed as dist
from accelerate.state import AcceleratorState, is_initialized
from accelerate.utils import DistributedType
from torch import nn

_UNSUPPORTED_BACKENDS = {
    DistributedType.MEGATRON_LM: "Megatron-LM",
    DistributedType.XLA: "XLA",
}


def check_backend(model: nn.Module) -> None:
    if is_initialized():
        state = AcceleratorState()
        if state.distributed_type in _UNSUPPORTED_BACKENDS:
            raise _create_backend_error(_UNSUPPORTED_BACKENDS[state.distributed_type])
        if state.distributed_type == DistributedType.FSDP and state.fsdp_plugin.fsdp_version != 2:
            raise _create_backend_error("FSDP1")
    if dist.is_available():
        from torch.distributed.fsdp import FullyShardedDataParallel

        if any(isinstance(module, FullyShardedDataParallel) for module in model.modules()):
            raise _create_backend_error("FSDP1")


def _create_backend_error(backend: str) -> ValueError:
    return ValueError(
        f"SpecPrec needs whole weight matrices, and cannot run under {backend}. Use DDP, or FSDP2 (fsdp_version: 2) "
        "or DeepSpeed ZeRO to shard the model and the optimizer's state."
    )
