"""Run the Triton kernels without a GPU. TRITON_INTERPRET=1 must be set before Triton is first imported."""

import contextlib
from collections.abc import Iterator
from unittest import mock

import numpy as np
import torch


@contextlib.contextmanager
def patch_interpreter() -> Iterator[None]:
    """Correct three differences between the interpreter and a GPU.

    It truncates to bf16 where a GPU rounds, multiplies bf16 matrices as integers, and broadcasts a scalar
    condition with the dtype of the comparison's operands.
    """
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    original_cast, original_dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot
    original_splat = InterpreterBuilder.create_splat

    def cast(builder, source, target_type):
        if (source.dtype.scalar, target_type.scalar) == (tl.float32, tl.bfloat16):
            return TensorHandle(torch.tensor(source.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)
        if (source.dtype.scalar, target_type.scalar) == (tl.bfloat16, tl.float32):
            return TensorHandle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
        return original_cast(builder, source, target_type)

    def dot(builder, first, second, *others):
        return original_dot(builder, cast(builder, first, tl.float32), cast(builder, second, tl.float32), *others)

    def splat(builder, target_type, value):
        return original_splat(
            builder, target_type, TensorHandle(value.data, tl.int1) if value.data.dtype == bool else value
        )

    with (
        mock.patch.multiple(InterpreterBuilder, cast_impl=cast, create_dot=dot, create_splat=splat),
        np.errstate(all="ignore"),
    ):
        yield
