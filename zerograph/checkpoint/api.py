"""`zerograph.save` and `zerograph.load`."""

import contextlib
import copy
import functools
import os
import random
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from zerograph.capture.lookup import unwrapped, zero_state_of
from zerograph.checkpoint import codec, folders, model_state, optimizer_state, reading, writing
from zerograph.checkpoint.collective import BackgroundSave, begin, failing_on_all_ranks
from zerograph.checkpoint.stored import Save
from zerograph.checkpoint.tensor_files import describe
from zerograph.coordination.coordinator import Coordinator, raise_on_all_ranks
from zerograph.coordination.interrupts import interrupts
from zerograph.errors import CheckpointError, ConfigError, ZerographError, bad_value
from zerograph.state import ZeroState

_AS_BEFORE = "The path holds what it held before."
_UNCHANGED = "Nothing was loaded."
_HALF_LOADED = "A checkpoint was loaded only in part. Load it again."


@interrupts.held()
def save(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None = None,
    scheduler: Any = None,
    extra: Any = None,
    *,
    keep: int = 1,
    background: bool = False,
    frozen: bool = True,
) -> BackgroundSave | None:
    """Write a checkpoint, each rank its own shards. All ranks call this together.

    Whatever happens meanwhile, the path loads either what it held before or the new one.

    Args:
        path: A folder that all ranks share.
        optimizer: A plain one or a `zerograph.Optimizer`, or a list such as of Muon and AdamW.
        scheduler: Anything with `state_dict` and `load_state_dict`, or a list of such.
        extra: This rank's numbers, strings, containers, tensors and arrays, for `load` to return.
        keep: How many saves stay in the path, this one included.
        background: Copy the shards to the host, and return while a thread writes them. A failure
            that neither `wait` nor a later call raises makes the process exit with status 1.
        frozen: Whether parameters that do not train are saved too.
    """
    if type(keep) is not int or keep < 1:
        raise ConfigError(bad_value("keep", keep, "an integer, 1 or more"))
    zero_state = zero_state_of(model, provisional=True)
    model, path = unwrapped(model), Path(path).expanduser().absolute()
    rank, coordinator = zero_state.all_ranks.rank, zero_state.all_ranks.coordinator
    begin(zero_state, "zerograph.save", path, optimizer, scheduler, keep, background, frozen)
    state = model.state_dict(keep_vars=True)
    prints = coordinator.all_gather_object(model_state.buffer_prints(state))
    with failing_on_all_ranks(zero_state, _AS_BEFORE):
        is_first = zero_state.coordinator.ranks[0] == coordinator.ranks[0]
        part = writing.Part(rank, zero_state.rank, is_first)
        model_state.collect(part, state, prints, zero_state, frozen)
        for table, each in optimizer_state.by_table(optimizer).items():
            zero_state.fold_states()
            optimizer_state.collect(part, table, each, model)
        _add_values(part, zero_state.device, _as_one(scheduler), extra)
        if rank == 0:
            part.state["export"] = _description_of(model)
        part = part.snapshot() if background else part
    with failing_on_all_ranks(zero_state, _AS_BEFORE):
        name = folders.begin(path) if rank == 0 else None
    folder = path / coordinator.all_gather_object(name)[0]
    if not background:
        _write(folder, part, keep, coordinator)
        return None
    return BackgroundSave(zero_state, path, functools.partial(_write, folder, part, keep))


def _write(folder: Path, part: writing.Part, keep: int, coordinator: Coordinator) -> None:
    """Write all ranks' parts, and make the folder the newest save. It is collective."""
    try:
        with raise_on_all_ranks(coordinator, _AS_BEFORE, CheckpointError):
            own = writing.write_part(folder, part)
        seals = coordinator.all_gather_object({name: tuple(seal) for name, seal in own.items()})
        with raise_on_all_ranks(coordinator, _AS_BEFORE, CheckpointError):
            if part.rank == 0:
                writing.finish(folder, seals, keep)
    except ZerographError:
        # Only the first rank knows that it is not renaming the folder at this moment.
        if part.rank == 0:
            shutil.rmtree(folder, ignore_errors=True)
        raise


def load(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None = None,
    scheduler: Any = None,
    *,
    strict: bool = True,
    random_state: bool = True,
    keys: str | Sequence[str] = (),
) -> Any:
    """Load a checkpoint from any world size and stage, and return its `extra`. It is collective.

    All files and shapes are checked before anything is changed.

    Args:
        path: What `save` was given, or one of the saves in it. Or a checkpoint of DeepSpeed's or
            FSDP2's, whose `extra` is all that it has beside the model and the optimizer.
        optimizer: An optimizer with the saved one's parameters, in the same groups.
        scheduler: A scheduler of the saved one's class.
        strict: Whether the model and the checkpoint must have the same names.
        random_state: Whether torch's, NumPy's and Python's generators are restored.
        keys: Which entries to load from an FSDP2 checkpoint that has several models, optimizers or
            schedulers, such as `"ema"` or `["net", "optimizers.0"]`.
    """
    zero_state = zero_state_of(model)
    model, path = unwrapped(model), Path(path).expanduser().absolute()
    rank, coordinator = zero_state.all_ranks.rank, zero_state.all_ranks.coordinator
    arguments = optimizer, scheduler, strict, repr(keys)
    begin(zero_state, "zerograph.load", path, *arguments, uses_values=False)
    with failing_on_all_ranks(zero_state, _UNCHANGED):
        found = str(reading.locate(path)) if rank == 0 else None
    folder = Path(coordinator.all_gather_object(found)[0])
    with failing_on_all_ranks(zero_state, _UNCHANGED):
        stored = reading.open_save(folder, rank, [keys] if isinstance(keys, str) else keys)
        stored.verify(rank, zero_state.all_ranks.size)
    with failing_on_all_ranks(zero_state, _UNCHANGED), torch.inference_mode(False), torch.no_grad():
        zero_state.reload_states()
        # After a failed step, folding ZenFlow's state would only raise again.
        with contextlib.suppress(Exception):
            zero_state.fold_states()
        optimizers = optimizer_state.by_table(optimizer)
        stored.fit(model, optimizers.get("optimizer"))
        weights = model_state.Weights(stored, model, zero_state, strict)
        states = [
            optimizer_state.OptimizerState(stored, table, each, model, zero_state)
            for table, each in optimizers.items()
        ]
        extra, generators = stored.extra(rank), stored.decode(stored.part_of(rank).get("random"))
    pieces: Sequence[Any] = [weights, *states] if strict else states
    for piece in pieces:
        # A rank has only its own experts.
        names = coordinator.all_gather_object(sorted(piece.names))
        if spare := piece.saved_names.difference(*names):
            raise stored.misfit(f"has '{min(spare)}', which is not here")

    if scheduler is not None:
        _load_scheduler(zero_state, stored, _as_one(scheduler))
    earlier = zero_state.damage
    zero_state.set_damage(_HALF_LOADED)
    with failing_on_all_ranks(zero_state, _HALF_LOADED), torch.no_grad():
        weights.apply(trained={key for state in states for key in state.trained})
        for state in states:
            state.apply()
        if random_state and generators is not None:
            _set_random_state(generators, zero_state.device)
    # Weights alone do not mend an optimizer that has taken half a step.
    zero_state.set_damage(None if optimizer is not None or earlier == _HALF_LOADED else earlier)
    zero_state.gather_ahead("zerograph.load")
    return extra


class Schedulers(list[Any]):
    """Several schedulers, which are saved and loaded as one."""

    def state_dict(self) -> list[Any]:
        return [(type(each).__name__, each.state_dict()) for each in self]

    def load_state_dict(self, states: list[Any]) -> None:
        theirs, ours = [kind for kind, _ in states], [type(each).__name__ for each in self]
        if theirs != ours:
            raise CheckpointError(f"The save has the schedulers {theirs}, and these are {ours}.")
        for each, (_, state) in zip(self, states, strict=True):
            each.load_state_dict(state)


def _as_one(scheduler: Any) -> Any:
    return Schedulers(scheduler) if isinstance(scheduler, list | tuple) else scheduler


def _add_values(part: writing.Part, device: torch.device, scheduler: Any, extra: Any) -> None:
    codec.require_bounded(extra, "'extra'")
    part.state["extra"] = codec.encode(extra, "'extra'", part.keep)
    part.state["random"] = codec.encode(_random_state(device), "random", part.keep)
    if scheduler is not None:
        state = codec.encode(scheduler.state_dict(), "The scheduler's state", part.keep)
        part.state["scheduler"] = {"class": type(scheduler).__name__, "state": state}


def _description_of(model: nn.Module) -> dict[str, Any]:
    try:
        return describe(model)._asdict()
    except Exception as error:
        # A model that cannot be exported must still get its checkpoint.
        return {"error": f"{type(error).__name__}: {error}"}


def _load_scheduler(zero_state: ZeroState, stored: Save, scheduler: Any) -> None:
    """Load the scheduler's state, and restore the old one if that fails on any rank."""
    before = copy.deepcopy(scheduler.state_dict())
    try:
        with failing_on_all_ranks(zero_state, _UNCHANGED):
            scheduler.load_state_dict(stored.scheduler_state(scheduler))
    except CheckpointError:
        scheduler.load_state_dict(before)
        raise


def _random_state(device: torch.device) -> dict[str, Any]:
    state = {"python": random.getstate(), "numpy": np.random.get_state(legacy=False)}
    state |= {"cpu": torch.get_rng_state()}
    return state | ({"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {})


def _set_random_state(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], device)
