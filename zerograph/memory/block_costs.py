"""What a block takes at each level: read from its captured graph, or else measured."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import sympy
from torch import Tensor, fx

from zerograph import _torch
from zerograph.memory.choose import LevelCosts
from zerograph.passes import ir
from zerograph.schedule.nodes import Compute, Formula
from zerograph.schedule.plan import Level


class CostSource(Protocol):
    """Knows the costs of all calls of one graph, or of one block that has none."""

    @property
    def levels(self) -> Collection[Level]: ...

    def at(self, sizes: tuple[int, ...], level: Level) -> LevelCosts: ...


def input_bytes(inputs: Sequence[Any]) -> int:
    """Return a call's size, which is the bytes of its `own_inputs`."""
    return sum(inputs[at].numel() * inputs[at].dtype.itemsize for at in own_inputs(inputs))


def input_tokens(inputs: Sequence[Any]) -> int:
    """Return how many tokens the first of a call's `own_inputs` has."""
    return sum(inputs[at].shape[:-1].numel() for at in own_inputs(inputs)[:1])


def own_inputs(inputs: Sequence[Any]) -> list[int]:
    """Find the inputs that pass from block to block: those with a gradient, or else the first."""
    tensors = [at for at, value in enumerate(inputs) if isinstance(value, Tensor) and value.dim()]
    return [at for at in tensors if inputs[at].requires_grad] or tensors[:1]


class _Formulas(NamedTuple):
    """A level's costs, in the graph's symbols."""

    intermediates: Formula  # that are saved
    saved_inputs: Formula  # of its own inputs
    inputs: Formula  # all of those
    outputs: Formula
    flops: Formula
    recomputed: Formula
    forward: Sequence[Formula]  # the candidates for its peak
    backward: Sequence[Formula]


class GraphCosts:
    """The costs of a captured graph. A level is partitioned once, and a new size is arithmetic.

    Args:
        cut: Returns a level's measured forward and backward, and how many outputs the forward has.
        symbols: Those in the graph's sizes, in the order in which calls give their values.
        stream: The positions of the graph's `own_inputs`.
    """

    levels = tuple(Level)

    def __init__(
        self,
        cut: Callable[[Level], tuple[fx.Graph, fx.Graph, int]],
        symbols: Sequence[Any],
        stream: Collection[int],
    ) -> None:
        self._cut, self._symbols, self._stream = cut, symbols, stream
        self._formulas: dict[Level, _Formulas] = {}
        self._evaluate = functools.lru_cache(256)(self._evaluate_uncached)

    def at(self, sizes: tuple[int, ...], level: Level) -> LevelCosts:
        return self._evaluate(sizes, level)

    def _evaluate_uncached(self, sizes: tuple[int, ...], level: Level) -> LevelCosts:
        if level not in self._formulas:
            self._formulas[level] = self._read(*self._cut(level))
        formulas = self._formulas[level]
        values = dict(zip(self._symbols, map(sympy.Integer, sizes), strict=True))
        monomial = functools.cache(lambda term: float(term.xreplace(values)))

        def value(formula: Formula) -> int:
            return round(sum(factor * monomial(term) for term, factor in _terms(formula)))

        intermediates, saved_inputs, inputs, outputs, flops, recomputed = map(value, formulas[:6])
        # An input that all blocks share, such as an encoder's states, is no block's own.
        saved = intermediates + min(saved_inputs, outputs)
        forward = max(map(value, formulas.forward), default=0) + min(inputs, outputs) - saved
        backward = max(map(value, formulas.backward), default=0)
        return LevelCosts(saved, forward, backward, flops, recomputed)

    def _read(self, forward: fx.Graph, backward: fx.Graph, outputs: int) -> _Formulas:
        names = {symbol: symbol for symbol in self._symbols}

        def storages(nodes: Sequence[Any]) -> dict[int, Formula]:
            return {
                storage: _torch.size_formula(node.meta["val"].untyped_storage().nbytes(), names)
                for node in nodes
                if isinstance(node, fx.Node)
                for storage in ir.storages(node.meta.get("val"))
            }

        def shape(node: Any) -> str:
            return str(getattr(getattr(node, "meta", {}).get("val"), "shape", None))

        placeholders = forward.find_nodes(op="placeholder")
        stream = [n for n in placeholders if _torch.input_position(n) in self._stream]
        results: Any = forward.output_node().args[0]
        saved, inputs = storages(results[outputs:]), storages(stream)
        # An output like an input is the next block's input, and counts there.
        handed_on = [node for node in results[:outputs] if shape(node) in map(shape, stream)]
        own = saved.keys() - storages(placeholders).keys() - storages(handed_on).keys()
        first, second = (
            [n.meta["cost"]() for n in ir.calls(g, Compute)] for g in (forward, backward)
        )
        return _Formulas(
            sum(saved[storage] for storage in own),
            sum(inputs[storage] for storage in inputs.keys() & saved.keys()),
            sum(inputs.values()),
            sum(storages(results[:outputs]).values()),
            sum(cost.flops for cost in first),
            sum(cost.recomputed or 0 for cost in second),
            _peaks(first),
            _peaks(second),
        )


def _peaks(costs: Sequence[Any]) -> list[Formula]:
    """List the candidates for a graph's peak, from those of its segments."""
    peaks, level = [], -sum(cost.saved_inputs for cost in costs)
    for cost in costs:
        peaks += [level + peak for peak in cost.peaks]
        level += cost.growth
    return peaks


@functools.lru_cache(4096)
def _terms(formula: Formula) -> list[tuple[Any, float]]:
    """Split a formula into its monomials, of which a graph has only a few distinct ones."""
    terms: Mapping[Any, Any] = sympy.sympify(formula).as_coefficients_dict()
    return [(term, float(factor)) for term, factor in terms.items()]


class MeasuredCosts:
    """The costs of a block that is no single graph, and so is checkpointed as a whole.

    Its sizes are the bytes of its input, and the FLOPs of its forward.
    """

    def __init__(self, *, may_save: bool) -> None:
        self.levels = (Level.EVERYTHING, Level.INPUT) if may_save else (Level.INPUT,)
        self._saved: dict[int, int] = {}

    def note(self, size: int, saved: int) -> None:
        """Record what the block has saved while it was recomputed."""
        self._saved[size] = max(saved, self._saved.get(size, 0))
        if len(self._saved) > 64:
            del self._saved[next(known for known in self._saved if known != max(self._saved))]

    def at(self, sizes: tuple[int, ...], level: Level) -> LevelCosts:
        size, flops = sizes
        if level is Level.INPUT:
            return LevelCosts(size, 0, 0, flops, flops)
        if not self._saved:
            return LevelCosts(2**50, 0, 0, flops)
        # What attention saves may grow with the square of the length.
        nearest = min(self._saved, key=lambda known: abs(known - size))
        ratio = size / max(1, nearest)
        saved = int(self._saved[nearest] * max(ratio, ratio**2))
        # The measured peak of its backward has these tensors already, from the recomputation.
        return LevelCosts(size + saved, 0, -saved, flops)
