"""Gathers units into buffers, and lets go of them."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from zerograph import _torch
from zerograph.buffer_pool import Pool, view
from zerograph.comm.communicator import Communicator, Transfer
from zerograph.comm.transports import Parcel, packets_by_parameter
from zerograph.coordination.requests import Errand
from zerograph.errors import UnsupportedError
from zerograph.kernels.dispatch import suits_triton
from zerograph.kernels.quantize import dequantize, quantize
from zerograph.offload.copy_engine import Link
from zerograph.runtime.dirty_tracking import EditWatch
from zerograph.runtime.shard_prefetch import Supply
from zerograph.schedule.plan import Plan
from zerograph.sharding.backend_traits import WEIGHT_CODE
from zerograph.sharding.layout import Layout, Unit
from zerograph.sharding.placement import ON_DEVICE


@dataclass
class Held:
    """A unit that is gathered, or on its way."""

    weights: dict[int, Tensor] = field(default_factory=dict)
    transfer: Transfer | None = None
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
        self,
        layout: Layout,
        plan: Plan,
        params: Sequence[Tensor],
        communicator: Communicator,
        link: Link,
    ) -> None:
        self.held: dict[int, Held] = {}
        self.pool = Pool(communicator.device)
        self.filler = Filler(layout, communicator, self.pool)
        # Those whose gathering takes the other ranks.
        self.sharded_units = frozenset(slot.unit for slot in layout.slots if slot.travels)
        self._layout = layout
        self._params = params
        self._communicator = communicator
        self._plan = plan
        self._resident_pools: dict[int, Pool] = {}
        self._unit_in: dict[int, int] = {}
        self._outdated: set[int] = set()
        # Buffers for the next gather of kept units, and the parameters whose rows are in them.
        self._landings: dict[int, Tensor] = {}
        self._landed: set[int] = set()
        self.edits = EditWatch(params)
        self.supply = Supply(layout, params, link, self.pool, self.edits)
        self._in_sharded_units = [
            p for p, s in enumerate(layout.slots) if s.unit in self.sharded_units
        ]
        self.adopt(plan)

    @property
    def pools(self) -> list[Pool]:
        return [self.pool, *self._resident_pools.values()]

    def adopt(self, plan: Plan) -> None:
        """Change to another plan, and let go of the units that it holds in another way."""
        narrower = plan.shares.window < self._plan.shares.window
        for unit in list(self.held):
            if unit in plan.kept ^ self._plan.kept or (narrower and unit not in plan.resident):
                self.release(unit)
        self._plan = plan
        self.drop_landings()
        self._resident_pools = {
            unit: self._resident_pools.get(unit) or Pool(self.pool.device) for unit in plan.resident
        }
        share = plan.shares.window + plan.shares.messages
        self.pool.set_limit(None if plan.budget is None else share)

    def start(self, unit: int) -> None:
        """Start gathering, unless the unit is held."""
        if unit not in self.held:
            for errand in self.errands_for([unit]):
                self._communicator.roll.take(errand)
            # A buffer outlives the mode of the forward that happened to fill it.
            with torch.inference_mode(False), torch.no_grad():
                pool = self._resident_pools.get(unit, self.pool)
                self.held[unit] = self._gather(unit, pool, self._landings.pop(unit, None))
            self.supply.check()

    def start_all(self, units: Sequence[int]) -> None:
        """Start gathering these. Offloaded rows pass through the device a few units at a time."""
        for position, unit in enumerate(units):
            for due in units[position : position + 2]:
                self.reload(due)
            self.start(unit)
            if position and units[position - 1] in self.supply.units:
                self.wait(units[position - 1])

    def reload(self, unit: int) -> None:
        """Start bringing its offloaded rows to the device, if its next gather takes them."""
        if unit not in self.held and unit not in self.filler.secondaries:
            self.supply.start(unit)

    def errands_for(self, units: Iterable[int]) -> list[Errand]:
        """What gathering these units takes of the other ranks."""
        model = self._communicator.model
        return [Errand("gather", model, unit) for unit in units if unit in self.sharded_units]

    def serve(self, unit: int) -> None:
        """Take part in a gather that only other ranks need."""
        if unit in self.held:
            # hpZ's shard comes from that gather.
            self.wait(unit)
        transfer = self._gather(unit, self.pool).transfer
        assert transfer is not None
        self._communicator.wait(transfer)

    def wait(self, unit: int) -> Held:
        """Wait until the unit is whole."""
        held = self.held[unit]
        if held.transfer is not None:
            transfer, held.transfer = held.transfer, None
            self._communicator.wait(transfer)
        return held

    def wait_for_all(self) -> None:
        """Wait until all held units are whole."""
        for unit in self.held:
            self.wait(unit)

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

    def edited(self) -> tuple[int, ...]:
        """The parameters of sharded units that may have changed on this rank since `outdate`."""
        return tuple(self.edits.suspects(self._in_sharded_units))

    def outdate(self, params: Iterable[int]) -> None:
        """Note that all ranks know of edits of these parameters, and watch for the next."""
        for param in params:
            self._outdated.add(self._layout.slots[param].unit)
            self.edits.restart(param)
            self._landed.discard(param)
            self.filler.secondaries.pop(self._layout.slots[param].unit, None)

    def landing(self, param: int) -> Tensor | None:
        """Where the next gather would cast this rank's rows to, if that is known by now.

        An update that writes them there, and then calls `note_landed`, saves the gather a pass.
        """
        slot, local = self._layout.slots[param], _torch.local_tensor(self._params[param])
        unit, members = slot.unit, self._layout.units[slot.unit]
        staged = members.packed or slot.is_strided or members.spread.gather()
        indirect = staged or slot.home != ON_DEVICE
        if unit not in self._plan.kept or indirect or slot.dtype == local.dtype:
            return None
        if unit not in self._landings:
            if unit in self.held:
                self.release(unit)
            with torch.inference_mode(False):
                self._landings[unit] = self._resident_pools[unit].take(members.nbytes)
        position = slot.spread.shards.position(self._communicator.rank)
        before = position * slot.chunk if slot.travels and local.numel() else 0
        offset = slot.offset + before * slot.dtype.itemsize
        return view(self._landings[unit].untyped_storage(), slot.dtype, offset, local.shape)

    def note_landed(self, param: int) -> None:
        """Record that the optimizer has written this shard into the buffer, and mark it clean."""
        self.edits.restart(param)
        self._landed.add(param)

    def drop_landings(self) -> None:
        """Make the next gathers cast their rows themselves."""
        self._landings.clear()
        self._landed.clear()

    def make_room(self, *, stays_whole: bool) -> None:
        """Let go of all but the weights that stages 1 and 2 need to evaluate without the others.

        Those of stage 3 cannot move: eager code has noted their places in their unit's buffer.
        """
        self.drop_landings()
        self.supply.drop()
        self.supply.mirrors.clear()
        for unit in self.held.keys() - (self.sharded_units if stays_whole else set()):
            self.release(unit)

    def weights_kept(self) -> Iterator[Tensor]:
        """The gathered weights that are held, and hpZ's shards."""
        self.wait_for_all()
        for held in self.held.values():
            yield from held.weights.values()
        yield from self.filler.secondaries.values()

    def is_current(self) -> bool:
        """Whether all sharded units are here, and equal their masters as far as this rank knows."""

        def is_unchanged(param: int, shard: Tensor) -> bool:
            slot = self._layout.slots[param]
            own = slot.shard_of(self.wait(slot.unit).weights[param], self._communicator.rank)
            return torch.equal(own, shard.to(own))

        if self._outdated or self.sharded_units - self.held.keys():
            return False
        return self.edits.acquits(self._in_sharded_units, is_unchanged)

    def drop_stale(self) -> None:
        """Release whatever may no longer equal the masters."""
        for unit in list(self.held):
            params = () if unit in self.sharded_units else self._layout.units[unit].params
            if unit in self._outdated or unit not in self._plan.kept or self.edits.suspects(params):
                self.release(unit)
        self._outdated.clear()

    def _gather(self, unit: int, pool: Pool, buffer: Tensor | None = None) -> Held:
        layout, members = self._layout, self._layout.units[unit]
        held = Held()
        landed = set() if buffer is None else self._landed.intersection(members.params)
        self._landed -= landed
        landed.difference_update(self.edits.suspects(landed))
        shards: dict[int, Tensor] = {}
        casts: list[tuple[Tensor, Tensor]] = []
        supplied = {} if unit in self.filler.secondaries else self.supply.take(unit)
        for param in members.params:
            slot, master = layout.slots[param], self._params[param]
            local = _torch.local_tensor(master)
            if type(master) is torch.nn.Parameter and local.dtype == slot.dtype:
                held.weights[param] = local.contiguous()
                continue
            if buffer is None:
                buffer = pool.take(members.nbytes)
            storage = buffer.untyped_storage()
            if not members.packed:
                self._unit_in[_torch.storage_id(storage)] = unit
            weight = held.weights[param] = view(storage, slot.dtype, slot.offset, slot.shape)
            if slot.travels:
                shards[param] = supplied.get(param, local).view(-1)[
                    : 0 if param in landed else None
                ]
            elif param not in landed:
                casts.append((weight, local.view(slot.shape)))
            held.versions[param] = 0
            if unit not in self.sharded_units:
                self.edits.restart(param)
        _torch.copy_many(casts)
        held.versions = {param: _torch.version(held.weights[param]) for param in held.versions}
        if buffer is not None and shards:
            held.transfer = self.filler.start(unit, buffer[: members.nbytes], shards)
        return held

    def _check_unedited(self, held: Held) -> None:
        for param, version in held.versions.items():
            if _torch.version(held.weights[param]) != version:
                raise edit_error(self._layout.slots[param].name)


class Filler:
    """Starts one model's gathers.

    Attributes:
        secondaries: hpZ's shards, by unit. All ranks add and drop the same at the same errands.
    """

    def __init__(self, layout: Layout, communicator: Communicator, messages: Pool) -> None:
        self.secondaries: dict[int, Tensor] = {}
        self.has_hpz = any(unit.spread.near.size > 1 for unit in layout.units)
        self._layout = layout
        self._communicator = communicator
        self._messages = messages
        self._secondary_pool = Pool(communicator.device)

    def start(self, unit: int, buffer: Tensor, shards: Mapping[int, Tensor]) -> Transfer:
        """`shards` has this rank's flat rows of each parameter, or none if they are in place."""
        members = self._layout.units[unit]
        near = members.spread.near
        pieces = Parcel(buffer, len(buffer) // near.size, members.params[0])
        own = pieces.piece(near.position(self._communicator.rank))
        if unit in self.secondaries:
            copy = own, self.secondaries[unit]
            return self._communicator.all_gather(f"'{members.name}'", [pieces], [copy], near)

        slots, size, storage = (
            self._layout.slots,
            members.spread.shards.size,
            buffer.untyped_storage(),
        )
        # Strided shards arrive in rank order in a buffer of their own, and are copied out of it.
        strided = [slots[param] for param in shards if slots[param].is_strided]
        arrivals = iter(self._messages.empty_many([((size * s.chunk,), s.dtype) for s in strided]))
        parcels, copies = [], []
        for param in shards:
            slot = slots[param]
            if slot.is_strided:
                padded = next(arrivals)
                copies += slot.matching_views(
                    view(storage, slot.dtype, slot.offset, slot.shape), padded
                )
            else:
                padded = view(storage, slot.dtype, slot.offset, (size * slot.chunk,))
            parcels.append(Parcel(padded, slot.chunk, param))
        if members.spread.quantized_weights:
            transfer = self._quantized(members, parcels, list(shards.values()))
        else:
            transfer = self._exact(members, parcels, list(shards.values()))
        if copies:
            transfer.then.append(functools.partial(_torch.copy_many, copies))
        if near.size > 1:
            secondary = self.secondaries[unit] = self._secondary_pool.take(len(own))[: len(own)]
            transfer.then.append(functools.partial(secondary.copy_, own))
        return transfer

    def _exact(self, unit: Unit, parcels: list[Parcel], shards: list[Tensor]) -> Transfer:
        span, unpack = unit.spread.shards, None
        position = span.position(self._communicator.rank)
        pieces = [parcel.piece(position) for parcel in parcels]
        if unit.packed:
            chunks = [parcel.chunk for parcel in parcels]
            message = self._messages.empty((span.size, sum(chunks)), parcels[0].data.dtype)
            columns = message.split(chunks, dim=1)
            wholes = [parcel.data.view(span.size, -1) for parcel in parcels]
            unpack = functools.partial(torch.split_with_sizes_copy, message, chunks, 1, out=wholes)
            pieces = [column[position] for column in columns]
            parcels = [Parcel(message.view(-1), sum(chunks), parcels[0].tag)]
        elif not self._communicator.wire.padded:
            parcels = [p._replace(data=p.data[: self._layout.slots[p.tag].numel]) for p in parcels]
        own = [(piece[: len(shard)], shard) for piece, shard in zip(pieces, shards, strict=True)]
        transfer = self._communicator.all_gather(f"'{unit.name}'", parcels, own, span)
        transfer.then += filter(None, [unpack])
        return transfer

    def _quantized(self, unit: Unit, parcels: list[Parcel], shards: list[Tensor]) -> Transfer:
        """A rank's own rows go through the code too, so that all compute with the same weights."""
        span, chunks = unit.spread.shards, [parcel.chunk for parcel in parcels]
        nbytes = WEIGHT_CODE.nbytes(chunks)
        message = self._messages.empty((span.size, nbytes), torch.uint8)
        own = packets_by_parameter(
            message[span.position(self._communicator.rank), None], WEIGHT_CODE, chunks
        )
        for shard, parcel, packets in zip(shards, parcels, own, strict=True):
            # Offloaded rows come in the compute dtype, and must give the same codes.
            # Triton takes a writable pointer, which on a master itself would count as an edit.
            rows = shard.to(parcel.data.dtype, copy=suits_triton(shard))
            quantize(rows, parcel.chunk, packets)
        whole = Parcel(message.view(-1), nbytes, parcels[0].tag)
        transfer = self._communicator.all_gather(f"'{unit.name}'", [whole], [], span)
        everyone = packets_by_parameter(message[None], WEIGHT_CODE, chunks)
        for parcel, packets in zip(parcels, everyone, strict=True):
            transfer.then.append(functools.partial(dequantize, parcel.data, parcel.chunk, packets))
        return transfer
