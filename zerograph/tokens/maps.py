"""Finds the tokens that are needed and distinct, and checks a graph's conditions on them.

All of it runs on the device. Only the sizes of a list have to come to the host.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx

from zerograph import _torch
from zerograph.passes.chunk_loss import example
from zerograph.passes.compact_tokens import TokenList
from zerograph.passes.markers import READ
from zerograph.passes.token_flow import Condition
from zerograph.passes.token_ops import by_position, call

# A key whose score a float mask lowers by this much gets no weight. Old models subtract 10,000.
_EXCLUDED = 5000
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# An odd number whose multiples differ in their high bits too.
_SPREAD = 0x2545F4914F6CDD1D


class Selection(NamedTuple):
    """For each row and position: whether it is needed, and the first row that has its token."""

    needed: Tensor
    first_row: Tensor

    @classmethod
    def without_sharing(cls, needed: Tensor) -> "Selection":
        return cls(needed, _row_numbers(needed).expand(needed.shape))

    @property
    def is_copy(self) -> Tensor:
        return self.needed & (self.first_row != _row_numbers(self.needed))

    def token_list(self, count: int, copies: int) -> tuple[TokenList, Tensor]:
        """Return the list, and the positions that are left out. The sizes spare a wait."""
        needed, length = self.needed.flatten(), self.needed.shape[1]
        is_first = needed & ~self.is_copy.flatten()
        first = self.first_row * length + torch.arange(length, device=needed.device)
        tokens = (is_first.cumsum(0) - 1)[first].where(self.needed, count)
        in_order, positions = tokens.flatten().sort(stable=True)
        offsets = torch.searchsorted(in_order, torch.arange(count, device=needed.device))
        tokens = tokens.where(self.needed, 0)
        found = TokenList(positions[offsets], tokens, is_first, positions[:copies], offsets)
        return found, positions[copies:]

    def agrees_on(self, value: Tensor) -> Tensor:
        """Whether each copy has its first row's part of a value, as `[rows, length or 1, ...]`."""
        if value.shape[1] == 1 < self.needed.shape[1]:
            # The rows that share anything share their first token.
            return (value == value[self.first_row[:, 0]]).all()
        columns = torch.arange(value.shape[1], device=value.device)
        differs = (value != value[self.first_row, columns]).reshape(*self.needed.shape, -1)
        return ~(differs.any(2) & self.is_copy).any()


def share_prefixes(needed: Tensor, keys: Sequence[Tensor]) -> tuple[Selection, Tensor]:
    """Find the rows that begin alike in all keys, each of shape `[rows, length or 1, ...]`.

    A hash proposes them. The second result says whether an exact comparison has agreed.
    """
    keys, hashes = [needed, *keys], torch.zeros_like(needed, dtype=torch.int64)
    for key in keys:
        bits = key.reshape(*key.shape[:2], -1).contiguous().view(_WORDS[key.element_size()])
        # Integer sums do not depend on their order, and the halves' order shows in the hash.
        for part in bits.chunk(2, dim=2):
            hashes = _mixed(hashes + part.sum(2, dtype=torch.int64))
    columns = torch.arange(needed.shape[1], device=needed.device)
    in_order, rows = _mixed(hashes + columns).cumsum(1).sort(dim=0, stable=True)
    starts = _row_numbers(needed).where(in_order != in_order.roll(1, 0), 0).cummax(0).values
    first_row = torch.empty_like(rows).scatter_(0, rows, rows.gather(0, starts))
    found = Selection(needed, first_row)
    # A copy's first row must also have shared the token before.
    is_nested = first_row[first_row[:, 1:], columns[:-1]] == first_row[:, :-1]
    is_needed_alike = needed == needed[first_row, columns]
    checks = is_nested.all(), is_needed_alike.all(), *map(found.agrees_on, keys[1:])
    return found, torch.stack(checks).all()


def _mixed(hashes: Tensor) -> Tensor:
    hashes = hashes * _SPREAD
    return hashes ^ (hashes >> 29)


def _row_numbers(like: Tensor) -> Tensor:
    return torch.arange(len(like), device=like.device)[:, None]


class SideValue(NamedTuple):
    """A condition of a graph, with its value in one call."""

    condition: Condition
    value: Tensor

    def by_token(self, shape: Sequence[int]) -> Tensor:
        """Return an operand or a key mask as `[rows, length, ...]`."""
        axes, value = self.condition.axes, self.value
        if self.condition.kind == "key_mask":
            return value
        value = value[(None,) * (-min(axes[:2]) - value.dim())]
        if axes.is_flat:
            return torch.unflatten(by_position(value, axes), 0, shape)
        value = value.movedim(axes[:2], (0, 1))
        return value.expand(*shape, *value.shape[2:])

    def allows_leaving_out(self, needed: Tensor) -> Tensor:
        """Whether no needed position depends on another one."""
        kind = self.condition.kind
        if kind == "mask":
            is_kept = (self._attends() & needed[:, :, None]).any(1)
        elif kind == "operand":
            is_kept = needed
        else:
            is_kept = (self.by_token(needed.shape).reshape(needed.shape) != 0) != (kind == "filled")
        return ~(is_kept & ~needed).any()

    def allows_sharing(self, selection: Selection) -> Tensor:
        """Whether each copy gets the result of its first row."""
        shape = selection.needed.shape
        if self.condition.kind != "mask":
            return selection.agrees_on(self.by_token(shape))
        looks_ahead = self._attends().expand(-1, shape[1], shape[1]).triu(1).any(2)
        is_causal = ~(looks_ahead & selection.is_copy).any()
        return is_causal & selection.agrees_on(self.by_token(shape))

    def is_causal(self, needed: Tensor) -> Tensor:
        """Whether a mask lets each needed query see just the keys up to its own."""
        if self.condition.kind != "mask" or self.value.is_floating_point():
            return needed.new_zeros(())
        causal = needed.new_ones(needed.shape[1], needed.shape[1]).tril_()
        differs = (self.value[(None,) * (4 - self.value.dim())] != causal).any(3).any(1)
        return ~(differs & needed).any()

    def _attends(self) -> Tensor:
        """Return whether any head gives a key weight, as `[rows, queries, keys]`."""
        mask = self.value[(None,) * (4 - self.value.dim())]
        if mask.is_floating_point():
            mask = mask - mask.amax(-1, keepdim=True) > -_EXCLUDED
        return mask[:, 0] if mask.shape[1] == 1 else mask.any(1)


class Recipe:
    """Computes one side value from a graph's inputs, apart from the graph."""

    def __init__(self, nodes: Sequence[fx.Node]) -> None:
        placeholders = nodes[-1].graph.find_nodes(op="placeholder")
        self._nodes = nodes
        self._inputs = {node: at for at, node in enumerate(placeholders) if node in nodes}
        self._symbols = _torch.symbolic_inputs(map(example, placeholders))
        # Graphs that compute a value in the same way from the same tensors share its check.
        names = {node: number for number, node in enumerate(nodes)}
        steps = (n for n in nodes if n.op != "placeholder")
        self._code = str([(n.target, fx.map_arg((n.args, n.kwargs), names.get)) for n in steps])

    def operands(self, inputs: Sequence[Any]) -> list[Any]:
        return [inputs[position] for position in self._inputs.values()]

    def key(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        """Return what tells this value from others, for as long as its `operands` live."""
        return self._code, *map(_torch.identity, self.operands(inputs))

    def __call__(self, inputs: Sequence[Any]) -> Tensor:
        sizes = {symbol: sympy.Integer(inputs[at]) for at, symbol in self._symbols.items()}
        values = dict(zip(self._inputs, self.operands(inputs), strict=True))

        def value_of(node: fx.Node) -> Any:
            """Zeros stand in for a weight, and for a tensor of which only the shape is read."""
            if node in values:
                return values[node]
            like = example(node)
            if isinstance(like, torch.SymInt):
                return int(_torch.size_formula(like, sizes))
            shape = [int(_torch.size_formula(size, sizes)) for size in like.shape]
            return torch.zeros((), dtype=like.dtype, device=like.device).expand(shape)

        for node in self._nodes:
            if node not in values and node.target is not READ:
                values[node] = call(node, *fx.map_arg((node.args, node.kwargs), value_of))
        return value_of(self._nodes[-1])  # type: ignore[no-any-return]
