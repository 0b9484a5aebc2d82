"""What a budget buys, without processes."""

import itertools
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import zerograph
from tests import graphs
from tests.graphs import BLOCKS, graph_of, planner_for
from tests.ranks import slow
from zerograph.analysis.assumptions import read_assumptions
from zerograph.analysis.explanation import explain_pieces
from zerograph.sharding.footprint import ADAMW


def minimum_in(error):
    return int(re.search(r"minimum is (\d+) bytes", str(error))[1])


def minimum_of(**setup):
    with pytest.raises(zerograph.ConfigError, match="'memory_budget' is too small") as caught:
        planner_for(**setup, memory_budget=0)
    return minimum_in(caught.value)


def step_of(planner, forward, backward, micro_steps=4, coalescing=False):
    pieces = {
        direction: [planner.lower(planner.cut(graph, direction)) for graph in parts]
        for direction, parts in (("forward", forward), ("backward", backward))
    }
    assumed = read_assumptions(micro_steps, bandwidth=1e9, flops=1e12)
    return explain_pieces(nn.Identity(), planner, pieces, assumed, ADAMW, coalescing).to_dict()


def plain_step(planner, blocks=BLOCKS, **options):
    reads = [[2 * block, 2 * block + 1] for block in range(blocks)]
    return step_of(
        planner, [graph_of(reads)], [graph_of(reads[::-1], range(2 * blocks))], **options
    )


@settings(max_examples=150)
@given(
    graphs.setups,
    st.lists(graphs.reads, min_size=1, max_size=3),
    st.sets(graphs.params),
    st.floats(1, 6),
    st.booleans(),
)
def test_every_plan_verifies_and_keeps_its_budget(setup, parts, gradients, generosity, coalescing):
    budget = int(minimum_of(**setup) * generosity)
    while True:
        forward = [graph_of(reads) for reads in parts]
        backward = [graph_of(reads[::-1], gradients) for reads in reversed(parts)]
        try:
            planner = planner_for(**setup, memory_budget=budget)
            step = step_of(planner, forward, backward, coalescing=coalescing)
            break
        except zerograph.ConfigError as error:
            # A graph that holds several units' gradients at once needs more than the layout says.
            assert minimum_in(error) > budget
            budget = minimum_in(error)

    # What the stage holds by definition is not the budget's.
    own = sum(unit["bytes"] for unit in step["units"]) if setup["stage"] < 3 else 0
    own += step["memory"]["model_states"]["gradients"] if setup["stage"] < 2 else 0
    for node in step["nodes"]:
        taken = sum(node["memory"][kind] for kind in ("weights", "unreduced", "transfers"))
        assert taken - own <= step["plan"]["spent_bytes"] <= budget


@settings(max_examples=25)
@given(graphs.setups)
def test_the_stated_minimum_is_the_least_that_works(setup):
    least = minimum_of(**setup)
    assert plain_step(planner_for(**setup, memory_budget=least))["plan"]["spent_bytes"] == least
    with pytest.raises(zerograph.ConfigError, match=f"minimum is {least} bytes"):
        planner_for(**setup, memory_budget=least - 1)


@pytest.mark.parametrize("micro_steps", [slow(1), 4])
def test_traffic_falls_steadily_to_two_model_sizes(micro_steps):
    setup = {"widths": (64,) * 16, "ranks": 4}
    unit = planner_for(**setup).layout.units[0].nbytes
    sizes = [
        plain_step(planner_for(**setup, memory_budget=budget), 16, micro_steps=micro_steps)[
            "traffic"
        ]["model_sizes_per_step"]
        for budget in range(minimum_of(**setup), 38 * unit, unit)
    ]
    assert sizes[0] == micro_steps * (3 - 1 / 16) and sizes[-1] == 2
    # One more unit's worth never sends more, and saves at most what two units cost.
    for before, after in itertools.pairwise(sizes):
        assert 0 <= before - after <= 2 * (2 * micro_steps - 1) / 16


def test_a_byte_goes_where_it_saves_most():
    setup = {"widths": (64,) * 8, "ranks": 4}
    default = planner_for(**setup).plan()
    base, unit = sum(default.shares), default.shares.window // 2

    def plan(units, coalescing=False):
        return planner_for(**setup, memory_budget=base + units * unit).plan(coalescing)

    assert (plan(0).prefetch, plan(0).overlap, plan(0).kept) == (1, True, set())
    assert (plan(3).kept, plan(3).postponed) == ({0, 1, 2}, set())
    assert (plan(3, coalescing=True).kept, plan(3, coalescing=True).postponed) == (set(), {0, 1, 2})
    # The window itself pays for the last two units.
    assert (len(plan(7).kept), plan(7).postponed, plan(7).prefetch) == (8, {0}, 4)


def test_a_graph_that_needs_more_takes_it_from_the_kept_units():
    setup = {"widths": (64,) * BLOCKS}
    default = planner_for(**setup).plan()
    planner = planner_for(
        **setup, memory_budget=sum(default.shares) + 3 * default.shares.window // 2
    )
    assert len(planner.plan().kept) == 3
    # The weights' gradients of two blocks wait for their biases'.
    step_of(planner, [], [graph_of([[10], [8], [11], [9]], range(8, 12))])
    assert len(planner.plan().kept) == 1
