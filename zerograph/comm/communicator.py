"""The `Communicator`, through which all of a model's collectives go, and its reductions' plan."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from zerograph import _torch
from zerograph.comm import launch_order
from zerograph.comm.buffer_pool import BufferPool
from zerograph.comm.subgroups import Lease, lease_group
from zerograph.comm.transports import (
    AllReduce,
    FlatBuffer,
    QuantizedHop,
    ReductionStage,
    Scatter,
    Transport,
    choose_transport,
)
from zerograph.config import Config
from zerograph.coordination.group_state import group_state_of
from zerograph.coordination.process_groups import backend_of
from zerograph.coordination.requests import CollectiveRequest, Phase
from zerograph.kernels.accumulate import Pair, accumulate
from zerograph.sharding.backend_traits import GRADIENT_FORMAT
from zerograph.sharding.layout import Layout, ParamSpec
from zerograph.sharding.mesh import MeshDim

_NO_TIMEOUT = timedelta(days=1)
# The attribute that tells the meshes of our own DTensors from those of a tensor-parallel plan.
_OWN_MESH = "_zerograph"


@dataclass
class Traffic:
    """What this rank has done in training so far. A unit counts once, padding not at all."""

    all_gathers: int = 0
    reductions: int = 0
    sent_bytes: int = 0


@dataclass(eq=False)
class Transfer:
    """Collectives in flight, with their tensors. See [Note: buffer lifetime] in buffer_pool.py."""

    what: str
    works: list[Any] = field(default_factory=list)
    tensors: list[Any] = field(default_factory=list)
    then: list[Callable[[], object]] = field(default_factory=list)  # to do once all has arrived
    # Whether a schedule has it. It was then agreed early, and another rank may be compiling now.
    is_scheduled: bool = False


class Communicator:
    """Launches collectives, on their own streams on a GPU, and waits for them.

    Callers must have agreed on each collective with the other ranks, through `coordinator`, which
    knows this model by the number `model`.
    """

    def __init__(self, group: dist.ProcessGroup, device: torch.device, config: Config) -> None:
        self.group_state = group_state_of(group, config.timeout)
        self.coordinator = self.group_state.coordinator
        self.model = next(self.coordinator.model_ids)
        self.timeout = timeout = config.timeout
        self.group = group
        self.device = device
        self.rank = group.rank()
        self.size = group.size()
        self.transport = choose_transport(group, device)
        self.traits = self.transport.traits.configured(config)
        self._leased: dict[MeshDim, tuple[Lease, Transport]] = {}
        self._for_reductions: dict[MeshDim, Lease] = {}
        self._meshes: dict[MeshDim, DeviceMesh] = {}
        self.traffic = Traffic()
        # NCCL's wait orders streams; with a timeout it would also block the host.
        self.waits_on_host = on_host = backend_of(group, device.type) == "gloo"
        self._patience = timedelta(seconds=timeout) if on_host else None
        self._has_own_groups = on_host and device.type == "cpu" and self.size > 1
        self._order = launch_order.launch_order_of(device)
        self._order.add(group)
        self._in_flight: set[Transfer] = set()
        at_death = timedelta(seconds=min(timeout, 30)) if on_host else None
        weakref.finalize(self, _finish_in_flight, self._in_flight, at_death)
        self._gather_stream = self._reduce_stream = None
        if device.type == "cuda":
            self._gather_stream = torch.cuda.Stream(device, priority=-1)
            self._reduce_stream = torch.cuda.Stream(device, priority=-1)

    def assert_same_across_ranks(self, doing: str, facts: Mapping[str, str] | None = None) -> None:
        """Wait until the group's ranks make this call, and raise on all if any fact differs."""
        self.group_state.assert_same_across_ranks(doing, self.timeout, facts)

    def activity(self, phase: Phase, doing: str) -> contextlib.AbstractContextManager[None]:
        return self.group_state.activity(phase, doing, self.timeout)

    def open(self, mesh_dims: Iterable[MeshDim], contended: Iterable[MeshDim] = ()) -> None:
        """Create the process groups of these mesh dimensions. All ranks call this together.

        The `contended` ones get a second group for their reductions, if that is safe on all ranks.
        """
        group, coordinator, timeout = self.group, self.coordinator, self.timeout
        wanted = {mesh_dim for mesh_dim in mesh_dims if mesh_dim.size < self.size}
        if self._has_own_groups:
            # On CPUs transfers take cores from the compute, and our groups' threads take fewer.
            wanted.add(MeshDim(self.size))
        for mesh_dim in sorted(wanted - self._leased.keys()):
            lease = lease_group(group, mesh_dim, coordinator, timeout)
            self._leased[mesh_dim] = lease, type(self.transport)(lease.group)
            self._order.add(lease.group)
        twice = sorted(set(contended) - self._for_reductions.keys())
        if twice and all(
            coordinator.all_gather_object(launch_order.keeps_order(group, self.device))
        ):
            for mesh_dim in twice:
                lease = lease_group(group, mesh_dim, coordinator, timeout, "reductions")
                self._for_reductions[mesh_dim] = lease
                self._warm_up(self.reducing_over(mesh_dim))

    def over(self, mesh_dim: MeshDim) -> Transport:
        """Return the transport for this rank's group along a mesh dimension."""
        if mesh_dim.size == self.size:
            return self._leased.get(MeshDim(self.size), (None, self.transport))[1]
        return self._leased[mesh_dim][1]

    def reducing_over(self, mesh_dim: MeshDim) -> Transport:
        """Return the transport for reductions, which has a group of its own where it can."""
        lease = self._for_reductions.get(mesh_dim)
        return self.over(mesh_dim) if lease is None else type(self.transport)(lease.group)

    def mesh(self, mesh_dim: MeshDim) -> DeviceMesh:
        """Return the `DeviceMesh` for DTensors that are sharded along the mesh dimension."""
        if mesh_dim not in self._meshes:
            lease = None if mesh_dim.size == self.size else self._leased[mesh_dim][0]
            group = self.group if lease is None else lease.group
            self._meshes[mesh_dim] = _own(DeviceMesh.from_group(group, self.device.type), lease)
        return self._meshes[mesh_dim]

    def mesh_with(self, mesh_dim: MeshDim, other: DeviceMesh, ranks: Tensor) -> DeviceMesh:
        """Return a mesh of these ranks, with this mesh dimension and then those of another mesh."""
        outer = self.mesh(mesh_dim)
        names = "dp_shard", *(other.mesh_dim_names or (f"dim{n}" for n in range(other.ndim)))
        groups = [outer.get_group(), *other.get_all_groups()]
        self.coordinator.peers.add(self, groups[1:])
        mesh = DeviceMesh.from_group(groups, self.device.type, ranks, mesh_dim_names=names)
        return _own(mesh, outer)

    def all_gather(
        self, what: str, flats: Sequence[FlatBuffer], own: Sequence[Pair], mesh_dim: MeshDim
    ) -> Transfer:
        """Copy each `(destination, shard)` of `own`, then all-gather the rest of the buffers."""
        transfer = Transfer(f"gathering {what}", tensors=[flats, own], is_scheduled=True)
        transport = self.over(mesh_dim)
        with self._on(self._gather_stream), self.coordinator.waiting(transfer.what):
            _torch.copy_many(own)
            transfer.works += self._order.launch(lambda: transport.all_gather(flats))
        self._in_flight.add(transfer)
        self.traffic.all_gathers += 1
        sent = sum(flat.length(transport.rank) * flat.data.itemsize for flat in flats)
        self.traffic.sent_bytes += (mesh_dim.size - 1) * sent
        return transfer

    def reduce(
        self, what: str, stages: Sequence[ReductionStage], beside: Sequence[ReductionStage]
    ) -> Transfer:
        """Run `stages` one after the other, and start those in `beside` with the last.

        Only the last stage is left running. Ranks reach their waits in different orders, so a stage
        that started at a wait could find the other ranks in a negotiation.
        """
        what = f"reducing the gradients of {what}"
        transfer = Transfer(what, tensors=[stages, beside], is_scheduled=True)
        with self._on(self._reduce_stream), self._waiting(transfer):
            for stage in stages:
                self._complete(transfer)
                transfer.works, transfer.then = self._order.launch(stage.start), [stage.finish]
            for stage in beside:
                transfer.works += self._order.launch(stage.start)
        self._in_flight.add(transfer)
        self.traffic.reductions += 1
        self.traffic.sent_bytes += sum(stage.sent_bytes for stage in (*stages, *beside))
        return transfer

    def wait(self, transfer: Transfer) -> None:
        """Make the results visible to compute. Under NCCL this does not block the host."""
        self._in_flight.discard(transfer)
        with self._waiting(transfer):
            self._complete(transfer)
        transfer.tensors.clear()

    def exchange(
        self, mesh_dim: MeshDim, out: Tensor, sent: list[int], received: list[int], what: str
    ) -> Tensor:
        """Run an all-to-all with these numbers of rows, and return the rows that arrive."""
        into, group = out.new_empty(sum(received), *out.shape[1:]), self.over(mesh_dim).group
        out = out.contiguous()
        self._run(f"exchanging {what}", dist.all_to_all_single, into, out, received, sent, group)
        rows_away = len(out) - sent[mesh_dim.position(self.rank)]
        self.traffic.sent_bytes += rows_away * out[:1].nbytes
        return into

    def add_up(self, what: str, tensor: Tensor, mesh_dim: MeshDim | None = None) -> None:
        """All-reduce a small tensor in place, along a mesh dimension or over all ranks."""
        if (transport := self.over(mesh_dim or MeshDim(self.size))).size > 1:
            self._run(f"adding up {what}", dist.all_reduce, tensor, group=transport.group)

    def broadcast(
        self, what: str, tensor: Tensor, source: int = 0, mesh_dim: MeshDim | None = None
    ) -> None:
        """Overwrite a contiguous tensor with one rank's, in the group or along a mesh dimension."""
        if tensor.numel():
            data = tensor.view(-1).view(torch.uint8)
            group = self.group if mesh_dim is None else self.over(mesh_dim).group
            self._run(f"broadcasting {what}", dist.broadcast, data, group=group, group_src=source)

    def _run(self, what: str, collective: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """Launch one of torch's collectives from the current stream, and wait for it."""
        works = self._order.launch(lambda: [collective(*args, **kwargs, async_op=True)])
        self.wait(Transfer(what, works))

    def _warm_up(self, transport: Transport) -> None:
        """NCCL connects and allocates at its first use, which would be at a backward's peak."""
        zeros = torch.zeros(transport.size, dtype=torch.float32, device=self.device)
        stage = Scatter(transport, [FlatBuffer(zeros, 1, 0)], BufferPool(self.device))
        self.wait(Transfer("connecting the group for reductions", stage.start(), [stage]))

    def _complete(self, transfer: Transfer) -> None:
        works, then, transfer.works, transfer.then = transfer.works, transfer.then, [], []
        _wait(works, _NO_TIMEOUT if self._is_watched(transfer) else self._patience)
        for step in then:
            step()

    def _is_watched(self, transfer: Transfer) -> bool:
        """Whether the watchdog keeps the wait's timeout, which pauses while a rank compiles."""
        return transfer.is_scheduled and self._has_own_groups

    def _waiting(self, transfer: Transfer) -> contextlib.AbstractContextManager[None]:
        interrupt = self._hang_up if self._is_watched(transfer) else None
        return self.coordinator.waiting(transfer.what, interrupt)

    def _hang_up(self) -> None:
        for lease, _ in self._leased.values():
            lease.hang_up()

    @contextlib.contextmanager
    def _on(self, stream: torch.cuda.Stream | None) -> Iterator[None]:
        if stream is None:
            yield
            return
        # The wait covers both the collective's inputs and the last use of a reused buffer.
        stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(stream):
            yield


def _own(mesh: DeviceMesh, holder: object) -> DeviceMesh:
    """Mark a mesh as ours, and keep its group's holder alive: DTensors may outlive the model."""
    vars(mesh)[_OWN_MESH] = True
    weakref.finalize(mesh, lambda _: None, holder).atexit = False
    return mesh


def is_own_mesh(mesh: DeviceMesh) -> bool:
    """Whether `Init` or `compile` has made this mesh."""
    return _OWN_MESH in vars(mesh)


def _finish_in_flight(in_flight: set[Transfer], timeout: timedelta | None) -> None:
    """Finish the collectives of a model that is freed, since other ranks may wait for them."""
    with contextlib.suppress(RuntimeError):
        for transfer in in_flight:
            _wait(transfer.works, timeout)


def _wait(works: Sequence[Any], timeout: timedelta | None) -> None:
    for work in works:
        if timeout is not None:
            work.wait(timeout)
        elif work is not None:
            work.wait()


class ReductionPlan:
    """Builds the collectives that reduce one unit.

    They are a reduce-scatter or int4 all-to-alls, and then an all-reduce across replicas.
    """

    def __init__(
        self,
        layout: Layout,
        request: CollectiveRequest,
        gradients: Mapping[int, Tensor],
        communicator: Communicator,
        pool: BufferPool,
    ) -> None:
        self.stages: list[ReductionStage] = []  # for the sharded gradients, in order
        # For each parameter, the terms of its shard of the sum, and the factor to the mean.
        self.terms: dict[int, list[Tensor]] = {param: [] for param in gradients}
        self.scales = dict.fromkeys(gradients, 1 / communicator.size)
        self._unscaled = set(gradients)
        self._specs, self._unit = layout.specs, layout.units[request.unit]
        self._communicator, self._traits, self._pool = communicator, communicator.traits, pool
        sharding = self._unit.sharding
        whole = {p: [g] for p, g in gradients.items() if not self._specs[p].sharded and g.numel()}
        # The gradients that are not sharded are all-reduced beside the last stage.
        self.beside = self._all_reduce(sharding.data_parallel_group, whole, gradients)
        for stage in self.beside:
            stage.fill()
        if sharded := {p: g for p, g in gradients.items() if self._specs[p].travels}:
            (self._quantized if request.algorithm == "int4" else self._scatter)(sharded)
            if sharding.replicate_group.size > 1:
                sums = {param: self.terms[param] for param in sharded}
                self.stages += self._all_reduce(sharding.replicate_group, sums, gradients)

    def _prescale(self, params: Collection[int]) -> float:
        """Return the factor that the next stage must apply, or 1 if an earlier one has."""
        if self._unscaled.isdisjoint(params):
            return 1
        self._unscaled.difference_update(params)
        scale = self._traits.prescale(self._communicator.size)
        self.scales.update((param, self.scales[param] / scale) for param in params)
        return scale

    def _all_reduce(
        self, mesh_dim: MeshDim, terms: Mapping[int, list[Tensor]], gradients: Mapping[int, Tensor]
    ) -> list[AllReduce]:
        dtypes = {p: self._traits.dtype_summed(gradients[p].dtype) for p in terms}
        stages = []
        for dtype in dict.fromkeys(dtypes.values()):
            params = [param for param in terms if dtypes[param] == dtype]
            inputs = [terms[param] for param in params]
            transport = self._communicator.reducing_over(mesh_dim)
            stage = AllReduce(transport, inputs, self._prescale(params), dtype, self._pool)
            self.terms.update(zip(params, stage.terms, strict=True))
            stages.append(stage)
        return stages

    def _scatter(self, gradients: Mapping[int, Tensor]) -> None:
        scale = self._prescale(gradients)
        if self._unit.single_message and len(gradients) > 1:
            groups, flats = [list(gradients)], [self._pack(gradients, scale)]
        else:
            groups, flats = [[param] for param in gradients], self._flatten(gradients, scale)
        transport = self._communicator.reducing_over(self._unit.sharding.shard_group)
        stage = Scatter(transport, flats, self._pool)
        for group, terms in zip(groups, stage.terms, strict=True):
            if len(group) == 1:
                self.terms[group[0]] = terms
                continue
            chunks = [self._specs[param].chunk for param in group]
            by_param = zip(*(term.split_with_sizes(chunks) for term in terms), strict=True)
            self.terms.update(zip(group, map(list, by_param), strict=True))
        self.stages.append(stage)

    def _flatten(self, gradients: Mapping[int, Tensor], scale: float) -> list[FlatBuffer]:
        """Flatten each gradient into rank order. Those that need a copy go into one buffer."""
        size, specs = self._unit.sharding.shard_group.size, self._specs
        staged = {
            param: ((specs[param].chunk * size,), self._traits.staged_dtype(specs[param], g.dtype))
            for param, g in gradients.items()
            if self._traits.needs_staging(specs[param], g.dtype)
        }
        messages = dict(zip(staged, self._pool.empty_many(list(staged.values())), strict=True))

        copies, paddings = [], []
        for param, message in messages.items():
            gradient = gradients[param]
            views = self._specs[param].matching_views(gradient, message)
            copies += [(destination, source) for source, destination in views]
            if gradient.numel() < len(message):
                paddings.append(message[gradient.numel() :])
        accumulate(copies, scale, overwrite=True)
        if paddings:
            _torch.foreach_zero_(paddings)
        flats = {p: messages.get(p, g).contiguous().view(-1) for p, g in gradients.items()}
        return [FlatBuffer(flat, specs[param].chunk, param) for param, flat in flats.items()]

    def _pack(self, gradients: Mapping[int, Tensor], scale: float) -> FlatBuffer:
        """Interleave small gradients in one message, so that each rank's rows are together."""
        size = self._unit.sharding.shard_group.size
        chunk = sum(self._specs[param].chunk for param in gradients)
        # A postponed sum may have a wider dtype than a fresh gradient.
        common = functools.reduce(torch.promote_types, {g.dtype for g in gradients.values()})
        widened = {p: g if g.dtype == common else g.to(common) for p, g in gradients.items()}
        sources = [_in_rank_order(self._specs[param], g) for param, g in widened.items()]
        if scale != 1:
            sources = list(_torch.foreach_mul(sources, scale))
        message = self._pool.empty((size, chunk), self._traits.dtype_sent(common))
        _torch.chunk_cat(sources, 0, size, out=message)
        return FlatBuffer(message.view(-1), chunk, next(iter(gradients)))

    def _quantized(self, gradients: Mapping[int, Tensor]) -> None:
        flats = self._flatten(gradients, scale=1)
        rows = self._unit.sharding.shard_group.size
        for mesh_dim in self._unit.sharding.hops:
            hop = QuantizedHop(self._communicator.reducing_over(mesh_dim), flats, rows, self._pool)
            flats, rows = [hop.sums], rows // mesh_dim.size
            self.stages.append(hop)
        start = 0
        for param in gradients:
            chunk = self._specs[param].chunk
            self.terms[param] = [hop.sums.data[start : start + chunk]]
            start += GRADIENT_FORMAT.block * GRADIENT_FORMAT.blocks(chunk)


def _in_rank_order(spec: ParamSpec, gradient: Tensor) -> Tensor:
    """Return the gradient as a tensor whose chunks along dimension 0 are the ranks' shards."""
    if spec.dim == 0:
        return gradient.contiguous()
    flat = gradient.new_zeros(spec.chunk * spec.sharding.shard_group.size)
    for source, destination in spec.matching_views(gradient, flat):
        destination.copy_(source)
    return flat
