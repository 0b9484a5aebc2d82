"""What a forward's arguments say about its tokens."""

import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor

from zerograph.passes.token_flow import Reach

MASK = "attention_mask"
_LABELS = "labels", "shift_labels"
_PLAIN = Tensor, torch.nn.Parameter
# Dynamo finds a changing length by its value, and smaller numbers are also those of heads or rows.
_SHORTEST_CHANGING = 16


@functools.cache
def positional_names(forward: Any) -> list[str]:
    """List the arguments of a module's `forward` that can be given by position."""
    parameters = inspect.signature(forward).parameters.values()
    return [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD][1:]


def named_arguments(forward: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """Return a call's arguments by name, with the entries of those that are mappings."""
    names = [*positional_names(forward), *map(str, range(len(args)))]
    named: dict[str, Any] = dict(zip(names, args, strict=False)) | kwargs
    for value in list(named.values()):
        if isinstance(value, Mapping):
            named = {**value, **named}
    return named


def is_per_token(value: Any, hidden: Tensor) -> TypeGuard[Tensor]:
    """Whether this is a tensor with one number for each token of the hidden states."""
    return type(value) is Tensor and value.shape == hidden.shape[:2]


class Batch:
    """The tensors that an outermost forward was given."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self.tensors = {name: each for name, each in arguments.items() if type(each) in _PLAIN}
        labels = (each for name, each in self.tensors.items() if name in _LABELS)
        self.labels = [each for each in labels if each.dtype == torch.int64]

    def token_shapes(self) -> set[torch.Size]:
        """Return the rows and the length of each input that is a sequence of ids or embeddings."""
        kinds = "input_ids", "inputs_embeds"
        named = [tensor for name, tensor in self.tensors.items() if name.endswith(kinds)]
        # An encoder-decoder makes its decoder's ids of the labels.
        return {tensor.shape[:2] for tensor in (*named, *self.labels) if named and tensor.dim() > 1}

    def changing_length(self) -> int | None:
        """Return the length of the rows, if it looks like that of the longest one in this batch.

        A collator that pads or packs gives a mask or positions. A length that a script has fixed is
        a round number, or one less after a shift.
        """
        rows = self.tensors.get(MASK, self.tensors.get("position_ids"))
        if rows is None or rows.dim() != 2:
            return None
        length = rows.shape[1]
        is_round = length % 16 == 0 or length % 50 == 0 or (length + 1) % 64 == 0
        return None if is_round or length < _SHORTEST_CHANGING else length

    def needed(self, mask: Tensor, reach: Reach) -> Tensor:
        """Return the positions to compute, given those that the mask keeps."""
        needed = mask
        for labels in self.labels:
            if (counted := _aligned(labels >= 0, mask)) is not None and counted.dim() == 2:
                # The model may or may not shift its labels.
                needed = needed | counted | F.pad(counted[:, 1:], (0, 1))
        if reach >= Reach.ROWS_OF_MASKED_QUERIES:
            needed = needed | (needed & ~mask).any(1, keepdim=True)
        if reach >= Reach.EARLIER:
            needed = needed.flip(1).cumsum(1).flip(1) > 0
        return torch.ones_like(mask) if reach is Reach.ALL else needed

    def origins(self, hidden: Tensor) -> Iterator[Tensor | str]:
        """Yield what must be equal for tokens to be shared, or the reason why none can be.

        Equal hidden states do not suffice, since they may come from different parameters, as two
        new tokens' embeddings do. Each tensor has the shape `[rows, length or 1, ...]`.
        """
        rows = len(hidden)
        for name, tensor in self.tensors.items():
            if name in _LABELS or tensor.dim() <= tensor.is_floating_point() or not tensor.numel():
                continue
            is_float, tokens = tensor.is_floating_point(), _aligned(tensor, hidden)
            if tensor.requires_grad:
                yield f"'{name}' needs a gradient of its own in each row"
            elif tokens is not None and (tokens.shape == tensor.shape or not is_float):
                yield tokens
            elif len(tensor) % rows == 0 and (is_float or tensor.dim() == 1):
                yield tensor.to(hidden.device).reshape(rows, 1, -1)
            elif is_float:
                yield f"the rows have different shares of '{name}'"


def _aligned(tensor: Tensor, like: Tensor) -> Tensor | None:
    """Pad an input of each token to this length. A model may put a learned prompt in front."""
    rows, length = like.shape[:2]
    if tensor.dim() < 2 or len(tensor) != rows or tensor.shape[1] > length:
        return None
    missing = length - tensor.shape[1]
    tensor = tensor.to(like.device)
    return F.pad(tensor, (*[0, 0] * (tensor.dim() - 2), missing, 0)) if missing else tensor
