"""The peak learning rate of each group, and the learning-rate multipliers of embeddings, heads and norms."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import inf, prod
from statistics import median
from typing import Any

from torch import Tensor

from ..distributed.param_handle import ParamHandle
from ..param_spec import ParamSpec
from . import weight_stats

ADAMW_TRANSITION_STEPS = 30
"""A run that switches from AdamW reaches SpecPrec's longer updates over this many steps."""
_SAMPLED_MATRIX_COUNT = 8
_FULL_GRADIENT_RANK = 32
# A trained model's features are large from the first step, and a new head oscillates at a much higher learning rate.
_MAX_NEW_HEAD_LR = 5e-3
# A trained head that is preconditioned starts with updates about as long as AdamW's.
_TRAINED_HEAD_FRACTION = 0.25
# A higher one is only a factor of a schedule that never reaches it, such as Noam's.
_MAX_DECLARED_PEAK_LR = 0.1


@dataclass
class LrScaling:
    """The fields are those of `CheckpointMetadata`."""

    adamw_switch_step: int | None = None
    lr_scales: dict[int, float] = field(default_factory=dict)
    new_param_indices: list[int] = field(default_factory=list)
    peak_lrs: list[float] = field(default_factory=list)
    constructor_lrs: list[float] = field(default_factory=list)
    is_from_scratch: bool | None = None
    gradient_rank: int | None = None

    def add_group(self, group: dict[str, Any]) -> None:
        self.peak_lrs.append(0.0)
        self.constructor_lrs.append(float(group["lr"]))

    def get_ramp(self, step_count: int) -> float:
        if self.adamw_switch_step is None:
            return 1.0
        return min(1.0, (step_count - self.adamw_switch_step) / ADAMW_TRANSITION_STEPS)

    def update_peak_lrs(self, groups: list[dict[str, Any]]) -> list[float]:
        """Each group's peak, which neither a warm-up nor a decay lowers.

        Without a scheduler's record of it, the constructor's `lr` stands in.
        """
        self.peak_lrs = [max(peak, float(group["lr"])) for peak, group in zip(self.peak_lrs, groups, strict=True)]
        declared_peaks = [
            max([float(group[name]) for name in ("initial_lr", "max_lr") if name in group] or [constructor_lr])
            for group, constructor_lr in zip(groups, self.constructor_lrs, strict=True)
        ]
        return [
            peak if declared > _MAX_DECLARED_PEAK_LR else max(peak, declared)
            for peak, declared in zip(self.peak_lrs, declared_peaks, strict=True)
        ]

    def compute_ranges(self, handles: list[ParamHandle], peak_lrs: list[float]) -> dict[int, tuple[float, float]]:
        """The first multiplier and its ceiling, by parameter index.

        The limits follow `peak_lrs`, which a hand-written warm-up reveals only gradually.
        """
        if not any(handle.spec.is_hidden for handle in handles):
            # The hidden matrices are frozen or belong to another optimizer, so this one equals AdamW.
            self.lr_scales |= {handle.param_index: 1.0 for handle in handles}
            return {}
        missing = {h.param_index for h in handles if h.spec.lr_scale != 1} - self.lr_scales.keys()
        if missing or self.is_from_scratch is None:
            lr_scales, new_indices, is_untrained = compute_lr_scales(handles)
            self.new_param_indices += [index for index in new_indices if index in missing]
            self.lr_scales |= {index: lr_scales[index] for index in sorted(missing)}
            if self.is_from_scratch is None:
                self.is_from_scratch = is_untrained
        hidden_lr = max(peak_lrs[handle.group_index] for handle in handles if handle.spec.is_hidden)
        ranges = {}
        for handle in handles:
            if (scale := self.lr_scales.get(handle.param_index)) is not None:
                # A learning rate that the user has raised already is not raised twice.
                ceiling, lr = max(scale, handle.spec.lr_scale), peak_lrs[handle.group_index]
                max_lr = min(
                    ceiling * hidden_lr, _MAX_NEW_HEAD_LR if handle.param_index in self.new_param_indices else inf
                )
                ceiling = min(ceiling, max(1.0, max_lr / lr)) if ceiling * lr > max_lr else ceiling
                is_trained = not self.is_from_scratch and handle.param_index not in self.new_param_indices
                fraction = _TRAINED_HEAD_FRACTION if handle.spec.jacobi and is_trained else 1.0
                ranges[handle.param_index] = fraction * min(scale, ceiling), ceiling
        return ranges

    def measure_gradient_rank(self, handles: list[ParamHandle], gradients: Sequence[Tensor | None]) -> None:
        """Of the largest hidden matrix, once. Every rank that shards it must call this."""
        if not self.needs_gradient_rank:
            return
        candidates = [(h, g) for h in handles if h.spec.is_hidden and (g := gradients[h.param_index]) is not None]
        if candidates:
            largest = max(candidates, key=lambda pair: prod(pair[0].spec.shape))
            # A first gradient can be zero or not finite, which says nothing about the batch.
            self.gradient_rank = weight_stats.estimate_gradient_rank(*largest) or _FULL_GRADIENT_RANK

    @property
    def needs_gradient_rank(self) -> bool:
        return bool(self.is_from_scratch) and self.gradient_rank is None

    @property
    def rank_fraction(self) -> float:
        """Under 1 if a run from scratch has batches of only a few examples or tokens."""
        return min(1.0, (self.gradient_rank or _FULL_GRADIENT_RANK) / _FULL_GRADIENT_RANK)

    def discard_scales(self, outdated: set[int]) -> None:
        """Forget the multipliers of these parameters, so that the next step computes them again."""
        self.lr_scales = {index: scale for index, scale in self.lr_scales.items() if index not in outdated}
        self.new_param_indices = [index for index in self.new_param_indices if index in self.lr_scales]


def find_outdated_scales(specs: list[ParamSpec], changed_options: set[str]) -> set[int]:
    """The indices of the parameters whose `lr_scale` depends on one of `changed_options`."""
    head_options = {"head_lr_scale"}
    is_tied = any(spec.role == "tied embedding" for spec in specs)
    options = {"embedding": {"embedding_lr_scale"} | (head_options if is_tied else set()), "norm": {"norm_lr_scale"}}
    return {index for index, spec in enumerate(specs) if changed_options & options.get(spec.role, head_options)}


def compute_lr_scales(handles: list[ParamHandle]) -> tuple[dict[int, float], list[int], bool]:
    """The multipliers, the indices of the untrained parameters of a trained model, and whether the model is untrained.

    A multiplier is the parameter's RMS over a typical hidden matrix's, from 1 up to its `lr_scale`. An untrained
    parameter has yet to grow, and gets its whole `lr_scale`. An embedding counts as untrained only if the whole model
    does, since a class token or a single row is too small to tell.
    """
    hidden = [h for h in handles if h.spec.is_hidden and h.spec.matrix_specs[0].adapter_factor_count == 1]
    hidden_stats = list(map(weight_stats.sample_weight_stats, hidden[:: 1 + len(hidden) // _SAMPLED_MATRIX_COUNT]))
    scaled = [handle for handle in handles if handle.spec.lr_scale != 1 or "embedding" in handle.spec.role]
    pairs = [(handle, weight_stats.sample_weight_stats(handle)) for handle in scaled]
    embedding_stats = [stats for handle, stats in pairs if "embedding" in handle.spec.role]
    from_scratch = bool(hidden_stats) and all(stats.is_untrained for stats in hidden_stats + embedding_stats)
    hidden_rms = median([stats.rms for stats in hidden_stats if stats.rms] or [inf])

    lr_scales, new_indices = {}, []
    for handle, stats in pairs:
        limit = handle.spec.lr_scale
        is_untrained = from_scratch if "embedding" in handle.spec.role else stats.is_untrained
        # The median bounds the ratio by 1 and by `limit`, whichever is the larger.
        lr_scales[handle.param_index] = limit if is_untrained else median([1.0, stats.rms / hidden_rms, limit])
        if is_untrained and not from_scratch:
            new_indices.append(handle.param_index)
    return lr_scales, new_indices, from_scratch
