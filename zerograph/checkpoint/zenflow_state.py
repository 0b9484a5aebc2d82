"""Reads what ZenFlow has saved for a matrix, into a job with ZenFlow or without."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from zerograph import _torch
from zerograph.checkpoint.model_state import read_shard, write_into
from zerograph.checkpoint.stored import LazyTensor
from zerograph.offload import files
from zerograph.optim import adam, zenflow_columns
from zerograph.optim.update import Member
from zerograph.sharding.boxes import Box, slices_of
from zerograph.sharding.layout import ParamSpec
from zerograph.state import ZeroState


def with_all_columns(stored: LazyTensor, picked: Tensor, shape: tuple[int, ...]) -> LazyTensor:
    """Give the unpicked columns their matrix's shape, if they are stored without the others."""
    unpicked = ~picked.cpu()
    if stored.shape != (shape[0], int(unpicked.sum())):
        return stored

    def read(box: Box) -> Tensor:
        rows = torch.zeros(len(box[0]), len(unpicked), dtype=stored.dtype, device="cpu")
        rows[:, unpicked] = stored.read([box[0], range(stored.shape[1])])
        return rows.view(len(rows), *shape[1:])[:, *slices_of(box[1:])]

    return LazyTensor(shape, stored.dtype, read)


def resumed(zero_state: ZeroState, spec: ParamSpec, saved: Mapping[str, Any]) -> dict[str, Any]:
    """Return the saved entries as ZenFlow keeps them, with this rank's unpicked columns."""
    state, own = dict(saved), zenflow_columns.OwnColumns(spec, zero_state.rank)
    for key in filter(saved.get, zenflow_columns.UNPICKED):
        shard = read_shard(saved[key], spec, zero_state.rank)
        local = shard.flatten(1)[:, ~own.of(saved["picked"])].contiguous()
        local = local.to(zero_state.device) if key == "pending" else local
        state[key] = zenflow_columns.wrap_unpicked(zero_state, spec, local)
    return state


def finish(member: Member, state: Mapping[str, Any], saved: Mapping[str, Any], rank: int) -> None:
    """Apply the postponed work to a loaded master and its moments, in a job without ZenFlow."""
    spec, shape = member.spec, member.spec.full_shape
    shards = {**saved, "step": state["step"]}
    for key in filter(saved.get, zenflow_columns.UNPICKED):
        shards[key] = read_shard(saved[key], spec, rank)
    for key in ("picked", "column_steps"):
        shards[key] = spec.shard_of(saved[key].view(shape[1:]).expand(shape), rank)
    targets = {"master": member.parameter, **{key: state[key] for key in adam.MOMENTS}}
    for key, target in targets.items():
        shards[key] = files.resident(_torch.local_tensor(target)).cpu()
    zenflow_columns.finish(shards["master"], shards, adam.settings_of(member.group))
    for key, target in targets.items():
        write_into(target, shards[key])
    torch.autograd.graph.increment_version(member.parameter)
