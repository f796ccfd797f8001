"""Parameters that are DTensors: FSDP2, tensor and expert parallelism, and meshes that combine them."""

from functools import cache
from itertools import product
from typing import TYPE_CHECKING, Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from .shard_layout import ShardGroup, ShardLayout

if TYPE_CHECKING or dist.is_available():
    from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
else:
    # Some torch builds (Jetson, ROCm on Windows) lack torch.distributed. Import DTensor from this module.

    class DTensor:
        """A type without instances, for `isinstance` checks and annotations."""

    class Placement:
        """For annotations only."""


# State with at most this many elements per matrix is saved replicated, which saves a full checkpoint a collective.
_MAX_REPLICATED_NUMEL = 1024


def to_local(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor, or any other tensor unchanged."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def get_local_gradient(param: Tensor) -> Tensor | None:
    """Tensor parallelism can leave a gradient replicated or unreduced where its parameter is sharded."""
    gradient = param.grad
    if isinstance(gradient, DTensor) and gradient.placements != cast(DTensor, param).placements:
        gradient = gradient.redistribute(placements=cast(DTensor, param).placements)
    return None if gradient is None else to_local(gradient)


def get_layout(tensor: Tensor, param: Tensor | None = None) -> ShardLayout | None:
    """The layout of `tensor` over the ranks that shard `param`, by default itself. None if that is not sharded."""
    param = tensor if param is None else param
    if not isinstance(tensor, DTensor) or not isinstance(param, DTensor) or not (axes := _get_sharded_axes(param)):
        return None
    return _build_layout(tensor.device_mesh, tensor.placements, tuple(tensor.shape), axes, dist.group.WORLD)


def copy_local_(target: Tensor, source: Tensor, param: Tensor | None = None) -> Tensor:
    """Copy this rank's part of `target` from a tensor placed like it, or from the full tensor, with no collective."""
    if not isinstance(source, DTensor) and (layout := get_layout(target, param)):
        layout.copy_to_shard_(to_local(target), source)
    else:
        to_local(target).copy_(to_local(source))
    return target


def empty_sharded_like(template: Tensor, param: Tensor) -> Tensor:
    """An uninitialized DTensor with the shape and dtype of `template`, split evenly by the ranks that shard `param`."""
    assert isinstance(param, DTensor)
    mesh, shape, param_axes = param.device_mesh, template.shape, _get_sharded_axes(param)
    longest_dim = max(range(len(shape)), key=lambda dim: shape[dim])
    axes = param_axes if template.numel() > _MAX_REPLICATED_NUMEL * len(template) else ()
    placements = tuple(Shard(longest_dim) if axis in axes else Replicate() for axis in range(mesh.ndim))
    layout = _build_layout(mesh, placements, tuple(shape), param_axes, dist.group.WORLD)
    shard = torch.empty(layout.get_local_shape(), dtype=template.dtype, device=param.to_local().device)
    strides = tuple(shape[dim + 1 :].numel() for dim in range(len(shape)))
    return DTensor.from_local(shard, mesh, placements, shape=shape, stride=strides)


def _get_sharded_axes(tensor: DTensor) -> tuple[int, ...]:
    placements = enumerate(tensor.placements)
    return tuple(axis for axis, each in placements if not each.is_replicate() and tensor.device_mesh.size(axis) > 1)


@cache
def _build_group(mesh: DeviceMesh, axes: tuple[int, ...], world: Any) -> tuple[ShardGroup, list[tuple[int, ...]]]:
    """The ranks that differ from this one only along `axes`, and their mesh coordinates.

    `world` keeps a cached group from outliving its process group.
    """
    own_coordinate = cast(list[int], mesh.get_coordinate())
    spans = [range(mesh.size(axis)) if axis in axes else [own_coordinate[axis]] for axis in range(mesh.ndim)]
    ranks = mesh.mesh
    coordinates = {int(ranks[coordinate]): coordinate for coordinate in product(*spans)}
    if len(axes) == 1:
        process_group = mesh.get_group(axes[0])
    elif len(coordinates) == world.size():
        process_group = world
    else:
        # `new_group` returns the integer NON_GROUP_MEMBER only on ranks outside the group.
        process_group = cast(dist.ProcessGroup, dist.new_group(list(coordinates), use_local_synchronization=True))
    device = torch.empty(0, device=mesh.device_type).device
    group = ShardGroup(process_group, len(coordinates), dist.get_rank(process_group), device)
    return group, [coordinates[rank] for rank in dist.get_process_group_ranks(process_group)]


@cache
def _build_layout(
    mesh: DeviceMesh, placements: tuple[Placement, ...], shape: tuple[int, ...], axes: tuple[int, ...], world: Any
) -> ShardLayout:
    group, coordinates = _build_group(mesh, axes, world)

    @cache
    def get_indices(dim: int, coordinate: tuple[int, ...]) -> Tensor:
        """Torch's own splitting, applied to a range of indices, also covers packed and doubly sharded parameters."""
        if not coordinate:
            return torch.arange(shape[dim], device="cpu").view([-1 if d == dim else 1 for d in range(len(shape))])
        indices, axis = get_indices(dim, coordinate[:-1]), len(coordinate) - 1
        placement: Any = placements[axis]
        if axis not in axes or placement.is_replicate() or placement.dim % len(shape) != dim:
            return indices
        return placement._split_tensor(indices, mesh.size(axis), with_padding=False)[0][coordinate[-1]]

    ranges = [[_to_ranges(get_indices(dim, each).flatten()) for dim in range(len(shape))] for each in coordinates]
    return ShardLayout(group, shape, ranges)


def _to_ranges(indices: Tensor) -> list[range]:
    breaks = (indices.diff() != 1).nonzero().flatten() + 1
    return [range(int(run[0]), int(run[-1]) + 1) for run in indices.tensor_split(breaks) if len(run)]
