"""One model's `Runtime`, with what happens at the start and the end of a forward or a backward."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from zerograph import _torch
from zerograph.comm.sharder import Sharder
from zerograph.config import Config
from zerograph.coordination.interrupts import interrupts
from zerograph.coordination.requests import CollectiveRequest, DirtyState, Kind, Phase
from zerograph.errors import RankMismatchError, StaleScheduleError, UnsupportedError
from zerograph.offload import copy_engine
from zerograph.offload.activations import ActivationOffloader
from zerograph.offload.storage_tiers import WEIGHTS, OffloadedStates
from zerograph.runtime.all_gather import GatheredUnit, Gatherer
from zerograph.runtime.compile_log import CompileLog
from zerograph.runtime.edit_logs import EditLog, ReplicaLog, ShardLog
from zerograph.runtime.executor import Schedules
from zerograph.runtime.handles import Handles
from zerograph.runtime.masters import Masters, Versions
from zerograph.runtime.reduce_scatter import Reducer
from zerograph.runtime.tensor_executor import Orders, TensorExecutor, profiler_range
from zerograph.schedule.nodes import Segments
from zerograph.schedule.order import ExecutionOrder
from zerograph.schedule.plan import Plan
from zerograph.sharding.layout import Layout

_END_OF_BLOCK = "the end of coalesce_grad_reduction"
_USE = "a use of a gradient whose reduction waits"
_PURPOSES = {
    "announce_unreduced": "say which gradients wait",
    "drop_zero_filled": "say which gradients are empty",
    "mark_stale": "say which weights have changed",
    "measure": "measure the free memory",
    "exchange": "exchange tokens with other ranks",
}


class Planning(Protocol):
    """What the runtime needs of the `Planner`."""

    config: Config
    layout: Layout

    def scheduler(self, coalescing: bool) -> Schedules: ...

    def make_room_for(self, order: ExecutionOrder) -> None: ...

    def make_room_for_sums(self) -> None: ...


class MemoryHooks:
    """What the runtime tells the owner of a budget that is measured."""

    def exchange(self) -> None:
        """Exchange the ranks' measurements. All ranks call this together."""

    def end_backward(self) -> None:
        """Note that a backward has finished its reductions."""

    def after_barrier(self) -> None:
        """Note that all ranks have met, and so can raise together."""


class Runtime:
    """The gathered weights, gradients and schedules that a model's graphs and eager code share."""

    def __init__(
        self,
        number: int,
        planner: Planning,
        params: Sequence[Tensor],
        sharder: Sharder,
        refresh: Callable[[], None],
    ) -> None:
        self.layout, self.params = planner.layout, params
        self.communicator = communicator = sharder.communicator
        self.group_state = group_state = communicator.group_state
        self.compile_log = CompileLog(communicator.rank)
        self._planner, self._sharder, self._refresh = planner, sharder, refresh
        self._memory: Callable[[], MemoryHooks | None] = lambda: None
        config, layout, schedules = planner.config, planner.layout, planner.scheduler(False)
        self._stays_whole = config.stage < 3
        self._splits_sequences = config.sequence_parallel_size > 1
        self.splits_experts = any(unit.sharding.expert_group.size > 1 for unit in layout.units)

        self.copy_engine = copy_engine.choose_copy_engine(communicator.device)
        self.activations = ActivationOffloader(self.copy_engine, config.activation_threshold)
        self.offloaded_states = OffloadedStates(self.copy_engine)
        masters = Masters(layout, params, communicator, self.copy_engine)
        self.gatherer = Gatherer(masters, schedules.plan, self._stays_whole)
        self.reducer = reducer = Reducer(masters, schedules.plan, self.flush)
        self.handles = Handles(number, masters, reducer, self._finish_reductions, self.add_gradient)
        self.executor = TensorExecutor(
            masters, self.gatherer, reducer, schedules, self.activations, self.handles
        )
        self.orders = Orders(self.executor, planner.make_room_for, self.compile_log)
        if group_state.coordinator.channel is None:
            self.edit_log = EditLog(masters)
        else:
            tracker = self.gatherer.dirty_tracker
            self.edit_log = ShardLog(masters) if config.stage else ReplicaLog(masters, tracker)

        self.trainable: frozenset[int] = frozenset()
        self.coalescing = False  # whether the model is inside `coalesce_grad_reduction`
        self.micro_batches = 1  # how many share the running forward and backward
        self.backwards = 0  # how many have reached the model
        self._unwraps = self._no_sync_depth = self._open_forwards = 0
        self._ran_alone = False  # whether the latest forward took no other rank
        self.check_after_backward = group_state.check_after_backward
        # The calls of a `Participant` that only one part of the runtime answers.
        self.drop_zero_filled = reducer.drop_zero_filled
        self.record_barrier = self.gatherer.dirty_tracker.record_barrier
        self.note_gradients = self.edit_log.note_gradients
        group_state.coordinator.add_model(communicator.model, self, self.edit_log)

    @property
    def plan(self) -> Plan:
        return self.executor.schedules.plan

    @property
    def planned(self) -> Plan:
        """The plan that the next forward will adopt."""
        return self._planner.scheduler(self.coalescing).plan

    @property
    def in_no_sync(self) -> bool:
        return self._no_sync_depth > 0

    @property
    def is_postponing(self) -> bool:
        return self.reducer.postponing

    @property
    def memory(self) -> MemoryHooks:
        return self._memory() or MemoryHooks()

    def attach_memory(self, hooks: MemoryHooks) -> None:
        self._memory = weakref.ref(hooks)

    @property
    def is_generating(self) -> bool:
        """Whether the running forward is one of several that belong together."""
        return self._open_forwards > 1

    def has_gradients(self) -> bool:
        with _torch.without_torch_function():
            return any(master.grad is not None for master in self.params)

    def pooled_bytes(self) -> int:
        """Return the bytes of the buffers and unreduced sums that the plan pays for."""
        pools = [self.gatherer.pool] if self._stays_whole else self.gatherer.pools
        storages = (storage for pool in (*pools, self.reducer.pool) for storage in pool.storages)
        sums = self.reducer.accumulator.nbytes * (self._planner.config.stage >= 2)
        return sums + sum(storage.nbytes() for storage in storages)

    def report_traffic(self, gathered: list[int], reduced: list[int]) -> None:
        """Move the sizes of the latest all-gathers and reductions into these lists."""
        units, shares = self.layout.units, self.plan.shares
        while self.gatherer.started:
            unit = units[self.gatherer.started.popleft()]
            gathered += [unit.nbytes * self._planner.config.prefetch] * (not unit.packed)
        while self.reducer.started:
            nbytes = self.reducer.started.popleft()
            reduced.append(nbytes + min(nbytes, shares.transfers))

    def set_trainable(self, trainable: frozenset[int]) -> None:
        self.trainable = trainable

    @contextlib.contextmanager
    def by_layer(self, micro_batches: int) -> Iterator[None]:
        """Count the block's forward and backward as those of a group of so many micro-batches."""
        if micro_batches > 1:
            self._planner.make_room_for_sums()
        self.micro_batches = micro_batches
        try:
            yield
        finally:
            self.micro_batches = 1

    def begin_unwrap(self) -> None:
        """Release the gathered weights, and make the backwards of earlier forwards raise."""
        self._unwraps += 1
        if self.plan.kept:
            # The buffers of kept units would hold the model a second time.
            self.free_buffers()
        else:
            self.reset()

    @contextlib.contextmanager
    def forward(self, doing: str, *, training: bool) -> Iterator[None]:
        """Wrap an outermost forward, or several that belong together, as in `generate`."""
        self.offloaded_states.fetch(WEIGHTS)
        if self.gatherer.misses_writes and not self._open_forwards:
            self.gatherer.dirty_tracker.mark_all_dirty()
        phase = Phase.FORWARD if training else Phase.EVALUATION
        # An evaluation on current weights takes no other rank, so a rank may run it by itself.
        is_local = self._stays_whole and not (
            training or self.splits_experts or self._splits_sequences
        )
        is_local = is_local and self.gatherer.is_current()
        self._open_forwards += 1
        try:
            with contextlib.nullcontext() if is_local else self.communicator.activity(phase, doing):
                yield
        except RankMismatchError:
            # The mismatch may stem from a rank that has passed its memory limit, which says so.
            for runtime in list(self.group_state.coordinator.models.values()):
                runtime.memory.after_barrier()
            raise
        finally:
            self._open_forwards -= 1

    def begin_forward(self, scope: frozenset[int], *, training: bool) -> None:
        """Start an outermost forward, of a module that has these units."""
        self.activations.finish_offloads()
        self.gatherer.detach()
        self.adopt_plan()
        self.group_state.begin_forward(self.communicator.model)
        self.edit_log.begin_forward(training=training)
        self._catch_up()
        micro_batches = self.micro_batches if training else 1
        self.orders.begin("forward", training, micro_batches, scope, backward_follows=training)

    def end_forward(self, *, backward_follows: bool) -> None:
        """End an outermost forward. The last units stay gathered if a backward follows."""
        self.orders.end(keep_weights=backward_follows)
        self._tidy_up_after_forward()

    def abandon_forward(self) -> None:
        """Release the units of a forward that has raised."""
        self.orders.abandon()
        self.executor.release_all()
        self._tidy_up_after_forward()

    def _tidy_up_after_forward(self) -> None:
        self.gatherer.detach()
        self.gatherer.prefetcher.drop()
        self.edit_log.end_use(of_backward=False)
        if self.group_state.coordinator.phase == Phase.EVALUATION and self.gatherer.sharded_units:
            self.gatherer.dirty_tracker.note_evaluation()
        self.trim_pools()
        self._return_to_user()

    def gather_ahead(self, doing: str, *, wait: bool = False) -> None:
        """At stages 1 and 2, start to all-gather the weights that changed. This is collective."""
        self.edit_log.note_update()
        if self._stays_whole and self.gatherer.sharded_units and not self.group_state.busy:
            with interrupts.held(), self.forward(doing, training=True):
                self._catch_up()
            self._return_to_user()
        if wait:
            self.gatherer.wait_for_all()

    def enter_backward(self) -> None:
        """Note that a backward has reached the model. Later calls in the same one do nothing."""
        if self.group_state.enter_backward(self.communicator.model, self.communicator.timeout):
            self.offloaded_states.fetch((*WEIGHTS, "lp_grads"))
            # A later forward, as under `disable_adapter`, may have seen other parameters train.
            self._refresh()
            self.backwards += 1
            self.edit_log.begin_backward()
            self.reducer.postponing = self.coalescing or self.in_no_sync
            self.reducer.in_autograd_grad = False
            self.adopt_plan()
            # A backward inside a forward, as for a gradient penalty, has an order of its own.
            kind = self.trainable, self.group_state.coordinator.phase
            self.orders.begin("backward", kind, self.micro_batches)

    def end_backward(self) -> None:
        self.orders.end(keep_weights=False)
        self.reducer.finish()
        self.gatherer.detach()
        self.gatherer.prefetcher.drop()
        self.activations.finish_offloads()
        self.edit_log.end_use(of_backward=True)
        if self.reducer.postponing:
            self.reducer.announce_unreduced()
        else:
            self.reducer.flush()
        self.memory.end_backward()
        self.trim_pools()

    def shadow_backwards(self, doing: str) -> None:
        """Take part in the other ranks' forwards and backwards, with none of this rank's own."""
        more_follow = self.in_no_sync or self.coalescing
        phase = Phase.MICRO_STEP_END if more_follow else Phase.BACKWARD_END
        with self.communicator.activity(phase, doing):
            if not more_follow:
                self.reducer.flush()

    def abandon_backward(self) -> None:
        self.orders.abandon()
        self.reducer.abandon()
        self.edit_log.end_use(of_backward=True)

    def deliver_leftovers(self) -> None:
        self.handles.deliver_leftovers()
        self.memory.after_barrier()

    def trim_pools(self) -> None:
        """Free the idle buffers of gathers and reductions, unless a budget pays for them."""
        self.gatherer.pool.trim()
        self.reducer.pool.trim()

    def run_graph(self, graph: Segments, inputs: list[Any]) -> list[Any]:
        """Run a captured graph. Under a budget, a new graph may have changed the plan."""
        if self.plan.budget is not None and self.planned != self.plan:
            self.adopt_plan()
        return self.executor.call(graph, inputs)

    def shadow(self, request: CollectiveRequest) -> None:
        # The collective's buffers take the place that the budget has for a running reduction.
        self.reducer.wait()
        if request.kind != "read":
            self.offloaded_states.fetch(WEIGHTS if request.kind == "gather" else ("lp_grads",))
        with torch.inference_mode(False), torch.no_grad():
            if request.kind == "gather":
                self.gatherer.shadow(request)
            elif request.kind in ("mark_stale", "mark_stale_late"):
                self.gatherer.mark_stale(request.params)
            elif request.kind == "read":
                self._read(request)
            elif request.kind == "measure":
                self.memory.exchange()
            else:
                self.reducer.shadow(request)
        self.trim_pools()

    def describe(self, request: CollectiveRequest) -> str:
        if request.kind in _PURPOSES:
            return _PURPOSES[request.kind]
        if request.kind == "mark_stale_late":
            return f"say that '{self.layout.specs[request.params[0]].name}' has changed"
        if request.kind == "read":
            return f"gather '{self.layout.specs[request.unit].name}'"
        verb = "gather" if request.kind == "gather" else "reduce the gradients of"
        return f"{verb} '{self.layout.units[request.unit].name}'"

    def dirty_state(self) -> DirtyState:
        touched = self.gatherer.dirty_tracker.touched_after_evaluation()
        return DirtyState(touched, self._ran_alone and self.gatherer.is_current())

    def drop_gradients(self) -> None:
        self.reducer.abandon()
        for parameter in self.params:
            parameter.grad = None

    def need(self, unit: int) -> GatheredUnit:
        """All-gather a unit for eager code, and wait for it."""
        with profiler_range("read", [self.layout.units[unit].name]):
            self.executor.read(unit)
        return self.gatherer.held[unit]

    def reading(self, param: int) -> contextlib.AbstractContextManager[None]:
        """Wrap a use of a whole master outside a forward, which ranks may make differently."""
        name = self.layout.specs[param].name
        return self.communicator.activity(Phase.EVALUATION, f"a read of '{name}'")

    def read(self, param: int, *, as_computed: bool) -> Tensor:
        """All-gather a copy of one master, in its own dtype or at least in the compute dtype."""
        algorithm = "cast" if as_computed else ""
        request = CollectiveRequest("read", self.communicator.model, param, algorithm=algorithm)
        with self.reading(param):
            return self._read(self.group_state.coordinator.take(request))

    def _read(self, request: CollectiveRequest) -> Tensor:
        spec = self.layout.specs[request.unit]
        dtype = spec.dtype if request.algorithm else None
        return self._sharder.unsharded(self.params[request.unit], spec, dtype)

    def add_gradient(self, param: int, gradient: Tensor) -> None:
        """Take this rank's gradient from a use of the master outside the model's forward."""
        spec = self.layout.specs[param]
        refuse_double_backward(f"'{spec.name}'")
        self.enter_backward()
        self.executor.add_gradients(spec.unit, {param: gradient.to(spec.dtype)})

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Postpone what the plan has room for, until a backward outside the block."""
        if self.coalescing:
            raise _nested("no_sync", "coalesce_grad_reduction")
        self._no_sync_depth += 1
        try:
            yield
        finally:
            self._no_sync_depth -= 1

    @contextlib.contextmanager
    def coalesce(self) -> Iterator[None]:
        """Postpone all that fits, until the end of the block."""
        if self.coalescing or self._no_sync_depth:
            outer = "coalesce_grad_reduction" if self.coalescing else "no_sync"
            raise _nested("coalesce_grad_reduction", outer)
        self.coalescing = True
        try:
            yield
        except Exception:
            # If the other ranks have failed too, or do not come, the gradients stay unreduced.
            with contextlib.suppress(RankMismatchError):
                if not (self.group_state.busy or self.group_state.coordinator.has_failed):
                    self.flush(_END_OF_BLOCK)
            raise
        else:
            self.flush(_END_OF_BLOCK)
            self.note_gradients()
        finally:
            self.coalescing = False

    def flush(self, doing: str = _USE, offloaded: Sequence[str] = ("lp_grads",)) -> None:
        """Reload these kinds of offloaded state, and finish the postponed reductions."""
        with self.communicator.activity(Phase.FLUSH, doing):
            self.gatherer.prefetcher.check()
            self.offloaded_states.fetch(offloaded)
            self.reducer.flush()
        self.trim_pools()

    def reset(self) -> None:
        """Release every unit, resident ones too."""
        self.orders.forget_runs()
        if self.gatherer.has_hpz:
            # hpZ's shards are dropped at the next forward, once all ranks know of the reset.
            self.gatherer.dirty_tracker.mark_all_dirty()
        self.gatherer.release_all()

    def free_buffers(self) -> None:
        """Release every unit, and give the memory of all idle buffers back."""
        self.reset()
        for pool in (*self.gatherer.pools, self.reducer.pool):
            pool.free_idle()

    def versions(self, params: Iterable[int]) -> Versions:
        """Record the parameters' version counters, for `require_unchanged` to compare with."""
        return Versions(self._unwraps, {p: _torch.version(self.params[p]) for p in params})

    def require_unchanged(self, versions: Versions) -> None:
        """Raise if a backward would gather other weights than its forward used."""
        if versions.unwraps != self._unwraps:
            raise StaleScheduleError(
                "This backward's forward ran before unwrap_model_for_generation, which dropped "
                "its schedule. Call backward before the unwrap, or run the forward after it."
            )
        for param, version in versions.masters.items():
            if _torch.version(self.params[param]) != version:
                raise StaleScheduleError(
                    f"'{self.layout.specs[param].name}' was modified by an inplace operation, "
                    "such as an optimizer step, between a forward and its backward. "
                    "Call backward before the step, or run the forward again."
                )

    def adopt_plan(self) -> None:
        """Switch to the planner's plan, which may happen in the middle of a forward."""
        schedules = self._planner.scheduler(self.coalescing)
        if schedules is not self.executor.schedules:
            self.executor.leave()
            self.executor.is_exact = False
            before, self.executor.schedules = self.plan, schedules
            if schedules.plan != before:
                self.gatherer.adopt(schedules.plan)
                self.reducer.adopt(schedules.plan)

    def _finish_reductions(self) -> None:
        self.executor.finish_reductions()
        self.reducer.finish()

    def _return_to_user(self) -> None:
        # A gloo message writes to its profiler record at the wait, even if the profiler has
        # stopped and freed that.
        if self.communicator.waits_on_host and _torch.is_profiling():
            self.gatherer.wait_for_all()

    def _catch_up(self) -> None:
        """Drop the weights whose masters have changed. A write may touch only one rank's rows."""
        gatherer, coordinator = self.gatherer, self.group_state.coordinator
        # Under a budget, a rank that runs other graphs may keep other units.
        lasts = self.plan.kept or self.plan.budget is not None or gatherer.has_hpz
        alone = not self.group_state.busy
        if gatherer.sharded_units and lasts and not alone:
            training = coordinator.phase != Phase.EVALUATION
            with coordinator.at(Phase.FORWARD_START if training else Phase.EVALUATION_START):
                if edited := gatherer.edited():
                    kind: Kind = "mark_stale" if training else "mark_stale_late"
                    request = CollectiveRequest(kind, self.communicator.model, params=edited)
                    gatherer.mark_stale(coordinator.take(request).params)
                coordinator.barrier()
        self._ran_alone = alone
        gatherer.prefetcher.drop()
        gatherer.drop_stale()
        if self._stays_whole and (missing := gatherer.sharded_units - gatherer.held.keys()):
            self.executor.gather_all(missing)


def refuse_double_backward(what: str = "a zerograph model") -> None:
    """Raise if the running backward is recording a graph of its own."""
    if torch.is_grad_enabled():
        raise UnsupportedError(
            f"Double backward (create_graph=True) cannot pass through {what} here. It works for "
            "the gradient of an input that is a leaf, at stages 0 to 2. Otherwise leave the model "
            "that needs it uncompiled."
        )


def _nested(inner: str, outer: str) -> UnsupportedError:
    return UnsupportedError(
        f"{inner} cannot be nested inside {outer}, since they end the wait at different points. "
        "Use one block around all the micro-steps."
    )
