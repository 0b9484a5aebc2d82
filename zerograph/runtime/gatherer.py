"""Gathers units into buffers, and lets go of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from zerograph import _torch
from zerograph.errors import UnsupportedError
from zerograph.layout import Layout
from zerograph.runtime.communicator import Communicator, Transfer
from zerograph.runtime.pool import Pool, view
from zerograph.runtime.transports import Parcel
from zerograph.schedule.plan import Plan


@dataclass
class Held:
    """A unit that is gathered, or on its way."""

    weights: dict[int, Tensor] = field(default_factory=dict)
    transfer: Transfer | None = None
    # What to copy, as (destination, source), once the transfer is done.
    unpack: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    # The weights in a buffer, with their versions: an edit of these would be lost.
    versions: dict[int, int] = field(default_factory=dict)
    # The weights as eager code sees them, tied into autograd.
    attached: dict[int, Tensor] | None = None


def edit_error(name: str) -> UnsupportedError:
    """The error for a forward that writes to a weight."""
    return UnsupportedError(
        f"The forward changes '{name}' in place, but it sees a copy, so the change would be "
        "lost. Edit the parameter between steps, or make it a buffer."
    )


class Gatherer:
    """Holds the whole weights of the units in the window."""

    def __init__(
        self, layout: Layout, plan: Plan, params: Sequence[Tensor], communicator: Communicator
    ) -> None:
        self.held: dict[int, Held] = {}
        self.pool = Pool(communicator.device)
        self._layout = layout
        self._params = params
        self._communicator = communicator
        self._plan = plan
        self._resident_pools: dict[int, Pool] = {}
        self._unit_in: dict[int, int] = {}
        self.adopt(plan)

    def adopt(self, plan: Plan) -> None:
        """Change to another plan, and let go of the units that it holds in another way."""
        narrower = plan.shares.window < self._plan.shares.window
        for unit in list(self.held):
            if unit in plan.kept ^ self._plan.kept or (narrower and unit not in plan.resident):
                self.release(unit)
        self._plan = plan
        self._resident_pools = {
            unit: self._resident_pools.get(unit) or Pool(self.pool.device) for unit in plan.resident
        }
        share = plan.shares.window + plan.shares.messages
        self.pool.set_limit(None if plan.budget is None else share)

    def start(self, unit: int) -> None:
        """Start gathering, unless the unit is held."""
        if unit not in self.held:
            # A buffer outlives the mode of the forward that happened to fill it.
            with torch.inference_mode(False), torch.no_grad():
                self.held[unit] = self._gather(unit)

    def wait(self, unit: int) -> Held:
        """Wait until the unit is whole."""
        held = self.held[unit]
        if held.transfer is not None:
            transfer, held.transfer = held.transfer, None
            self._communicator.wait(transfer)
            if held.unpack:
                destinations, sources = zip(*held.unpack, strict=True)
                _torch.foreach_copy_(destinations, sources)
                held.unpack.clear()
        return held

    def release(self, unit: int) -> None:
        """Let go of the unit's buffer."""
        self.wait(unit)
        self._check_unedited(self.held.pop(unit))

    def detach(self) -> None:
        """End a forward, so that the next ties the weights into autograd anew."""
        for unit, held in list(self.held.items()):
            held.attached = None
            if any(_torch.version(held.weights[p]) != v for p, v in held.versions.items()):
                self.release(unit)

    def weight(self, param: int) -> Tensor:
        """The whole weight, as a new tensor object, which a graph may return as its own."""
        return self.held[self._layout.slots[param].unit].weights[param].detach()

    def unit_under(self, tensor: Tensor) -> int | None:
        """The unit whose reusable buffer the tensor points into."""
        storage = tensor.untyped_storage()
        unit = self._unit_in.get(_torch.storage_id(storage))
        if unit is None:
            return None
        # The identity of a buffer that was freed may be another tensor's by now.
        pool = self._resident_pools.get(unit, self.pool)
        return unit if any(storage is own for own in pool.storages) else None

    def drop_stale(self) -> None:
        """Release whatever may no longer equal the masters. All ranks decide alike."""
        layout = self._layout
        kept = []
        for unit in list(self.held):
            if unit in self._plan.kept:
                kept.append(unit)
            else:
                self.release(unit)
        stale = [
            any(map(self._may_have_changed, layout.units[unit].params)) for unit in sorted(kept)
        ]
        # A write may touch only one rank's rows.
        if any(layout.slots[p].travels for unit in kept for p in layout.units[unit].params):
            stale = self._communicator.any_rank("the start of a forward", stale)
        for unit, is_stale in zip(sorted(kept), stale, strict=True):
            if is_stale:
                self.release(unit)

    def _may_have_changed(self, param: int) -> bool:
        # Version counters miss `p.data`, foreach ops and fused optimizers.
        return _torch.may_be_written(_torch.local_tensor(self._params[param]))

    def _gather(self, unit: int) -> Held:
        layout, members = self._layout, self._layout.units[unit]
        rank, size = self._communicator.rank, self._communicator.size
        held = Held()
        buffer: Tensor | None = None
        parcels: list[Parcel] = []
        shards: list[Tensor] = []
        for param in members.params:
            slot, master = layout.slots[param], self._params[param]
            local = _torch.local_tensor(master)
            if type(master) is torch.nn.Parameter and local.dtype == slot.dtype:
                held.weights[param] = local.contiguous()
                continue
            if buffer is None:
                buffer = self._resident_pools.get(unit, self.pool).take(members.nbytes)
                if not members.packed:
                    self._unit_in[_torch.storage_id(buffer.untyped_storage())] = unit
            storage = buffer.untyped_storage()
            weight = held.weights[param] = view(storage, slot.dtype, slot.offset, slot.shape)
            if slot.travels:
                padded = view(storage, slot.dtype, slot.offset, (size * slot.chunk,))
                parcels.append(Parcel(padded, slot.chunk, param))
                shards.append(local.view(-1))
            else:
                weight.copy_(local.view(slot.shape))
            held.versions[param] = _torch.version(weight)
            if unit in self._plan.kept:
                _torch.watch_for_writes(local)
        if not parcels:
            return held

        pieces = [parcel.piece(rank) for parcel in parcels]
        if members.packed:
            chunks = [parcel.chunk for parcel in parcels]
            message = self.pool.empty((size, sum(chunks)), parcels[0].data.dtype)
            columns = message.split(chunks, dim=1)
            held.unpack = [
                (parcel.data.view(size, -1), column)
                for parcel, column in zip(parcels, columns, strict=True)
            ]
            pieces = [column[rank] for column in columns]
            parcels = [Parcel(message.view(-1), sum(chunks), parcels[0].tag)]
        elif not self._communicator.transport.wire.padded:
            parcels = [p._replace(data=p.data[: layout.slots[p.tag].numel]) for p in parcels]
        own = [(piece[: len(shard)], shard) for piece, shard in zip(pieces, shards, strict=True)]
        held.transfer = self._communicator.all_gather(f"'{members.name}'", parcels, own)
        return held

    def _check_unedited(self, held: Held) -> None:
        for param, version in held.versions.items():
            if _torch.version(held.weights[param]) != version:
                raise edit_error(self._layout.slots[param].name)
