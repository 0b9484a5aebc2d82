"""The engine's checkpoint methods: DeepSpeed's folders and counters around `zerograph.save`."""

import contextlib
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

import zerograph
from zerograph.capture.lookup import zero_state_of
from zerograph.checkpoint import codec, export, folders
from zerograph.checkpoint.collective import begin, failing_on_all_ranks
from zerograph.checkpoint.foreign.deepspeed_save import COUNTERS, LATEST
from zerograph.checkpoint.reading import contents, holds_checkpoint
from zerograph.checkpoint.tensor_files import Write
from zerograph.errors import CheckpointError, UnsupportedError
from zerograph.offload import files

if TYPE_CHECKING:
    from zerograph.deepspeed.engine import DeepSpeedEngine

Folder = str | os.PathLike[str]


def save_checkpoint(
    self: "DeepSpeedEngine",
    save_dir: Folder,
    tag: Any = None,
    client_state: Mapping[str, Any] | None = None,
    save_latest: bool = True,
    exclude_frozen_parameters: bool = False,
) -> bool:
    """Save to `save_dir/tag`, and then name that in `save_dir/latest`. It is collective."""
    tag = f"global_step{self.global_steps}" if tag is None else str(tag)
    counters = {name: getattr(self, name) for name in (*COUNTERS, "micro_steps")}
    path, frozen = Path(save_dir, tag), not exclude_frozen_parameters
    begin(zero_state_of(self), "save_checkpoint", path)
    with failing_on_all_ranks(zero_state_of(self), "Nothing was saved."):
        codec.require_bounded(client_state, "'client_state'")
        extra = {"engine": counters, "client_state": dict(codec.simplified(client_state or {}))}
    zerograph.save(path, self.module, self.optimizer, self.lr_scheduler, extra, frozen=frozen)
    with failing_on_all_ranks(zero_state_of(self), f"The checkpoint itself is whole, at {path}."):
        if save_latest and zero_state_of(self).all_ranks.rank == 0:
            folders.write_durably(Path(save_dir, LATEST), tag.encode())
            folders.sync(Path(save_dir))
    return True


def load_checkpoint(
    self: "DeepSpeedEngine",
    load_dir: Folder,
    tag: Any = None,
    load_module_strict: bool = True,
    load_optimizer_states: bool = True,
    load_lr_scheduler_states: bool = True,
    load_module_only: bool = False,
    custom_load_fn: None = None,
) -> tuple[str | None, dict[str, Any] | None]:
    """Return the path and the client's state, or `(None, None)` if nothing was saved yet.

    It also takes DeepSpeed's own checkpoints, and all others that `zerograph.load` reads.
    """
    if custom_load_fn is not None:
        raise UnsupportedError("'custom_load_fn' would get shards. Use load_module_strict=False.")
    zero_state, latest = zero_state_of(self), Path(load_dir, LATEST)
    begin(zero_state, "load_checkpoint", Path(load_dir), uses_values=False)
    with failing_on_all_ranks(zero_state, "Nothing was loaded."):
        if tag is None and latest.exists():
            tag = latest.read_text().strip()
        path = Path(load_dir, "" if tag is None else str(tag))
        held = contents(path) if tag is not None or holds_checkpoint(path) else None
        if held is None and (tags := [t.name for t in path.glob("*") if holds_checkpoint(t)]):
            # A job that began again from its first step would overwrite them.
            raise CheckpointError(
                f"There is no {latest} to say which of the tags {sorted(tags)} to load. Pass 'tag'."
            )
    views = zero_state.all_ranks.coordinator.all_gather_object(held is not None)
    if len(set(views)) > 1:
        raise CheckpointError(
            f"Only some ranks see a checkpoint in {load_dir}. Give a folder that all ranks share."
        )
    if held is None:
        warnings.warn(f"There is no {latest}, so no checkpoint is loaded.", stacklevel=2)
        return None, None
    resumes = not load_module_only
    optimizer = self.optimizer if resumes and load_optimizer_states else None
    scheduler = self.lr_scheduler if resumes and load_lr_scheduler_states else None
    if scheduler is not None and "scheduler" not in held:
        raise CheckpointError(
            f"{path} has no scheduler, so the engine's would begin again at its first step. "
            "If it should, pass load_lr_scheduler_states=False."
        )
    parts = self.module, optimizer, scheduler
    extra = zerograph.load(path, *parts, strict=load_module_strict, random_state=resumes)
    zero_state.drop_gradients()
    if "counters" in held:
        client_state = extra
        counters = {name: extra[name] for name in COUNTERS if name in extra}
        counters["micro_steps"] = extra["global_steps"] * self.gradient_accumulation_steps()
    elif is_engine_extra(extra):
        counters, client_state = extra["engine"], extra["client_state"]
    else:
        return str(path), extra
    if resumes:
        for name in counters:
            setattr(self, name, counters[name])
    # Gradients are not saved, so a step that was under way begins again.
    self.micro_steps -= self.micro_steps % self.gradient_accumulation_steps()
    return str(path), {**counters, **client_state}


def is_engine_extra(extra: Any) -> bool:
    """Whether this is the `extra` of a save that `save_checkpoint` has made."""
    return isinstance(extra, dict) and extra.keys() == {"engine", "client_state"}


def save_16bit_model(
    self: "DeepSpeedEngine",
    save_dir: Folder,
    save_filename: str = "pytorch_model.bin",
    exclude_frozen_parameters: bool = False,
) -> bool:
    """Write the whole state dict in the compute dtype, for `torch.load`. It is collective."""
    zero_state, path = zero_state_of(self), Path(save_dir, save_filename)
    begin(zero_state, "save_16bit_model", path)
    kinds = export.whole_kinds(zero_state, self.module, zero_state.config.compute_dtype)
    if exclude_frozen_parameters:
        named = self.module.named_parameters(remove_duplicate=False)
        frozen = [name for name, parameter in named if not parameter.requires_grad]
        for name in set().union(*zero_state.all_ranks.coordinator.all_gather_object(frozen)):
            kinds.pop(name, None)
    kept = f"An earlier {path} is kept."
    export.stream(zero_state, self.module, kinds, _pickle_writer(path, kinds), kept)
    return True


@contextlib.contextmanager
def _pickle_writer(path: Path, kinds: Mapping[str, torch.Tensor]) -> Iterator[Write]:
    """`torch.save` takes all tensors at once, so they wait in a temporary file."""
    (folder := files.Folder(path.parent)).prepare()
    buffers = folder.reserve([(kind.shape, kind.dtype) for kind in kinds.values()])
    state = dict(zip(kinds, buffers, strict=True))
    yield lambda name, whole: files.store(state[name].view(-1), whole.reshape(-1))
    torch.save(state, draft := folders.unfinished(path.parent, path.name))
    folders.sync(draft)
    draft.replace(path)
