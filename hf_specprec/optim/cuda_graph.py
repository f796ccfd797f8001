"""Replay the launched methods of a plan as CUDA graphs."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

logger = logging.getLogger(__name__)


class GraphCache:
    """A method runs eagerly once, which compiles its kernels, and is captured at its second launch.

    The graphs share one memory pool, which is safe because no temporary outlives the method that allocates it.
    """

    def __init__(self, device: torch.device, is_enabled: bool) -> None:
        self.device, self.is_enabled = device, is_enabled
        self.graphs: dict[tuple, torch.cuda.CUDAGraph] = {}
        self._warm_methods: set[tuple] = set()
        if is_enabled:
            self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def launch(self, method: Any, *args: Any) -> None:
        # Keeping the bound method would form a reference cycle, and delay freeing an offloaded state.
        name = method.__func__, id(method.__self__)
        key = *name, *args
        # Triton launches on the current device, wherever the tensors are.
        with torch.cuda.device(self.device):
            if self.is_enabled and key not in self.graphs and name in self._warm_methods:
                self._capture(key, partial(method, *args))
            if key in self.graphs:
                self.graphs[key].replay()
            else:
                method(*args)
                self._warm_methods.add(name)

    def _capture(self, key: tuple, work: Callable[[], None]) -> None:
        # `torch.cuda.graph` would synchronize and empty the allocator's cache for every graph.
        graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.stream(self._stream):
                # Data loaders and NCCL call CUDA from other threads meanwhile.
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    work()
                finally:
                    graph.capture_end()
        except torch.OutOfMemoryError:
            # A capture executes nothing, and eager launches can use the memory that activations have freed.
            logger.warning("SpecPrec has no memory for CUDA graphs, and runs eagerly, with the same results.")
            self.is_enabled = False
            self.graphs.clear()
        else:
            self.graphs[key] = graph
