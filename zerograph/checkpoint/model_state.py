"""Saves and loads a model's parameters and buffers."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from zerograph import _torch
from zerograph.checkpoint import codec
from zerograph.checkpoint.stored import LazyTensor, Save
from zerograph.checkpoint.writing import Chunk, Part, plain_values
from zerograph.offload import files
from zerograph.sharded_param import ShardedParam
from zerograph.sharding.boxes import box_of, slices_of
from zerograph.sharding.layout import ParamSpec
from zerograph.state import ZeroState, lookup
from zerograph.unshard.copies import fingerprint


def specs_of(zero_state: ZeroState) -> dict[int, ParamSpec]:
    """Map the `id` of each parameter to its `ParamSpec`."""
    return dict(zip(map(id, zero_state.params), zero_state.layout.specs, strict=True))


def add_shard(part: Part, key: str, tensor: Tensor, spec: ParamSpec) -> None:
    """Add a parameter, or a tensor sharded like it. Only the first of equal copies is written."""
    sharding, rank, split = spec.sharding, part.data_parallel_rank, spec.model_parallel
    local = plain_values(f"'{key}'", _torch.local_tensor(tensor))
    # ZenFlow's state may have fewer columns than its parameter.
    spec = spec if split else replace(spec, shape=tuple(tensor.shape))
    if not isinstance(tensor, DTensor):
        local = spec.shard_of(local, rank)
    copies = sharding.replicate_group if spec.travels else sharding.data_parallel_group
    if copies.position(rank) or not (split.is_first_copy if split else part.is_in_first_group):
        return
    if not tensor.numel():
        part.tensors[key] = [Chunk.whole(local.new_empty(spec.full_shape))]
    elif boxes := spec.boxes(rank):
        pieces = [local[slices_of(own)] for _, own in boxes] if len(boxes) > 1 else [local]
        part.tensors[key] = [
            Chunk(piece, spec.full_shape, tuple(side.start for side in box))
            for piece, (box, _) in zip(pieces, boxes, strict=True)
        ]


def read_shard(stored: LazyTensor, spec: ParamSpec, rank: int) -> Tensor:
    """Read this rank's shard, however the tensor was sharded in the save."""
    if spec.model_parallel is None:
        extent = spec.extent(rank) if spec.sharded else None
        return stored.read(box_of(stored.shape, spec.dim, extent))
    shape = spec.shard_of(torch.empty(spec.shape, device="meta"), rank).shape
    shard = torch.empty(shape, dtype=stored.dtype, device="cpu")
    for box, own in spec.boxes(rank):
        shard[slices_of(own)] = stored.read(box)
    return shard


def write_into(target: Tensor, values: Tensor) -> None:
    """Overwrite this rank's part of a tensor, on whichever tier it lies."""
    local = _torch.local_tensor(target)
    if files.is_in_file(local):
        files.store(local.view(-1), values.reshape(-1))
    else:
        local.copy_(values)


def buffer_prints(state: Mapping[str, Any]) -> dict[str, Any]:
    """Fingerprint the buffers, so that those that are equal on all ranks are written once."""
    return {n: fingerprint(v) for n, v in state.items() if type(v) is Tensor and not v.is_sparse}


def collect(
    part: Part, state: Mapping[str, Any], prints: Sequence[Any], zero_state: ZeroState, frozen: bool
) -> None:
    """Add a model's `state_dict()`, given all ranks' `buffer_prints`."""
    specs, rank, keep = specs_of(zero_state), part.rank, part.keep
    entries: dict[str, Any] = {}
    first_names: dict[int, str] = {}
    for name, value in state.items():
        if (spec := specs.get(id(value))) is not None:
            key = f"model.{first_names.setdefault(id(value), name)}"
            if not (frozen or value.requires_grad):
                entries[name] = {"parameter": None}
                continue
            add_shard(part, key, value, spec)
            marks = {"frozen": not value.requires_grad, "quantized": spec.quantized}
            marks["widened"] = not value.requires_grad and value.dtype != spec.dtype
            entries[name] = {"parameter": key} | {k: mark for k, mark in marks.items() if mark}
        elif name in prints[rank]:
            holders = [other for other, own in enumerate(prints) if name in own]
            writer = next(other for other in holders if prints[other][name] == prints[rank][name])
            key = f"model.{name}" if writer == holders[0] else f"rank-{writer}.model.{name}"
            entries[name] = {"value": {"tensor": key}}
            if writer == rank:
                part.tensors[key] = [Chunk.whole(value.detach())]
        else:
            entries[name] = {"value": codec.encode(value, f"The model's '{name}'", keep)}
    part.state["model"] = entries


class Weights:
    """One rank's model state in a save. The constructor checks that it fits the model."""

    def __init__(self, save: Save, model: nn.Module, zero_state: ZeroState, strict: bool) -> None:
        entries, specs = save.table("model", zero_state.all_ranks.rank), specs_of(zero_state)
        state = model.state_dict(keep_vars=True)
        self.names, self.saved_names = set(state), set(entries)
        self._model, self._rank = model, zero_state.rank
        self._parameters: dict[ShardedParam, Any] = {}  # each with its tensor in the save
        self._others: dict[str, Any] = {}
        self._wide: set[int] = set()  # the ids of the parameters that need full precision
        for name, value in state.items():
            entry = entries.get(name)
            if entry == {"parameter": None} and not getattr(value, "requires_grad", True):
                continue
            if entry is None or entry == {"parameter": None}:
                if strict:
                    raise save.misfit(f"has no '{name}'")
                continue
            stored, spec = save.tensor_of(entry), specs.get(id(value))
            forms = entry.get("quantized"), spec and spec.quantized
            if forms[0] != forms[1]:
                theirs, ours = (form or "plain values" for form in forms)
                raise save.misfit(f"has '{name}' as {theirs}, and this model as {ours}")
            if isinstance(value, Tensor):
                if stored is None or (isinstance(value, DTensor) and spec is None):
                    raise save.misfit(f"has another kind of thing as '{name}'")
                if not _fits(stored, value):
                    theirs, ours = (f"{tuple(t.shape)} {t.dtype}" for t in (stored, value))
                    raise save.misfit(f"has '{name}' as {theirs}, and this model as {ours}")
            if spec is None or (sharded := lookup(value)) is None:
                self._others[name] = stored.read() if stored else save.decode(entry["value"])
            elif self._parameters.setdefault(sharded, stored) is not stored:
                raise save.misfit(f"has a '{name}' of its own, which this model ties to another")
            elif entry.get("widened") or value.requires_grad:
                self._wide.add(id(value))

    def apply(self, trained: Collection[int]) -> None:
        """Write the values. The parameters with these ids keep their precision even if frozen."""
        for sharded, stored in self._parameters.items():
            master, spec = sharded.master, sharded.spec
            would_round = master.dtype not in (stored.dtype, spec.master_dtype)
            if would_round and (id(master) in self._wide or id(master) in trained):
                sharded.widen()
            write_into(master, read_shard(stored, spec, self._rank))
            torch.autograd.graph.increment_version(master)
            sharded.forget_edits()
        if self._others:
            self._model.load_state_dict(self._others, strict=False)


def _fits(stored: LazyTensor, value: Tensor) -> bool:
    are_floats = stored.dtype.is_floating_point and value.is_floating_point()
    return stored.shape == value.shape and (are_floats or stored.dtype == value.dtype)
