"""The checks on a sharded parameter's layout when its shards are planned."""

import pytest
import torch

from hf_specprec.distributed.owner_assignment import assign_owners
from hf_specprec.distributed.param_handle import ParamHandle
from hf_specprec.distributed.shard_layout import ShardGroup, ShardLayout
from hf_specprec.param_spec import MatrixSpec, ParamSpec

ALL_ROWS, ALL_COLUMNS = [range(6)], [range(4)]
TOP, BOTTOM, LEFT, RIGHT = [range(3)], [range(3, 6)], [range(2)], [range(2, 4)]


def plan_stages(ranges, layout_shape=(6, 4), shard_shape=None, shape=(6, 4)):
    """Plans one matrix as rank 0."""
    layout = ShardLayout(ShardGroup(None, len(ranges), 0, torch.device("cpu")), layout_shape, ranges)
    shard = torch.empty(shard_shape or [sum(map(len, each)) for each in ranges[0]], device="meta")
    spec = ParamSpec("layer.weight", "mlp", shape, (MatrixSpec(1, *shape),), 1.0)
    return assign_owners([ParamHandle(0, 0, shard, spec, shard, layout)], lambda unit: 1, {})


@pytest.mark.parametrize(
    ("ranges", "layout_shape"),
    [
        pytest.param([[TOP, ALL_COLUMNS], [BOTTOM, ALL_COLUMNS]], (6, 4), id="rows"),
        pytest.param([[TOP, LEFT], [TOP, RIGHT], [BOTTOM, LEFT], [BOTTOM, RIGHT]], (6, 4), id="grid"),
        pytest.param(
            [[[range(2), range(3, 5)], ALL_COLUMNS], [[range(2, 3), range(5, 6)], ALL_COLUMNS]], (6, 4), id="strided"
        ),
        pytest.param([[[], ALL_COLUMNS], [ALL_ROWS, ALL_COLUMNS]], (6, 4), id="empty shard"),
        pytest.param([[[range(7)]], [[range(7, 24)]], [[range(24, 24)]]], (24,), id="flat"),
    ],
)
def test_an_exact_cover_is_planned(ranges, layout_shape):
    (stage,) = plan_stages(ranges, layout_shape)
    (transfer,) = stage.transfers
    assert transfer.rows == range(layout_shape[0])


@pytest.mark.parametrize(
    ("ranges", "layout_shape", "message"),
    [
        pytest.param([[[range(6)]], [[range(6, 12)]]], (24,), r"element \(12,\) is in 0 shards", id="gap"),
        pytest.param([[ALL_ROWS, ALL_COLUMNS]] * 2, (6, 4), r"element \(0, 0\) is in 2 shards", id="replicated"),
        # The total size and each dimension's indices are correct.
        pytest.param([[TOP, LEFT], [BOTTOM, RIGHT]] * 2, (6, 4), r"element \(0, 0\) is in 2 shards", id="diagonal"),
        pytest.param([[[range(12)]], [[range(12, 25)]]], (24,), "out of bounds", id="out of bounds"),
    ],
)
def test_an_inexact_cover_raises_with_the_parameter_name(ranges, layout_shape, message):
    with pytest.raises(ValueError, match=rf"shards of layer\.weight .*{message}"):
        plan_stages(ranges, layout_shape)


def test_a_shard_of_unexpected_shape_raises_with_the_parameter_name():
    with pytest.raises(ValueError, match=r"layer\.weight on rank 0 has shape \(4, 4\).*\(3, 4\)"):
        plan_stages([[TOP, ALL_COLUMNS], [BOTTOM, ALL_COLUMNS]], shard_shape=(4, 4))


def test_the_check_does_not_allocate_per_element():
    size, shard_size = 2**40, 2**34
    ranges = [[[range(start, start + shard_size)]] for start in range(0, size - shard_size, shard_size)]
    with pytest.raises(ValueError, match=rf"element \({size - shard_size},\) is in 0 shards"):
        plan_stages(ranges, (size,), shape=(2**20, 2**20))
