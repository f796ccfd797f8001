"""Triton kernels. Each module mirrors the `ops` module of its name. None uses atomics, so runs repeat exactly.

Sizes and strides are run-time arguments, so that matrices of different shapes share one compiled kernel.
"""
