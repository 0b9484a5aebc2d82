"""`zerograph.export`, from a model or from a checkpoint."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from zerograph.capture.lookup import unwrapped, zero_state_of
from zerograph.checkpoint import reading, tensor_files
from zerograph.checkpoint.collective import begin, failing_on_all_ranks
from zerograph.checkpoint.model_state import specs_of
from zerograph.checkpoint.tensor_files import Description, Write, meta_like, safetensors_writer
from zerograph.errors import CheckpointError
from zerograph.sharding.mesh import MeshDim
from zerograph.state import ZeroState

_KEPT = "An earlier export in the folder is kept."


def export(
    model: nn.Module, folder: str | os.PathLike[str], *, dtype: torch.dtype | None = None
) -> None:
    """Write safetensors that `from_pretrained` reads, or a PEFT model's adapter. It is collective.

    The first rank writes, and holds one tensor at a time. `dtype` is that of the floating
    parameters, and by default the masters'.
    """
    zero_state = zero_state_of(model, provisional=True)
    model, folder = unwrapped(model), Path(folder).expanduser()
    begin(zero_state, "zerograph.export", folder)
    kinds = whole_kinds(zero_state, model, dtype)
    with failing_on_all_ranks(zero_state, _KEPT):
        is_computed = dtype is None and tensor_files.needs_its_own_method(model)
        description = None if is_computed else tensor_files.describe(model)
    if description is not None:
        writer = safetensors_writer(folder, description, kinds)
        stream(zero_state, model, description.pieces(kinds), writer, _KEPT)
        return
    with failing_on_all_ranks(zero_state, ""):
        if zero_state.all_ranks.rank == 0 or zero_state.config.stage > 0:
            model.save_pretrained(folder)  # type: ignore[operator]


def export_checkpoint(
    path: Path, folder: Path, dtype: torch.dtype | None = None, keys: Sequence[str] = ()
) -> int:
    """Export from a checkpoint, in one process, and return the number of tensors."""
    save = reading.open_alone(path, keys)
    if "error" in (fields := save.parts[0]["export"]):
        raise CheckpointError(f"The model of {save.folder} cannot be exported: {fields['error']}")
    description, entries = Description(**fields), save.table("model")
    pieces, tensors, kinds = description.pieces(entries), {}, {}
    for name in pieces:
        if (entry := entries[name]) == {"parameter": None}:
            raise CheckpointError(
                f"{save.folder} was saved without the frozen '{name}'. Load it into its model, and "
                "call zerograph.export."
            )
        if stored := save.tensor_of(entry):
            tensors[name] = stored
            kinds[name] = meta_like(stored, dtype if "parameter" in entry else None)
    with safetensors_writer(folder, description, kinds) as write:
        for name, stored in tensors.items():
            write(name, stored.read())
    return sum(len(pieces[name]) for name in tensors)


def whole_kinds(
    zero_state: ZeroState, model: nn.Module, dtype: torch.dtype | None
) -> dict[str, Tensor]:
    """Return the state dict as meta tensors, with all ranks' experts. It is collective."""
    return {
        name: meta_like(value, dtype if isinstance(value, nn.Parameter) else None)
        for names, value in _entries(zero_state, model)
        for name in names
    }


def stream(
    zero_state: ZeroState,
    model: nn.Module,
    names: Iterable[str],
    writer: contextlib.AbstractContextManager[Write],
    consequence: str,
) -> None:
    """Gather the tensors that the first rank names for its writer. It is collective."""
    wanted = set(zero_state.all_ranks.coordinator.all_gather_object(list(names))[0])
    specs, failure = specs_of(zero_state), None
    with contextlib.ExitStack() as stack:
        with failing_on_all_ranks(zero_state, consequence):
            write = stack.enter_context(writer) if zero_state.all_ranks.rank == 0 else None
        for own, value in _entries(zero_state, model):
            if wanted.isdisjoint(own):
                continue
            spec = specs.get(id(value))
            whole = value.detach() if spec is None else zero_state.sharder.whole(value, spec)
            if len(own) > 1:
                whole = zero_state.sharder.join(whole, whole.numel(), MeshDim(len(own)), own[0])
            for name, tensor in zip(own, whole.reshape(len(own), *value.shape), strict=True):
                try:
                    if write is not None and failure is None and name in wanted:
                        write(name, tensor)
                except Exception as error:
                    # The other ranks go on gathering, so this one must too.
                    failure = error
        with failing_on_all_ranks(zero_state, consequence):
            if failure is not None:
                raise failure
            stack.close()


def _entries(zero_state: ZeroState, model: nn.Module) -> Iterator[tuple[list[str], Tensor]]:
    """Yield each tensor with its name, or with the names of all ranks' experts in its place."""
    state = {k: v for k, v in model.state_dict(keep_vars=True).items() if isinstance(v, Tensor)}
    everyone = zero_state.coordinator.all_gather_object(tuple(state))
    places = zip(*dict.fromkeys(everyone), strict=True)
    for names, value in zip(places, state.values(), strict=True):
        yield list(dict.fromkeys(names)), value
