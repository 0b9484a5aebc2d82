"""Follows the token dimension through a block's Dynamo graph.

[Note: the flow of tokens]
The block's hidden states have the shape `[rows, length, ...]`. Each node that is computed from them
is one of three kinds:

- *Per token*: each token of its result comes from the same token of its inputs alone. Such a node
  has `Axes`, which say where its tokens lie.
- *Attention*, which mixes the tokens of a row as its mask says.
- A *mixer*: any other op, known or not. It may carry any token into any other.

What the graph cannot show is left as a `Condition` on a *side value*, such as a mask, which is not
computed from the hidden states. `zerograph.tokens` checks those on each batch.
"""

import enum
import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, fx

from zerograph import _torch
from zerograph.passes import token_ops
from zerograph.passes.chunk_loss import example
from zerograph.passes.markers import READ
from zerograph.passes.token_ops import Axes, argument, attended, data_inputs, op_name, sizes_of


class Reach(enum.IntEnum):
    """Which masked positions the needed ones depend on."""

    NONE = 0
    # A float mask that excludes all keys of a query gives them equal weights instead.
    ROWS_OF_MASKED_QUERIES = 1
    EARLIER = 2
    ALL = 3


class Condition(NamedTuple):
    """A side value on which leaving out or sharing tokens depends.

    - `"mask"`, of attention, as `[rows, heads, queries, keys]`: it must exclude what is left out,
      and be causal and equal for what is shared.
    - `"key_mask"`, the same as `[rows, keys]`, for a kernel that is causal by itself or not at all.
    - `"factor"` and `"filled"`: the operand of a `mul` or a `masked_fill`, which must erase the
      tokens that are left out.
    - `"operand"`, of a per-token op: it must be equal for tokens that are shared.
    """

    kind: Literal["mask", "key_mask", "factor", "filled", "operand"]
    value: fx.Node
    axes: Axes
    op: str


class TokenFlow:
    """What a graph does with the tokens of the inputs at the positions `streams`.

    Attributes:
        axes: Those of each node whose tokens are known. A tuple has the axes of its items.
        followed: The per-token nodes, and those of attention.
        compactable: The nodes that may run on a list of tokens.
        masked_attention: The calls of SDPA without dropout whose masks are conditions.
        reach, carrier: What the graph needs at least, and the op that needs it.
        obstacle: Why no tokens can be shared, if so.
    """

    def __init__(self, graph: fx.Graph, streams: Sequence[int]) -> None:
        placeholders = graph.find_nodes(op="placeholder")
        self.graph, self.streams = graph, streams
        inputs = [placeholders[position] for position in streams]
        self._shape = sizes_of(example(inputs[0]))[:2]
        self.axes = {node: Axes.leading(example(node)) for node in inputs}
        self.followed: set[fx.Node] = set()
        self.compactable: set[fx.Node] = set()
        self.masked_attention: set[fx.Node] = set()
        self.conditions: list[Condition] = []
        self.reach, self.carrier = Reach.NONE, ""
        self.obstacle: str | None = None
        self._derived, self._edited = set(inputs), _edited_storages(graph)
        self._mixers: list[fx.Node] = []
        self._erasers: dict[fx.Node, Condition] = {}
        for node in _live_nodes(graph):
            if sources := [s for s in data_inputs(node) if s in self._derived]:
                self._derived.add(node)
                self._visit(node, sources)
        for mixer in self._mixers:
            self._compute_all_inputs_of(mixer)

    def _visit(self, node: fx.Node, sources: list[fx.Node]) -> None:
        name, value, axes = op_name(node), example(node), None
        is_intact = token_ops.storages(value).isdisjoint(self._edited)
        if is_intact and all(source in self.axes for source in sources):
            is_attention = name in ("scaled_dot_product_attention", attended.__name__)
            axes = self._attention(node) if is_attention else self._per_token(node, sources)
        if axes is not None:
            self.axes[node] = axes
            self.followed.add(node)
        elif not self._is_part_of_cache(node, sources[0]):
            self._mixers.append(node)
            self._refuse_sharing(f"'{name}' may mix tokens")
            # A mixer's result is right at all positions, so any layout can be read into it.
            is_hidden = is_intact and token_ops.storages(value) and getattr(value, "ndim", 0) > 2
            if is_hidden and sizes_of(value)[:2] == self._shape:
                self.axes[node] = Axes.leading(value)

    def _is_part_of_cache(self, node: fx.Node, source: fx.Node) -> bool:
        """Whether the node only slices keys or values for a cache, as a sliding window does."""
        is_slice = op_name(node) == "getitem" and token_ops.is_basic_index(node.args[1])
        is_returned = all(user.op == "output" for user in node.users)
        return is_slice and is_returned and self.axes.get(source) == Axes(-4, -2)

    def _per_token(self, node: fx.Node, sources: list[fx.Node]) -> Axes | None:
        axes = token_ops.axes_of(node, {s: self.axes[s] for s in sources}, self._shape)
        if axes is None:
            return None
        can_compact = True
        if token_ops.is_resize(node):
            can_compact = token_ops.has_fixed_width(example(node), axes)
        if token_ops.is_pointwise(node):
            can_compact &= self._is_the_same_for_all_tokens(node, axes, len(sources))
        # Where a sorted token lies depends on all the others.
        if axes.order and (not can_compact or any(user.op == "output" for user in node.users)):
            return None
        self.compactable.update({node} if can_compact else ())
        return axes

    def _is_the_same_for_all_tokens(self, node: fx.Node, axes: Axes, sources: int) -> bool:
        """Whether a pointwise op has no randomness and no side operand that has token axes."""
        name, is_same = op_name(node), True
        is_active = argument(node, 1, "p", 0.5) and argument(node, 2, "training", True)
        if name == "dropout" and is_active:
            # On a list of tokens, it would also draw other numbers than in a plain process.
            self._refuse_sharing("'dropout' differs between rows")
            return False
        for operand in data_inputs(node):
            if operand in self._derived or not isinstance(example(operand), Tensor):
                continue
            sizes = [1] * example(node).dim() + sizes_of(example(operand))
            is_same &= not token_ops.varies(example(operand), axes)
            if sizes[axes.row] != 1:
                self._add_condition(Condition("operand", operand, axes, name))
            has_one_each = math.prod(sizes) == math.prod(self._shape) and sizes[axes.position] != 1
            erases = name == "mul" or (name == "masked_fill" and operand is node.args[1])
            if erases and has_one_each and sources == 1 and self._is_fixed(operand):
                kind: Any = "factor" if name == "mul" else "filled"
                self._erasers[node] = Condition(kind, operand, axes, name)
        return is_same

    def _attention(self, node: fx.Node) -> Axes | None:
        if node.target is attended:
            _, query, key, value, mask, is_causal, dropout = node.args
            axes, kind = Axes(-4, -3), "key_mask"
        else:
            names = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"
            query, key, value, mask, dropout, is_causal = (
                argument(node, position, name) for position, name in enumerate(names)
            )
            axes, kind = Axes(-4, -2), "mask"
        known: dict[Any, Axes] = self.axes
        if known.get(query) != axes or example(query).dim() != 4 or mask in self._derived:
            return None
        if self._derived.isdisjoint((key, value)):
            self._refuse_sharing("the block attends to another sequence")
            return axes
        if known.get(key) != axes or known.get(value) != axes:
            return None
        if dropout:
            self._refuse_sharing("attention's dropout differs between rows")
        if not is_causal and (mask is None or kind == "key_mask"):
            self._refuse_sharing("attention is not causal")
        if isinstance(mask, fx.Node) and recipe_of(mask, self._edited) is not None:
            self._add_condition(Condition(kind, mask, axes, "attention"))  # type: ignore[arg-type]
            # Another kernel would draw other numbers for dropout.
            self.masked_attention.update({node} if kind == "mask" and not dropout else ())
            if example(mask).is_floating_point():
                self._reaches(Reach.ROWS_OF_MASKED_QUERIES, "attention")
        elif mask is None and is_causal:
            self._reaches(Reach.EARLIER, "attention")
        else:
            self._refuse_sharing("attention's mask cannot be checked")
            self._reaches(Reach.ALL, "attention")
        return axes

    def _compute_all_inputs_of(self, mixer: fx.Node) -> None:
        """Keep a mixer's inputs in the plain layout, up to the ops that erase masked tokens."""
        pending = [source for source in data_inputs(mixer) if source in self._derived]
        while pending:
            node = pending.pop()
            self._derived.discard(node)
            self.compactable.discard(node)
            if node in self._erasers:
                self.conditions.append(self._erasers[node]._replace(op=op_name(mixer)))
            elif node.op == "placeholder":
                self._reaches(Reach.ALL, op_name(mixer))
            else:
                pending += (source for source in data_inputs(node) if source in self._derived)

    def _add_condition(self, condition: Condition) -> None:
        if all(condition[:3] != other[:3] for other in self.conditions):
            is_fixed = self._is_fixed(condition.value)
            if not is_fixed:
                self._refuse_sharing(f"'{condition.op}' takes a value that may differ between rows")
            if is_fixed or condition.kind != "operand":
                self.conditions.append(condition)

    def _is_fixed(self, node: fx.Node) -> bool:
        """Whether a side value can be computed beforehand, and depends on no parameter."""
        recipe = recipe_of(node, self._edited)
        is_learned = (
            n.target is READ or getattr(example(n), "requires_grad", 0) for n in recipe or ()
        )
        return recipe is not None and not any(is_learned)

    def _reaches(self, reach: Reach, op: str) -> None:
        if reach > self.reach:
            self.reach, self.carrier = reach, op

    def _refuse_sharing(self, reason: str) -> None:
        self.obstacle = self.obstacle or reason


def recipe_of(value: fx.Node, edited: Collection[int] = ()) -> list[fx.Node] | None:
    """List the nodes that compute a side value, in order, if they can run a second time."""
    found, pending = {value}, [value]
    while pending:
        node = pending.pop()
        if node.op == "placeholder" or node.target is READ:
            is_repeatable = True
        else:
            is_repeatable = token_ops.is_repeatable(node)
            sources = [s for s in data_inputs(node) if not isinstance(example(s), torch.SymInt)]
            pending += set(sources) - found
            found.update(sources)
        if not is_repeatable or not token_ops.storages(example(node)).isdisjoint(edited):
            return None
    return [node for node in value.graph.nodes if node in found]


def _live_nodes(graph: fx.Graph) -> list[fx.Node]:
    """List the calls, without those that compute nothing but the result of a marked kernel."""
    inner: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        reads = (
            u in inner or (u.target is attended and node not in u.args[1:]) for u in node.users
        )
        if (node.users or token_ops.is_item(node)) and all(reads):
            inner.add(node)
    return [node for node in graph.nodes if node.op.startswith("call") and node not in inner]


def _edited_storages(graph: fx.Graph) -> set[int]:
    """Find the storages that are written to, other than by an op that could as well make a copy."""
    order = {node: position for position, node in enumerate(graph.nodes)}
    aliases: dict[int, list[fx.Node]] = {}
    versions, harmless = dict[int, int](), Counter[int]()
    for node in graph.nodes:
        if not isinstance(value := example(node), Tensor) or value.is_inference():
            continue
        for storage in token_ops.storages(value):
            earlier, versions[storage] = aliases.setdefault(storage, []), _torch.version(value)
            is_read_later = any(order[u] > order[node] for alias in earlier for u in alias.users)
            is_own = bool(earlier) and earlier[0].op != "placeholder"
            harmless[storage] += token_ops.writes_in_place(node) and is_own and not is_read_later
            earlier.append(node)
    return {storage for storage, version in versions.items() if version > harmless[storage]}
