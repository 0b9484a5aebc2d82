"""Fills a unit's buffer from the ranks' shards: directly, packed, quantized, or through hpZ."""

import functools
from collections.abc import Mapping

import torch
from torch import Tensor

from zerograph import _torch
from zerograph.kernels.dispatch import suits_triton
from zerograph.kernels.quantize import dequantize, quantize
from zerograph.layout import Layout, Unit
from zerograph.runtime.communicator import Communicator, Transfer
from zerograph.runtime.packets import packets_by_parameter
from zerograph.runtime.pool import Pool, view
from zerograph.runtime.transports import Parcel
from zerograph.schedule.wire import WEIGHT_CODE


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
