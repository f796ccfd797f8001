"""Read the states of bitsandbytes' and torchao's AdamW, 8-bit, 4-bit or paged, as torch's."""

from functools import partial
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from .lazy_mapping import LazyMapping
from .schema import ADAMW_MOMENT_KEYS

BITSANDBYTES_BLOCK_SIZE = 256
# Before 0.44.
_BITSANDBYTES_LEGACY_BLOCK_SIZE = 2048
_BITSANDBYTES_NESTED_KEY = "__bnb_optimizer_quant_state__"


def dequantize_state(state: dict[str, Any]) -> Any:
    """Return a parameter's state under torch's keys. That of any other optimizer is returned unchanged."""
    fields = {**state, **state.get(_BITSANDBYTES_NESTED_KEY, {})}
    if fields.keys() >= {"step", "state1", "state2"}:
        readers = [partial(_dequantize_bitsandbytes, fields, order) for order in (1, 2)]
    elif type(state.get("exp_avg")).__module__.startswith("torchao."):
        readers = [state[key].dequantize for key in ADAMW_MOMENT_KEYS]
    else:
        return state
    return LazyMapping({"step": lambda: state["step"], **dict(zip(ADAMW_MOMENT_KEYS, readers, strict=True))})


def _dequantize_bitsandbytes(fields: dict[str, Tensor], order: int) -> Tensor:
    """Each byte is an index into `qmap`, and each block of them has its own `absmax`."""
    codes = fields[f"state{order}"]
    if codes.is_floating_point():
        return codes
    scales, numel = fields[f"absmax{order}"], codes.numel()
    has_current_blocks = len(scales) * BITSANDBYTES_BLOCK_SIZE >= numel
    block_size = BITSANDBYTES_BLOCK_SIZE if has_current_blocks else _BITSANDBYTES_LEGACY_BLOCK_SIZE
    values = fields[f"qmap{order}"].index_select(0, pad(codes.flatten(), (0, -numel % block_size)).int())
    return values.view(-1, block_size).mul_(scales[:, None]).flatten()[:numel].view(codes.shape)
