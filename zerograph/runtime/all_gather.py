"""All-gathers the weights of a unit into a buffer, and releases them again."""

import contextlib
import functools
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from zerograph import _torch
from zerograph.comm.buffer_pool import BufferPool, front, view
from zerograph.comm.communicator import Communicator, Transfer
from zerograph.comm.sharder import merge_edit
from zerograph.comm.transports import FlatBuffer, packets_by_parameter
from zerograph.coordination.edits import History, checksum
from zerograph.coordination.requests import CollectiveRequest
from zerograph.errors import OffloadError, UnsupportedError
from zerograph.kernels.dispatch import suits_triton
from zerograph.kernels.quantize import dequantize, quantize
from zerograph.offload.copy_engine import WaitFunction
from zerograph.runtime.masters import DirtyTracker, Masters
from zerograph.schedule.plan import Plan
from zerograph.sharding.backend_traits import WEIGHT_FORMAT
from zerograph.sharding.layout import ON_DEVICE, Layout, Unit
from zerograph.sharding.mesh import Algorithm


@dataclass
class GatheredUnit:
    """The unsharded weights of a unit, whose all-gather may still be in flight."""

    weights: dict[int, Tensor] = field(default_factory=dict)
    transfer: Transfer | None = None
    is_waited_for: bool = False
    # The weights in a buffer, with their versions: an edit of these would be lost.
    versions: dict[int, int] = field(default_factory=dict)
    # The weights as eager code sees them, tied into autograd.
    attached: dict[int, Tensor] | None = None


class Weight(Tensor):
    """A gathered weight as eager code sees it. An edit through `data` counts as any other."""

    __torch_function__ = _torch.call_without_torch_function

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        self.detach().copy_(value.detach())

    def set_(self, source: Any = None, *args: Any, **kwargs: Any) -> Tensor:  # type: ignore[override]
        """Assign as `data` does. A parametrization assigns a weight to itself, which is no edit."""
        if source is not self:
            self.data = source
        return self


def edit_error(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"The forward changes '{name}' in place, but it sees a copy, so the change would be "
        "lost at stage 3. Edit the parameter between steps, make it a buffer, or use stage 2."
    )


class Gatherer:
    """Starts, waits for and releases the all-gathers of one model's units."""

    def __init__(self, masters: Masters, plan: Plan, stays_whole: bool) -> None:
        """With `stays_whole`, as below stage 3, weights outlast a forward, which may edit them."""
        layout, params, communicator, _ = masters
        self.held: dict[int, GatheredUnit] = {}
        self.pool = BufferPool(communicator.device)
        self.dirty_tracker = DirtyTracker(params)
        self.prefetcher = ShardPrefetcher(masters, self.pool, self.dirty_tracker)
        self.reload = self.prefetcher.start
        self._launcher = AllGatherLauncher(layout, communicator, self.pool)
        self.secondaries = self._launcher.secondaries
        self.sharded_units = units = layout.sharded_units
        # A GPU's foreach and fused kernels write past copy-on-write, and no op on a plain master
        # is seen. So stage 0 casts its weights again for each forward there, as autocast does.
        has_dtensors = any(isinstance(master, DTensor) for master in params)
        self.misses_writes = communicator.device.type != "cpu" and not has_dtensors
        self.has_hpz = any(unit.sharding.secondary_group.size > 1 for unit in layout.units)
        # The units whose all-gathers started last, until a memory limit has read them.
        self.started: deque[int] = deque(maxlen=16)
        self._units, self._specs, self._params = layout.units, layout.specs, params
        self._communicator = communicator
        self._plan = plan
        self._stays_whole = stays_whole
        self._resident_pools: dict[int, BufferPool] = {}
        self._unit_in: dict[int, int] = {}  # by the identity of its buffer
        self._stale_units: set[int] = set()
        # Buffers for the next gather of kept units, and the parameters prefilled in them.
        self._next_buffers: dict[int, Tensor] = {}
        self._prefilled: set[int] = set()
        self._in_sharded_units = [p for p, spec in enumerate(layout.specs) if spec.unit in units]
        self.adopt(plan)

    @property
    def pools(self) -> list[BufferPool]:
        return [self.pool, *self._resident_pools.values()]

    def arriving(self) -> Iterator[int]:
        return (unit for unit, held in self.held.items() if not held.is_waited_for)

    def is_whole(self, unit: int) -> bool:
        return unit in self.held and self.held[unit].is_waited_for

    def adopt(self, plan: Plan) -> None:
        """Switch to another plan, and release the units that it holds in another way."""
        narrower = plan.shares.window < self._plan.shares.window
        for unit in list(self.held):
            if unit in plan.kept ^ self._plan.kept or (narrower and unit not in plan.resident):
                self.release(unit)
        self._plan = plan
        self._drop_next_buffers()
        self._resident_pools = {
            unit: self._resident_pools.get(unit) or BufferPool(self.pool.device)
            for unit in plan.resident
        }
        share = plan.shares.window + plan.shares.messages
        self.pool.set_limit(None if plan.budget is None else share)

    def start(self, unit: int, algorithm: Algorithm) -> None:
        """Start the unit's all-gather, once the other ranks have agreed to it."""
        for request in self.requests_for(unit, algorithm):
            algorithm = cast(Algorithm, self._communicator.coordinator.take(request).algorithm)
        self.started.append(unit)
        # A buffer outlives the grad mode or inference mode of the forward that happened to fill it.
        with _torch.outside_autograd():
            pool = self._resident_pools.get(unit, self.pool)
            buffer = self._next_buffers.pop(unit, None)
            self.held[unit] = self._gather(unit, algorithm, pool, buffer)
        self.prefetcher.check()

    def requests_for(self, unit: int, algorithm: Algorithm) -> list[CollectiveRequest]:
        """List the collective that gathering the unit takes, if it takes one."""
        request = CollectiveRequest("gather", self._communicator.model, unit, algorithm=algorithm)
        return [request] if unit in self.sharded_units else []

    def shadow(self, request: CollectiveRequest) -> None:
        if request.unit in self.held:
            # hpZ's secondary shard is copied out of this rank's own all-gather of the unit.
            self.wait(request.unit)
        self._complete(self._gather(request.unit, cast(Algorithm, request.algorithm), self.pool))

    def wait(self, unit: int) -> GatheredUnit:
        held = self.held[unit]
        held.is_waited_for = True
        self._complete(held)
        return held

    def wait_for_all(self) -> None:
        """Complete all all-gathers in flight. The next schedule still has their `Wait` nodes."""
        for held in self.held.values():
            self._complete(held)

    def _complete(self, held: GatheredUnit) -> None:
        if held.transfer is not None:
            transfer, held.transfer = held.transfer, None
            self._communicator.wait(transfer)

    def release(self, unit: int) -> None:
        """Drop the unit's weights, so that its buffer returns to the pool."""
        self.wait(unit)
        self._take_edits(self.held.pop(unit))

    def detach(self) -> None:
        """Detach the weights from this forward's autograd graph, so that the next attaches them."""
        for unit, held in list(self.held.items()):
            held.attached = None
            if self._stays_whole:
                self._take_edits(held)
            elif any(_torch.version(held.weights[p]) != v for p, v in held.versions.items()):
                self.release(unit)

    def weight(self, param: int) -> Tensor:
        """Return the unsharded weight as a new tensor object, which a graph may return."""
        return self.held[self._specs[param].unit].weights[param].detach()

    def unit_under(self, tensor: Tensor) -> int | None:
        """Return the unit whose pooled buffer the tensor points into, if any."""
        storage = tensor.untyped_storage()
        if (unit := self._unit_in.get(_torch.storage_id(storage))) is None:
            return None
        # The identity of a buffer that was freed may be another tensor's by now.
        pool = self._resident_pools.get(unit, self.pool)
        return unit if any(storage is own for own in pool.storages) else None

    def edited(self) -> tuple[int, ...]:
        """List the sharded parameters that may have changed on this rank since `mark_stale`."""
        return tuple(self.dirty_tracker.maybe_dirty(self._in_sharded_units))

    def mark_stale(self, params: Iterable[int]) -> None:
        """Record that all ranks know of edits to these parameters, and reset their dirty flags."""
        for param in params:
            self._stale_units.add(self._specs[param].unit)
            self.dirty_tracker.mark_clean(param)
            self._prefilled.discard(param)
            self.secondaries.pop(self._specs[param].unit, None)

    def next_all_gather_input(self, param: int) -> Tensor | None:
        """Return the tensor into which the next all-gather would cast this shard, if known."""
        spec, local = self._specs[param], _torch.local_tensor(self._params[param])
        unit, members = spec.unit, self._units[spec.unit]
        staged = members.single_message or spec.is_strided or members.sharding.gather()
        indirect = staged or spec.placement != ON_DEVICE or self.misses_writes
        if unit not in self._plan.kept or indirect or spec.dtype == local.dtype:
            return None
        if unit not in self._next_buffers:
            if unit in self.held:
                self.release(unit)
            with torch.inference_mode(False):
                self._next_buffers[unit] = self._resident_pools[unit].take(members.nbytes)
        position = spec.sharding.shard_group.position(self._communicator.rank)
        before = position * spec.chunk if spec.travels and local.numel() else 0
        offset = spec.offset + before * spec.dtype.itemsize
        return view(self._next_buffers[unit].untyped_storage(), spec.dtype, offset, local.shape)

    def mark_prefilled(self, param: int) -> None:
        """Record that the optimizer has written this shard into the buffer, and mark it clean."""
        self.dirty_tracker.mark_clean(param)
        self._prefilled.add(param)

    def release_all(self, but: Collection[int] = ()) -> None:
        """Release even the resident units, and drop what was prepared for the next all-gathers."""
        self._drop_next_buffers()
        self.prefetcher.drop()
        for unit in self.held.keys() - but:
            self.release(unit)

    def release_for_offload(self) -> None:
        """Release all but the weights that stages 1 and 2 need to evaluate without other ranks.

        Stage 3's cannot be offloaded, since eager code has saved their offsets in their buffer.
        """
        self.release_all(but=self.sharded_units if self._stays_whole else ())
        self.prefetcher.mirrors.clear()

    def weights_kept(self) -> Iterator[Tensor]:
        """Yield the gathered weights, and hpZ's secondary shards."""
        self.wait_for_all()
        for held in self.held.values():
            yield from held.weights.values()
        yield from self.secondaries.values()

    def is_current(self) -> bool:
        """Whether all sharded units are gathered and, as far as this rank knows, up to date."""
        if self._stale_units or self.sharded_units - self.held.keys():
            return False
        return self.dirty_tracker.verify_clean(self._in_sharded_units, self._is_unchanged)

    def current_weight(self, param: int) -> Tensor | None:
        """Return the parameter's weight if it is gathered exactly, and its shard is unedited."""
        unit, sharding = self._specs[param].unit, self._specs[param].sharding
        if unit not in self.held or unit in self._stale_units or sharding.quantized_weights:
            return None
        is_clean = self.dirty_tracker.verify_clean([param], self._is_unchanged)
        return self.wait(unit).weights[param] if is_clean else None

    def _drop_next_buffers(self) -> None:
        self._next_buffers.clear()
        self._prefilled.clear()

    def _is_unchanged(self, param: int, shard: Tensor) -> bool:
        spec = self._specs[param]
        own = spec.shard_of(self.wait(spec.unit).weights[param], self._communicator.rank)
        return torch.equal(own.to(shard.device), shard.to(own.dtype))

    def drop_stale(self) -> None:
        """Release whatever may no longer equal the masters."""
        for unit in list(self.held):
            params = () if unit in self.sharded_units else self._units[unit].params
            may_stay = unit in self._plan.kept and unit not in self._stale_units
            if not may_stay or self.dirty_tracker.maybe_dirty(params):
                self.release(unit)
        self._stale_units.clear()

    def _gather(
        self, unit: int, algorithm: Algorithm, pool: BufferPool, buffer: Tensor | None = None
    ) -> GatheredUnit:
        members = self._units[unit]
        if algorithm == "hpz" and unit not in self.secondaries:
            # All ranks have learnt of an edit since the request was made.
            algorithm = members.sharding.gather_algorithm(has_secondary=False)
        held = GatheredUnit()
        typed: dict[torch.dtype, Tensor] = {}
        prefilled = set() if buffer is None else self._prefilled.intersection(members.params)
        self._prefilled -= prefilled
        prefilled.difference_update(self.dirty_tracker.maybe_dirty(prefilled))
        shards: dict[int, Tensor] = {}
        casts: list[tuple[Tensor, Tensor]] = []
        prefetched = {} if algorithm == "hpz" else self.prefetcher.take(unit)
        for param in members.params:
            spec, master = self._specs[param], self._params[param]
            local = _torch.local_tensor(master)
            if not isinstance(master, DTensor) and local.dtype == spec.dtype:
                held.weights[param] = local.contiguous()
                continue
            if spec.dtype not in typed:
                buffer = pool.take(members.nbytes) if buffer is None else buffer
                typed[spec.dtype] = buffer.view(spec.dtype)
            # With `data`, each weight has a version of its own, and autograd sees no view.
            weight = held.weights[param] = typed[spec.dtype].as_strided(*spec.geometry).data
            held.versions[param] = 0
            if spec.travels:
                shard = prefetched.get(param, local)
                shards[param] = local.view(-1)[:0] if param in prefilled else shard
            elif param not in prefilled:
                casts.append((weight, local.view(spec.shape)))
            if unit not in self.sharded_units:
                self.dirty_tracker.mark_clean(param)
        if casts:
            _torch.copy_many(casts)
            held.versions = {param: _torch.version(held.weights[param]) for param in held.versions}
        if buffer is not None and not members.packed:
            self._unit_in[_torch.storage_id(buffer.untyped_storage())] = unit
        if buffer is not None and shards:
            held.transfer = self._launcher.start(unit, algorithm, buffer, shards)
        return held

    def _take_edits(self, held: GatheredUnit) -> None:
        """Write what a forward has changed in these weights into the masters, or raise."""
        for param, version in held.versions.items():
            weight, spec = held.weights[param], self._specs[param]
            if _torch.version(weight) == version:
                continue
            if not self._stays_whole or spec.sharding.quantized_weights:
                raise edit_error(spec.name)
            held.versions[param] = _torch.version(weight)
            shard = _torch.local_tensor(self._params[param])
            merge_edit(shard, spec.shard_of(weight, self._communicator.rank))
            history: History | None = getattr(self._params[param], "_history", None)
            if history is not None and self._communicator.size > 1:
                history.record(checksum(weight))


class AllGatherLauncher:
    """Fills a unit's buffer from the shards: directly, packed, quantized, or through hpZ."""

    def __init__(self, layout: Layout, communicator: Communicator, messages: BufferPool) -> None:
        # hpZ's secondary shards, by unit. All ranks add and drop them at the same points.
        self.secondaries: dict[int, Tensor] = {}
        self._units, self._specs = layout.units, layout.specs
        self._communicator = communicator
        self._messages = messages
        self._secondary_pool = BufferPool(communicator.device)

    def start(
        self, unit: int, algorithm: Algorithm, buffer: Tensor, shards: Mapping[int, Tensor]
    ) -> Transfer:
        """Launch the all-gather. Each of `shards` is empty if it was prefilled."""
        members = self._units[unit]
        buffer, mesh_dim = front(buffer, members.nbytes), members.sharding.secondary_group
        if mesh_dim.size == 1:
            return self._from_shards(members, algorithm, buffer, shards)
        pieces = FlatBuffer(buffer, len(buffer) // mesh_dim.size, members.params[0])
        own = pieces.piece(mesh_dim.position(self._communicator.rank))
        if algorithm == "hpz":
            copy = own, self.secondaries[unit]
            return self._communicator.all_gather(f"'{members.name}'", [pieces], [copy], mesh_dim)
        transfer = self._from_shards(members, algorithm, buffer, shards)
        secondary = self.secondaries[unit] = self._secondary_pool.take(len(own))[: len(own)]
        transfer.then.append(functools.partial(secondary.copy_, own))
        return transfer

    def _from_shards(
        self, unit: Unit, algorithm: Algorithm, buffer: Tensor, shards: Mapping[int, Tensor]
    ) -> Transfer:
        specs, size = {p: self._specs[p] for p in shards}, unit.sharding.shard_group.size
        typed = {dtype: buffer.view(dtype) for dtype in {spec.dtype for spec in specs.values()}}
        # Strided shards arrive in rank order in a buffer of their own, and are copied out of it.
        strided = [((size, s.chunk), s.dtype) for s in specs.values() if s.is_strided]
        arrivals = iter(self._messages.empty_many(strided))
        # For each parameter, a row for each rank's shard.
        rows, copies = {}, []
        for param, spec in specs.items():
            if spec.is_strided:
                rows[param] = next(arrivals)
                weight = view(buffer.untyped_storage(), spec.dtype, spec.offset, spec.shape)
                copies += spec.matching_views(weight, rows[param].view(-1))
            else:
                geometry = (size, spec.chunk), (spec.chunk, 1), spec.geometry[2]
                rows[param] = typed[spec.dtype].as_strided(*geometry)
        if algorithm == "plain" and unit.single_message:
            transfer = self._as_single_message(unit, list(rows.values()), list(shards.values()))
        else:
            flats = [FlatBuffer(own.view(-1), specs[p].chunk, p) for p, own in rows.items()]
            launch = self._quantized if algorithm == "int8" else self._by_parameter
            transfer = launch(unit, flats, list(shards.values()))
        if copies:
            transfer.then.append(functools.partial(_torch.copy_many, copies))
        return transfer

    def _by_parameter(self, unit: Unit, flats: list[FlatBuffer], shards: list[Tensor]) -> Transfer:
        mesh_dim, specs = unit.sharding.shard_group, self._specs
        position = mesh_dim.position(self._communicator.rank)
        own = _into_pieces([flat.piece(position) for flat in flats], shards)
        if not self._communicator.traits.padded:
            flats = [FlatBuffer(front(data, specs[p].numel), chunk, p) for data, chunk, p in flats]
        return self._communicator.all_gather(f"'{unit.name}'", flats, own, mesh_dim)

    def _as_single_message(self, unit: Unit, rows: list[Tensor], shards: list[Tensor]) -> Transfer:
        mesh_dim, chunks = unit.sharding.shard_group, [own.shape[1] for own in rows]
        message = self._messages.empty((mesh_dim.size, sum(chunks)), rows[0].dtype)
        row = message[mesh_dim.position(self._communicator.rank)]
        if unit.packed:
            own = _into_pieces(row.split_with_sizes(chunks), shards)
        else:
            # These shards are few bytes without padding, so a second copy is the cheaper way.
            own = [(row, _torch.flatten(shards))]
        whole = FlatBuffer(message.view(-1), sum(chunks), unit.params[0])
        transfer = self._communicator.all_gather(f"'{unit.name}'", [whole], own, mesh_dim)
        unpack = functools.partial(torch.split_with_sizes_copy, message, chunks, 1, out=rows)
        transfer.then.append(unpack)
        return transfer

    def _quantized(self, unit: Unit, flats: list[FlatBuffer], shards: list[Tensor]) -> Transfer:
        """Gather int8. A rank's own shard is quantized too, so that all get the same weights."""
        mesh_dim, chunks = unit.sharding.shard_group, [flat.chunk for flat in flats]
        nbytes = WEIGHT_FORMAT.nbytes(chunks)
        message = self._messages.empty((mesh_dim.size, nbytes), torch.uint8)
        row = message[mesh_dim.position(self._communicator.rank), None]
        own = packets_by_parameter(row, WEIGHT_FORMAT, chunks)
        for shard, flat, packets in zip(shards, flats, own, strict=True):
            # Offloaded rows come in the compute dtype, and must give the same codes.
            # Triton takes a writable pointer, which on a master itself would count as an edit.
            rows = shard.view(-1).to(flat.data.dtype, copy=suits_triton(shard))
            quantize(rows, flat.chunk, packets)
        whole = FlatBuffer(message.view(-1), nbytes, flats[0].tag)
        transfer = self._communicator.all_gather(f"'{unit.name}'", [whole], [], mesh_dim)
        everyone = packets_by_parameter(message[None], WEIGHT_FORMAT, chunks)
        for flat, packets in zip(flats, everyone, strict=True):
            transfer.then.append(functools.partial(dequantize, flat.data, flat.chunk, packets))
        return transfer


def _into_pieces(pieces: Sequence[Tensor], shards: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Pair each shard with the part of its piece that is no padding."""
    return [(front(p, s.numel()), s.view(-1)) for p, s in zip(pieces, shards, strict=True)]


class ShardPrefetcher:
    """Copies offloaded shards to the device, in the compute dtype, ahead of their all-gather."""

    def __init__(self, masters: Masters, pool: BufferPool, dirty_tracker: DirtyTracker) -> None:
        self._layout, self._params, _, self._copy_engine = masters
        self._pool, self._dirty_tracker = pool, dirty_tracker
        tiers = ("cpu", "nvme") if self._copy_engine.separate else ("nvme",)
        self._offloaded: dict[int, list[int]] = {}  # the parameters, by unit
        for param, spec in enumerate(masters.layout.specs):
            if spec.placement.master in tiers:
                self._offloaded.setdefault(spec.unit, []).append(param)
        # The shards that stay on the device, each with the generation of its master.
        self.mirrors: dict[int, tuple[Tensor, int]] = {}
        self._in_flight: dict[int, tuple[dict[int, Tensor], WaitFunction]] = {}
        self._failure: OffloadError | None = None

    def start(self, unit: int) -> None:
        """Start copying what the unit's gather will need."""
        if unit not in self._offloaded or unit in self._in_flight:
            return
        specs, stream = self._layout.specs, self._copy_engine.h2d
        rows, copies, offset = {}, [], 0
        with torch.inference_mode(False):
            staged = self._pool.take(n) if (n := self._layout.staged_bytes(unit)) else None
            for param in self._offloaded[unit]:
                spec, local = specs[param], _torch.local_tensor(self._params[param]).view(-1)
                if spec.placement.mirrored:
                    rows[param], is_current = self._mirror(param, len(local))
                else:
                    assert staged is not None
                    rows[param], is_current = staged[offset:].view(spec.dtype)[: len(local)], False
                    offset += spec.staged_bytes
                copies += [] if is_current else [(rows[param], local)]

        def copy() -> None:
            for target, source in copies:
                stream.to_device(target, source)

        self._in_flight[unit] = rows, (stream.start(copy) if copies else lambda: None)

    def take(self, unit: int) -> dict[int, Tensor]:
        """Wait for the unit's shards. If they cannot be read, they are NaN and `check` raises.

        The other ranks count on the all-gather, so this must not raise.
        """
        self.start(unit)
        if unit not in self._in_flight:
            return {}
        rows, job = self._in_flight.pop(unit)
        try:
            job()
        except OffloadError as error:
            self._failure = error
            for own in rows.values():
                own.view(torch.uint8).fill_(0xFF)
        return rows

    def check(self) -> None:
        """Raise if a gather has gone out with NaN in place of rows that could not be read."""
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def drop(self) -> None:
        """End the copies that no gather has taken, since the masters may change from here on."""
        while self._in_flight:
            _, (_, job) = self._in_flight.popitem()
            with contextlib.suppress(OffloadError):
                job()

    def _mirror(self, param: int, length: int) -> tuple[Tensor, bool]:
        rows, shown = self.mirrors.get(param, (None, None))
        if rows is None:
            dtype = self._layout.specs[param].dtype
            rows = torch.empty(length, dtype=dtype, device=self._copy_engine.device)
        generation = self._dirty_tracker.generation(param)
        self.mirrors[param] = rows, generation
        return rows, shown == generation
