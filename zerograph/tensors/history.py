"""Writes the `History` of sharded tensors, as ops derive and edit them.

See [Note: edits that differ by rank] in coordination/edits.py.
"""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from zerograph import _torch
from zerograph.coordination import desync
from zerograph.coordination.edits import History, checksum

# The result of a copy has its second operand's values, and that of a move its first operand's.
_COPY = "copy_", "_foreach_copy_"
_MOVE = "clone", "contiguous", "cpu", "cuda", "pin_memory"
# The result of a fill does not depend on what its first operand held.
_FILL = "zero_", "fill_", "constant_", "_foreach_zero_"
# A conversion's other arguments may name a device, which differs by rank.
_CONVERT = "to", "_to_copy", "type_as"
# Up to this many elements are hashed as numbers, which is cheaper than a checksum.
_FEW = 16

_is_paused = False


def begin_step(optimizer: torch.optim.Optimizer) -> None:
    """Record nothing in a step that follows from settings and gradients, which are compared."""
    global _is_paused
    is_known = type(optimizer).step.__module__.startswith(("torch.optim", "zerograph"))
    _is_paused = is_known and not (_torch.has_step_hooks(optimizer) or _torch.in_backward())


def end_step() -> None:
    global _is_paused
    _is_paused = False


def is_kept(tensor: Any) -> bool:
    """Whether ops must write this sharded tensor's history now."""
    return not _is_paused and tensor._origin.has_peers


def cell_of(tensor: Any) -> History:
    """Return the history that the sharded tensor shares with its aliases."""
    if tensor._history is None:
        vars(tensor)["_history"] = History()
    return tensor._history  # type: ignore[no-any-return]


def value_of(value: Any, dtype: torch.dtype | None = None) -> int:
    """Hash an op's argument. A plain floating tensor counts with the precision of `dtype`."""
    if isinstance(value, bool | int | float | complex | str | torch.dtype):
        return zlib.crc32(repr(value).encode())
    if isinstance(value, list | tuple):
        return hash(tuple(map(value_of, value)))
    if not isinstance(value, Tensor):
        return 0
    if isinstance(value, DTensor):
        history = getattr(value, "_history", None)
        return 0 if history is None else history.value
    if (source := getattr(value, "source", None)) is not None and hasattr(value, "replay"):
        return hash((value_of(source), value.shape, value.stride(), value.storage_offset()))
    if (known := getattr(value, "_known_history", None)) is not None and not value.dim():
        return known  # type: ignore[no-any-return]
    plain = value.detach().as_subclass(Tensor)
    dtype = dtype if plain.is_floating_point() else None
    if plain.numel() <= _FEW:
        return value_of(repr(plain.to_dense().to(dtype or plain.dtype).tolist()))
    return hash((plain.shape, checksum(plain, dtype)))


def set_to(tensor: Any, value: Any) -> None:
    """Record that the sharded tensor has got another tensor's values, whole or sharded."""
    if is_kept(tensor):
        cell_of(tensor).record(_copied(tensor, value))


def record(result: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Record that the op with these arguments has made the sharded result, or written to it."""
    if not is_kept(result):
        return
    if name in _COPY and len(args) > 1:
        cell_of(result).record(_copied(result, args[1]))
    elif name in _MOVE or (name in _CONVERT and result.dtype == args[0].dtype):
        cell_of(result).record(value_of(args[0]))
    elif name in _CONVERT:
        cell_of(result).record(value_of([args[0], result.dtype]))
    else:
        record_fill(result, name, args[1:] if name in _FILL else args, kwargs)


def record_fill(result: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Record values that follow from these arguments alone."""
    if is_kept(result):
        options = [value for key, value in kwargs.items() if key not in ("device", "out")]
        cell_of(result).record(value_of([name, *args, *options]))


def record_each(
    results: Sequence[Any], name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> None:
    """`record` for a foreach op. The results that are not sharded are `None`."""
    if not any(is_kept(result) for result in results if result is not None):
        return
    if name.startswith(("_fused_", "_amp_")):
        # These ops' plain operands are counters and flags, and hashing them would wait for the GPU.
        args = [value for value in args if isinstance(value, list | tuple)]
        args = [values for values in args if values and isinstance(values[0], DTensor)]
        kwargs = {key: value for key, value in kwargs.items() if not isinstance(value, Tensor)}
    args = args[1:] if name in _FILL else args
    lists = [value for value in args if isinstance(value, list | tuple)]
    others = [value for value in args if not isinstance(value, list | tuple)]
    shared = value_of([name, *others, *kwargs.values()])
    for index, result in enumerate(results):
        if result is None:
            continue
        if name in _COPY:
            cell_of(result).record(_copied(result, args[1][index]))
        else:
            cell_of(result).record(hash((shared, *[value_of(values[index]) for values in lists])))


def as_facts(tensors: Iterable[Any]) -> dict[str, str]:
    """Describe these tensors' histories, for a call that all ranks must make alike."""
    origins = ((tensor, getattr(tensor, "_origin", None)) for tensor in tensors)
    shared = [tensor for tensor, origin in origins if origin and not origin.spec.is_own_expert]
    return {desync.HISTORY: str(value_of(shared))}


def _copied(target: Any, source: Any) -> int:
    # A rank's own file from stage 1 or 2 has the others' rows in the compute dtype only.
    dtype = target._origin.spec.dtype
    return value_of(source, dtype if dtype.is_floating_point else None)
