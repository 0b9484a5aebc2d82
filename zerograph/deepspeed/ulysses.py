"""DeepSpeed's names for Ulysses, through which Accelerate's `sp_size` splits sequences.

Here the script holds slices: each rank gets its positions of the batch, and computes their loss.
So a hook joins the ids on their way into the model's backbone, `sequence_parallel_size` splits the
backbone as it does any model, and a second hook gives the head this rank's slice of the result.
"""

import functools
import itertools
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from zerograph import _torch
from zerograph.capture.lookup import zero_state_of
from zerograph.config import Config
from zerograph.errors import ConfigError, RankMismatchError, UnsupportedError
from zerograph.passes.redistribute import bounds
from zerograph.sharding.mesh import sequence_dims
from zerograph.tokens.batch import MASK, positional_names
from zerograph.tokens.sequence_group import SplitTensor, ToSlice

_IDS = "input_ids"


@dataclass(frozen=True)
class UlyssesSPAttentionHF:
    """The groups that split sequences. `initialize` takes it as `mpu`."""

    group: dist.ProcessGroup
    disable_in_eval: bool
    latest: ClassVar["UlyssesSPAttentionHF | None"] = None

    @classmethod
    def register_with_transformers(
        cls,
        model_name_or_path: Any,
        core_attn_implementation: str | None,
        sequence_parallel_size: int,
        micro_batch_size: int | None = None,
        seq_length: int | None = None,
        seq_length_is_variable: bool = True,
        disable_in_eval: bool = False,
        max_length: int | None = None,
    ) -> "UlyssesSPAttentionHF | None":
        """Form the groups, on all ranks. The model keeps its attention, and any sizes will do."""
        config = Config(sequence_parallel_size=sequence_parallel_size)
        if not sequence_dims(config, dist.get_world_size()):
            return None
        cls.latest = cls(_own_group(sequence_parallel_size, dist.group.WORLD), disable_in_eval)
        return cls.latest

    def get_sequence_parallel_group(self) -> dist.ProcessGroup:
        return self.group

    def get_sequence_parallel_world_size(self) -> int:
        return self.group.size()

    def get_sequence_parallel_rank(self) -> int:
        return self.group.rank()


@functools.cache
def _own_group(size: int, world: object) -> Any:
    return dist.new_subgroups(size)[0]


def _get_sequence_parallel_group() -> dist.ProcessGroup:
    if UlyssesSPAttentionHF.latest is None:
        raise ConfigError(
            "No ranks split sequences yet. Set Accelerate's 'sp_size', and prepare the model first."
        )
    return UlyssesSPAttentionHF.latest.group


def _get_sequence_parallel_world_size() -> int:
    return _get_sequence_parallel_group().size() if UlyssesSPAttentionHF.latest else 1


def _get_sequence_parallel_rank() -> int:
    return _get_sequence_parallel_group().rank() if UlyssesSPAttentionHF.latest else 0


@dataclass
class UlyssesSPDataLoaderAdapter:
    """Yields this rank's slice of each batch that a rank of its group has loaded, in their order.

    `labels` become `shift_labels`, since a slice's last label lies in the next slice.
    """

    dl: Any
    sp_rank: int
    sp_group: dist.ProcessGroup
    sp_world_size: int
    device: torch.device | str
    skipped: int = 0  # how many of the first slices a resumed job leaves out

    batch_sampler = property(lambda self: self.dl.batch_sampler)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.dl, "set_epoch"):
            self.dl.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self.dl) * self.sp_world_size - self.skipped

    def __iter__(self) -> Iterator[dict[str, Any]]:
        batches = itertools.chain.from_iterable(map(self._batches_of_group, self.dl))
        return map(self._slice_of, itertools.islice(batches, self.skipped, None))

    def _batches_of_group(self, own: Mapping[str, Any]) -> list[Any]:
        batches: list[Any] = [None] * self.sp_world_size
        on_host = _torch.tree_map_only(Tensor, Tensor.cpu, dict(own))
        dist.all_gather_object(batches, on_host, self.sp_group)
        return batches

    def _slice_of(self, batch: dict[str, Any]) -> dict[str, Any]:
        ids, labels = batch.get(_IDS), batch.pop("labels", batch.get("shift_labels"))
        if ids is None or labels is None or labels.shape != ids.shape:
            raise UnsupportedError(
                "Accelerate's 'sp_size' needs 'input_ids' and 'labels' of one shape in each batch. "
                "For another loss, use zerograph.hf.TrainerMixin with 'sequence_parallel_size'."
            )
        batch.setdefault("shift_labels", F.pad(labels[:, 1:], (0, 1), value=-100))
        own = bounds(ids.shape[1], self.sp_rank, self.sp_world_size)
        for name in _per_token(batch):
            batch[name] = batch[name].narrow(-1, *own).contiguous()
        return _torch.tree_map_only(Tensor, lambda each: each.to(self.device), batch)  # type: ignore[no-any-return]


def _per_token(batch: Mapping[str, Any]) -> list[str]:
    """Name the inputs that end in the shape of the ids. The others are the same on all ranks."""
    tensors = {name: each for name, each in batch.items() if isinstance(each, Tensor)}
    return [name for name, each in tensors.items() if each.shape[-2:] == batch[_IDS].shape]


class SlicedInputs:
    """The hooks that let a model of transformers take slices, to add once it is compiled."""

    _of_model: ClassVar[weakref.WeakKeyDictionary[nn.Module, list[Any]]] = (
        weakref.WeakKeyDictionary()
    )

    def __init__(self, model: nn.Module, mpu: UlyssesSPAttentionHF) -> None:
        inner: Any = next((m for m in model.modules() if hasattr(type(m), "get_decoder")), None)
        if inner is None or inner.base_model is inner or inner.config.is_encoder_decoder:
            raise _unsupported(f"{type(model).__name__} is no decoder of transformers with a head")
        # A head may call the decoder inside its backbone directly, as OPT's does.
        self._backbones = {inner.base_model, inner.get_decoder()} - {inner}
        self._in_eval = not mpu.disable_in_eval
        # For each running forward: the module whose inputs were joined, and their rows and length.
        self._joined: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def __deepcopy__(self, memo: Any) -> "SlicedInputs":
        return self

    @classmethod
    def remove_from(cls, model: nn.Module) -> None:
        for handle in cls._of_model.pop(model, ()):
            handle.remove()

    def add_to(self, model: nn.Module) -> None:
        handles = self._of_model[model] = [model.register_forward_hook(self._check)]
        for backbone in self._backbones:
            handles += [backbone.register_forward_pre_hook(self._join, with_kwargs=True)]
            handles += [backbone.register_forward_hook(self._slice)]

    def _takes_slices(self, module: nn.Module) -> bool:
        is_on = module.training or self._in_eval
        return is_on and not zero_state_of(module).is_generating

    @torch.compiler.disable
    def _join(self, backbone: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        tokens: Any = zero_state_of(backbone).context.tokens
        if tokens is None or tokens in self._joined:
            return None
        if not self._takes_slices(backbone):
            return tokens.split_only({})
        inputs = dict(zip(positional_names(type(backbone).forward), args, strict=False)) | kwargs
        if inputs.get(_IDS) is None:
            raise _unsupported("the model's backbone got no 'input_ids'")
        names = sorted(name for name in _per_token(inputs) if not name.endswith("labels"))
        if inputs.get(MASK) is not None and MASK not in names:
            raise _unsupported(f"'{MASK}' does not have the shape of 'input_ids'")
        group, shape = tokens.group, inputs[_IDS].shape
        length = _whole_lengths(group, names, *shape)[zero_state_of(backbone).rank // group.size]
        whole = {name: group.move(inputs[name], "tokens", "whole", -1, length) for name in names}
        tokens.split_only(whole)
        self._joined[tokens] = backbone, shape[0], length
        return (), inputs | whole

    @torch.compiler.disable
    def _slice(self, backbone: nn.Module, args: Any, output: Any) -> Any:
        tokens: Any = zero_state_of(backbone).context.tokens
        joined, rows, length = self._joined.get(tokens, (None, 0, 0)) if tokens else (None, 0, 0)
        if joined is not backbone:
            return None

        def own(tensor: Tensor) -> Any:
            # A router's logits have one row for each token.
            if tensor.dim() == 2 and len(tensor) == rows * length:
                return own(tensor.unflatten(0, (rows, length))).flatten(0, 1)
            if tensor.dim() != 3 or tensor.shape[:2] != (rows, length):
                return tensor
            is_split = isinstance(tensor, SplitTensor)
            return ToSlice.apply(tensor if is_split else tokens.group.split(tensor))

        self._joined[tokens] = None, rows, length
        return _torch.tree_map_only(Tensor, own, output)

    @torch.compiler.disable
    def _check(self, model: nn.Module, args: Any, output: Any) -> None:
        tokens = zero_state_of(model).context.tokens
        if self._takes_slices(model) and (tokens is None or tokens not in self._joined):
            raise _unsupported("this forward did not call the model's backbone as a module")


def _whole_lengths(group: Any, names: list[str], rows: int, count: int) -> list[int]:
    """Return the length of each group's sequences, or raise on all ranks if slices do not fit."""
    found = group.gather_from_all_ranks("slices", (names, rows, count))
    lengths = []
    for first in range(0, len(found), group.size):
        slices = found[first : first + group.size]
        lengths.append(length := sum(each[2] for each in slices))
        counts = (bounds(length, rank, group.size)[1] for rank in range(group.size))
        if slices != [(*slices[0][:2], each) for each in counts]:
            raise RankMismatchError(
                f"Ranks {first} to {first + group.size - 1} must pass slices of one batch, and "
                f"their inputs, rows and lengths are {slices}. Prepare the loader with the model, "
                "or wrap it in UlyssesSPDataLoaderAdapter."
            )
    return lengths


def _unsupported(cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"Accelerate's 'sp_size' cannot join the slices of a sequence, since {cause}. Use "
        "'sequence_parallel_size' in its place, with zerograph.hf.TrainerMixin or your own loop."
    )
