"""The op that runs a per-token region on one tile of the tokens after the other.

Only the region's inputs and results are ever whole. A sum over the tokens, such as a weight's
gradient, is added up in fp32 and rounded once, as that of one large product is.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx

from zerograph.kernels.mm_accumulate import add_product, can_add_to
from zerograph.passes.measure_costs import OP_COSTS, OP_EXPERT_WORK, ShapeOf
from zerograph.passes.token_ops import Axes
from zerograph.schedule.nodes import Cost, Kernel

# Each tile reads and writes the weights' whole gradients, so it must not be too short.
FEWEST_TOKENS, _MOST_TOKENS, _FEWEST_TILES = 256, 4096, 16
TILE = sympy.Symbol("tile")


def tokens_per_tile(tokens: Any) -> Any:
    """Return the number of tokens in a tile. For the cost model, both may be formulas."""
    lower, higher = (min, max) if isinstance(tokens, int) else (sympy.Min, sympy.Max)
    return lower(_MOST_TOKENS, higher(FEWEST_TOKENS, tokens // _FEWEST_TILES))


class Result(NamedTuple):
    """One result of a region. Without `axes`, it is a sum over the tokens."""

    shape: tuple[int, ...]
    order: tuple[int, ...]  # its dimensions, from the outermost in memory to the innermost
    dtype: torch.dtype
    axes: Axes | None
    is_product: bool = False  # whether a tile gives the two factors of its term

    def allocate(self, like: Tensor, rows: Any, length: Any, dtype: Any = None) -> Tensor:
        shape: list[Any] = list(self.shape)
        if (axes := self.axes) is not None:
            shape[axes.row] = rows
            shape[axes.position] = rows * length * axes.factor if axes.is_flat else length
        return torch.empty_permuted(
            shape, self.order, dtype=dtype or self.dtype, device=like.device
        )


@dataclass
class Program:
    """A region's code for one tile.

    It takes the tile's number of tokens, each sliced input with its tokens first, and the others.
    """

    inputs: Sequence[Axes]
    results: Sequence[Result]
    cost: Callable[[], Cost]  # in the symbol `TILE`
    kernel: Kernel | None = None


# By names that are equal in every process, as Inductor's cache needs.
PROGRAMS: dict[str, Program] = {}


def _by_row(tensor: Tensor, axes: Axes, rows: int) -> Tensor:
    """Return a view whose first two dimensions are the rows and the positions."""
    if axes.is_flat:
        return torch.unflatten(tensor.movedim(axes.row, 0), 0, (rows, -1, axes.factor))
    return tensor.movedim(axes[:2], (0, 1))


@torch.library.custom_op("zerograph_ops::tiled", mutates_args=())
def _tiled(
    sliced: list[Tensor], shared: list[Tensor], rows: int, length: int, name: str
) -> list[Tensor]:
    program, like = PROGRAMS[name], sliced[0]
    assert program.kernel is not None
    wholes = [
        result.allocate(like, rows, length)
        if result.axes
        else result.allocate(like, 0, 0, torch.promote_types(result.dtype, torch.float32)).zero_()
        for result in program.results
    ]
    inputs = [_by_row(*pair, rows) for pair in zip(sliced, program.inputs, strict=True)]
    count = min(length, -(-rows * length // tokens_per_tile(rows * length)))
    for number in range(count):
        part = slice(length * number // count, length * (number + 1) // count)
        tiles = [tensor[:, part].flatten(0, 1).contiguous() for tensor in inputs]
        outputs = iter(program.kernel([len(tiles[0]), *tiles, *shared]))
        for result, whole in zip(program.results, wholes, strict=True):
            if result.axes:
                _by_row(whole, result.axes, rows)[:, part] = next(outputs).unflatten(0, (rows, -1))
            elif result.is_product:
                _add_product(whole, next(outputs), next(outputs))
            else:
                whole += next(outputs)
        del tiles, outputs
    return [wholes.pop(0).to(result.dtype) for result in program.results]


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if not can_add_to(total.dtype, left.dtype, left.device):
        left, right = left.to(total.dtype), right.to(total.dtype)
    add_product(total, left, right)


@_tiled.register_fake
def _(sliced: list[Tensor], shared: list[Tensor], rows: Any, length: Any, name: str) -> Any:
    return [result.allocate(sliced[0], rows, length) for result in PROGRAMS[name].results]


TILED = torch.ops.zerograph_ops.tiled.default


def _tokens(node: fx.Node, shape_of: ShapeOf) -> Any:
    axes = PROGRAMS[str(node.args[-1])].inputs[0]
    shape = shape_of(node.all_input_nodes[0].meta["val"])
    if axes.is_flat:
        return shape[axes.row] // axes.factor
    return shape[axes.row] * shape[axes.position]


def _at(formula: Any, count: Any) -> Any:
    return sympy.sympify(formula).xreplace({TILE: sympy.sympify(count)})


def _cost(node: fx.Node, shape_of: ShapeOf) -> tuple[Any, Any]:
    """Return the FLOPs of all tiles, and the bytes of one tile and of the sums in fp32."""
    program, tokens = PROGRAMS[str(node.args[-1])], _tokens(node, shape_of)
    cost = program.cost()
    sums = [(sympy.prod(r.shape), r) for r in program.results if r.axes is None]
    products = sum(2 * tokens * numel for numel, result in sums if result.is_product)
    wide = sum(4 * numel for numel, result in sums if result.dtype.itemsize < 4)
    peak = max(cost.peaks, key=lambda each: _at(each, FEWEST_TOKENS))
    return _at(cost.flops, tokens) + products, _at(peak, tokens_per_tile(tokens)) + wide


def _expert_work(node: fx.Node, shape_of: ShapeOf) -> tuple[Any, Any]:
    """Return the work of the region's grouped products. Each tile reads all experts again."""
    cost, tokens = PROGRAMS[str(node.args[-1])].cost(), _tokens(node, shape_of)
    if not cost.expert_products:
        return 0, 0
    tile = tokens_per_tile(tokens)
    tiles = sympy.ceiling(tokens / tile)
    return tiles * _at(cost.expert_bytes, tile), tiles * cost.expert_products


OP_COSTS[TILED] = _cost
OP_EXPERT_WORK[TILED] = _expert_work
