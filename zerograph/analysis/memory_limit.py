"""Keeps a compiled model inside `memory_limit`, with a plan for each size of its inputs.

Recomputation and offload change no collective, so each rank chooses them from its own inputs. The
budget for kept and postponed units does, so each rank proposes one, and all take the smallest.
"""

import contextlib
import dataclasses
import functools
import gc
import sys
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, nn

from zerograph import _torch, free_memory
from zerograph.analysis.assumptions import usual_assumptions
from zerograph.analysis.explain import explain_pieces
from zerograph.analysis.memory_planning import ACCUMULATING, MemoryPlanner, Traces
from zerograph.capture.lazy_logits import LazyLogits
from zerograph.capture.modules import uninstalled
from zerograph.capture.offline import tensors_in
from zerograph.errors import ConfigError, UnsupportedError
from zerograph.planning.planner import Planner
from zerograph.quantities import format_bytes
from zerograph.schedule.plan import Level, MemoryPlan, smallest_budget
from zerograph.sharding.footprint import ADAMW, OptimizerFootprint
from zerograph.state import ZeroState

# The rest of what `"auto"` finds free is for the allocator's fragments and for NCCL's buffers.
SHARE_OF_FREE = 0.9
# The live graphs' estimate counts twice what two graphs both save.
_TOLERANCE = 1.15
# Sizes that vary are rounded up to so many bits, by at most a sixteenth, and share a plan.
_SIGNIFICANT_BITS = 5
_UNLIMITED: int | None = sys.maxsize
_PLAIN_VALUES = type(None), bool, int, float, str


class _Loop(NamedTuple):
    """What the training loop has been seen to do."""

    micro_steps: int
    uses_no_sync: bool = False
    coalescing: bool = False
    optimizer_states: OptimizerFootprint = ADAMW
    holds_outputs: bool = False  # of one forward, until the next has ended


class MemoryLimit:
    """Plans the memory of each training forward, before it runs."""

    def __init__(self, zero_state: ZeroState) -> None:
        self._limit = _limit_in_bytes(zero_state)
        self._loop = _Loop(zero_state.config.gradient_accumulation_steps or 1)
        self._inputs: dict[Hashable, _Inputs] = {}
        self._plans: dict[Hashable, MemoryPlan] = {}
        self._outputs: list[weakref.ref[torch.UntypedStorage]] = []
        # The most that all inputs so far leave for the budget, and what the ranks know of that.
        self._proposal = self._proposed = _UNLIMITED
        self._is_checked = False
        self._micro_batches = 1
        self._traces_seen = 0
        _torch.set_traceable(LazyLogits, False)

    def proposal(self) -> int | None:
        """Return the budget that this rank can afford, for the other ranks."""
        self._proposed = self._proposal
        return self._proposal

    def before_forward(
        self, model: nn.Module, zero_state: ZeroState, inputs: tuple[Any, Any] | None
    ) -> None:
        """Agree on the budget and choose the plan. A submodule's forward has no `inputs`."""
        if inputs is None:
            zero_state.agree_on_budget(has_news=False)
            return
        self._collect_garbage(zero_state)
        if not self._is_checked and zero_state.memory_plan is not None:
            self._check_latest_step(model, zero_state)
        size = zero_state.group_size
        forward = self._describe(model, zero_state, inputs)
        sizes, plan = self._plan_for(
            forward, size, lambda planner: planner.in_groups(size).fastest(self._limit)
        )
        self._proposal = smallest_budget([self._proposal, plan.budget])
        budget = zero_state.agree_on_budget(has_news=self._proposal != self._proposed)
        if budget != plan.budget and plan.peak is not None:
            key = forward.facts, sizes, size, budget
            if key not in self._plans:
                smaller = forward.planner_for(sizes).in_groups(size).within(self._limit, budget)
                self._plans[key] = smaller or plan
            plan = self._plans[key]
        zero_state.memory_plan = plan
        zero_state.planner.offloads_activations = (
            plan.offloads or zero_state.config.offload_activations
        )

    def after_forward(self, zero_state: ZeroState, output: Any) -> None:
        """Note the outputs, which the script may keep beyond the step."""
        self._collect_garbage(zero_state)
        plain = (t for t in tensors_in(output) if type(t) is Tensor and t.layout == torch.strided)
        storages = {t.untyped_storage() for t in plain if t.device == zero_state.device}
        self._outputs = list(map(weakref.ref, storages))

    def expect(self, zero_state: ZeroState, micro_steps: int) -> None:
        """Note that `accumulate` is about to run so many micro-batches."""
        has_gradients = any(param.grad is not None for param in zero_state.params)
        self._micro_batches = micro_steps
        steps = max(self._loop.micro_steps, micro_steps * (1 + has_gradients))
        self._set_loop(self._loop._replace(micro_steps=steps, uses_no_sync=steps > 1))

    def group_size(self, model: nn.Module, zero_state: ZeroState, inputs: Any, most: int) -> int:
        """Return how many micro-batches with inputs up to these should go together."""
        count = min(most, self._micro_batches)

        def choose(planner: MemoryPlanner) -> MemoryPlan:
            return planner.fastest_grouping(self._limit, count) or planner.fastest(self._limit)

        try:
            forward = self._describe(model, zero_state, tuple(inputs))
            return self._plan_for(forward, ("groups of", count), choose)[1].group_size
        except ConfigError:
            # The forward raises this, which the other ranks then learn.
            return 1

    def _describe(self, model: nn.Module, zero_state: ZeroState, inputs: Any) -> "_Forward":
        held = self._observe(zero_state)
        leaves, structure = _torch.tree_flatten(inputs)
        device = zero_state.device.type
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        kind = structure, *map(_kind_of, leaves), model.training, autocast
        if kind not in self._inputs:
            zero_state.compile_log.memory_plan(type(model).__name__)
            self._inputs[kind] = _Inputs(inputs, zero_state.device, autocast)
        known, loop = self._inputs[kind], self._loop

        def planner_for(sizes: tuple[int, ...]) -> MemoryPlanner:
            traces, symbols = known.traces_for(sizes)
            given = usual_assumptions(device, loop.micro_steps)
            return MemoryPlanner(
                model,
                zero_state.planner,
                traces,
                dataclasses.replace(given, sizes=symbols, uses_no_sync=loop.uses_no_sync),
                loop.optimizer_states,
                has_host_link=zero_state.copy_engine.separate,
                coalescing=loop.coalescing,
                held_outputs=held,
            )

        facts = kind, loop, held, zero_state.planner.trainable
        return _Forward(facts, known, _sizes_of(leaves), held, planner_for)

    def _plan_for(
        self, forward: "_Forward", topic: Hashable, choose: Callable[[MemoryPlanner], MemoryPlan]
    ) -> tuple[tuple[int, ...], MemoryPlan]:
        """Return the rounded sizes with their plan if they fit, or else the exact ones."""
        rounded = forward.inputs.rounded(forward.sizes)
        keys = {sizes: (forward.facts, sizes, topic) for sizes in (rounded, forward.sizes)}
        for sizes, key in keys.items():
            if key in self._plans:
                return sizes, self._plans[key]
        if rounded != forward.sizes and forward.inputs.failure is None:
            with contextlib.suppress(ConfigError, UnsupportedError):
                plan = self._plans[keys[rounded]] = choose(forward.planner_for(rounded))
                return rounded, plan
        plan = self._plans[keys[forward.sizes]] = self._at_worst(forward, choose)
        return forward.sizes, plan

    def _set_loop(self, loop: _Loop) -> None:
        if loop != self._loop:
            self._loop, self._proposal = loop, _UNLIMITED

    def _observe(self, zero_state: ZeroState) -> int | None:
        """Catch up with the loop, and return the bytes of the earlier outputs that it keeps."""
        held = sum(storage.nbytes() for ref in self._outputs if (storage := ref()) is not None)
        held = _round_up(held) if held > self._limit / 100 else 0
        loop = self._loop
        waits = zero_state.in_no_sync or zero_state.coalescing
        waits |= any(param.unreduced_grad is not None for param in zero_state.sharded_params)
        accumulates = waits or any(param.grad is not None for param in zero_state.params)
        seen = _Loop(
            ACCUMULATING if accumulates and loop.micro_steps == 1 else loop.micro_steps,
            loop.uses_no_sync or waits,
            loop.coalescing or zero_state.coalescing,
            zero_state.optimizer_states or ADAMW,
            loop.holds_outputs or bool(held),
        )
        self._set_loop(seen)
        return held if self._loop.holds_outputs else None

    def _at_worst(
        self, forward: "_Forward", choose: Callable[[MemoryPlanner], MemoryPlan]
    ) -> MemoryPlan:
        """Choose a plan. Where none can be promised, warn and take the leanest."""
        planner, inputs, held = forward.planner_for(forward.sizes), forward.inputs, forward.held
        try:
            if inputs.failure is None:
                return choose(planner)
        except UnsupportedError as error:
            inputs.failure = str(error)
        except ConfigError:
            plan = planner.leanest(self._limit)
            if not held or plan.peak is None or plan.peak - held > self._limit:
                raise
            warnings.warn(
                f"The script keeps {format_bytes(held)} of the last forward's outputs, for which "
                "'memory_limit' has no room beside this one. Delete them before the next forward.",
                stacklevel=2,
            )
            return plan
        warnings.warn(
            "The step's memory cannot be predicted, so every block is recomputed, and "
            f"'memory_limit' is not checked. {inputs.failure}",
            stacklevel=2,
        )
        return planner.unpredicted(self._limit)

    def _collect_garbage(self, zero_state: ZeroState) -> None:
        """Free the inputs of the frames that Dynamo has traced, which it leaves in cycles."""
        if self._traces_seen != zero_state.compile_log.traces:
            self._traces_seen = zero_state.compile_log.traces
            gc.collect()

    def _check_latest_step(self, model: nn.Module, zero_state: ZeroState) -> None:
        """Warn if the graphs that ran need much more than the trace did, as after a graph break."""
        pieces = {direction: ran.pieces for direction, ran in zero_state.ran.items()}
        if not all(pieces.values()):
            return
        self._is_checked = True
        planner = zero_state.planner
        levels = zero_state.memory_plan.levels if zero_state.memory_plan else {}
        eager = [planner.layout.specs[param].name for param in zero_state.read_eagerly]
        for block in (block for block, level in levels.items() if level > Level.EVERYTHING):
            if any(name.startswith(f"{block}.") for name in eager):
                warnings.warn(
                    f"'{block}' runs outside a graph, where nothing is recomputed, so the step may "
                    "pass 'memory_limit'. Put torch.utils.checkpoint around such blocks.",
                    stacklevel=2,
                )
                return
        own = Planner(planner.config, planner.layout, planner.traits, model)
        own.budget = planner.budget
        given = usual_assumptions(zero_state.device.type, 1)
        peak = explain_pieces(model, own, pieces, given, ADAMW).to_dict()["memory"]["peak_bytes"]
        if peak > _TOLERANCE * self._limit:
            warnings.warn(
                f"The captured step takes about {format_bytes(peak)}, which is over "
                "'memory_limit'. A graph break, such as one before the loss, can cause that: "
                "TORCH_LOGS=graph_breaks shows them.",
                stacklevel=2,
            )


class _Forward(NamedTuple):
    """A forward that needs a plan."""

    facts: Hashable  # all that decides the plan, but the sizes
    inputs: "_Inputs"
    sizes: tuple[int, ...]
    held: int | None
    planner_for: Callable[[tuple[int, ...]], MemoryPlanner]


class _Inputs:
    """Inputs that differ only in their sizes. As in Dynamo, a size is fixed until it has changed.

    Attributes:
        failure: Why the model cannot be traced with them.
    """

    def __init__(self, inputs: Any, device: torch.device, autocast: torch.dtype | None) -> None:
        leaves = _torch.tree_leaves(inputs)
        others = (type(leaf) for leaf in leaves if not isinstance(leaf, (Tensor, *_PLAIN_VALUES)))
        self.failure = next(
            (f"An input is a {t.__name__}, which may change." for t in others), None
        )
        self._first = _sizes_of(leaves)
        self._varying: set[int] = set()
        self._example = (
            None if self.failure else _torch.tree_map_only(Tensor, _torch.on_meta, inputs)
        )
        self._device = device
        self._around = functools.partial(_as_plain_model, device=device.type, autocast=autocast)
        self._traces: dict[Hashable, Traces] = {}

    def rounded(self, sizes: Sequence[int]) -> tuple[int, ...]:
        """Round up the sizes that vary."""
        self._varying |= {i for i, size in enumerate(sizes) if size != self._first[i]}
        return tuple(_round_up(n) if i in self._varying else n for i, n in enumerate(sizes))

    def traces_for(self, sizes: Sequence[int]) -> tuple[Traces, dict[Any, int]]:
        """Return the traces and their symbols' values. Sizes that vary alike share a symbol."""
        symbols: dict[tuple[int, int], Any] = {}
        pattern = tuple(
            symbols.setdefault(pair, sympy.Symbol(f"S{i}", positive=True, integer=True))
            if i in self._varying
            else pair[1]
            for i, pair in enumerate(zip(self._first, sizes, strict=True))
        )
        example = self._example

        def make(values: Mapping[Any, Any]) -> Any:
            remaining = (values.get(size, size) for size in pattern)

            def resized(tensor: Tensor) -> Tensor:
                shape = [next(remaining) for _ in tensor.shape]
                return torch.empty(shape, dtype=tensor.dtype, requires_grad=tensor.requires_grad)

            return _torch.tree_map_only(Tensor, resized, example)

        traces = self._traces.setdefault(pattern, Traces(make, self._around, self._device))
        return traces, {symbol: size for (_, size), symbol in symbols.items()}


def _limit_in_bytes(zero_state: ZeroState) -> int:
    """Return the config's limit. For `"auto"`, that is a share of what the device has free now."""
    if (limit := zero_state.config.limit_bytes) is not None:
        return limit
    device = zero_state.device
    sharers = 1 if device.type == "cuda" else zero_state.layout.node_size
    shards = map(_torch.local_tensor, zero_state.params)
    own = sum(shard.nbytes for shard in shards if shard.device == device)
    free = free_memory.free_bytes(device) // sharers + free_memory.cached(device)
    return int(SHARE_OF_FREE * (free + own))


def _round_up(size: int) -> int:
    step = 1 << max(0, size.bit_length() - _SIGNIFICANT_BITS)
    return -(-size // step) * step


def _kind_of(leaf: Any) -> Any:
    """Return what of an input decides the graph. A number, such as a count of tokens, does not."""
    if isinstance(leaf, Tensor):
        return leaf.dim(), leaf.dtype, leaf.requires_grad
    return leaf if isinstance(leaf, bool) else type(leaf)


def _sizes_of(leaves: Sequence[Any]) -> tuple[int, ...]:
    return tuple(size for leaf in leaves if isinstance(leaf, Tensor) for size in leaf.shape)


@contextlib.contextmanager
def _as_plain_model(model: nn.Module, device: str, autocast: torch.dtype | None) -> Iterator[None]:
    """Keep a trace from the script's hooks, and undo what it assigns to the modules."""
    with uninstalled(model), torch.autocast(device, autocast, enabled=autocast is not None):
        modules = list(model.modules())
        configs = [vars(m)["config"] for m in modules if hasattr(vars(m).get("config"), "__dict__")]
        tables = [*map(vars, (*modules, *configs)), *map(_torch.own_buffers, modules)]
        before = [(table, dict(table)) for table in tables]
        for module in modules:
            _torch.hide_hooks(module, keep=_torch.is_hook_of_plan)
        for table in tables:
            _make_traceable(table)
        for module in modules:
            _contain_side_effects(vars(module))
        try:
            yield
        finally:
            for table, content in before:
                table.clear()
                table.update(content)


def _contain_side_effects(attributes: dict[str, Any]) -> None:
    """Keep a trace's fake tensors out of the lists that a module appends to, and out of logs."""
    for name, value in attributes.items():
        if type(value) in (list, dict) and not name.startswith("_"):
            attributes[name] = value.copy()
    # The forward of a LightningModule is its whole training step.
    if "_current_fx_name" in attributes:
        attributes.update(dict.fromkeys(("log", "log_dict"), lambda *args, **kwargs: None))


def _make_traceable(attributes: dict[str, Any]) -> None:
    """Swap the settings of transformers that need values for ones that save the same tensors."""
    function = attributes.get("_gradient_checkpointing_func")
    if isinstance(function, functools.partial) and function.keywords.get("use_reentrant"):
        attributes["_gradient_checkpointing_func"] = functools.partial(
            function, use_reentrant=False
        )
    attention = attributes.get("_attn_implementation_internal")
    if isinstance(attention, str) and ("flash" in attention or "flex" in attention):
        attributes["_attn_implementation_internal"] = "sdpa"
