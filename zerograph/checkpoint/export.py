"""`zerograph.export`, from a model or from a checkpoint."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from zerograph.capture.lookup import unwrapped, zero_state_of
from zerograph.checkpoint import reading
from zerograph.checkpoint.collective import begin, failing_on_all_ranks
from zerograph.checkpoint.model_state import key_of, specs_of
from zerograph.checkpoint.tensor_files import (
    Description,
    Kind,
    Piece,
    TensorFiles,
    cut,
    describe,
    needs_its_own_method,
)
from zerograph.errors import CheckpointError
from zerograph.sharding.mesh import MeshDim
from zerograph.state import ZeroState

_KEPT = "An earlier export in the folder is kept."


def export(
    model: nn.Module, folder: str | os.PathLike[str], *, dtype: torch.dtype | None = None
) -> None:
    """Write safetensors that `from_pretrained` reads, or a PEFT model's adapter. It is collective.

    The first rank writes, and holds one tensor at a time.

    Args:
        model: A compiled model.
        folder: The folder to write.
        dtype: The dtype of the floating parameters. By default it is the masters'.
    """
    zero_state = zero_state_of(model, provisional=True)
    model, folder = unwrapped(model), Path(folder).expanduser()
    zero_state.require_consistent()
    begin(zero_state, "zerograph.export", folder)
    coordinator, writes = zero_state.all_ranks.coordinator, zero_state.all_ranks.rank == 0
    kinds = whole_kinds(zero_state, model, dtype)
    pieces: dict[str, list[Piece]] = {}
    with failing_on_all_ranks(zero_state, _KEPT):
        is_computed = needs_its_own_method(model) and dtype is None
        if writes and not is_computed:
            description = describe(model)
            pieces = description.pieces(kinds)
            files = TensorFiles(folder, description, _kinds_of(pieces, kinds))
    if is_computed:
        with failing_on_all_ranks(zero_state, ""):
            if writes or zero_state.config.stage > 0:
                model.save_pretrained(folder)  # type: ignore[operator]
        return
    try:
        failure = stream(
            zero_state,
            model,
            set(coordinator.all_gather_object(list(pieces))[0]),
            lambda name, whole: _write(files, pieces[name], whole),
        )
        with failing_on_all_ranks(zero_state, _KEPT):
            if failure is not None:
                raise failure
            if writes:
                files.finish()
    finally:
        if writes:
            files.discard()


def export_checkpoint(
    path: Path, folder: Path, dtype: torch.dtype | None = None, keys: Sequence[str] = ()
) -> int:
    """Export from a checkpoint, in one process, and return the number of tensors."""
    save = reading.open_alone(path, keys)
    if "error" in (fields := save.parts[0]["export"]):
        raise CheckpointError(f"The model of {save.folder} cannot be exported: {fields['error']}")
    description, entries = Description(**fields), save.united("model")
    pieces, stored, kinds = description.pieces(entries), {}, {}
    for name in pieces:
        entry = entries[name]
        if entry == {"parameter": None}:
            raise CheckpointError(
                f"{save.folder} was saved without the frozen '{name}'. Load it into its model, and "
                "call zerograph.export."
            )
        if key := key_of(entry):
            stored[name], kinds[name] = (
                key,
                _cast(save.kind_of(key), "parameter" in entry and dtype),
            )
    written = _kinds_of({name: pieces[name] for name in stored}, kinds)
    files = TensorFiles(folder, description, written)
    try:
        for name, key in stored.items():
            _write(files, pieces[name], save.tensor(key))
        files.finish()
    finally:
        files.discard()
    return len(written)


def _kinds_of(pieces: Mapping[str, list[Piece]], kinds: Mapping[str, Kind]) -> dict[str, Kind]:
    return {
        new: kinds[name] if geometry is None else (tuple(geometry[0]), kinds[name][1])
        for name, own in pieces.items()
        for new, geometry in own
    }


def _write(files: TensorFiles, pieces: list[Piece], whole: Tensor) -> None:
    for name, geometry in pieces:
        files.write(name, cut(whole, geometry))


def whole_kinds(
    zero_state: ZeroState, model: nn.Module, dtype: torch.dtype | None
) -> dict[str, Kind]:
    """Return the shapes and dtypes of the state dict, with all ranks' experts. It is collective."""
    return {
        name: _cast((tuple(value.shape), value.dtype), isinstance(value, nn.Parameter) and dtype)
        for names, value in _entries(zero_state, model)
        for name in names
    }


def stream(
    zero_state: ZeroState, model: nn.Module, wanted: Any, take: Callable[[str, Tensor], None]
) -> Exception | None:
    """Gather each wanted tensor for `take` on rank 0, and return what `take` raised, if anything.

    It is collective, so a failure must not end it early.
    """
    specs, failure = specs_of(zero_state), None
    for names, value in _entries(zero_state, model):
        if not any(name in wanted for name in names):
            continue
        spec = specs.get(id(value))
        whole = value.detach() if spec is None else zero_state.sharder.whole(value, spec)
        if len(names) > 1:
            whole = zero_state.sharder.join(whole, whole.numel(), MeshDim(len(names)), names[0])
        for name, own in zip(names, whole.reshape(len(names), *value.shape), strict=True):
            if zero_state.all_ranks.rank == 0 and failure is None and name in wanted:
                try:
                    take(name, own)
                except Exception as error:
                    failure = error
    return failure


def _entries(zero_state: ZeroState, model: nn.Module) -> Iterator[tuple[list[str], Tensor]]:
    """Yield each tensor with its name, or with the names of all ranks' experts in its place."""
    state = {k: v for k, v in model.state_dict(keep_vars=True).items() if isinstance(v, Tensor)}
    everyone = zero_state.coordinator.all_gather_object(tuple(state))
    for names, value in zip(
        zip(*dict.fromkeys(everyone), strict=True), state.values(), strict=True
    ):
        yield list(dict.fromkeys(names)), value


def _cast(kind: Kind, dtype: Any) -> Kind:
    return kind[0], dtype if dtype and kind[1].is_floating_point else kind[1]
