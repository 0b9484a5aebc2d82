"""Decides for each call of a block which tokens it computes.

[Note: the tokens of a stack]
A *stack* is the blocks that one forward loops over. Its first block's call selects the tokens for
all of them, which takes the forward's one wait for the GPU. Each block takes and returns the plain
layout, so the code between blocks, hooks and checkpoints need no change.

- A masked position may be left out only if no later block needs it. So the stack remembers the
  `Reach` of all its graphs. If its blocks differ, its first padded batch leaves nothing out.
- Sharing needs no such foresight. It ends at the first block that cannot prove it.
- A condition on a value that the first block did not get, such as a second mask, is read on the
  host when it is first met. From then on the device checks it, and a failure raises afterwards.
- Code outside the blocks' graphs is not analysed. It raises if it sends a gradient to a position
  that was left out.
"""

import dataclasses
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from zerograph import _torch
from zerograph.config import Config
from zerograph.errors import UnsupportedError
from zerograph.passes.compact_tokens import TokenList, has_products
from zerograph.passes.token_flow import Reach, TokenFlow, recipe_of
from zerograph.passes.token_ops import Axes, by_position
from zerograph.tokens.batch import Batch
from zerograph.tokens.maps import Recipe, Selection, SideValue, share_prefixes

# With more of the tokens than this, changing the layout takes longer than it saves.
_MOST_COMPUTED = 31 / 32
_STRAY_GRADIENT = (
    "With 'padding_free', a gradient arrived at a position that the attention_mask leaves out, and "
    "that was not computed. Make the loss ignore masked positions, give the forward the labels "
    "that fall on them, or turn 'padding_free' off."
)
# Takes a flag on the device, and the error to raise if it is false.
Require = Callable[[Tensor, str], None]


class BlockGraph:
    """A block's Dynamo graph, analysed for the inputs that have been its hidden states."""

    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph
        self._flows: dict[tuple[int, ...], tuple[TokenFlow, list[Recipe]]] = {}

    def analysed(self, streams: tuple[int, ...]) -> tuple[TokenFlow, list[Recipe]]:
        """Return the flow, and the recipe for each of its conditions."""
        if streams not in self._flows:
            flow = TokenFlow(self._graph, streams)
            recipes = [Recipe(recipe_of(each.value) or ()) for each in flow.conditions]
            self._flows[streams] = flow, recipes
        return self._flows[streams]


@dataclasses.dataclass
class _Knowledge:
    """What a stack's calls have shown, in training or in evaluation."""

    is_complete: bool  # whether `reach` covers all blocks
    reach: Reach = Reach.NONE
    cause: str = ""
    # Whether all masks of the first block have been causal. One that is not ends that for good,
    # so that the batches do not alternate between two compilations.
    is_causal: bool = True
    checked: set[Any] = dataclasses.field(default_factory=set)  # on the host
    unshared: dict[str, str] = dataclasses.field(default_factory=dict)  # causes, by block

    def widen(self, reach: Reach, cause: str) -> None:
        if reach > self.reach:
            self.reach, self.cause = reach, cause


class Stack:
    """The blocks of one eager parent. `others` names members of their lists that have no graph."""

    def __init__(self, blocks: Sequence[nn.Module], others: Sequence[str]) -> None:
        self._is_uniform = len({tuple(map(_settings, block.modules())) for block in blocks}) == 1
        self._others = others
        # Hooks on a block's submodules become part of its graph, and may come at any time.
        inner = ([*block.modules()][1:] for block in blocks)
        self._hooks = [[t for m in modules for t in _torch.hook_tables(m)] for modules in inner]
        self._knowledge: dict[Any, _Knowledge] = {}
        self.visits: weakref.WeakSet[Visit] = weakref.WeakSet()

    def knowledge(self, mode: Any) -> _Knowledge:
        hooks = tuple(tuple(map(len, tables)) for tables in self._hooks)
        if (mode := (mode, hooks)) not in self._knowledge:
            self._knowledge[mode] = known = _Knowledge(self._is_uniform and len(set(hooks)) == 1)
            if self._others:
                known.widen(Reach.ALL, f"'{self._others[0]}' has no graph")
        return self._knowledge[mode]

    def visit_to_repeat(self, block: str) -> "Visit | None":
        """Find the call of a block that the running checkpoint is recomputing."""
        node, is_reentrant = _torch.running_sequence_number(), not _torch.under_checkpoint_hooks()
        own = [v for v in self.visits if v.block == block and v.has_gradients != is_reentrant]
        if is_reentrant:
            # The checkpoint made its node in the same forward, before it called the block.
            own = [v for v in own if node < v.number and any(node in turn for turn in v.turns)]
            return min(own, key=lambda visit: visit.number, default=None)

        # The node that wants the saved tensors is the block's own, or a later one.
        def lateness(visit: Visit) -> tuple[int, int]:
            return max(turn.start for turn in visit.turns if turn.start <= node), visit.number

        return max((visit for visit in own if visit.number <= node), key=lateness, default=None)


def _settings(module: nn.Module) -> tuple[Any, ...]:
    """Return the class and the plain attributes of a module, but for its layer's number."""
    kinds = bool | int | float | str | None
    plain = ((name, v) for name, v in vars(module).items() if isinstance(v, kinds))
    return type(module).__qualname__, *(each for each in plain if each[0] != "layer_idx")


class Compaction(NamedTuple):
    """A list of tokens, with the positions that it leaves out."""

    tokens: TokenList
    left_out: Tensor
    is_causal: bool = False  # whether attention can take the causal kernel in place of its masks


class Tally(NamedTuple):
    """The tokens that each block was given and has computed, and why it has not spared more."""

    given: list[int]
    computed: list[int]
    causes: list[str]

    def add(self, given: int, computed: int) -> None:
        self.given.append(given)
        self.computed.append(computed)


class StackRun:
    """One forward's loop over a stack.

    Args:
        find_mask: Takes the first block's hidden states, and returns their 2-D mask, if any.
    """

    def __init__(
        self,
        config: Config,
        known: _Knowledge,
        batch: Batch,
        find_mask: Callable[[Tensor], Tensor | None],
        require: Require,
    ) -> None:
        self.tally, self.require = Tally([], [], []), require
        self._config, self._known, self._batch, self._find_mask = config, known, batch, find_mask
        self._leaves_out, self._reach = known.is_complete, known.reach
        self._has_left_out = False
        self._shape: torch.Size | None = None
        self._mask: Tensor | None = None  # if it has any padding
        self._needed: Tensor  # from the first block on, if there is a mask or anything to share
        self._shared: Selection | None = None
        self._count = self._copies = 0  # the needed positions, and the copies among them
        self._causal: set[Any] = set()  # the first block's values, if its masks are causal
        self._lists: dict[bool, Compaction] = {}
        # These hold their tensors, whose identities would else be used again.
        self._checked: dict[Any, Any] = {}
        self._outputs: dict[Any, Tensor] = {}

    def end(self) -> None:
        """Note that the loop has ended, and drop its tensors."""
        self._known.is_complete |= self._mask is not None
        self._checked, self._outputs = {}, {}

    def streams(self, leaves: Sequence[Any]) -> list[int]:
        """Find the hidden states among a block's arguments: the first, and earlier results."""
        floats = (at for at, v in enumerate(leaves) if type(v) is Tensor and v.is_floating_point())
        tensors = [at for at in floats if leaves[at].dim() > 2]
        return tensors[:1] + [
            at for at in tensors[1:] if _torch.identity(leaves[at]) in self._outputs
        ]

    def select(
        self, block: str, flow: TokenFlow, recipes: list[Recipe], inputs: Any, hidden: Tensor
    ) -> Compaction | None:
        """Return the tokens that this call of a graph computes, or `None` for all."""
        values = self._new_values(flow, recipes, inputs)
        obstacle = flow.obstacle and f"{flow.obstacle} in '{block}'"
        if self._shape is None:
            self._shape = hidden.shape[:2]
            mask = self._find_mask(hidden)
            keys = self._keys(hidden, mask, obstacle)
            if not self._config.padding_free or self._reach is Reach.ALL:
                self._note_reach(self._config.padding_free and mask is not None)
                mask = None
            if mask is not None or keys:
                self._begin(block, flow, list(values), mask, keys)
        elif hidden.shape[:2] != self._shape:
            self.meet_unknown(f"'{block}' gets other tokens than the first block")
        else:
            if _torch.identity(hidden) not in self._outputs:
                obstacle = f"the hidden states change outside the graphs, before '{block}'"
            self._stop_sharing(self._known.unshared.get(block) or obstacle)
            if self._mask is not None:
                self._widen(flow.reach, _carries(flow.carrier, block))
            if self._mask is not None or self._shared is not None:
                self._check(block, flow, list(values))
        given, shares = hidden.shape[:2].numel(), self._shared is not None
        count, self._outputs = self._count - shares * self._copies, {}
        is_compact = 2 <= count <= _MOST_COMPUTED * given and has_products(flow)
        self.tally.add(given, count if is_compact else given)
        if is_compact and shares not in self._lists:
            selection = self._shared or Selection.without_sharing(self._needed)
            self._lists[shares] = Compaction(*selection.token_list(count, self._count))
        self._has_left_out |= is_compact and self._count < given
        masks = (key for key in self._keys_of(flow, recipes, inputs) if key[0] == "mask")
        is_causal = bool(self._causal) and self._causal.issuperset(masks)
        return self._lists[shares]._replace(is_causal=is_causal) if is_compact else None

    @staticmethod
    def _keys_of(flow: TokenFlow, recipes: list[Recipe], inputs: Sequence[Any]) -> list[Any]:
        pairs = zip(flow.conditions, recipes, strict=True)
        return [(condition.kind, condition.axes, recipe.key(inputs)) for condition, recipe in pairs]

    def note_outputs(self, outputs: Iterable[Tensor]) -> None:
        """Note the results of a block in which copies of a token are still equal."""
        self._outputs = {_torch.identity(output): output.detach() for output in outputs}

    def meet_unknown(self, cause: str) -> None:
        """Compute all tokens from here on, since a block may do anything with them."""
        self._stop_sharing(cause)
        if self._shape is None:
            self._shape = torch.Size()
            self.tally.causes.append(f"All tokens are computed, since {cause}")
        elif self._mask is not None:
            self._widen(Reach.ALL, cause)
        self._count = 0

    def _new_values(
        self, flow: TokenFlow, recipes: list[Recipe], inputs: Sequence[Any]
    ) -> Iterator[SideValue]:
        """Yield the side values of a graph's conditions, unless an earlier block had the same."""
        keys = self._keys_of(flow, recipes, inputs)
        for condition, recipe, key in zip(flow.conditions, recipes, keys, strict=True):
            if key not in self._checked:
                self._checked[key] = recipe.operands(inputs)
                yield SideValue(condition, recipe(inputs))

    def _keys(self, hidden: Tensor, mask: Tensor | None, obstacle: str | None) -> list[Tensor]:
        """Return what must be equal for tokens to be shared, or nothing if none can be."""
        if not self._config.prefix_sharing or len(hidden) == 1:
            return []
        if torch.is_inference_mode_enabled():
            obstacle = "inference mode hides edits of the hidden states between the blocks"
        found: list[Any] = [obstacle, hidden.detach(), mask]
        found += self._batch.origins(hidden) if hidden.requires_grad else ()
        causes = [each for each in found if isinstance(each, str)]
        self.tally.causes.extend(f"Nothing is shared, since {cause}" for cause in causes[:1])
        return [] if causes else [key for key in found if key is not None]

    def _begin(
        self,
        block: str,
        flow: TokenFlow,
        values: list[SideValue],
        mask: Tensor | None,
        keys: list[Tensor],
    ) -> None:
        """Select the tokens at the first block, with one wait unless the reach has to grow."""
        shape, device = self._shape or (), (keys[0] if mask is None else mask).device
        keys += [v.by_token(shape) for v in values if keys and v.condition.kind == "operand"]
        everything = torch.ones(shape, dtype=torch.bool, device=device)
        reach, carrier, true = max(flow.reach, self._reach), flow.carrier, everything.all()
        while True:
            needed = everything if mask is None else self._batch.needed(mask, reach)
            allowed = [value.allows_leaving_out(needed) for value in values if mask is not None]
            self._needed = needed if self._leaves_out else everything
            selection, shareable = Selection.without_sharing(self._needed), []
            if keys:
                selection, is_exact = share_prefixes(self._needed, keys)
                shareable = [is_exact, *(value.allows_sharing(selection) for value in values)]
            causal = [
                v.is_causal(self._needed)
                for v in values
                if self._known.is_causal and v.condition.kind == "mask"
            ]
            flags = [] if mask is None else [mask.all()], allowed, shareable, causal
            figures = [torch.stack([true, *each]).all().long() for each in flags]
            figures += self._needed.sum(), selection.is_copy.sum()
            is_unpadded, *may, self._count, self._copies = torch.stack(figures).tolist()
            if may[0]:
                break
            reach, carrier = Reach(reach + 1), values[-1].condition.op
        # Without padding a block may get no mask, so its graph says nothing of other batches.
        if not is_unpadded:
            self._mask, self._reach = mask, reach
            self._known.widen(reach, _carries(carrier, block))
            self._note_reach()
        if causal:
            self._known.is_causal = bool(may[2]) or not self._leaves_out
            self._causal = {key for key in self._checked if may[2]}
        self._shared = selection if self._copies else None
        self._stop_sharing(None if may[1] else _differs(block))

    def _check(self, block: str, flow: TokenFlow, values: list[SideValue]) -> None:
        """Check the side values that a later block is the first to get."""
        if not values:
            return
        may_leave_out = may_share = self._needed.new_ones(())
        needed = None if self._mask is None else self._batch.needed(self._mask, self._reach)
        for value in values:
            if needed is not None:
                may_leave_out = may_leave_out & value.allows_leaving_out(needed)
            if self._shared is not None:
                may_share = may_share & value.allows_sharing(self._shared)
        case = block, flow, self._mask is None, self._shared is None
        if case in self._known.checked:
            self.require(may_leave_out | (not self._leaves_out), _changed("padding_free", block))
            self.require(may_share, _changed("prefix_sharing", block))
            return
        may = torch.stack([may_leave_out, may_share]).tolist()
        if not may[1]:
            self._stop_sharing(self._known.unshared.setdefault(block, _differs(block)))
        if may[0]:
            self._known.checked.add(case)
        else:
            self._widen(Reach(self._reach + 1), _carries(values[-1].condition.op, block))
            self._check(block, flow, values)

    def _widen(self, reach: Reach, cause: str) -> None:
        """Learn that the stack needs more masked positions than was known."""
        if reach <= self._reach:
            return
        self._reach = reach
        self._known.widen(reach, cause)
        if self._has_left_out:
            raise UnsupportedError(
                f"With 'padding_free', earlier blocks have left out masked positions, but {cause}. "
                "Run the forward again, which now computes them, or turn 'padding_free' off."
            )
        self._note_reach()
        if self._count < self._needed.numel():
            self._shared, self._count, self._leaves_out = None, 0, False

    def _note_reach(self, is_padded: bool = True) -> None:
        if is_padded and self._reach >= Reach.EARLIER:
            which = "Masked positions" + " before others" * (self._reach is Reach.EARLIER)
            self.tally.causes.append(f"{which} are computed, since {self._known.cause}")
        elif is_padded and not self._leaves_out:
            self.tally.causes.append(
                "The first padded batch keeps its padding, since the blocks differ"
            )

    def _stop_sharing(self, cause: str | None) -> None:
        if cause and self._shared is not None:
            self._shared, later = None, " from there on" * bool(self.tally.given)
            self.tally.causes.append(f"Nothing is shared{later}, since {cause}")


def _differs(block: str) -> str:
    return f"a mask in '{block}' is not causal, or an input of it differs between the rows"


def _carries(op: str, block: str) -> str:
    return f"'{op}' in '{block}' may carry them into other positions"


def _changed(field: str, block: str) -> str:
    return (
        f"With '{field}', a mask or another input of '{block}' needed tokens that were not "
        f"computed, unlike in earlier batches. So that forward was wrong. Turn '{field}' off."
    )


class Visit:
    """One call of a block. It lives for as long as a checkpoint may have to repeat that call.

    Attributes:
        number: Autograd's sequence number as the call began.
        turns: The sequence numbers of its outermost forward. `accumulate` interleaves several.
    """

    def __init__(self, run: StackRun, block: str, turns: list[range], arguments: Any) -> None:
        self.block, self.turns, self.number = block, turns, _torch.next_sequence_number()
        self.has_gradients = torch.is_grad_enabled()
        self.compaction: Compaction | None = None
        self._run: StackRun | None = run
        self._require = run.require
        leaves = _torch.tree_leaves(arguments)
        self._streams = run.streams(leaves)
        self._given = sum(leaves[at].shape[:2].numel() for at in self._streams[:1])
        self._hidden: list[Tensor] = []
        self._flow: TokenFlow | None = None

    def begin(self, arguments: Any) -> None:
        """Take the arguments of the call, or of its recomputation."""
        leaves = _torch.tree_leaves(arguments)
        self._hidden, self._flow = [leaves[at] for at in self._streams], None

    def choose(
        self, graph: BlockGraph, inputs: Sequence[Any]
    ) -> tuple[TokenFlow, Compaction] | None:
        """Return the graph's flow and the tokens to compute, unless those are all."""
        # A checkpoint's recomputation ends with an exception, and so never gets to `end`.
        hidden, self._hidden = self._hidden, []
        streams = tuple(at for each in hidden for at, value in enumerate(inputs) if value is each)
        if not streams or inputs[streams[0]] is not hidden[0]:
            return None
        if self._run is None and self.compaction is None:
            return None
        self._flow, recipes = graph.analysed(streams)
        if self._run is not None:
            with torch.no_grad(), _torch.outside_selective_checkpoint():
                arguments = self._flow, recipes, inputs, hidden[0]
                self.compaction = self._run.select(self.block, *arguments)
        return None if self.compaction is None else (self._flow, self.compaction)

    def note_outputs(self, outputs: Sequence[Any]) -> None:
        """Take the graph's results, and watch the gradients that they get."""
        if (flow := self._flow) is None:
            return
        results = zip(_torch.tree_leaves(flow.graph.output_node().args[0]), outputs, strict=True)
        followed = [(output, flow.axes[node]) for node, output in results if node in flow.axes]
        if self._run is not None:
            self._run.note_outputs(t for t, axes in followed if axes == Axes.leading(t))
        for output, axes in followed:
            if output.grad_fn is not None:
                output.grad_fn.register_prehook(self._watcher(output.output_nr, axes))

    def end(self, *, is_one_graph: bool) -> None:
        """Note that the block has run as one graph, or else that it is about to run otherwise."""
        run, self._run, self._hidden = self._run, None, []
        if run is not None and (self._flow is None or not is_one_graph):
            run.meet_unknown(f"'{self.block}' is no single graph of hidden states")
            run.tally.add(self._given, self._given)

    def _watcher(self, place: int, axes: Axes) -> Callable[[Any], None]:
        def watch(gradients: Sequence[Tensor | None]) -> None:
            gradient, compaction = gradients[place], self.compaction
            if gradient is not None and compaction is not None and len(compaction.left_out):
                stray = by_position(gradient.detach(), axes).index_select(0, compaction.left_out)
                # After an overflow in fp16, zeros turn into NaN, and the step is skipped.
                self._require(~stray.nan_to_num_(0, 0, 0).any(), _STRAY_GRADIENT)

        return watch
