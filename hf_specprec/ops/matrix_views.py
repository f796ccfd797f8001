"""Matrices of one shape that lie inside other tensors: parameters, gradients or communication buffers."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from ..param_spec import MatrixSpec


class MatrixViews(NamedTuple):
    """`specs[i]` selects matrices from `tensors[indices[i]]`.

    The owner of `tensors` may refill that list between steps. An entry of None reads as zeros and is never written.
    """

    tensors: Sequence[Tensor | None]
    indices: Sequence[int]
    specs: Sequence[MatrixSpec]

    def get_views(self) -> list[Tensor | None]:
        """Each spec's matrices. A tensor that is exactly one matrix is returned as it is, which is much cheaper."""
        spec, tensors = self.specs[0], [self.tensors[index] for index in self.indices]
        shape = (spec.columns, spec.rows) if spec.transposed else (spec.rows, spec.columns)
        return [
            tensor if tensor is None or tensor.shape == shape else spec.view(tensor)
            for tensor, spec in zip(tensors, self.specs, strict=True)
        ]

    def pair_with(self, batch: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """The views that are present, and the slice of `batch` that corresponds to each. `batch` may be padded."""
        first, views, slices, start = self.specs[0], [], [], 0
        if batch.shape[1:] != (first.rows, first.columns):
            batch = batch[:, : first.rows, : first.columns]
        matrices = (batch.mT if first.transposed else batch).unbind()
        for view, spec in zip(self.get_views(), self.specs, strict=True):
            if view is not None:
                views.append(view)
                stop = start + spec.matrix_count
                slices.append(matrices[start] if view.ndim == 2 else batch[start:stop].view(view.shape))
            start += spec.matrix_count
        return views, slices

    def select_values(self, values: Tensor) -> list[Tensor]:
        """From one value per matrix, the scalar of each view that is present."""
        scalars = values.view(-1).unbind()
        starts = accumulate([spec.matrix_count for spec in self.specs], initial=0)
        pairs = zip(self.indices, starts, strict=False)
        return [scalars[start] for index, start in pairs if self.tensors[index] is not None]

    def gather(self, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Copy the matrices into one batch, with the layout and padding of `like`."""
        batch = torch.empty_like(like, dtype=dtype)
        views, slices = self.pair_with(batch)
        if len(views) < len(self.specs) or like.shape[1:] != (self.specs[0].rows, self.specs[0].columns):
            batch.zero_()
        if views:
            torch._foreach_copy_(slices, views)
        return batch

    def scatter_(self, batch: Tensor) -> None:
        views, slices = self.pair_with(batch)
        if views:
            torch._foreach_copy_(views, slices)
