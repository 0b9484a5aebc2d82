"""Gives the offline trace the shapes and the all-to-alls of `sequence_parallel_size`.

The pass needs a Dynamo graph, which that trace lacks. So the model is traced on one rank's slice of
the inputs, and only attention, and the tensors that all blocks share, get the whole length back.
"""

import contextlib
import math
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from zerograph import _torch
from zerograph.errors import ConfigError, UnsupportedError
from zerograph.passes.redistribute import redistribute
from zerograph.passes.split_sequence import self_attention


def attention_arguments(args: Any, kwargs: Any) -> Any:
    """Return the arguments of a call of `scaled_dot_product_attention` by name."""
    names = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"
    return dict(zip(names, args, strict=False)) | (kwargs or {})


class SequenceSlices(TorchFunctionMode):
    """Runs blocks on a slice of `count` positions. With one rank it only counts the heads.

    Attributes:
        heads: The largest group that divides the heads of all blocks. It is 0 if a block mixes
            tokens in another way, for which training would gather them.
    """

    def __init__(self, ranks: int, count: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.heads, self._ranks, self._count = 0, ranks, count
        self._wholes: dict[int, tuple[Tensor, Tensor]] = {}
        self._has_attended, self._mixes_otherwise = False, False

    @contextlib.contextmanager
    def around(self, blocks: Collection[nn.Module]) -> Iterator[None]:
        """Wrap a forward that calls these blocks."""
        with contextlib.ExitStack() as stack:
            for block in blocks:
                stack.enter_context(block.register_forward_hook(self._leave))
                if self._ranks > 1:
                    # The first hook runs before the block's ops are tagged for recomputation.
                    for hook, first in ((self._widen, True), (self._narrow, False)):
                        stack.enter_context(
                            block.register_forward_pre_hook(hook, prepend=first, with_kwargs=True)
                        )
            with self:
                yield
        self.heads *= bool(blocks) and not self._mixes_otherwise
        if self._ranks > 1 and not self.heads:
            raise UnsupportedError(
                "'sequence_parallel_size' can be predicted only for blocks that mix tokens by "
                "scaled_dot_product_attention alone. Train a step and use zerograph.explain(model)."
            )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._mixes_otherwise |= func is functional.conv1d
        if func is not functional.scaled_dot_product_attention:
            return func(*args, **kwargs or {})
        given = attention_arguments(args, kwargs)
        heads = int(given["query"].shape[1]) if given["query"].dim() == 4 else 1
        self.heads, self._has_attended = math.gcd(self.heads, heads), True
        if self._ranks == 1:
            return func(**given)
        if heads % self._ranks:
            raise ConfigError(
                f"'sequence_parallel_size' is {self._ranks}, which does not divide the {heads} "
                "attention heads, so every rank would compute all of them. Set it to a divisor."
            )
        if given.get("attn_mask") is not None:
            given["attn_mask"] = self._whole(given["attn_mask"])
        return self_attention(self._sizes(), **given)

    def _leave(self, *_: Any) -> None:
        self._mixes_otherwise |= not self._has_attended
        self._has_attended = False

    def _widen(self, _: nn.Module, args: Any, kwargs: Any) -> None:
        for leaf in _torch.tree_leaves((args[1:], kwargs)):
            if isinstance(leaf, Tensor) and not leaf.requires_grad:
                self._whole(leaf)

    def _narrow(self, _: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Give a block its own copy of its slice of such tensors as the rotary embeddings."""

        def own(tensor: Tensor) -> Tensor:
            whole = self._wholes.get(id(tensor), (tensor, tensor))[1]
            if whole is tensor or tensor.dim() != 3:
                return tensor
            return redistribute([whole], "whole", "tokens", [1, 0], *self._sizes())[0]  # type: ignore[no-any-return]

        return _torch.tree_map_only(Tensor, own, (args, kwargs))  # type: ignore[no-any-return]

    def _whole(self, tensor: Tensor) -> Tensor:
        """Return a mask, or a value for each position, at the length that the model's loop sees."""
        if id(tensor) not in self._wholes:
            whole = tensor
            for dim in {3: [1], 4: [2, 3]}.get(tensor.dim(), []):
                if _torch.is_known(tensor.shape[dim] == self._count):
                    # This placement sends nothing, and the partitioner does not repeat the op.
                    whole = redistribute([whole], "tokens", "partial", [dim, 0], *self._sizes())[0]
            self._wholes[id(tensor)] = tensor, whole
        return self._wholes[id(tensor)][1]

    def _sizes(self) -> tuple[Any, ...]:
        group = torch.zeros((), dtype=torch.long)
        return group, self._ranks, self._ranks * self._count, self._count
