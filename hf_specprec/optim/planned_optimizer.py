"""The base of the optimizer: its parameters' specs and handles, and the plan that is rebuilt when they change."""

import logging
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from ..algorithms.state import NONZERO_SUFFIXES
from ..config import SpecPrecConfig
from ..distributed import dtensor
from ..distributed.param_handle import ParamHandle
from ..kernels.backend import Backend, get_backend
from ..param_spec import ParamSpec
from . import state_budget
from .context import PlanContext
from .plan_builder import build_plan
from .sharded_state import ShardedState
from .signature import Signature
from .step_plan import StepPlan

logger = logging.getLogger(__name__)

SpecBuilder = Callable[[Collection[Tensor]], Mapping[Tensor, ParamSpec]]
"""The specs of those of the given parameters that belong to the model."""

_FLATTENED = "Flattened or resized parameters, as under FSDP1, are unsupported. Use DDP, FSDP2 or DeepSpeed ZeRO."


class PlannedOptimizer(torch.optim.Optimizer):
    get_backend: Callable[[torch.device], Backend] = staticmethod(get_backend)
    """A benchmark or a test may replace this before the first step."""

    def __init__(
        self, groups: Iterable[Any], defaults: dict[str, Any], build_specs: SpecBuilder, config: SpecPrecConfig
    ) -> None:
        self.config = config
        self.param_specs: list[ParamSpec] = []
        """By position, since FSDP2 swaps the parameters themselves after the optimizer is built."""
        self.block_ratios: state_budget.BlockRatios = {}
        """Decided when a parameter first trains, since by then its dtype and the other trainable ones are known."""
        self._build_specs: SpecBuilder | None = None
        self._sharded_state = ShardedState([], config)
        self._planned: tuple[StepPlan, Signature] | None = None
        super().__init__(groups, defaults)
        self._build_specs = build_specs
        self._add_param_specs(self.get_params())

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        # The constructor builds the specs of its groups together.
        if self._build_specs or self.param_specs:
            self._add_param_specs(param_group["params"])

    def get_params(self) -> list[Tensor]:
        return list(chain.from_iterable([group["params"] for group in self.param_groups]))

    def get_group_sizes(self) -> list[int]:
        return [len(group["params"]) for group in self.param_groups]

    def get_local_tensors(self) -> list[Tensor]:
        """What a step changes on this rank, for each parameter."""
        return list(map(dtensor.to_local, self.get_params()))

    def get_handles(self) -> list[ParamHandle]:
        """Every parameter, except frozen ones that have been reshaped, as quantization does."""
        return state_budget.apply_block_ratios(self.get_standard_handles(), self.block_ratios)

    def get_standard_handles(self) -> list[ParamHandle]:
        """With the specs of `param_specs`, none of which is compact."""
        params, specs, handles = self.get_params(), self.param_specs, []
        if len(params) != len(specs):
            raise ValueError(f"The optimizer has {len(params)} parameters; expected {len(specs)}. {_FLATTENED}")
        group_indices = [index for index, size in enumerate(self.get_group_sizes()) for _ in range(size)]
        for index, (group_index, param, spec) in enumerate(zip(group_indices, params, specs, strict=True)):
            if param.shape == spec.shape:
                handles.append(ParamHandle(index, group_index, param, spec, param, dtensor.get_layout(param)))
            elif param.requires_grad:
                raise ValueError(f"{spec.name} has shape {tuple(param.shape)}; expected {spec.shape}. {_FLATTENED}")
        return handles

    def get_active_handles(self) -> list[ParamHandle]:
        """The parameters that train, or have trained."""
        handles = self.get_handles()
        return [h for h in handles if h.param.requires_grad or h.param.grad is not None or self.state.get(h.param)]

    def get_plan(self) -> StepPlan:
        """The current plan, outside a step. With sharded parameters, every rank must call it."""
        params = self.get_params()
        return self._get_or_build_plan(params, self.get_local_tensors(), [None] * len(params))[0]

    def discard_plan(self) -> None:
        self._planned = None

    def _get_or_build_plan(
        self, params: list[Tensor], tensors: list[Tensor], gradients: list[Tensor | None]
    ) -> tuple[StepPlan, Signature]:
        group_sizes = self.get_group_sizes()
        if self._planned and self._planned[1].matches(group_sizes, params, tensors, gradients, self.state):
            return self._planned
        self.discard_plan()
        self.block_ratios |= state_budget.choose_block_ratios(self.get_active_handles(), self.block_ratios, self.config)
        handles = self.get_active_handles()
        # Until a parameter has a gradient, its own layout is the best guess.
        layouts: list[Tensor | None] = [None] * len(params)
        for index in (handle.param_index for handle in handles):
            layouts[index] = tensors[index].detach() if gradients[index] is None else gradients[index]
        with torch.inference_mode(False), torch.no_grad():
            if not self._sharded_state.is_valid_for(handles):
                self._sharded_state.shard_(self.state)
                self._sharded_state = ShardedState(handles, self.config)
            use_graphs = self.config.cuda_graphs and not any(handle.layout for handle in handles)
            context = PlanContext(self.config, self.get_backend, use_graphs)
            states = {handle.param_index: self.state[handle.param] for handle in handles}
            plan = build_plan(handles, states, layouts, self._sharded_state, context)

        reference = weakref.ref(self)

        def on_state_freed(_: Any) -> None:
            if (optimizer := reference()) is not None:
                optimizer.discard_plan()

        pools = (state for group in plan.matrix_groups for state in group.rule.states)
        guarded = [tensor for state in pools for key, tensor in state.items() if key.endswith(NONZERO_SUFFIXES)]
        signature = Signature(group_sizes, params, tensors, layouts, self.state, guarded, plan.steps, on_state_freed)
        self._planned = plan, signature
        return self._planned

    def _shard_state_(self) -> None:
        """Put sharded state into the form in which it is saved."""
        if self._sharded_state.has_dtensors:
            self.discard_plan()
            self._sharded_state.shard_(self.state)

    def _add_param_specs(self, params: list[Tensor]) -> None:
        specs = self._build_specs(set(params)) if self._build_specs else {}
        for param in params:
            name, shape = f"parameter {len(self.param_specs)}", tuple(param.shape)
            if param not in specs and len(shape) > 1:
                logger.warning("SpecPrec leaves %s, of shape %s, to AdamW: it is not part of the model.", name, shape)
            self.param_specs.append(specs.get(param) or ParamSpec(name, "other", shape, (), 1.0))

    def __getstate__(self) -> dict[str, Any]:
        self._shard_state_()
        # Pickle would write a whole pool for each view of it. `_build_specs` refers to the model.
        state: Any = self.state.copy()
        state.update({param: {key: _copy_view(value) for key, value in each.items()} for param, each in state.items()})
        attributes = {"state": state, "config": self.config, "param_specs": self.param_specs}
        attributes["block_ratios"] = self.block_ratios
        dropped = {"_sharded_state": ShardedState([], self.config), "_planned": None, "_build_specs": None}
        return super().__getstate__() | attributes | dropped


def _copy_view(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) and value._base is not None else value
