"""Finds the `ShardedUpdate` of an optimizer, or the reason why it cannot step shards."""

from collections.abc import Mapping
from dataclasses import replace

from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from zerograph.errors import UnsupportedError
from zerograph.optim.adafactor import TorchAdafactorUpdate, TransformersAdafactorUpdate
from zerograph.optim.eight_bit import BitsAndBytesUpdate, TorchAOUpdate
from zerograph.optim.muon import MuonUpdate
from zerograph.optim.muon_with_adam import MuonWithAdamUpdate
from zerograph.optim.sharded_update import Member, ShardedUpdate, members_of
from zerograph.sharding.footprint import OptimizerFootprint
from zerograph.sharding.placement import ON_DEVICE
from zerograph.state import ZeroState, lookup

_UPDATES: tuple[type[ShardedUpdate], ...] = (
    MuonUpdate,
    MuonWithAdamUpdate,
    TorchAdafactorUpdate,
    TransformersAdafactorUpdate,
    BitsAndBytesUpdate,
    TorchAOUpdate,
)
_NEED_WHOLE_TENSORS = "LBFGS", "SparseAdam"
# Another library's class of this name, or a subclass with its own step, may compute anything.
_KNOWN_STEPS_ONLY = "Muon", "Adafactor", "Optimizer8bit"


def update_of(optimizer: Optimizer) -> ShardedUpdate | None:
    """Return the optimizer's update, or `None` if its own step is to run on the shards."""
    kind = type(optimizer)
    return next((update(optimizer) for update in _UPDATES if update.replaces(kind)), None)


def _whole_tensor_problem(kind: type) -> str | None:
    """Return why this kind of optimizer cannot step shards, or `None` if it can."""
    names = {base.__name__ for base in kind.__mro__}
    start = f"{kind.__name__} needs whole tensors, and each rank holds only a shard."
    if not names.isdisjoint(_NEED_WHOLE_TENSORS):
        return f"{start} Use an elementwise optimizer such as AdamW, or stage 0."
    if names.isdisjoint(_KNOWN_STEPS_ONLY) or any(update.replaces(kind) for update in _UPDATES):
        return None
    return (
        f"{start} zerograph shards the steps of torch's Muon and Adafactor, transformers' "
        "Adafactor and bitsandbytes' optimizers, and this class has another. Use one of those, "
        "or stage 0."
    )


def problem_with(optimizer: Optimizer, *, offloads: bool) -> str | None:
    """Return why this optimizer cannot step shards, which may be offloaded, or `None` if it can."""
    if (update := update_of(optimizer)) is None:
        return _whole_tensor_problem(type(optimizer))
    if offloads and not update.can_be_offloaded():
        return (
            f"{type(optimizer).__name__} cannot step offloaded parameters, which are updated in "
            "runs that cut across its rows and blocks. Turn off 'offload_optimizer', "
            "'offload_param' and 'zenflow', or use AdamW."
        )
    return update.problem()


def require_supported(optimizer: Optimizer) -> None:
    """Raise if the optimizer has shards that it cannot step."""
    trained = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
    sharded = [param for p in trained if isinstance(p, DTensor) and (param := lookup(p))]
    offloads = any(param.spec.placement != ON_DEVICE for param in sharded)
    if sharded and (problem := problem_with(optimizer, offloads=offloads)):
        raise UnsupportedError(problem)
    split = next((param.spec.name for param in sharded if param.model_parallel), None)
    if split and (update := update_of(optimizer)) and not update.takes_model_parallel:
        raise UnsupportedError(
            f"{type(optimizer).__name__} cannot step '{split}', which tensor or expert parallelism "
            "has split across its rows and blocks. Use AdamW or Muon."
        )


def with_update(
    footprint: OptimizerFootprint, update: ShardedUpdate, members: Mapping[int, Member]
) -> OptimizerFootprint:
    """Add what an update keeps and sends for these parameters of one model, by their indices."""
    trained = {index: m for index, m in sorted(members.items()) if m.parameter.requires_grad}
    tensors = {
        index: tuple(update.state_specs(member.spec, update.new_keys(member)).values())
        for index, member in trained.items()
        if member.spec.placement == ON_DEVICE
    }
    sent = dict(footprint.sent)
    sending = {index: member for index, member in trained.items() if update.communicates(member)}
    for mesh_dim in {member.spec.sharding.shard_group for member in sending.values()}:
        alike = {i: m for i, m in sending.items() if m.spec.sharding.shard_group == mesh_dim}
        counts = update.sent_bytes(list(alike.values()))
        sent |= {index: (mesh_dim, count) for index, count in zip(alike, counts, strict=True)}
    return replace(footprint, tensors={**footprint.tensors, **tensors}, sent=sent)


def with_optimizer(
    footprint: OptimizerFootprint, optimizer: Optimizer, zero_state: ZeroState
) -> OptimizerFootprint:
    """Add what the optimizer keeps and sends for a model, if it has a `ShardedUpdate`."""
    update = update_of(optimizer)
    if update is None or update.problem():
        return footprint
    members = {
        member.sharded.index: member
        for member in members_of(optimizer)
        if member.sharded is not None and member.sharded.zero_state is zero_state
    }
    return with_update(footprint, update, members)
