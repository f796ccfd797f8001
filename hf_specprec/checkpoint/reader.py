"""Read a saved state dict from a file or from a distributed checkpoint's directory, without holding it twice."""

import zipfile
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .metadata import HEADER_KEY

Allocate = Callable[[tuple, Tensor], Tensor]
"""From a tensor's path in the state dict and a meta tensor like it, to the tensor that it is read into.

A meta tensor is not read.
"""


def allocate_on_host(path: tuple, template: Tensor) -> Tensor:
    return torch.empty_like(template, device="cpu")


def read_state_dict(path: Path, allocate: Allocate = allocate_on_host) -> dict[str, Any]:
    """A file is memory-mapped. A directory is read with no collective."""
    if not path.is_file():
        return ShardedReader(path).read_state_dict(allocate)
    if b"torchao." in _read_index(path):
        # The import lets `weights_only` load torchao's quantized tensors.
        import_module("torchao.optim")
    return torch.load(path, map_location="cpu", weights_only=True, mmap=True)


class ShardedReader:
    """Reads a distributed checkpoint any number of times, and its metadata once."""

    def __init__(self, directory: Path) -> None:
        if not dist.is_available():
            raise ValueError(
                f"{directory} is a sharded checkpoint. Reading it requires a torch build with torch.distributed."
            )
        import torch.distributed.checkpoint as dcp

        self._reader = dcp.FileSystemReader(directory)
        self._metadata = metadata = self._reader.read_metadata()
        vars(self._reader)["read_metadata"] = lambda *args, **kwargs: metadata

    def read_state_dict(self, allocate: Allocate) -> dict[str, Any]:
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint._nested_dict import unflatten_state_dict

        flat: dict[str, Any] = dict.fromkeys(self._metadata.state_dict_metadata)
        for key, item in self._metadata.state_dict_metadata.items():
            if isinstance(item, dcp.TensorStorageMetadata):
                template = torch.empty(item.size, dtype=item.properties.dtype, device="meta")
                flat[key] = allocate(self._metadata.planner_data[key], template)
        loaded = {key: value for key, value in flat.items() if value is None or not value.is_meta}
        dcp.load(loaded, storage_reader=self._reader, no_dist=True)
        return unflatten_state_dict(flat | loaded, self._metadata.planner_data)


def is_specprec_checkpoint(path: Path) -> bool:
    """Whether SpecPrec wrote this optimizer state. Nothing is unpickled, since it may be any optimizer's."""
    index = _read_index(path)
    return HEADER_KEY.encode() in index and b"format_version" in index


def _read_index(path: Path) -> bytes:
    """Return the pickle that describes a saved state, which has no tensor's values."""
    if (path / ".metadata").exists():
        return (path / ".metadata").read_bytes()
    if not zipfile.is_zipfile(path):
        return b""
    with zipfile.ZipFile(path) as archive:
        return b"".join(archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl"))
