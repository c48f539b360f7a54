import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import msgpack

from heteps.coordinator.placement import dense
from heteps.coordinator.placement.dense import Capacity
from heteps.coordinator.placement.reserve import Reserve
from heteps.errors import HetepsError
from heteps.optimizers.adam import Adam
from heteps.optimizers.plain import AddDelta, Frozen
from heteps.optimizers.sgd import SGD
from heteps.protocol.layout import Layout, Variable
from heteps.protocol.memory import ALIGNMENT

GIB = 1 << 30
COSTS = {Adam(): 3 + 2, SGD(): 2 + 2, AddDelta(): 1 + 2, Frozen(): 1}  # bytes a byte, with one worker's buffers


def model(*variables):
    return Layout([Variable(f"v{n}", (size,), "float32", 4, rule.spec()) for n, (size, rule) in enumerate(variables)])


def servers(**columns):
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return [Capacity(f"s-{n}", **{"memory": GIB, **row}) for n, row in enumerate(rows)]


def place(layout, capacities, workers):
    return dense.place(Reserve(layout, workers), capacities)


def parts(plan):
    return [placement.bytes / sum(p.bytes for p in plan) for placement in plan]


LOPSIDED = model((900_000, Adam()), (60_000, Adam()), (30_000, AddDelta()), (10_000, Frozen()))
TINY = model((640, Adam()), (10, Adam()))
models = st.lists(st.tuples(st.integers(0, 50_000), st.sampled_from(list(COSTS))), min_size=1, max_size=6)


@pytest.mark.parametrize(
    ("columns", "reason"),
    [
        ({"share": [4, 2, 1], "bandwidth": [1e9, 2e9, 4e9]}, "share 4"),
        ({"bandwidth": [40e9, 20e9, 10e9], "memory": [GIB, 2 * GIB, 4 * GIB]}, "bandwidth 40 Gbit/s"),
        ({"memory": [4 * GIB, 2 * GIB, GIB]}, "memory 4 GiB"),
    ],
)
def test_parts_follow_share_else_bandwidth_else_memory_though_one_tensor_is_most_of_the_model(columns, reason):
    plan = place(LOPSIDED, servers(**columns), workers=3)
    assert parts(plan) == pytest.approx([4 / 7, 2 / 7, 1 / 7], rel=0.002)
    assert plan[0].reason == reason


def test_a_server_that_shares_its_card_with_workers_holds_less():
    plan = place(LOPSIDED, servers(bandwidth=[10e9, 10e9], local_workers=[1, 0]), workers=3)
    # Of the job's traffic, the first card carries its server's third and its worker's third.
    assert parts(plan) == pytest.approx([1 / 3, 2 / 3], rel=0.002)


def test_what_does_not_fit_flows_to_servers_with_room():
    plan = place(LOPSIDED, servers(share=[4, 2, 1], memory=[1 << 20, GIB, GIB]), workers=3)
    assert 0.99 * 2**20 < plan[0].bytes + plan[0].buffer_bytes <= 2**20
    assert plan[0].reason == "full: limited by memory 1 MiB"
    assert plan[1].bytes / plan[2].bytes == pytest.approx(2, rel=0.002)


def test_a_small_model_goes_whole_to_the_strongest_server():
    plan = place(TINY, servers(bandwidth=[1e9, 4e9, 2e9]), workers=1)
    assert parts(plan) == [0, 1, 0]
    assert "too small" in plan[0].reason


def test_a_small_model_is_cut_when_share_or_memory_demands_it():
    assert parts(place(TINY, servers(share=[4, 2, 1]), 1)) == pytest.approx([4 / 7, 2 / 7, 1 / 7], abs=0.025)
    assert all(parts(place(TINY, servers(memory=[8000, 8000]), 1)))


def test_a_model_that_does_not_fit_names_the_bytes_needed_and_the_bytes_there():
    with pytest.raises(HetepsError, match=r"needs 7 MiB \(7,340,032 bytes\).*have 6 MiB \(6,291,456 bytes\)"):
        place(model((1 << 18, Adam())), servers(memory=[3 << 20, 3 << 20]), workers=2)


def test_a_model_that_misses_only_by_alignment_says_so():
    with pytest.raises(HetepsError, match="too small to use"):
        place(model((16, Adam())), servers(memory=[200, 200]), workers=1)


@given(models)
def test_variables_lie_aligned_and_apart_in_their_rules_section(variables):
    layout = model(*variables)
    sections = {section.rule: section for section in layout.sections}
    end = 0
    for offset, size, index in sorted((layout.offsets[n], v.nbytes, n) for n, v in enumerate(layout.variables)):
        variable = layout.variables[index]
        assert offset % ALIGNMENT == 0 and offset >= end
        end = offset + size
        assert sections[variable.rule].start <= offset <= end <= sections[variable.rule].stop
        assert end <= layout.pushed_size if variable.rule.pushed else offset >= layout.pushed_size
        assert msgpack.decode(msgpack.encode(variable), type=Variable) == variable


@given(
    models,
    st.lists(st.tuples(st.integers(1, 100), st.floats(0.01, 100)), min_size=1, max_size=6),
    st.sampled_from(["share", "bandwidth", "local_workers"]),
    st.sampled_from([1, 1.01, 1.5, 100]),
)
def test_pieces_tile_each_section_within_memory(variables, rows, column, slack):
    layout = model(*variables)
    needed = sum(COSTS[section.rule] * section.size for section in layout.sections)
    # Each server gets a part of what is needed, and room for one more block of the dearest kind.
    memory = [int(needed * slack * part / sum(p for p, _ in rows)) + 5 * ALIGNMENT + 1 for part, _ in rows]
    plan = place(layout, servers(memory=memory, **{column: [value for _, value in rows]}), workers=1)
    for index, section in enumerate(layout.sections):
        starts, stops = zip(*(placement.extents[index] for placement in plan), strict=True)
        assert [*starts, section.stop] == [section.start, *stops] == sorted([section.start, *stops])
        assert all(start % ALIGNMENT == 0 for start in starts)
    assert sum(p.bytes + p.buffer_bytes for p in plan) == needed
    assert all(p.bytes + p.buffer_bytes <= p.capacity.memory for p in plan)


def test_ten_thousand_equal_servers_are_searched_as_a_few(monkeypatch):
    layout, sums, for_primary = model((10**9 + 80_000, Adam()), (10**6, AddDelta())), [], Reserve.for_primary
    monkeypatch.setattr(Reserve, "for_primary", lambda *arguments: sums.append(1) or for_primary(*arguments))
    plan = place(layout, servers(bandwidth=[1e9 + n for n in range(10_000)]), workers=2)
    assert len(sums) < 2 * 10_000
    assert parts(plan) == pytest.approx([1e-4] * 10_000, rel=0.002)
