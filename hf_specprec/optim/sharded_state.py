"""The owners of sharded matrices, and the two forms of their state: at the owners to step, and in DTensors to save."""

from collections import Counter
from collections.abc import Iterator, Mapping

from torch import Tensor

from ..checkpoint import schema
from ..checkpoint.schema import ParamState
from ..config import SpecPrecConfig
from ..distributed.dtensor import DTensor
from ..distributed.owner_assignment import Owners, assign_owners
from ..distributed.param_handle import ParamHandle, WorkUnit
from ..distributed.shard_layout import ShardGroup, all_gather_lists
from ..distributed.stage import AllToAllStage
from ..distributed.state_resharding import shard_state_, unshard_state_


class ShardedState:
    """It outlives a plan, so that one rank can rebuild its plan without a collective."""

    def __init__(self, handles: list[ParamHandle], config: SpecPrecConfig, fixed_owners: Owners | None = None) -> None:
        self._handles, self._config = _select_sharded(handles), config
        self.stages = assign_owners(self._handles, self.get_state_bytes, fixed_owners or {})
        # ZeRO saves each rank's state as it is.
        self._dtensor_handles = [handle for handle in self._handles if isinstance(handle.tensor, DTensor)]

    @property
    def has_dtensors(self) -> bool:
        return bool(self._dtensor_handles)

    def is_valid_for(self, handles: list[ParamHandle]) -> bool:
        old, new = (
            [(h.param_index, id(h.param), h.layout, h.spec) for h in each]
            for each in (self._handles, _select_sharded(handles))
        )
        return old == new

    def get_state_bytes(self, unit: WorkUnit) -> int:
        states = (schema.create_meta_matrix_state(spec, self._config) for spec in unit.matrix_specs)
        return sum(tensor.nbytes for state in states for tensor in state.values())

    def shard_(self, optimizer_state: Mapping[Tensor, ParamState]) -> None:
        """Move the state from the owners into DTensors. Every rank must call it."""
        states = {handle.param_index: optimizer_state.get(handle.param, {}) for handle in self._handles}
        templates = {
            index: template
            for index, template in self._create_templates().items()
            if "step" in states[index] and template.keys().isdisjoint(states[index])
        }
        for stage in self.stages:
            shard_state_(stage, states, templates)

    def iter_unsharded_stages(self, states: Mapping[int, ParamState]) -> Iterator[AllToAllStage]:
        """Each stage, after moving its state from any DTensors to the owners."""
        templates = self._create_templates()
        remaining_units = Counter(unit.handle.param_index for stage in self.stages for unit in stage.units)
        for stage in self.stages:
            unshard_state_(stage, states, templates)
            for unit in stage.units:
                remaining_units[index := unit.handle.param_index] -= 1
                for key in () if remaining_units[index] else templates.get(index, ()):
                    states[index].pop(key, None)
            yield stage

    def _create_templates(self) -> dict[int, ParamState]:
        return {h.param_index: schema.create_matrix_templates(h.spec, self._config) for h in self._dtensor_handles}


def gather_owners(handles: list[ParamHandle], optimizer_state: Mapping[Tensor, ParamState]) -> Owners:
    """The rank that holds each unit's state. Every rank must call it."""
    held_units: dict[ShardGroup, set[tuple[int, str]]] = {}
    for handle in _select_sharded(handles):
        assert handle.layout is not None
        suffixes = (key.removeprefix(schema.remove_owner_suffix(key)) for key in optimizer_state.get(handle.param, ()))
        held_units.setdefault(handle.layout.group, set()).update(
            (handle.param_index, each) for each in suffixes if each
        )
    return {
        unit: rank
        for group, units in held_units.items()
        for unit, rank in all_gather_lists([(unit, group.rank) for unit in units], group)
    }


def _select_sharded(handles: list[ParamHandle]) -> list[ParamHandle]:
    return [handle for handle in handles if handle.layout and handle.spec.matrix_specs]
