"""The merged order, on the real coordinator with threads for ranks."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from zerograph import RankMismatchError
from zerograph.coordination.coordinator import Coordinator
from zerograph.coordination.requests import (
    CollectiveRequest,
    Decision,
    DirtyState,
    Phase,
    RankStatus,
    decide,
)
from zerograph.coordination.tree import neighbours

UNITS = 6


class Room:
    def __init__(self, size):
        self.barrier, self.said = threading.Barrier(size, timeout=20), [None] * size


class Rank:
    """Both the channel and the one model of a rank. It writes down what it takes part in."""

    def __init__(self, room, rank):
        self.room, self.rank = room, rank
        self.watchdog = SimpleNamespace()
        self.coordinator = Coordinator(range(len(room.said)), self)
        self.coordinator.models[0] = self
        self.done, self.negotiations = [], 0

    def all_gather_object(self, what, value):
        self.negotiations += 1
        self.room.said[self.rank] = value
        self.room.barrier.wait()
        values = list(self.room.said)
        self.room.barrier.wait()
        return values

    def shadow(self, request):
        self.done.append(request)

    def describe(self, request):
        return request.kind

    def dirty_state(self):
        return DirtyState(touched=False, ran_alone=False)

    def drop_gradients(self):
        pass

    def run(self, phase, requests, forecast=None):
        self.coordinator.begin(phase, phase.name, 1)
        self.coordinator.announce(requests if forecast is None else forecast)
        for request in requests:
            merged = self.coordinator.take(request)
            assert merged.key == request.key and set(merged.params) >= set(request.params)
            self.done.append(merged)

    def step(self, pieces, forecasts):
        """Run a sequence of units, in pieces that stand for graphs, forward and then backward."""
        for piece, forecast in zip(pieces, forecasts, strict=False):
            self.run(Phase.FORWARD, gathers(piece), forecast and gathers(forecast))
        self.run(Phase.FORWARD, [])
        self.coordinator.barrier()
        for piece in reversed(pieces):
            self.run(Phase.BACKWARD, backward(piece, self.rank))
        self.run(Phase.BACKWARD_END, [])
        self.coordinator.barrier()


def gathers(units):
    return [CollectiveRequest("gather", 0, unit) for unit in units]


def backward(units, rank):
    return [
        request
        for unit in reversed(units)
        for request in (
            CollectiveRequest("gather", 0, unit),
            CollectiveRequest("reduce", 0, unit, params=(rank,)),
        )
    ]


def run_all(jobs, work):
    """`work(rank, job)` for each rank's job. All must take part in one order of collectives."""
    room = Room(len(jobs))
    ranks = [Rank(room, rank) for rank in range(len(jobs))]
    with ThreadPoolExecutor(len(jobs)) as pool:
        list(pool.map(work, ranks, jobs))
    assert all(rank.done == ranks[0].done for rank in ranks)
    return ranks[0]


sequences = st.lists(st.integers(0, UNITS - 1), max_size=5)
in_pieces = st.lists(sequences, max_size=3)
forecasts = st.lists(st.none() | sequences, min_size=3, max_size=3)


@settings(max_examples=150)
@given(
    st.lists(
        st.lists(st.tuples(in_pieces, forecasts), min_size=2, max_size=2), min_size=2, max_size=5
    )
)
def test_any_sequences_merge_into_one_order_that_reduces_each_gradient_once(jobs):
    def train(rank, steps):
        for pieces, wrong_forecasts in steps:
            rank.step(pieces, wrong_forecasts)

    done = run_all(jobs, train).done
    reduced = Counter((e.unit, rank) for e in done if e.kind == "reduce" for rank in e.params)
    assert reduced == Counter(
        (unit, rank)
        for rank, steps in enumerate(jobs)
        for pieces, _ in steps
        for piece in pieces
        for unit in piece
    )


@given(
    st.lists(st.tuples(st.sets(st.integers(0, UNITS - 1)), st.booleans()), min_size=2, max_size=5)
)
def test_ranks_that_skip_units_send_what_one_sequence_through_their_union_would(jobs):
    def train(rank, job):
        units, one_graph = sorted(job[0]), job[1]
        rank.step([units] if one_graph else [[unit] for unit in units], [None] * UNITS)

    union = sorted(set().union(*(units for units, _ in jobs)))
    expected = gathers(union) + backward(union, 0)
    assert Counter(e.key for e in run_all(jobs, train).done) == Counter(e.key for e in expected)


@given(st.lists(sequences.filter(bool), min_size=1, max_size=3), st.integers(2, 5))
def test_ranks_that_agree_hold_one_negotiation_a_graph(pieces, size):
    def evaluate(rank, _):
        for piece in pieces:
            rank.run(Phase.EVALUATION, gathers(piece))
        rank.coordinator.barrier()

    first = run_all([None] * size, evaluate)
    assert (first.negotiations, first.coordinator.shadowed) == (len(pieces) + 1, 0)


@given(st.lists(st.integers(0, 3), min_size=2, max_size=4))
def test_training_waits_for_the_longest_evaluation(lengths):
    def work(rank, length):
        for _ in range(length):
            rank.run(Phase.EVALUATION, gathers([0, 1]))
            rank.coordinator.barrier()
        rank.step([[2, 3]], [None])

    units = [request.unit for request in run_all(lengths, work).done]
    assert units == [0, 1] * max(lengths) + [2, 3, 3, 3, 2, 2]


def test_a_mismatch_names_the_few_before_the_many():
    def work(rank, odd):
        rank.coordinator.begin(
            Phase.COLLECTIVE_CALL if odd else Phase.BACKWARD_END, "this" if odd else "that", 1
        )
        match = "step: rank 7 is in this, .*; each of rank 0, rank 1, .* and 3 more is in that"
        with pytest.raises(RankMismatchError, match=match):
            rank.coordinator.barrier()

    run_all([rank == 7 for rank in range(12)], work)


@pytest.mark.parametrize(
    ("statuses", "goes_on"),
    [
        ([RankStatus(Phase.FORWARD, "a"), RankStatus(Phase.FORWARD, "b")], Phase.FORWARD),
        (
            [RankStatus(Phase.MICRO_STEP_END, ""), RankStatus(Phase.BACKWARD_END, "")],
            Phase.MICRO_STEP_END,
        ),
        (
            [RankStatus(Phase.FORWARD, "", raised="a"), RankStatus(Phase.FORWARD, "", raised="b")],
            Phase.FORWARD,
        ),
        (
            [RankStatus(Phase.FORWARD, "", raised="a"), RankStatus(Phase.EVALUATION, "")],
            Phase.EVALUATION,
        ),
        ([RankStatus(Phase.FORWARD, "", raised="a"), RankStatus(Phase.FORWARD, "")], None),
        ([RankStatus(Phase.BACKWARD_END, ""), RankStatus(Phase.FLUSH, "")], None),
        ([RankStatus(Phase.COLLECTIVE_CALL, "a"), RankStatus(Phase.COLLECTIVE_CALL, "b")], None),
    ],
)
def test_who_goes_on(statuses, goes_on):
    assert decide(statuses) == decide(statuses[::-1]) == (goes_on and Decision(goes_on))


@given(st.integers(2, 4096))
def test_a_negotiation_reaches_every_rank_in_a_logarithmic_number_of_hops(size):
    level, reached, hops = [0, neighbours(0, size)[0]], [], 0
    assert neighbours(level[1], size)[0] == 0
    while level:
        reached += level
        children = {child: rank for rank in level for child in neighbours(rank, size)[1]}
        assert all(neighbours(child, size)[0] == rank for child, rank in children.items())
        level, hops = list(children), hops + 1
    assert sorted(reached) == list(range(size)) and hops <= (size - 1).bit_length()
