"""One model's `memory_limit`. See [Note: the memory limit] in device_limit.py."""

import gc
import math
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zerograph import _torch
from zerograph.config import Config
from zerograph.coordination.requests import Phase
from zerograph.errors import MemoryLimitError
from zerograph.memory import device as devices
from zerograph.memory import groups
from zerograph.memory.block_costs import CostSource
from zerograph.memory.budget import MeasuredBudget
from zerograph.memory.choose import FEWEST_TILED, LevelCosts, needs_tiles
from zerograph.memory.device_limit import DeviceLimit, Excess
from zerograph.memory.history import BlockCall, Call, Kind
from zerograph.memory.rates import rates_of
from zerograph.planning.planner import Planner
from zerograph.quantities import format_bytes
from zerograph.runtime.core import Runtime
from zerograph.runtime.eager import user_hooks_saved_tensors
from zerograph.schedule.plan import Level, MemoryPlan, Plan, smallest_budget

# A predicted peak must be this far above the limit to raise. A closer one is left to the meter.
_CERTAIN = 1.1
_MARGIN = 1.02


class _Graph(NamedTuple):
    """A graph of a first forward, whose backward has to be predicted."""

    costs: Callable[[], LevelCosts]
    params: Sequence[int]
    call: Call


class MemoryLimit(MeasuredBudget):
    """Tells the device's limit what a model's forwards and backwards do, and agrees its budget.

    Args:
        planner, runtime: The model's.
        stacks: The names of the blocks that get levels, in a list for each stack.
        promises: Makes the keeper of the model's lazy logits, given what to call at their use.
    """

    def __init__(
        self,
        planner: Planner,
        runtime: Runtime,
        stacks: Sequence[Sequence[str]],
        promises: Callable[[Callable[[], None]], Any],
    ) -> None:
        super().__init__(planner, runtime)
        config, layout, device = planner.config, planner.layout, runtime.communicator.device
        # A model that the script has dropped may have had a smaller limit.
        gc.collect()
        self.device = DeviceLimit.of(device, rates_of(device, layout.world_size, layout.node_size))
        devices.request_expandable_segments(device)
        self.nbytes: int = config.limit_bytes  # type: ignore[assignment]
        if config.limit_bytes is None:
            self.nbytes = devices.auto_limit(
                device, self.device.meter.allocated(), layout.node_size
            )
        self.prefers_lazy_logits = config.compacts_tokens
        self.device.add(self)
        self.promises = promises(self.device.note_use_of_logits)
        if config.quantized_weights:
            # The head's weight cannot be had again as the forward saw it.
            self.device.note_use_of_logits()
        self.blocks = {name for stack in stacks for name in stack}
        self._firsts, self._lasts = ({stack[end] for stack in stacks} for end in (0, -1))
        self._calls: dict[str, Call] = {}
        self._lazy_logits = self.is_trained = False
        # This rank's budget, the one that the others know of, and the smallest of all ranks'.
        self._proposal: int | None = 0
        self._proposed: int | None = -1
        self._agreed: int | None = 0
        self._graphs: list[_Graph] = []
        self._traces = self._offloaded = self._largest_evaluation = 0
        self._host_room: int | None = None
        self._is_step_start, self._had_gradients = True, False
        self._group_sizes: dict[Hashable, int] = {}
        self._most_in_group, self._passes = sys.maxsize, 0

    def plan(self) -> MemoryPlan:
        """Describe the latest training forward."""
        options = {name: call.option for name, call in self._calls.items()}
        return MemoryPlan(
            self.device.limit,
            {name: option.level for name, option in options.items()},
            self.planner.budget,
            self._lazy_logits,
            any(option.offloads for option in options.values()),
            self.device.planned_peak or None,
        )

    def close(self) -> None:
        self.device.remove(self)

    # Forwards

    def begin_forward(self, module: Any, inputs: Any, *, training: bool) -> None:
        device, size = self.device, _largest_tensor(inputs)
        self._collect_garbage()
        allocated = device.measure()
        device.report_passing()
        self.is_trained |= training
        if torch.is_grad_enabled():
            name = self.runtime.communicator.model, id(module)
            if (run := device.run) is not None:
                device.end_run_unless_waiting(forced=run.is_repeated_by(name))
            if device.run is None:
                self._begin_run(name, allocated)
            if training:
                self._agree()
            device.begin_call(name, size)
            self._note_overlap()
        elif size > self._largest_evaluation:
            self._largest_evaluation = size
            device.lower_budgets(0, overlaps=True)
        if not training and self.runtime.group_state.busy:
            self._raise_now(Phase.EVALUATION_START)

    def _begin_run(self, name: Hashable, allocated: int) -> None:
        device = self.device
        # A reference model or a teacher needs no budget, and may never have its gradients cleared.
        models: list[MemoryLimit] = [m for m in device.models if m.is_trained]  # type: ignore[misc]
        with_gradients = [model for model in models if model.runtime.has_gradients()]
        is_step_start = not with_gradients or any(model._is_step_start for model in models)
        if is_step_start:
            device.begin_step(allocated - sum(model._gradient_bytes() for model in with_gradients))
        numbers = {model: model.runtime.communicator.model for model in models}
        postponing = (m for m in models if m.runtime.in_no_sync or m.runtime.coalescing)
        kind = Kind(
            self.runtime.micro_batches,
            self.runtime.trainable,
            frozenset(numbers[model] for model in with_gradients),
            frozenset(numbers[model] for model in postponing),
        )
        was_known = device.is_known
        device.begin_run(kind, name)
        pools = None
        if device.is_known and (is_step_start or not was_known):
            pools = device.affordable_pools(sum(model._missing_state() for model in models))
            # Units are kept only from the start of a step, when its update has been measured.
            pools = pools and pools * is_step_start
        for model in sorted(models, key=numbers.__getitem__):
            model._is_step_start, model._offloaded, model._graphs = False, 0, []
            model._had_gradients = model in with_gradients
            if is_step_start or not (was_known and device.is_known):
                model._propose(pools)
                pools = pools and max(0, pools - _pools_of(model.planner.plan_for(model._proposal)))

    def end_forward(self) -> None:
        self._collect_garbage()
        allocated = self.device.measure()
        if self._graphs:
            self._predict_backward(allocated)
        if self.device.run is not None:
            self.device.run.note_retained(allocated)
        self.device.report_passing()
        if self.device.excess is not None and self.runtime.group_state.busy:
            self.request_exchange()

    def _collect_garbage(self) -> None:
        """Free the inputs of the frames that Dynamo has traced, which it leaves in cycles."""
        if self._traces != self.runtime.compile_log.traces:
            self._traces = self.runtime.compile_log.traces
            self.device.note_compiling()
            gc.collect()

    def _note_overlap(self) -> None:
        if self.device.run is not None and self.is_trained:
            most, least = (sum(self.planner.plan_for(budget).shares) for budget in (None, 0))
            self.device.run.note_overlap(most - least if self.planner.plan().overlap else None)

    # Graphs and blocks

    def begin_graph(
        self,
        name: Hashable,
        size: int,
        costs: CostSource | None,
        sizes: tuple[int, ...],
        params: Sequence[int],
        tokens: int = 0,
        agree: Callable[[Level], Level] | None = None,
    ) -> Call | None:
        """Note a graph's call with gradients. If `name` is a block's, choose its option.

        `agree` takes this rank's level, and returns the one that the other ranks require.
        """
        if self.device.run is None:
            return None
        block = None
        if name in self.blocks and costs is not None:
            is_large = self._can_offload() and size >= self.planner.config.activation_threshold
            anyway = is_large and self.planner.config.offload_activations
            may = is_large and self._host_has_room(size)
            may_tile = tokens >= FEWEST_TILED and self._needs_tiles(costs.at(sizes, Level.INPUT))
            is_fused = self.planner.config.backend == "inductor"
            block = BlockCall(costs, sizes, may, anyway, name in self._lasts, may_tile, is_fused)
        call = self.device.begin_call((self.runtime.communicator.model, name), size, block, agree)
        self._note_overlap()
        if isinstance(name, str) and block is not None:
            self._calls[name] = call
            if call.option.offloads:
                self._offloaded += block.costs.at(sizes, call.option.level).saved
            else:
                self.runtime.activations.finish_offloads()
        if not self.device.is_planned and costs is not None:
            self._graphs.append(_Graph(lambda: costs.at(sizes, call.option.level), params, call))
        elif self.device.is_planned:
            # The forecast covers the graphs before the first block too, such as an embedding's.
            self._graphs.clear()
            self._raise_now(Phase.FORWARD)
        return call

    def end_block(self, name: str, call: Call, nodes: Sequence[Any], *, is_graph: bool) -> None:
        """Watch for the backward of a block, whose outputs have these autograd nodes."""
        device = self.device

        def begin_backward(_: Any) -> None:
            device.begin_backward(call, frees=not _torch.retains_graph(), is_graph=is_graph)

        for node in nodes:
            node.register_prehook(begin_backward)
            if is_graph and name in self._firsts:
                node.register_hook(lambda *_: device.begin_gap(call, "backward"))
        call.watch(begin_backward)
        if name in self._lasts:
            device.begin_gap(call, "forward")

    def wants_lazy_logits(self, call: Call | None, held: int, peak: int) -> bool:
        """Arguments as for the device's method. Without gradients there is no `call`."""
        if call is None:
            return self.device.expects_lazy_logits(peak)
        self._lazy_logits = self.device.wants_lazy_logits(call, held, peak)
        return self._lazy_logits

    def likely_level(self, name: str | None) -> Level:
        """Return the level at which to compile a new graph first."""
        if name not in self.blocks:
            return Level.EVERYTHING
        is_new = name not in self._calls or not self.device.history.programs
        return Level.INPUT if is_new else self._calls[name].option.level  # type: ignore[index]

    def _needs_tiles(self, costs: LevelCosts) -> bool:
        run = self.device.run
        assert run is not None
        floor = next(iter(run.calls.values())).entry + self._missing_state()
        floor += 0 if self._had_gradients else self._gradient_bytes()
        return needs_tiles(costs, len(self.blocks), floor, self.device.limit)

    def _can_offload(self) -> bool:
        return self.runtime.copy_engine.separate and not user_hooks_saved_tensors()

    def _host_has_room(self, size: int) -> bool:
        if self._host_room is None:
            promised = self._missing_state(on_device=False)
            self._host_room = devices.host_room_for_activations(
                self.runtime.layout.node_size, promised
            )
        return self._offloaded + size <= self._host_room

    # Backwards and updates

    def end_backward(self) -> None:
        self.device.measure()
        self.device.end_run_unless_waiting()
        self.device.report_passing()
        if self.device.passes != self._passes:
            self._passes = self.device.passes
            if self.runtime.micro_batches > 1:
                self._most_in_group = self.runtime.micro_batches - 1
        if self.device.excess is not None:
            self.request_exchange()

    def before_update(self) -> None:
        if _torch.in_backward():
            return
        self.device.measure()
        self.device.end_run_unless_waiting()
        # Lazy logits that the script still holds need the head's weight as it is now.
        if nbytes := self.promises.bytes_to_keep():
            now = self.device.meter.allocated() + self._missing_state()
            if nbytes <= min(self.device.slack, self.device.room - now):
                self.promises.keep_weights()

    def after_update(self, *, has_state: bool) -> None:
        super().after_update(has_state=has_state)
        self._is_step_start = True
        if not _torch.in_backward():
            self.device.measure()

    def group_size(self, inputs: Any, micro_batches: int) -> int:
        """Choose how many micro-batches with inputs up to these pass each block together."""
        device, size, gradients = self.device, _largest_tensor(inputs), self._gradient_bytes()
        floor = device.measure() + self._missing_state() - gradients * self.runtime.has_gradients()
        key = size, micro_batches, round(50 * floor / device.limit)
        if key not in self._group_sizes:
            facts = {"floor": floor, "gradients": gradients, "size": size}
            sizes = [
                groups.group_size(
                    device, self.planner, program, **facts, micro_batches=micro_batches
                )
                for program in device.history.programs.values()
                if program.kind.group_size == 1 and program.has_blocks
            ]
            if not sizes:
                return 1
            self._group_sizes[key] = min(sizes)
        return min(self._most_in_group, self._group_sizes[key])

    # The budget

    def budgeted_bytes(self) -> int:
        """Return what the pools may grow to under this model's budget, if it has one."""
        return _pools_of(self.planner.plan(self.runtime.coalescing))

    def window_bytes(self) -> int:
        """Return the most that the pools take without a budget."""
        shares = self.planner.plan_for(None, with_sums=self.runtime.micro_batches > 1).shares
        return sum(shares) - shares.gradients - shares.lingering

    def _propose(self, pools: int | None) -> None:
        """Propose the budget whose pools take so many bytes. With `None`, nothing overlaps."""
        planner, cap = self.planner, self.planner.config.budget_bytes
        window = planner.plan_for(None).shares
        budget: int | None = 0
        if pools is not None:
            budget = min(pools + window.gradients + window.lingering, cap or sys.maxsize)
            can_spend = planner.config.stage >= 2 and planner.layout.world_size > 1
            if cap is None or cap >= sum(window):
                budget = budget if can_spend and budget > sum(window) else None
        # A budget is rounded to what it buys, so that a few bytes more are no news.
        self._proposal = budget and sum(planner.plan_for(budget, self.runtime.coalescing).shares)

    def lower_budget(self, pools: int, *, overlaps: bool) -> None:
        """Fit the plan into so many bytes now. The other ranks follow at the next forward."""
        plan, runtime = self.planner.plan(self.runtime.coalescing), self.runtime
        is_too_large = _pools_of(plan) > pools and plan.budget is not None
        if self.is_trained and (is_too_large or (plan.overlap and not overlaps)):
            self._propose(pools if overlaps else None)
            if runtime.group_state.busy:
                # Ranks that still keep units must go on hearing of edits, which takes a budget.
                least = 1 if self._proposal == 0 else sum(self.planner.plan_for(None).shares)
                self.planner.set_budget(self._proposal or (0 if plan.budget is None else least))
                runtime.adopt_plan()

    def _agree(self) -> None:
        """Agree on the budget, once all ranks have begun their forwards."""
        with self.coordinator.at(Phase.FORWARD_START):
            if self._proposal != self._proposed or self.device.excess is not None:
                self.request_exchange()
            self.coordinator.barrier()
        self.after_barrier()
        self.planner.set_budget(self._agreed)

    def exchange(self) -> None:
        excess, self._proposed = self.device.excess, self._proposal
        complaint = excess and self._describe(excess)
        proposals, complaints = zip(
            *self.coordinator.all_gather_object((self._proposal, complaint)), strict=True
        )
        self._agreed = smallest_budget(proposals)
        for rank, each in zip(self.coordinator.ranks, complaints, strict=True):
            if each is not None:
                self.device.note_error(complaint or f"On rank {rank}: {each}")

    # A limit that cannot hold

    def after_barrier(self) -> None:
        """Raise the error that the ranks have exchanged, if any."""
        if (message := self.device.error) is not None:
            self.device.forget()
            raise MemoryLimitError(message)

    def _raise_now(self, phase: Phase) -> None:
        if self.device.excess is not None:
            with self.coordinator.at(phase):
                self.request_exchange()
            self.after_barrier()

    def _predict_backward(self, allocated: int) -> None:
        """Find out before a first backward whether it can fit, from its graphs' costs."""
        graphs, self._graphs, device = self._graphs, [], self.device
        gradients = 0 if self.runtime.has_gradients() else self._gradient_bytes()
        is_roomy = 2 * (allocated + gradients) < device.limit
        if device.excess is None and (is_roomy or device.is_grouped):
            return
        layout, shares = self.runtime.layout, self.planner.plan_for(0).shares
        largest = max(unit.nbytes for unit in layout.units)
        level, peak, seen = allocated + shares.resident + shares.messages, 0, set[int]()
        for costs, params, call in reversed(graphs):
            own, option = costs(), call.option
            unit = max((layout.units[layout.specs[p].unit].nbytes for p in params), default=0)
            window = (shares.window + shares.transfers) * unit // largest
            shards = self._gradient_bytes(set(params) - seen) if gradients else 0
            backward = own.backward if call.block is None else option.backward
            peak = max(peak, level + backward + window, level + window + unit + shards)
            level += shards - (own.saved if call.block is None else option.saved)
            seen.update(params)
        if device.excess is not None or peak > _CERTAIN * device.limit:
            device.excess = Excess(max(peak, device.excess.nbytes if device.excess else 0))

    def _describe(self, excess: Excess) -> str:
        config, limit = self.planner.config, format_bytes(self.device.limit)
        if excess.work is not None:
            return (
                f"'memory_limit' is {limit}, and work outside the forward and the backward, such "
                f"as an evaluation or the optimizer's step, took {format_bytes(excess.work)}, so "
                f"this rank is out of memory. The minimum with it is {_mib(excess.nbytes)} MiB. "
                "Raise the limit, or do that work in smaller parts."
            )
        least = excess.nbytes + self._missing_state()
        # Only a first micro-step has no gradients yet.
        accumulating = _mib(least + self._gradient_bytes() * (not self._had_gradients))
        is_known = (config.gradient_accumulation_steps or 1) > 1 and not self.has_stepped
        minimum = f"{accumulating if is_known else _mib(least)} MiB"
        if not (is_known or self.has_stepped) and accumulating > _mib(least):
            minimum += f" ({accumulating} MiB with gradient accumulation)"
        return (
            f"'memory_limit' is {limit}, and the minimum for these inputs is {minimum}"
            f"{', with every block recomputed' * bool(self.blocks)}, so this rank is out of "
            f"memory. {remedies(config)}"
        )

    def _gradient_bytes(self, params: Any = None) -> int:
        """Return the bytes that these parameters' sharded gradients take on the device."""
        trainable, specs = self.runtime.trainable, self.runtime.layout.specs
        own = (specs[p] for p in (trainable if params is None else trainable & params))
        on_device = (spec for spec in own if spec.placement.gradient == "device")
        return sum((spec.chunk or spec.numel) * spec.grad_dtype.itemsize for spec in on_device)

    def _missing_state(self, *, on_device: bool = True) -> int:
        """Return the bytes of AdamW's state, until an optimizer has made its own."""
        specs = (self.runtime.layout.specs[p] for p in self.runtime.trainable)
        own = (spec for spec in specs if (spec.placement.state == "device") == on_device)
        sizes = (2 * (spec.chunk or spec.numel) * spec.master_dtype.itemsize for spec in own)
        return 0 if self.has_stepped else sum(sizes)


def remedies(config: Config) -> str:
    """Say what helps against a limit that cannot hold."""
    found = ["a smaller micro-batch or a shorter sequence"]
    found += ["stage 3"] * (config.stage < 3) + ["precision='bf16'"] * (not config.precision)
    found += ["offload_optimizer='cpu'"] * (not config.offload_optimizer)
    found += ["capture='blocks'"] * (config.capture == "model")
    return f"Raise the limit, or use {', '.join(found)}, or more ranks."


def _pools_of(plan: Plan) -> int:
    """Return the bytes of a budget that are no gradients in flight, or 0 without one."""
    shares = plan.shares
    return 0 if plan.budget is None else sum(shares) - shares.gradients - shares.lingering


def _largest_tensor(inputs: Any) -> int:
    leaves = _torch.tree_leaves(inputs)
    return max((leaf.numel() for leaf in leaves if isinstance(leaf, Tensor)), default=1)


def _mib(nbytes: int) -> int:
    return math.ceil(_MARGIN * nbytes / 2**20)
