"""Runs a Dynamo graph that gets a `SplitTensor` on this rank's slice of the positions."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from zerograph import _torch
from zerograph.errors import UnsupportedError
from zerograph.passes import token_ops
from zerograph.passes.chunk_loss import example
from zerograph.passes.redistribute import GROUPS
from zerograph.passes.split_sequence import split_sequence
from zerograph.runtime.handles import is_handle
from zerograph.tokens.sequence_group import FromSlice, Gathered, Replicated, SplitTensor, ToSlice


class SplitGraph:
    """What Dynamo calls for such a frame. `build` compiles what `split_sequence` makes of it."""

    def __init__(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        build: Callable[[fx.GraphModule, Sequence[Any], bool], Any],
    ) -> None:
        split = {at: value for at, value in enumerate(inputs) if isinstance(value, SplitTensor)}
        placeholders = module.graph.find_nodes(op="placeholder")
        values = {at: example(placeholders[at]) for at in range(len(inputs))}
        if any(_torch.version(values[at]) for at in split):
            raise _torch.run_frame_eagerly(UnsupportedError("it edits a split tensor in place"))
        for value in values.values():
            # After `generate`, transformers' `logits_to_keep` is a symbol. A guard on its being 0
            # shows that it keeps all positions.
            if isinstance(value, torch.SymInt) and not _torch.size_formula(value, {}):
                int(value)
        leading = [at for at, value in split.items() if value.dimension == 1 - value.dim()]
        shapes = {at: token_ops.sizes_of(values[at])[:2] for at in leading}
        self._streams = [at for at in leading if shapes[at] == shapes[leading[0]]]
        # Without hidden states, as in a step of decoding on a split cache, the graph runs whole.
        self._gathered = [at for at in split if at not in self._streams]
        tensors = (at for at, value in enumerate(inputs) if isinstance(value, Tensor))
        others = (at for at in tensors if at not in self._streams and not is_handle(inputs[at]))
        self._replicated = [at for at in others if inputs[at].requires_grad and self._streams]
        self._dims: dict[int, int] = {}
        if self._streams:
            group = GROUPS[split[leading[0]].group]
            module, self._dims = split_sequence(module, self._streams, group.size)
            inputs = [*inputs, group.key]

        mode, fakes = _torch.fake_inputs(inputs)
        with mode, _torch.keeping_sizes_symbolic():
            for at, value in split.items():
                like = fakes[at].local if at in self._streams else fakes[at]
                options: Any = {"dtype": value.dtype, "device": value.device}
                fakes[at] = torch.empty(like.shape, **options, requires_grad=value.requires_grad)
            _propagate(module, fakes)
        inputs = [fakes[at] if at in split else value for at, value in enumerate(inputs)]
        self._graph = build(module, inputs, bool(self._streams))

    def __call__(self, *inputs: Any) -> Any:
        given = [Gathered.apply(v) if at in self._gathered else v for at, v in enumerate(inputs)]
        if not self._streams:
            return self._graph(*given)
        group, length = GROUPS[given[self._streams[0]].group], given[self._streams[0]].shape[1]
        for at in self._streams:
            given[at] = ToSlice.apply(given[at])
        for at in self._replicated:
            given[at] = Replicated.apply(given[at], group)
        outputs = list(self._graph(*given, group.key))
        for at, dim in self._dims.items():
            outputs[at] = FromSlice.apply(outputs[at], length, group, dim)
            if at in self._graph.inner_outputs.feeds and outputs[at].grad_fn is not None:
                _torch.before_gradient_hook(outputs[at], _refuse_hook)
        return outputs


def _propagate(module: fx.GraphModule, fakes: Sequence[Any]) -> None:
    """Give each node its example value, as Dynamo would have for the slice."""
    interpreter = fx.Interpreter(module, garbage_collect_values=False)
    # A checkpoint around the call must not count what these ops save.
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
        interpreter.run(*(each.clone() if isinstance(each, Tensor) else each for each in fakes))
    for node, value in interpreter.env.items():
        if node.op != "output":
            node.meta = {**node.meta, "example_value": value}


def _refuse_hook() -> None:
    raise UnsupportedError(
        "With 'sequence_parallel_size', each rank computes its share of the forward's loss from "
        "its own slice of this output, so the loss's gradient would pass a hook on it by. Compute "
        "the loss outside the forward."
    )
