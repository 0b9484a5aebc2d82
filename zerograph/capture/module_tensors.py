"""Finds the edits in place to a model's buffers and inputs, which no assignment shows."""

import math
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from zerograph import _torch
from zerograph.capture.libraries import script_code_in

# A larger buffer, such as a packed weight, is not copied. Only its version counter is watched.
MOST_COPIED_ELEMENTS = 2**20


class Watched(NamedTuple):
    """A tensor, with its version and its values at one time."""

    name: str
    tensor: Tensor
    version: int
    values: Tensor | None


class TensorWatch:
    """Tensors that are watched for edits, also for those through `.data`."""

    def __init__(self) -> None:
        self._watched: dict[int, Watched] = {}

    def add(self, tensors: Iterable[tuple[str, Any]], most_copied: float = math.inf) -> None:
        """Watch the plain tensors among these from now on."""
        for name, tensor in tensors:
            if _is_plain(tensor) and id(tensor) not in self._watched:
                values = tensor.detach().clone() if tensor.numel() <= most_copied else None
                if values is not None and not tensor.is_cpu:
                    _torch.watch_for_writes(tensor)
                self._watched[id(tensor)] = Watched(name, tensor, _torch.version(tensor), values)

    def edited(self, ignored: Collection[int] = (), read: set[int] | None = None) -> list[Watched]:
        """List the edited tensors, apart from those with the `ignored` ids.

        A kernel that takes a tensor's address may have written to it, and to compare the values
        waits for the GPU. `read` collects the ids for which that found no edit, to spare the wait.
        """
        found = []
        for key, each in self._watched.items():
            if key in ignored:
                continue
            tensor = each.tensor
            is_suspect = tensor.is_cpu or (
                key not in (read or ()) and _torch.may_be_written(tensor)
            )
            if _torch.version(tensor) != each.version:
                found.append(each)
            elif is_suspect and each.values is not None:
                if not _has_same_bytes(tensor, each.values):
                    found.append(each)
                elif read is not None:
                    read.add(key)
        return found

    def undo(self) -> None:
        """Give the edited tensors their earlier values back, where those were kept."""
        for each in self.edited():
            if each.values is not None and each.values.shape == each.tensor.shape:
                each.tensor.data.copy_(each.values)


def tensors_of(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Find the buffers, and the attributes that are tensors outside any graph."""
    for prefix, module in model.named_modules():
        for table in (_torch.own_buffers(module), vars(module)):
            for name, value in table.items():
                if type(value) is Tensor and not value.requires_grad:
                    yield f"'{prefix}.{name}'" if prefix else f"'{name}'", value


def running_statistics(model: nn.Module) -> set[int]:
    """Return the ids of batch norm's buffers, which a training forward writes and never reads."""
    norms = (m for m in model.modules() if m.training and vars(m).get("track_running_stats"))
    return {id(buffer) for norm in norms for buffer in _torch.own_buffers(norm).values()}


def may_edit_buffers(model: nn.Module) -> bool:
    """Whether the model has buffers other than statistics and a library's constants.

    A library leaves its constants, such as rotary frequencies, out of the state dict.
    """
    buffers = {id(tensor) for _, tensor in tensors_of(model)} - running_statistics(model)
    constants = {
        id(_torch.own_buffers(module).get(name))
        for module in model.modules()
        for name in vars(module)["_non_persistent_buffers_set"]
    }
    return bool(buffers) and not (buffers <= constants and script_code_in(model) is None)


def _is_plain(value: Any) -> bool:
    if type(value) is not Tensor or value.layout != torch.strided:
        return False
    return not (value.is_inference() or value.is_meta or value.is_nested or value.is_quantized)


def _has_same_bytes(first: Tensor, second: Tensor) -> bool:
    """Unlike `torch.equal`, this takes a NaN for equal to itself."""
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return False
    flat = (tensor.detach().resolve_conj().contiguous().view(-1) for tensor in (first, second))
    return torch.equal(*(part.as_strided(part.shape, [1]).view(torch.uint8) for part in flat))
