"""Captures a model without ranks or weights, for the same partitioner and passes as training.

It traces on fake tensors with AOTAutograd alone. Dynamo would have to run whatever it cannot
capture, and there are no values to run it on.
"""

import contextlib
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn

from zerograph import _torch
from zerograph.capture import lowering
from zerograph.capture.folding import Fold, NotRegular, find_folds
from zerograph.capture.loss_chunking import LossChunking
from zerograph.capture.markers import READ
from zerograph.capture.module_state import cast_inputs
from zerograph.capture.partition import partition
from zerograph.capture.regions import Role, choose_roles
from zerograph.errors import UnsupportedError, ZerographError
from zerograph.passes import ir
from zerograph.planning.planner import Planner, SegmentedGraph
from zerograph.schedule.nodes import Direction

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Example:
    """A forward's inputs, made for any batch and sequence."""

    sizes: Mapping[Any, int]  # for each of the cost model's symbols, its value
    make: Callable[[Mapping[Any, Any]], tuple[tuple[Any, ...], dict[str, Any]]]


class _Captured(BaseException):
    """Carries the graphs out of AOTAutograd, which would go on to compile and run them."""


def capture(
    model: nn.Module, example: Example, planner: Planner, fold: bool = True
) -> list[SegmentedGraph]:
    """The forward and the backward in segments, with their costs."""
    folds = find_folds(model, planner.layout) if fold else []
    symbolic = bool(example.sizes)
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
                raise UnsupportedError(
                    f"The forward fails{_where(error)}: {type(error).__name__}: {error}"
                ) from error


def _capture(
    model: nn.Module, example: Example, planner: Planner, folds: list[Fold], symbolic: bool
) -> list[SegmentedGraph]:
    config, layout, mode = planner.config, planner.layout, _torch.fake_mode()
    # A size of 1 is never symbolic.
    examples = {symbol: max(2, size) for symbol, size in example.sizes.items()}
    sizes: Mapping[Any, Any] = example.sizes
    if symbolic:
        sizes = {s: _torch.symbolic_size(mode, str(s), size) for s, size in examples.items()}
    skipped = {param for fold in folds for param in fold.skipped_params}
    params = [param for param in range(len(layout.specs)) if param not in skipped]
    tables = [t for module in model.modules() for t in (_torch.own_buffers(module), vars(module))]
    places = [(t, name) for t in tables for name, v in t.items() if isinstance(v, Tensor)]
    with mode:
        handles = [
            torch.empty(1, dtype=torch.float64, requires_grad=p in planner.trainable)
            for p in params
        ]
        buffers = [torch.empty(t[name].shape, dtype=t[name].dtype) for t, name in places]
        inputs = example.make(sizes)
        if config.compute_dtype is not None:
            inputs = cast_inputs(inputs, config.compute_dtype)
    tensors = [leaf for leaf in _torch.tree_leaves(inputs) if isinstance(leaf, Tensor)]

    def loss(handles: list[Tensor], buffers: list[Tensor], tensors: list[Tensor]) -> Tensor:
        weights = {
            param: lambda h=handle, p=param: READ(h, layout.specs[p].describe(_CPU))
            for param, handle in zip(params, handles, strict=True)
        }
        remaining = iter(tensors)
        args, kwargs = _torch.tree_map_only(Tensor, lambda _: next(remaining), inputs)
        with contextlib.ExitStack() as stack:
            stack.enter_context(_standing_in(model, weights, zip(places, buffers, strict=True)))
            for fold in folds:
                stack.enter_context(fold.skipping())
            stack.enter_context(LossChunking())
            return _loss_of(model(*args, **kwargs))

    def hand_out(*args: Any, **options: Any) -> None:
        raise _Captured(*partition(config.backend, *args, **options), options["num_fwd_outputs"])

    fused = config.backend == "inductor"
    try:
        _torch.aot_trace(loss, [handles, buffers, tensors], decompose=fused, partition=hand_out)
        raise AssertionError("a loss that requires a gradient is always partitioned")
    except _Captured as captured:
        forward, backward, outputs = captured.args

    names = {}
    for symbol, size in sizes.items():
        if symbolic and size.node.expr.is_Symbol:
            names[size.node.expr] = symbol
        elif symbolic and examples[symbol] != example.sizes[symbol]:
            raise ValueError(f"the model fixes {symbol} at its example")
    items = ir.calls(forward.graph, ir.aten._local_scalar_dense.default)
    read_from_data = set(_torch.symbols_in([node.meta["val"] for node in items]))
    for node in forward.graph.nodes if read_from_data else ():
        value = node.meta.get("val")
        if isinstance(value, Tensor) and read_from_data.intersection(_torch.symbols_in(value)):
            raise _needs_data(f" in the shape of '{node.name}'")
    placeholders = forward.graph.find_nodes(op="placeholder")
    param_named = {node.name: param for node, param in zip(placeholders, params, strict=False)}

    regions = _regions_of_small_parameters(model, planner)

    def cut(module: fx.GraphModule, direction: Direction, outputs: int | None) -> SegmentedGraph:
        inputs = module.graph.find_nodes(op="placeholder")
        bound = {i: param_named[inputs[i].name] for i in lowering.handle_positions(module.graph)}
        traced = planner.cut(lowering.bind(module, bound, frozenset()), direction, regions=regions)
        planner.measure(traced, outputs, names)
        graph = traced.graph
        for fold in folds:
            graph = fold.unfold(graph, direction)
        return SegmentedGraph(graph, direction)

    return [cut(forward, "forward", outputs), cut(backward, "backward", None)]


def _regions_of_small_parameters(model: nn.Module, planner: Planner) -> dict[int, nn.Module]:
    """Find the regions that have only small parameters, which training runs as their own graphs."""
    layout, number = (
        planner.layout,
        {parameter: i for i, parameter in enumerate(model.parameters())},
    )
    regions = {}
    for module, role in choose_roles(model, planner.config.capture).items():
        params = [number[parameter] for parameter in module.parameters()]
        if role is Role.REGION and all(layout.specs[p].unit in layout.packed_units for p in params):
            regions.update(dict.fromkeys(params, module))
    return regions


class _Weights(dict[str, Any]):
    """A module's table of parameters, in which each lookup is a marker."""

    def __getitem__(self, name: str) -> Any:
        read = super().__getitem__(name)
        return None if read is None else read()

    def items(self) -> Any:
        return [(name, self[name]) for name in self]


@contextlib.contextmanager
def _standing_in(
    model: nn.Module, weights: Mapping[int, Any], buffers: Iterable[tuple[tuple[Any, str], Tensor]]
) -> Iterator[None]:
    number = {parameter: param for param, parameter in enumerate(model.parameters())}
    changes: list[tuple[tuple[Any, str], Any]] = list(buffers)
    for module in model.modules():
        table = _torch.own_parameters(module)
        marked = _Weights({name: weights.get(number.get(p, -1)) for name, p in table.items()})
        changes.append(((vars(module), "_parameters"), marked))
    originals = [(table, name, table[name]) for (table, name), _ in changes]
    try:
        for (table, name), value in changes:
            table[name] = value
        yield
    finally:
        for table, name, value in originals:
            table[name] = value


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
