"""Follows a model's forwards: their batches, their stacks, and the checks that end later."""

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from zerograph import _torch
from zerograph.config import Config
from zerograph.errors import UnsupportedError
from zerograph.offload.readback import Readback
from zerograph.passes.loss_op import LabelCount
from zerograph.passes.token_flow import Reach
from zerograph.runtime.core import Runtime
from zerograph.tokens.batch import MASK, Batch, is_per_token
from zerograph.tokens.maps import share_prefixes
from zerograph.tokens.sequence_group import SequenceGroup
from zerograph.tokens.stacks import Stack, StackRun, Tally, Visit

# The fields are recommended if they would spare this share of the first batches' tokens.
_WORTHWHILE, _SAMPLED_BATCHES = 0.2, 16
# As in transformers' `get_encoder`, only its name tells the encoder of another modality.
_TOWER = re.compile("vision|visual|image|audio|speech")


class Tokens:
    """One model's `padding_free`, `prefix_sharing` and `sequence_parallel_size`.

    Args:
        config, runtime: The model's.
        stacks: By the names of their eager parents. There are none unless blocks may spare tokens.
        parents: For each block's name, that of its eager parent.
        constants: The modules' integer attributes, which must not become symbols with a length.
    """

    def __init__(
        self,
        config: Config,
        runtime: Runtime,
        stacks: Mapping[str, Stack],
        parents: Mapping[str, str],
        constants: Container[int],
    ) -> None:
        self.config, self.stacks, self.parents = config, stacks, parents
        self._constants = constants
        self._runtime, size = runtime, config.sequence_parallel_size
        self.group = (
            SequenceGroup(runtime.communicator, size, runtime.enter_backward) if size > 1 else None
        )
        if size > 1 and not parents:
            runtime.compile_log.advice(
                "'sequence_parallel_size' splits nothing, since no forward of this model loops "
                "over a stack of blocks. Each rank computes all positions."
            )
        # For each error: the flag on the device, and its copy on the way to the host.
        self._required: dict[str, tuple[Tensor, Readback]] = {}
        # The rows and lengths that have been split, as a checkpoint's recomputation must be too.
        self.split_shapes: set[tuple[bool, torch.Size]] = set()
        self._samples: list[Readback] = []
        has_both = config.padding_free and config.prefix_sharing
        self._advises = runtime.communicator.rank == 0 and not has_both and size == 1

    def begin_forward(self, arguments: Mapping[str, Any]) -> "ForwardTokens":
        if (error := self._failure(waits=False)) is not None:
            raise error
        batch = Batch(arguments)
        if self._advises and torch.is_grad_enabled():
            self._advise(batch)
        return ForwardTokens(self, batch, self._runtime)

    def changing_length(self, batch: Batch) -> int | None:
        """Return the size that new graphs take as a symbol, to spare a second set of kernels."""
        length = batch.changing_length() if self.config.backend == "inductor" else None
        return None if length in self._constants else length

    def require(self, holds: Tensor, message: str) -> None:
        """Raise later if a flag is false: after the backward, or else as a forward begins."""
        if message in self._required:
            holds = holds & self._required[message][0]
        self._required[message] = holds, Readback(holds)
        self.check_after_backward()

    def check_after_backward(self) -> None:
        if self._required and _torch.in_backward():
            self._runtime.enter_backward()
            self._runtime.check_after_backward(self._failure)

    def _failure(self, *, waits: bool = True) -> UnsupportedError | None:
        ready = [text for text, (_, flag) in self._required.items() if waits or flag.is_ready]
        failed = [text for text in ready if not self._required.pop(text)[1].read()]
        return UnsupportedError(failed[0]) if failed else None

    def _advise(self, batch: Batch) -> None:
        """Log once if the fields would spare many tokens. This never waits for the GPU."""
        mask, first = batch.tensors.get(MASK), next(iter(batch.tensors.values()), None)
        # A model of the script's own may have another name for the ids before its mask.
        ids = batch.tensors.get("input_ids", None if mask is None or first is mask else first)
        if ids is not None and ids.dim() == 2 and len(ids) > 1 and ids.numel():
            mask = mask != 0 if is_per_token(mask, ids) else torch.ones_like(ids, dtype=torch.bool)
            needed = batch.needed(mask.to(ids.device), Reach.NONE)
            copies = share_prefixes(needed, [ids])[0].is_copy
            self._samples.append(Readback(torch.stack([~needed, copies]).float().mean((1, 2))))
        shares = [sample.read() for sample in self._samples if sample.is_ready]
        spared = {
            field: sum(each[at] for each in shares) / max(1, len(shares))
            for at, field in enumerate(("padding_free", "prefix_sharing"))
            if not getattr(self.config, field)
        }
        self._advises = len(self._samples) < _SAMPLED_BATCHES
        if sum(spared.values()) > _WORTHWHILE:
            self._advises = False
            fields = " and ".join(f"'{field}'" for field, share in spared.items() if share > 0.02)
            self._runtime.compile_log.advice(
                f"Set {fields} in the config to compute up to {sum(spared.values()):.0%} fewer "
                "tokens of these batches, with the same gradients."
            )


class ForwardTokens:
    """The tokens of one outermost forward."""

    def __init__(self, model: Tokens, batch: Batch, runtime: Runtime) -> None:
        self._model, self._batch, self._runtime = model, batch, runtime
        self._has_gradients = torch.is_grad_enabled()
        self._turns = [range(_torch.next_sequence_number(), sys.maxsize)]
        self._counts = [LabelCount(labels) for labels in batch.labels if labels.is_cuda]
        self._running: dict[str, tuple[StackRun, list[Visit]]] = {}
        self._tallies: list[Tally] = []
        self._is_mask_taken = False
        self._splits: bool | None = None  # whether the ranks have agreed to split this forward
        self._shapes = batch.token_shapes()
        self.changing_length = model.changing_length(batch)

    def end(self) -> None:
        """Drop the forward's inputs, since its context outlives it."""
        self._batch, self._counts = Batch({}), []
        self._end_turn()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Wrap a time in which other forwards make autograd's nodes."""
        self._end_turn()
        yield
        self._turns.append(range(_torch.next_sequence_number(), sys.maxsize))

    def _end_turn(self) -> None:
        self._turns[-1] = range(self._turns[-1].start, _torch.next_sequence_number())

    def report(self) -> dict[str, Any] | None:
        """Return the tokens that the stacks were given, and those of their average blocks."""
        if not self._model.config.compacts_tokens:
            return None
        causes = [cause for tally in self._tallies for cause in tally.causes]
        if not self._model.stacks:
            causes = ["All tokens are computed, since no forward loops over a stack of blocks"]
        ran = [tally for tally in self._tallies if tally.given]
        return {
            "given": sum(round(fmean(tally.given)) for tally in ran),
            "computed": sum(round(fmean(tally.computed)) for tally in ran),
            "causes": list(dict.fromkeys(causes)),
        }

    @contextlib.contextmanager
    def in_stack(
        self, name: str, parent: nn.Module, arguments: Mapping[str, Any]
    ) -> Iterator[Callable[[Iterable[Tensor]], None]]:
        """Run an eager parent's forward. Call what this yields with the tensors that it returns."""
        model = self._model
        if _torch.in_backward():
            yield lambda _: None
            return
        known = model.stacks[name].knowledge((parent.training, self._has_gradients))
        find_mask = functools.partial(self._mask_of, arguments)
        run = StackRun(model.config, known, self._batch, find_mask, model.require)
        visits: list[Visit] = []
        self._running[name] = run, visits
        self._tallies.append(run.tally)

        def end(outputs: Iterable[Tensor]) -> None:
            run.end()
            for node in filter(None, {output.grad_fn for output in outputs}):
                # The hook keeps the visits for a checkpoint's recomputation.
                node.register_prehook(lambda _, kept=visits: model.check_after_backward())  # type: ignore[misc]

        try:
            yield end
        finally:
            self._running.pop(name, None)

    def visit(self, block: str, arguments: Any) -> Visit | None:
        """Begin a block's call, or its recomputation, if it is part of a running stack."""
        parent, visit = self._model.parents[block], None
        if (stack := self._model.stacks.get(parent)) is None:
            return None
        if _torch.in_backward():
            visit = stack.visit_to_repeat(block)
        elif parent in self._running:
            run, visits = self._running[parent]
            visits.append(visit := Visit(run, block, self._turns, arguments))
            stack.visits.add(visit)
        if visit is not None:
            visit.begin(arguments)
        return visit

    @property
    def group(self) -> SequenceGroup | None:
        return self._model.group

    def split_only(self, inputs: Mapping[str, Tensor]) -> None:
        """Split the tokens of these inputs in place of the forward's own. With none, split none."""
        self._batch = Batch(inputs)
        self._shapes, self._splits = self._batch.token_shapes(), None if inputs else False

    def split(self, tensor: Tensor, region: str) -> Tensor:
        """Return a region's first input as a `SplitTensor`, if its positions are to be split.

        That holds for the forward's own tokens, and not for the patches of its images, of which
        the groups may have different numbers.
        """
        group = self._model.group
        if group is None or type(tensor) is not Tensor or self._runtime.is_generating:
            return tensor
        shape, known = tensor.shape[:2], self._model.split_shapes
        is_tower = _TOWER.search(region) is not None
        if _torch.in_backward():
            return group.split(tensor) if (is_tower, shape) in known else tensor
        if self._shapes and (is_tower or shape not in self._shapes):
            known.discard((is_tower, shape))
            return tensor
        if self._splits is None:
            shortest = min(each[1] for each in (shape, *self._shapes))
            self._splits = group.agree_to_split(self._batch.tensors, shape[1], shortest)
        is_split = self._splits and shape[1] >= 2 * group.size
        (known.add if is_split else known.discard)((is_tower, shape))
        return group.split(tensor) if is_split else tensor

    def _mask_of(self, arguments: Mapping[str, Any], hidden: Tensor) -> Tensor | None:
        """Return a stack's own 2-D mask. Else the first stack that fits takes the forward's."""
        mask, own = self._batch.tensors.get(MASK), arguments.get(MASK, ...)
        if own is None or (isinstance(own, Tensor) and own.dim() == 2):
            mask = own
        elif self._is_mask_taken:
            return None
        if not is_per_token(mask, hidden):
            return None
        self._is_mask_taken = True
        return mask.to(hidden.device) != 0
