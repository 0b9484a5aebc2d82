"""The one place that chooses an optimizer's `Update`. See [Note: an optimizer step]."""

import weakref
from collections.abc import Sequence

from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from zerograph.errors import UnsupportedError
from zerograph.optim.adafactor import TorchAdafactorUpdate, TransformersAdafactorUpdate
from zerograph.optim.adam import AdamUpdate
from zerograph.optim.eight_bit import BitsAndBytesUpdate, TorchAOUpdate
from zerograph.optim.muon import MuonUpdate, MuonWithAdamUpdate
from zerograph.optim.offloaded_update import OffloadedUpdate
from zerograph.optim.update import Update, inherits, members_of, parameters_of
from zerograph.optim.zenflow import ZenFlowUpdate
from zerograph.sharding.footprint import OptimizerFootprint
from zerograph.sharding.layout import ON_DEVICE
from zerograph.state import ZeroState, lookup

_TORCHAO = "step", "_new_buffer", "_subclass_zeros"
_TRANSFORMERS = "step", "_get_lr", "_get_options", "_rms", "_approx_sq_grad"
# The first row applies whose library and class the optimizer has, with these methods unchanged.
_UPDATES: dict[tuple[str, ...], type[Update]] = {
    ("torch", "Adam"): AdamUpdate,
    ("torch", "Muon", "step"): MuonUpdate,
    ("zerograph", "MuonWithAdam", "step"): MuonWithAdamUpdate,
    ("torch", "Adafactor", "step"): TorchAdafactorUpdate,
    ("transformers", "Adafactor", *_TRANSFORMERS): TransformersAdafactorUpdate,
    ("bitsandbytes", "Optimizer8bit", "step"): BitsAndBytesUpdate,
    ("torchao", "Adam8bit", *_TORCHAO): TorchAOUpdate,
    ("torchao", "AdamW8bit", *_TORCHAO): TorchAOUpdate,
}
_chosen: weakref.WeakKeyDictionary[Optimizer, Update] = weakref.WeakKeyDictionary()


def update_of(optimizer: Optimizer) -> Update:
    """Return the update for the optimizer's class, which lives as long as the optimizer."""
    if optimizer not in _chosen:
        kinds = (kind for row, kind in _UPDATES.items() if inherits(type(optimizer), *row))
        _chosen[optimizer] = next(kinds, Update)(optimizer)
    return _chosen[optimizer]


def choose_update(
    optimizer: Optimizer, zero_states: Sequence[ZeroState], latest: Update | None
) -> Update:
    """Choose the update for a `zerograph.Optimizer`, with offload. Its own model is the first.

    A model may have been compiled again since the `latest` choice, unless ZenFlow steps it.
    """
    update = update_of(optimizer)
    if latest is None and zero_states[0].config.zenflow:
        return ZenFlowUpdate(update, zero_states[0])
    if isinstance(latest, ZenFlowUpdate):
        return latest
    offloads = any(zero_state.planner.update.portions for zero_state in zero_states)
    return OffloadedUpdate(update) if offloads else update


def problem_with(optimizer: Optimizer, *, offloads: bool) -> str | None:
    """Return why this optimizer cannot step shards, which may be offloaded, or `None` if it can."""
    update = update_of(optimizer)
    if offloads and not update.can_be_offloaded:
        return (
            f"{type(optimizer).__name__} cannot step offloaded parameters, which are updated in "
            "runs that cut across its rows and blocks. Turn off 'offload_optimizer', "
            "'offload_param' and 'zenflow', or use AdamW."
        )
    return update.problem()


def require_supported(optimizer: Optimizer) -> None:
    """Raise if the optimizer has shards that it cannot step."""
    trained = [p for p in parameters_of(optimizer) if p.requires_grad]
    sharded = [param for p in trained if isinstance(p, DTensor) and (param := lookup(p))]
    offloads = any(param.spec.placement != ON_DEVICE for param in sharded)
    if sharded and (problem := problem_with(optimizer, offloads=offloads)):
        raise UnsupportedError(problem)
    split = next((param.spec.name for param in sharded if param.model_parallel), None)
    if split and not update_of(optimizer).takes_model_parallel:
        raise UnsupportedError(
            f"{type(optimizer).__name__} cannot step '{split}', which tensor or expert parallelism "
            "has split across its rows and blocks. Use AdamW or Muon."
        )


def with_optimizer(
    footprint: OptimizerFootprint, optimizer: Optimizer, zero_state: ZeroState
) -> OptimizerFootprint:
    """Add what the optimizer's update keeps and sends for a model."""
    members = {
        member.sharded.index: member
        for member in members_of(optimizer)
        if member.sharded is not None and member.sharded.zero_state is zero_state
    }
    update = update_of(optimizer)
    return footprint if update.problem() else update.add_to(footprint, members)
