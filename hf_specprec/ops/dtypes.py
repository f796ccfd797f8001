"""The precision of matrix products and of accumulation."""

from functools import cache

import torch
from torch import Tensor

TINY = torch.finfo(torch.float32).tiny
TINY_NORM = TINY**0.5


@cache
def get_matmul_dtype(device: torch.device) -> torch.dtype:
    """bf16 where the hardware multiplies it natively. Emulated, it is tens of times slower than fp32."""
    if device.type == "cuda":
        is_native = torch.cuda.get_device_capability(device)[0] >= 8
    else:
        capabilities = torch.cpu.get_capabilities() if device.type == "cpu" else {}
        is_native = bool(capabilities.get("amx_bf16") or capabilities.get("avx512_bf16"))
    return torch.bfloat16 if is_native else torch.float32


def get_workspace_dtype(device: torch.device) -> torch.dtype:
    """The dtype of a step's temporaries. A CPU without bf16 pays more for conversions than for memory traffic."""
    return get_matmul_dtype(device) if device.type == "cpu" else torch.bfloat16


def get_accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def upcast_to_fp32(tensor: Tensor) -> Tensor:
    return tensor.to(get_accumulation_dtype(tensor.dtype))


def is_low_precision(dtype: torch.dtype) -> bool:
    return dtype.itemsize < 4
