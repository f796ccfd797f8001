"""Compile every kernel for an absent GPU, with the arguments of real steps: `compile_kernels.py 80`."""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from torch import nn
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from hf_specprec import SpecPrecConfig
from hf_specprec.kernels.backend import load_triton_backend
from hf_specprec.optim.optimizer import SpecPrec
from hf_specprec.param_spec import MatrixSpec, ParamSpec

target, launch, kernels = GPUTarget("cuda", int(sys.argv[1]), 32), JITFunction.run, {}
driver = {"get_current_target": lambda: target, "get_current_device": lambda: 0, "get_current_stream": lambda _: 0}
triton.runtime.driver.set_active(SimpleNamespace(**driver))


def compile_kernel(kernel, *args, grid, warmup, **keywords):
    """Record each kernel's shared memory, and whether its first variant has 16-byte loads."""
    compiled = launch(kernel, *args, grid=grid, warmup=True, **keywords)
    ptx = compiled.asm["ptx"]
    assert compiled.asm["cubin"] and "atom." not in ptx
    record = kernels.setdefault(compiled.name, {"shared": 0, "vectorized": "ld.global.v4" in ptx or "cp.async" in ptx})
    record["shared"] = max(record["shared"], compiled.metadata.shared)


JITFunction.run = compile_kernel
methods = {"oja": True, "jacobi": True}
for shape, dtype, matrix_spec, options in [
    ((512, 768), torch.float32, MatrixSpec(1, 512, 768, **methods), {}),
    ((512, 768), torch.bfloat16, MatrixSpec(1, 512, 768, **methods), {"momentum_bits": 8, "compensation_bits": 8}),
    ((512, 768), torch.float16, MatrixSpec(1, 512, 768, factored=True), {"preset": "lean"}),
    (
        (2, 301, 54),
        torch.bfloat16,
        MatrixSpec(2, 27, 301, True, transposed=True, groups=27, row_offset=1, **methods),
        {},
    ),
]:
    weight, bias = (nn.Parameter(torch.zeros(size, dtype=dtype)) for size in (shape, shape[-1]))
    specs = {
        weight: ParamSpec("weight", "mlp", shape, (matrix_spec,), 1.0),
        bias: ParamSpec("norm", "norm", shape[-1:], (), 4.0),
    }
    settings = {"lr": 1e-4, "weight_decay": 0.1, "betas": (0.9, 0.999), "eps": 1e-8}
    optimizer = SpecPrec(list(specs), lambda _, specs=specs: specs, SpecPrecConfig(**options), **settings)
    optimizer.get_backend = lambda device: load_triton_backend()
    weight.grad, bias.grad = torch.ones_like(weight), torch.ones_like(bias)
    optimizer.step()
print(json.dumps(kernels))
