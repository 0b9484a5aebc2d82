"""Captures a model without ranks or weights, for the same partitioner and passes as training.

It traces on fake tensors with AOTAutograd alone. Dynamo would have to run whatever it cannot
capture, and there are no values to run it on.
"""

import contextlib
import functools
import itertools
import math
import traceback
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointPolicy

from zerograph import _torch
from zerograph.analysis.folding import Fold, NotRegular, check_growth, find_folds, params_of
from zerograph.analysis.formulas import SEQUENCE, Point
from zerograph.analysis.sequence_slices import SequenceSlices, attention_arguments
from zerograph.capture.adapter import Adapter
from zerograph.capture.input_casts import casts_for
from zerograph.capture.loss_chunking import LossChunking
from zerograph.capture.regions import Role, choose_roles, find_stacks
from zerograph.errors import ConfigError, UnsupportedError, ZerographError
from zerograph.passes import ir, recompute
from zerograph.passes.markers import READ, bind, handle_positions
from zerograph.passes.partition import partition
from zerograph.planning.planner import Planner, SegmentedGraph
from zerograph.schedule.nodes import Compute, Direction, Formula
from zerograph.schedule.plan import Level
from zerograph.sharding.layout import Layout, ParamSpec

_CALL = "zerograph_block_call"


@dataclass(frozen=True)
class Example:
    """A forward's inputs, made for any batch and sequence."""

    sizes: Mapping[Any, int]  # for each of the cost model's symbols, its value
    make: Callable[[Mapping[Any, Any]], tuple[tuple[Any, ...], dict[str, Any]]]
    on_gpu: bool = False  # the fake tensors are on the host in any case
    # Prepares the model for a trace of one of so many slices of the sequence.
    slicing: Callable[[int], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext


class Call(NamedTuple):
    """The forward or the backward of one call of a block, or of the code between two blocks."""

    direction: Direction
    block: str  # empty for code outside the blocks
    number: int  # among that block's calls, in the forward's order


@dataclass(frozen=True, eq=False)
class Trace:
    """The forward and the backward in segments, with their costs as formulas in the sizes."""

    graphs: list[SegmentedGraph]
    calls: Mapping[Call, Sequence[fx.Node]]  # each call's segments, in the order in which they run
    guards: list[Any]  # what the model's code and the compiler have assumed of the sizes
    fixed: Mapping[Any, int]  # the sizes that they needed to equal the example's
    # The blocks that exchange tokens with other ranks' experts, which breaks their graphs. Under a
    # limit, training checkpoints each as a whole, so they are at `Level.INPUT` in every variant.
    checkpointed: Collection[str]
    has_logits: bool  # whether the outputs have logits that can be lazy
    tokens: Formula  # the most that a block gets
    heads: int  # any group that divides this can split the sequence, and none can if it is 0
    # Partitions the same trace for a level of all blocks, with lazy logits or not.
    variant: Callable[[Level, bool], "Trace"]

    def holds_for(self, sizes: Mapping[Any, int]) -> bool:
        """Whether inputs of these sizes would give the same graphs."""
        values = {symbol: sympy.Integer(max(2, size)) for symbol, size in sizes.items()}
        is_same = all(sizes[symbol] == size for symbol, size in self.fixed.items())
        return is_same and all(guard.xreplace(values) for guard in self.guards)


class Traces:
    """A model's traces. Each serves all sizes and layouts for which it holds."""

    def __init__(self, model: nn.Module, example: Example) -> None:
        self.model, self.example = model, example
        self.report: Callable[[str], None] = lambda message: None  # is told of each new trace
        self._known: dict[Hashable, list[Trace]] = {}
        self._found: dict[Hashable, Trace] = {}

    def get(self, planner: Planner, sizes: Mapping[Any, int], level: Level, lazy: bool) -> Trace:
        """Return the trace with all blocks at this level, and with lazy logits or not."""
        units: Hashable = tuple((unit.params, unit.packed) for unit in planner.layout.units)
        units = units, planner.config.sequence_parallel_size
        if (key := (units, *sizes.items(), level, lazy)) not in self._found:
            known = self._known.setdefault(units, [])
            holding = (trace.variant(level, lazy) for trace in known if trace.holds_for(sizes))
            if (trace := next((each for each in holding if each.holds_for(sizes)), None)) is None:
                self.report("Tracing the model")
                known.append(capture(self.model, replace(self.example, sizes=sizes), planner))
                trace = known[-1].variant(level, lazy)
            self._found[key] = trace
        return self._found[key]


@dataclass(eq=False)
class _BlockCall:
    """The identity of a block's call, which the nodes of its forward have in their `meta`."""

    is_checkpointed: bool


class _Captured(BaseException):
    """Carries the graphs out of AOTAutograd, which would go on to compile and run them."""


def capture(model: nn.Module, example: Example, planner: Planner, fold: bool = True) -> Trace:
    """Trace a step of a plain model, which may be on the meta device.

    With `fold`, one of a run of equal blocks is traced for all.
    """
    folds = find_folds(model, planner.layout) if fold else []
    symbolic, ranks = bool(example.sizes), planner.config.sequence_parallel_size
    if ranks > 1 and example.sizes.get(SEQUENCE, 0) < 2 * ranks:
        raise ConfigError(
            f"'sequence_parallel_size' is {ranks}, and the inputs have no sequence of {2 * ranks} "
            "tokens or more to split. Lower it, or raise --seq."
        )
    while True:
        try:
            return _capture(model, example, planner, folds, symbolic)
        except NotRegular:
            folds = []
        except ZerographError:
            raise
        except Exception as error:
            if _torch.depends_on_data(error):
                raise _needs_data(_where(error)) from error
            if symbolic:
                symbolic = False
            elif folds:
                folds = []
            else:
                cause = f"{type(error).__name__}: {error}"
                raise UnsupportedError(f"The forward fails{_where(error)}: {cause}") from error


def _capture(
    model: nn.Module, example: Example, planner: Planner, folds: list[Fold], symbolic: bool
) -> Trace:
    config, layout, mode = planner.config, planner.layout, _torch.fake_mode()
    # The inputs are the longest slice of a sequence that is split.
    ranks = config.sequence_parallel_size
    formulas = {s: sympy.ceiling(s / ranks) if s is SEQUENCE else s for s in example.sizes}
    # A size of 1 is never symbolic.
    numbers = {s: max(1 + symbolic, int(own.subs(example.sizes))) for s, own in formulas.items()}
    sizes = {
        s: _torch.symbolic_size(mode, str(s), n) if symbolic else n for s, n in numbers.items()
    }
    skipped = {param for fold in folds for param in fold.skipped_params}
    params = [param for param in range(len(layout.specs)) if param not in skipped]
    tables = [t for module in model.modules() for t in (_torch.own_buffers(module), vars(module))]
    places = [(t, name) for t in tables for name, v in t.items() if isinstance(v, Tensor)]
    with mode:
        trains = (param in planner.trainable for param in params)
        handles = [torch.empty(1, dtype=torch.float64, requires_grad=flag) for flag in trains]
        buffers = [torch.empty(t[name].shape, dtype=t[name].dtype) for t, name in places]
        inputs = example.make(sizes)
    tensors = [leaf for leaf in _torch.tree_leaves(inputs) if isinstance(leaf, Tensor)]
    number = {parameter: param for param, parameter in enumerate(model.parameters())}
    roles = choose_roles(model, config.capture_mode)
    stacked = set().union(*find_stacks(roles))
    planned = set() if config.memory_limit is None else stacked
    split = (spec.model_parallel for spec in layout.specs)
    experts = {param for param, own in enumerate(split) if own and own.ep_size > 1}
    checkpointed = {b for b in planned if any(number[p] in experts for p in b.parameters())}
    are_logits: list[bool] = []
    tokens: list[Any] = []  # those of each call of a block
    heads = 0
    running: dict[str, _BlockCall | None] = {_CALL: None}

    def enter(block: nn.Module, *arguments: Any) -> None:
        running[_CALL] = _BlockCall(is_checkpointed=block in checkpointed)
        given = [leaf for leaf in _torch.tree_leaves(arguments) if isinstance(leaf, Tensor)]
        tokens.extend(math.prod(tensor.shape[:-1]) for tensor in given[:1])

    def leave(*_: Any) -> None:
        running[_CALL] = None

    def loss(handles: list[Tensor], buffers: list[Tensor], tensors: list[Tensor]) -> list[Tensor]:
        nonlocal heads
        tokens.clear()
        # AOTAutograd first runs this only to learn about the outputs. Numbers make that quick.
        is_rehearsal = symbolic and get_proxy_mode() is None
        slices = SequenceSlices(ranks, (numbers if is_rehearsal else sizes).get(SEQUENCE))
        pairs = zip(params, handles, strict=True)
        weights = {p: functools.partial(_read, handle, layout.specs[p]) for p, handle in pairs}
        remaining = iter(tensors)
        given = _torch.tree_map_only(Tensor, lambda _: next(remaining), inputs)
        args, kwargs = example.make(numbers) if is_rehearsal else given
        with contextlib.ExitStack() as stack:

            def put(table: dict[str, Any], name: str, value: Any) -> None:
                stack.callback(table.update, {name: table[name]})
                table[name] = value

            for place, buffer in zip(places, buffers, strict=True):
                put(*place, buffer)
            for module in model.modules():
                own = _torch.own_parameters(module).items()
                markers = _Weights({name: weights.get(number.get(p, -1)) for name, p in own})
                put(vars(module), "_parameters", markers)
            # Lightning's forward on the instance removes itself, and this function runs twice.
            if "forward" in vars(model):
                put(vars(model), "forward", model.forward)
            for fold in folds:
                stack.enter_context(fold.skipping())
            for block in planned:
                stack.enter_context(block.register_forward_pre_hook(enter, with_kwargs=True))
                stack.enter_context(block.register_forward_hook(leave))
            if (casts := casts_for(inputs, config.compute_dtype)) is not None:
                stack.enter_context(casts)
            if example.on_gpu:
                stack.enter_context(_FusedAttention())
            chunking = stack.enter_context(LossChunking())
            with example.slicing(ranks), slices.around(stacked):
                output = model(*args, **kwargs)
            heads = slices.heads
            returned = [t for t in Adapter.registered.tensors_in(output) if t.dim()]
            # Only a graph that has both the head and the loss can leave the logits out.
            are_logits[:] = [model not in roles and chunking.can_be_lazy(t) for t in returned]
            return [_loss_of(output), *(tensor.detach() for tensor in returned)]

    def hand_out(joint: fx.GraphModule, inputs: Any, **options: Any) -> None:
        raise _Captured(joint, inputs, options)

    try:
        _torch.aot_trace(
            loss,
            [handles, buffers, tensors],
            decompose=config.backend == "inductor",
            partition=hand_out,
            tag=lambda node: node.meta.update(running),
        )
        raise AssertionError("a loss that requires a gradient is always partitioned")
    except _Captured as captured:
        joint, joint_inputs, options = captured.args
    outputs = options["num_fwd_outputs"]
    if config.backend == "inductor":
        with _torch.still_tracing(mode):
            joint = _optimized(joint)
    _read_sizes_early(joint.graph)
    wholes = {name for name, module in model.named_modules() if module in checkpointed}
    regions: dict[int, nn.Module] = {}
    blocks: dict[int, str] = {}
    for name, module in model.named_modules():
        if roles.get(module) is Role.REGION:
            own = [number[parameter] for parameter in module.parameters()]
            blocks |= dict.fromkeys(own, name) if module in planned else {}
            # Training runs a region as a graph of its own, even if it has only small parameters.
            if all(layout.specs[param].unit in layout.packed_units for param in own):
                regions |= dict.fromkeys(own, module)

    def variant(level: Level, lazy: bool) -> Trace:
        return partitioned(
            level if planned - checkpointed else Level.EVERYTHING, lazy and any(are_logits)
        )

    @functools.cache
    def halves(level: Level, lazy: bool) -> tuple[fx.GraphModule, fx.GraphModule]:
        own = _torch.lazy_module(joint, ir.copy_of(joint.graph))
        own.graph.output_node().meta.update(joint.graph.output_node().meta)
        _tag_blocks(own.graph, level)
        if lazy:
            _leave_out(own.graph, outputs, are_logits)
        with _torch.still_tracing(mode):
            # Inductor's passes have run already, once for all levels.
            return partition("eager", own, joint_inputs, **options)

    @functools.cache
    def partitioned(level: Level, lazy: bool) -> Trace:
        # Tiles rewrite the segments of blocks that save their inputs.
        forward, backward = halves(min(level, Level.INPUT), lazy)
        names = _names_of(sizes, formulas, example) if symbolic else {}
        _refuse_sizes_from_data(forward.graph)
        placeholders = forward.graph.find_nodes(op="placeholder")
        param_named = {node.name: param for node, param in zip(placeholders, params, strict=False)}

        def cut(module: fx.GraphModule, direction: Direction) -> SegmentedGraph:
            inputs = module.graph.find_nodes(op="placeholder")
            positions = handle_positions(module.graph)
            bound = {position: param_named[inputs[position].name] for position in positions}
            graph = bind(module, bound, frozenset())
            tiled = [p for p, name in blocks.items() if level is Level.TILES and name not in wholes]
            traced = planner.cut(graph, direction, regions=regions, tiled=tiled)
            planner.measure(traced, outputs if direction == "forward" else None, names)
            return traced

        graphs = traced = [cut(forward, "forward"), cut(backward, "backward")]
        try:
            for fold in folds:
                graphs = [replace(g, graph=fold.unfold(g.graph, g.direction)) for g in graphs]
            if any(fold.is_mixed for fold in folds):
                point = Point(example.sizes)
                check_growth([g.graph for g in traced], [g.graph for g in graphs], point)
        except NotRegular:
            return capture(model, example, planner, fold=False).variant(level, lazy)
        guards = (guard.expr for guard in mode.shape_env.guards)
        return Trace(
            graphs,
            _find_calls(graphs, layout, blocks),
            [guard.xreplace(names) for guard in guards if guard.free_symbols <= names.keys()],
            {s: size for s, size in example.sizes.items() if formulas[s] not in names.values()},
            wholes,
            any(are_logits),
            sympy.Max(0, *{_torch.size_formula(count, names) for count in tokens}),
            heads,
            variant,
        )

    return variant(Level.EVERYTHING, False)


def _optimized(joint: fx.GraphModule) -> fx.GraphModule:
    """Run Inductor's joint-graph passes. A node that they add joins the call of the one before."""
    traced = set(joint.graph.nodes)
    joint = _torch.joint_graph_passes(joint)
    for node in joint.graph.nodes:
        if node not in traced and _CALL in node.prev.meta:
            node.meta[_CALL] = node.prev.meta[_CALL]
    return joint


def _read_sizes_early(joint: fx.Graph) -> None:
    """Read sizes and strides where their tensor is made, or it would live to the forward's end."""
    for node in ir.calls(joint, ir.aten.sym_size.int, ir.aten.sym_stride.int):
        if (tensor := node.all_input_nodes[0]).op == "call_function":
            tensor.append(node)


def _tag_blocks(joint: fx.Graph, level: Level) -> None:
    """Tag the nodes for the partitioner, as if each block were a graph of its own."""
    for node in joint.nodes:
        if (call := node.meta.get(_CALL)) is not None:
            if any(user.meta.get(_CALL, call) != call for user in node.users):
                node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
            if call.is_checkpointed:
                node.meta.setdefault("recompute", CheckpointPolicy.PREFER_RECOMPUTE)
            recompute.tag(node, level)


def _find_calls(
    graphs: Sequence[SegmentedGraph], layout: Layout, blocks: Mapping[int, str]
) -> dict[Call, list[fx.Node]]:
    """Group the segments by block, given the block of each parameter that has one."""

    def block_of(compute: fx.Node) -> str:
        params = params_of(compute, layout, packed=False) or params_of(compute, layout, packed=True)
        return blocks.get(params[0], "") if params else ""

    calls, counts = {}, Counter[str]()
    for cut in graphs:
        for block, computes in itertools.groupby(ir.calls(cut.graph, Compute), block_of):
            counts[block] += cut.direction == "forward"
            calls[Call(cut.direction, block, counts[block])] = list(computes)
            counts[block] -= cut.direction == "backward"
    return calls


def _leave_out(joint: fx.Graph, outputs: int, are_logits: Sequence[bool]) -> None:
    """Return the loss in place of the logits, which are among the forward's last outputs."""
    results: Any = list(_torch.tree_leaves(joint.output_node().args[0]))
    first = outputs - len(are_logits)
    for position in itertools.compress(range(first, outputs), are_logits):
        results[position] = results[first - 1]
    joint.output_node().args = (results,)
    joint.eliminate_dead_code()


def _read(handle: Tensor, spec: ParamSpec) -> Tensor:
    weight: Tensor = READ(handle, spec.describe(handle.device))
    return weight if spec.model_parallel is None else spec.model_parallel.for_forward(weight)


def _names_of(
    sizes: Mapping[Any, Any], formulas: Mapping[Any, Any], example: Example
) -> dict[Any, Any]:
    """Map the trace's symbols to their formulas in the example's."""
    names = {}
    for symbol, size in sizes.items():
        if size.node.expr.is_Symbol:
            names[size.node.expr] = formulas[symbol]
        elif example.sizes[symbol] < 2:
            raise ValueError(f"the model fixes {symbol} at its example")
    return names


def _refuse_sizes_from_data(graph: fx.Graph) -> None:
    items = ir.calls(graph, ir.aten._local_scalar_dense.default)
    read_from_data = set(_torch.symbols_in([node.meta["val"] for node in items]))
    for node in graph.nodes if read_from_data else ():
        value = node.meta.get("val")
        if isinstance(value, Tensor) and read_from_data.intersection(_torch.symbols_in(value)):
            raise _needs_data(f" in the shape of '{node.name}'")


class _FusedAttention(TorchFunctionMode):
    """Gives attention a fused kernel where only a GPU has one. A CPU would save all the scores."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not functional.scaled_dot_product_attention:
            return func(*args, **kwargs or {})
        # A fused kernel's dropout saves only a seed.
        given = attention_arguments(args, kwargs) | {"dropout_p": 0.0}
        query, key, value, mask = map(given.get, ("query", "key", "value", "attn_mask"))
        learns_mask = mask is not None and mask.requires_grad
        is_special = learns_mask or query.shape[-1] != value.shape[-1]
        if not is_special or query.dim() != 4 or query.shape[1] != key.shape[1]:
            return func(**given)
        if mask is not None:
            mask = mask.to(query.dtype).expand(*query.shape[:3], key.shape[2])
        return ir.aten._scaled_dot_product_efficient_attention(query, key, value, mask, True)[0]


class _Weights(dict[str, Any]):
    """A module's table of parameters, in which each lookup is a marker."""

    def __getitem__(self, name: str) -> Any:
        read = super().__getitem__(name)
        return read() if callable(read) else read

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def items(self) -> Any:
        return [(name, self[name]) for name in self]


def _loss_of(output: Any) -> Tensor:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    leaves = _torch.tree_leaves(output if loss is None else loss)
    terms = [leaf.sum() for leaf in leaves if isinstance(leaf, Tensor) and leaf.requires_grad]
    if not terms:
        raise UnsupportedError(
            "No output of the model requires a gradient, so there is no training step to plan. "
            "Unfreeze a parameter, and return tensors."
        )
    return sum(terms[1:], terms[0])


def _needs_data(where: str) -> UnsupportedError:
    return UnsupportedError(
        f"The forward depends on a tensor's data{where}, and a dump has none. "
        "Train a step and use zerograph.explain(model), or remove that branch."
    )


def _where(error: BaseException) -> str:
    """The innermost line that is neither torch's nor ours."""
    libraries = Path(torch.__file__).parent, Path(__file__).parent.parent
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename)
        if path.is_file() and not any(map(path.is_relative_to, libraries)):
            return f" at {path.name}:{frame.lineno} ({frame.line})"
    return ""
