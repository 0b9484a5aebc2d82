"""`ZeroState`, which holds all that zerograph keeps for a model."""

import contextlib
import functools
import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from zerograph import _torch
from zerograph.comm.sharder import Sharder, as_sharded
from zerograph.coordination import desync
from zerograph.coordination.interrupts import interrupts
from zerograph.errors import OffloadError, UnsupportedError
from zerograph.forward_context import ForwardContext
from zerograph.memory.budget import AutoBudget, MeasuredBudget
from zerograph.memory.limit import MemoryLimit
from zerograph.monitoring import StepMonitor
from zerograph.offload import files
from zerograph.offload.storage_tiers import KINDS, WEIGHTS
from zerograph.planning.planner import Planner, SegmentsCache
from zerograph.runtime.core import Runtime
from zerograph.runtime.handles import PARAM_IDS_PER_MODEL
from zerograph.runtime.tensor_executor import Ran
from zerograph.schedule.nodes import Direction
from zerograph.schedule.plan import MemoryPlan
from zerograph.sharded_param import ShardedParam
from zerograph.sharding.footprint import OptimizerFootprint
from zerograph.sharding.layout import Tier

_numbers = itertools.count()
_zero_states: weakref.WeakValueDictionary[int, "ZeroState"] = weakref.WeakValueDictionary()
# Each `ShardedParam` by the `id` of its master, which it keeps alive.
_sharded_params: weakref.WeakValueDictionary[int, ShardedParam] = weakref.WeakValueDictionary()


class Pausable(Protocol):
    """What a model's forward needs of the `MicroBatch` that runs it."""

    def can_share(self) -> bool: ...

    def sharing(self, forward: Any, module: nn.Module, args: Any, kwargs: Any) -> Any: ...

    def pause_at(self, region: nn.Module) -> None: ...


class ZeroState:
    """All that zerograph keeps for one model. It is freed with the model.

    Only `zerograph.capture` and `zerograph.memory` use `runtime`. Optimizers,
    checkpoints and the other features use the rest of this class.
    """

    def __init__(self, planner: Planner, params: Sequence[nn.Parameter], sharder: Sharder) -> None:
        number = self._number = next(_numbers)
        _zero_states[number] = self
        self.config = planner.config
        self.planner = planner
        self.layout = planner.layout
        self.params = params
        self.sharder = sharder
        self.communicator = communicator = sharder.communicator
        self.rank, self.device = communicator.rank, communicator.device
        self.group_state, self.coordinator = communicator.group_state, communicator.coordinator
        # All ranks that hold a part of the model. With tensor parallelism they are several groups.
        self.all_ranks = sharder.all_ranks
        refresh = functools.partial(ZeroState.refresh, weakref.proxy(self))
        self.runtime = runtime = Runtime(number, planner, params, sharder, refresh)
        # What the other packages may use of the runtime.
        self.copy_engine, self.compile_log = runtime.copy_engine, runtime.compile_log
        self.splits_experts = runtime.splits_experts
        self.no_sync = runtime.no_sync
        self.coalesce = runtime.coalesce
        self.by_layer = runtime.by_layer
        self.shadow_backwards = runtime.shadow_backwards
        self.drop_gradients = runtime.drop_gradients
        self.gradient_weight = runtime.handles.weight
        self.scale_gradients_by = runtime.handles.scale_by
        self.gather_ahead = runtime.gather_ahead
        self.free_buffers = runtime.free_buffers
        self.begin_unwrap = runtime.begin_unwrap
        self.reload_states = runtime.offloaded_states.fetch

        self.sharded_params = [ShardedParam(self, index) for index in range(len(params))]
        _sharded_params.update((id(sharded.master), sharded) for sharded in self.sharded_params)
        # The context of the running outermost forward, or else of the latest one.
        self.context = ForwardContext()
        # Whether backwards to the model's inputs record a graph, once one has shown that.
        self.differentiates_twice: bool | None = None
        # The unsharded copies that the user has at present, by parameter.
        self.unsharded: dict[int, nn.Parameter] = {}
        self._guards: list[Callable[[], bool]] = []
        self._before_update: list[Callable[[], None]] = []
        self.read_eagerly: set[int] = set()
        # Whether `deepspeed.initialize` has wrapped the model in an engine.
        self.has_engine = False
        # Whether an engine gave the first rank a whole state dict to save, and this rank `None`.
        self.gave_no_state_dict = False
        self.micro_batch: Pausable | None = None  # the one that `accumulate` is running
        self.memory_limit: MemoryLimit | None = None
        # What the optimizers keep and send, once one has stepped.
        self.optimizer_states: OptimizerFootprint | None = None
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        # Updates, such as ZenFlow's, that hold optimizer state until they `fold` it back.
        self.updates_with_state: weakref.WeakSet[Any] = weakref.WeakSet()
        # Why the masters and the optimizer's state no longer belong together.
        self.damage: str | None = None
        is_auto = self.config.memory_budget == "auto" and self.config.memory_limit is None
        self.memory: MeasuredBudget | None = AutoBudget(planner, runtime) if is_auto else None
        self.segments = SegmentsCache(planner)
        self.monitor = StepMonitor(communicator, self.config)
        self._is_stopping = False
        self.refresh()

    # Forwards

    @property
    def is_generating(self) -> bool:
        return self.runtime.is_generating

    @property
    def in_forward(self) -> bool:
        """Whether an outermost forward is running, on any thread."""
        return self.context.is_running

    @property
    def in_backward(self) -> bool:
        """Whether a running backward has reached the model."""
        return self.group_state.has_reached(self.communicator.model)

    def set_context(self, context: ForwardContext, micro_batch: Pausable | None) -> None:
        """Begin a forward, or switch to that of another micro-batch under `accumulate`."""
        self.context, self.micro_batch = context, micro_batch

    def note_input_gradient(self, *, has_graph: bool) -> None:
        """Note whether a backward to the model's inputs has recorded a graph, as for a penalty."""
        if not self.differentiates_twice:
            self.differentiates_twice = has_graph
            if not has_graph:
                self.runtime.orders.invalidate()

    def add_guard(self, guard: Callable[[], bool]) -> None:
        """Call this before each use of the weights, which it may refuse, until it returns true."""
        self._guards.append(guard)

    def remove_guard(self, guard: Callable[[], bool]) -> None:
        self._guards.remove(guard)

    def limit_memory(self, stacks: Sequence[Sequence[str]], promises: Any) -> None:
        """Start to hold the config's `memory_limit`. Arguments as for `MemoryLimit`."""
        self.memory = self.memory_limit = MemoryLimit(self.planner, self.runtime, stacks, promises)

    @property
    def memory_plan(self) -> MemoryPlan | None:
        """The plan of the latest training forward, under a memory limit."""
        return None if self.memory_limit is None else self.memory_limit.plan()

    # Optimizers and engines

    def add_optimizer(self, optimizer: Optimizer) -> None:
        self.optimizers.add(optimizer)

    def add_update_with_state(self, update: Any) -> None:
        self.updates_with_state.add(update)

    def call_before_update(self, callback: Callable[[], None]) -> None:
        self._before_update.append(callback)

    def before_update(self) -> None:
        """Note that an optimizer step is about to change the masters."""
        for callback in self._before_update:
            callback()
        if self.memory is not None:
            self.memory.before_update()

    def after_update(self, footprint: OptimizerFootprint | None = None) -> None:
        """Note that the step has ended or was skipped, and the optimizers' footprint if new."""
        self.optimizer_states = footprint or self.optimizer_states
        if self.memory is not None:
            self.memory.after_update(has_state=self.optimizer_states is not None)

    def metrics(self, reader: Hashable = None) -> dict[str, Any]:
        """As `zerograph.metrics`. Each reader gets the steps since its own latest call."""
        # Code outside a graph counts no FLOPs.
        return self.monitor.read(reader, knows_flops=2 * len(self.read_eagerly) < len(self.params))

    def should_stop(self) -> bool:
        """As `zerograph.should_stop`. The answer holds for all models that these ranks have now."""
        interrupts.listen_for_stops()
        self.assert_same_across_ranks("zerograph.should_stop", uses_values=False)
        if (coordinator := self.all_ranks.coordinator).heard_stop:
            interrupts.wants_stop = False
            for other in zero_states():
                other._is_stopping |= other.all_ranks.coordinator is coordinator
        return self._is_stopping

    def set_damage(self, reason: str | None) -> None:
        """Refuse further use of the model for this reason, or with `None` allow it again."""
        self.damage = reason

    def attach_engine(self) -> None:
        self.has_engine = True

    def note_state_dict(self, *, given: bool) -> None:
        """Note whether an engine has given this rank a whole state dict to save."""
        self.gave_no_state_dict = not given

    # Unsharded copies

    def lend(self, param: int, copy: nn.Parameter) -> None:
        """Note that the user has this unsharded copy of a parameter."""
        self.unsharded[param] = copy

    def take_back(self, param: int) -> nn.Parameter:
        return self.unsharded.pop(param)

    # The runtime

    @property
    def coalescing(self) -> bool:
        return self.runtime.coalescing

    @property
    def in_no_sync(self) -> bool:
        return self.runtime.in_no_sync

    @property
    def backwards(self) -> int:
        return self.runtime.backwards

    @property
    def has_budget(self) -> bool:
        return self.runtime.plan.budget is not None

    @property
    def epoch(self) -> int:
        return self.runtime.orders.epoch

    @property
    def ran(self) -> Mapping[Direction, Ran]:
        return self.runtime.orders.ran

    def complete_gradients(self, doing: str) -> None:
        """Reload all offloaded state and finish the postponed reductions. This is collective."""
        self.runtime.flush(doing, offloaded=KINDS)

    def offload_states(self, kinds: Sequence[str], tier: Tier, folder: files.Folder) -> None:
        """Move these kinds of state off the device, until `reload_states` or their next use."""
        runtime = self.runtime
        if not set(WEIGHTS).isdisjoint(kinds):
            if shared := [p.spec.name for p in self.sharded_params if p.shares_memory]:
                raise UnsupportedError(
                    f"'{shared[0]}' shares its memory with another parameter, and offloading "
                    "would untie them. Assign the parameter itself, as in b.weight = a.weight."
                )
            runtime.gatherer.release_for_offload()
            if self.config.stage == 0:
                self.add_guard(functools.partial(ZeroState._renew_handles, weakref.proxy(self)))
        with torch.inference_mode(False), torch.no_grad():
            for kind in kinds:
                runtime.offloaded_states.offload(kind, self._tensors_of(kind), tier, folder)
        if "lp_params" in kinds:
            for pool in runtime.gatherer.pools:
                pool.free_idle()
        if "contiguous_grad_buffer" in kinds:
            runtime.reducer.pool.free_idle()

    def _renew_handles(self) -> bool:
        """Give each plain parameter a new handle, once it is back on the device."""
        for sharded in self.sharded_params:
            sharded.handle = self.runtime.handles.relink(sharded.index)
        return True

    def _tensors_of(self, kind: str) -> Iterator[Tensor]:
        if kind == "hp_params":
            yield from (master for master in self.params if master.requires_grad)
        elif kind == "lp_params":
            yield from (weight for weight in self.params if not weight.requires_grad)
            yield from self.runtime.gatherer.weights_kept()
        elif kind == "lp_grads":
            for sharded in self.sharded_params:
                parts = [sharded.master.grad]
                if (unreduced := sharded.unreduced_grad) is not None:
                    parts = [unreduced.local, unreduced.reduced]
                yield from (part for part in parts if part is not None)
        elif kind == "optim_states":
            self.fold_states()
            for optimizer in self.optimizers:
                for master in self.params:
                    values = optimizer.state.get(master, {}).values()
                    yield from (value for value in values if isinstance(value, Tensor))

    def refresh(self) -> None:
        """Catch up with changes of `requires_grad`."""
        runtime = self.runtime
        with _torch.without_torch_function():
            trainable = frozenset(p for p, master in enumerate(self.params) if master.requires_grad)
        for param in trainable ^ runtime.trainable:
            if param in trainable:
                self.sharded_params[param].widen()
            self.sharded_params[param].handle = runtime.handles.of(param)
        if trainable != runtime.trainable:
            runtime.set_trainable(trainable)
            self.planner.set_trainable(trainable)

    def find_shared_memory(self) -> None:
        """Note which masters have the same elements as another."""
        shards = map(_torch.local_tensor, self.params)
        places = [(_torch.storage_id(s.untyped_storage()), s.storage_offset()) for s in shards]
        counts = Counter(places)
        for sharded, place in zip(self.sharded_params, places, strict=True):
            # A file holds many masters, and an empty shard has the same offset as the next.
            sharded.shares_memory = counts[place] > 1 and sharded.spec.placement.master == "device"

    def outdated_params(self) -> list[str]:
        """List the parameters whose shapes or dtypes no longer fit the layout."""
        if self.config.stage > 0:
            return [sharded.spec.name for sharded in self.sharded_params if sharded.is_reshaped]
        with _torch.without_torch_function():
            return [
                spec.name
                for spec, master in zip(self.layout.specs, self.params, strict=True)
                if master.shape != spec.shape or master.dtype not in (spec.dtype, spec.master_dtype)
            ]

    def require_whole_model(self, what: str) -> None:
        """Raise unless the model can be compiled from what this rank has of it."""
        if self.group_state.busy:
            raise UnsupportedError(f"{what} cannot run inside a forward or a backward.")
        if any(spec.is_own_expert for spec in self.layout.specs):
            raise UnsupportedError(
                f"{what} needs all experts, and with 'ep_size' above 1 a rank has only its own. "
                "Build and compile another model, and use load_state_dict."
            )

    def close(self) -> None:
        """Give up the masters, so that another `ZeroState` can take them."""
        del _zero_states[self._number]
        # A traceback may keep the runtime alive on some ranks, which would hear of later backwards.
        self.coordinator.remove_model(self.communicator.model)
        if self.memory_limit is not None:
            self.memory_limit.close()
        self.runtime.free_buffers()
        self.runtime.handles.close()
        for sharded in self.sharded_params:
            sharded.handle = sharded.handle.detach()
            _sharded_params.pop(id(sharded.master), None)

    def assert_same_across_ranks(
        self, doing: str, facts: Mapping[str, str] | None = None, *, uses_values: bool = True
    ) -> None:
        """Wait until all ranks make this call, and raise on all if they differ in any fact.

        With `uses_values`, they must also have edited the masters and the gradients alike.
        """
        log, timeout = self.runtime.edit_log, self.config.timeout
        # In a backward, each rank's gradient hooks may edit parameters at another time.
        compares = uses_values and not _torch.in_backward()
        with log.with_gradients(doing) if compares else contextlib.nullcontext():
            # A rank that waits for its own group can still shadow that group's collectives.
            model = self.communicator.model if compares else None
            self.group_state.assert_same_across_ranks(doing, timeout, facts, model)
        if self.all_ranks is not self.communicator:
            if compares and self.config.stage and not self.splits_experts:
                facts = {**(facts or {}), desync.HISTORY: str(self.edit_digest)}
            self.all_ranks.assert_same_across_ranks(doing, facts)

    @property
    def edit_digest(self) -> int:
        """A number that is the same on ranks that have edited the masters alike."""
        return self.runtime.edit_log.of_masters()

    def reshard(self, param: int, tensor: Any) -> Any:
        """Shard a DTensor of the parameter's shape as the parameter is. Return all else as it is.

        That is collective for one that is sharded on another dimension, as in a state dict that
        each rank saved under another persistence threshold or an earlier release.
        """
        spec = self.layout.specs[param]
        if spec.model_parallel and isinstance(tensor, DTensor) and tensor.shape == spec.full_shape:
            if tensor.device_mesh != spec.model_parallel.mesh:
                return tensor
            return self.sharder.distribute(_torch.local_tensor(tensor), spec)
        if not isinstance(tensor, DTensor) or as_sharded(spec, tensor) is spec or not spec.sharded:
            return tensor
        ranks = spec.sharding.shard_group.size
        if tensor.shape != spec.shape or tensor.device_mesh.shape != (ranks,):
            return tensor
        facts = {"The parameter": f"'{spec.name}'"}
        self.assert_same_across_ranks("loading shards of another dimension", facts)
        return self.sharder.distribute(self.sharder.whole(tensor, spec), spec)

    def run_guards(self) -> None:
        """Raise if the weights must not be used now."""
        self._guards = [guard for guard in self._guards if not guard()]

    def require_consistent(self) -> None:
        """Raise if an optimizer step has failed half-way."""
        if self.damage is not None:
            raise OffloadError(self.damage)

    def fold_states(self) -> None:
        """Make each optimizer's `state` show all that there is."""
        for update in self.updates_with_state:
            update.fold()

    def invalidate(self) -> None:
        """Drop every schedule and every gathered weight."""
        self.planner.forget()
        self.read_eagerly.clear()
        self.runtime.orders.invalidate()
        self.runtime.reset()
        self.refresh()

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise UnsupportedError(
            "A compiled model cannot be pickled. Save zerograph.full_state_dict(model), or use "
            "zerograph.save."
        )


# Between two graphs `in_forward` runs as plain Python, and is no frame to compile.
_torch.skip_frame(vars(ZeroState)["in_forward"].fget.__code__)


def lookup(tensor: object) -> ShardedParam | None:
    """Find the `ShardedParam` whose master this is, in any compiled model."""
    sharded = _sharded_params.get(id(tensor))
    return sharded if sharded is not None and sharded.is_alive else None


def zero_states() -> list[ZeroState]:
    return list(_zero_states.values())


def resolve_param_ids(param_ids: Iterable[int]) -> tuple[ZeroState, tuple[int, ...]]:
    """Return the model's state and the parameters' indices that these parameter ids name."""
    numbers, params = zip(*(divmod(each, PARAM_IDS_PER_MODEL) for each in param_ids), strict=True)
    if len(set(numbers)) > 1:
        raise UnsupportedError(
            "Two compiled models call into each other. Put both in one nn.Module and compile that."
        )
    return _zero_states[numbers[0]], params
