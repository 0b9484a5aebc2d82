"""Graphs with markers, and planners for them, without processes or Dynamo."""

from unittest import mock

import torch
from hypothesis import strategies as st
from torch import fx, nn

import zerograph
from zerograph.passes import ir
from zerograph.planning.planner import Planner
from zerograph.schedule.nodes import (
    Accumulate,
    AllGather,
    Compute,
    HandOver,
    ReduceScatter,
    Release,
    Wait,
    WaitReductions,
)
from zerograph.schedule.order import order_of
from zerograph.sharding import backend_traits, layout

BLOCKS = 6

params = st.integers(0, 2 * BLOCKS - 1)
reads = st.lists(st.lists(params, max_size=3), max_size=14)
setups = st.fixed_dictionaries(
    {
        "widths": st.lists(st.integers(1, 40), min_size=BLOCKS, max_size=BLOCKS),
        "ranks": st.sampled_from([1, 2, 3, 8, 64, 4096]),
        "via": st.sampled_from(
            [backend_traits.PAIRWISE, backend_traits.ALL_TO_ALL, backend_traits.NCCL]
        ),
        "stage": st.integers(0, 3),
        "precision": st.sampled_from([None, "bf16"]),
        "prefetch": st.integers(0, 3),
        "persistence_threshold": st.sampled_from([0, 30]),
    }
)


def planner_for(widths=(4,) * BLOCKS, ranks=3, via=backend_traits.PAIRWISE, **settings):
    """For a stack of linear layers: parameter 2i is the weight of block i, and 2i + 1 its bias."""
    model = nn.Sequential(*(nn.Linear(32, width, device="meta") for width in widths))
    config = zerograph.Config(**{"persistence_threshold": 0, **settings})
    # These tiny units stand for real ones, which travel as a message for each parameter.
    with mock.patch.object(layout, "SINGLE_MESSAGE_BYTES", 0):
        return Planner(config, layout.build_layout(model, config, ranks), via, model)


def graph_of(reads, gradients=()):
    """A chain of ops that read these parameters. A gradient is the value after its last read."""
    graph = fx.Graph()
    value = graph.placeholder("x")
    for position, params in enumerate(reads):
        for param in params:
            value = graph.call_function(torch.add, (value, graph.call_function(ir.read, (param,))))
        value = graph.call_function(torch.sin, (value,))
        for param in set(params) & set(gradients):
            if not any(param in later for later in reads[position + 1 :]):
                graph.call_function(ir.reduce, (value, param))
    graph.output((value,))
    return graph


def segments_of(planner, graph, direction="backward"):
    return planner.lower(planner.cut(graph, direction, lambda part: lambda args: part(*args)))


def schedule_of(planner, *graphs, direction="backward", start=None):
    """The schedule for these graphs, one after the other: as planned, or for a start."""
    pieces = [segments_of(planner, graph, direction) for graph in graphs]
    order, scheduler = order_of(planner.layout, direction, pieces), planner.scheduler()
    return scheduler.planned(order) if start is None else scheduler.schedule(order, start)


def outline(schedule):
    letters = {AllGather: "G", Wait: "W", Release: "F", ReduceScatter: "R", Accumulate: "A"}
    others = {Compute: "compute", WaitReductions: "WR", HandOver: "end"}
    return " ".join(
        others.get(type(node)) or f"{letters[type(node)]}{node.unit}" for node in schedule.nodes
    )
