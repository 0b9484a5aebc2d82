"""The one place through which a model's collectives go."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from zerograph import _torch
from zerograph.buffer_pool import Pool
from zerograph.comm import subgroups
from zerograph.comm.reduction_stages import Leg, Scatter
from zerograph.comm.subgroups import Lease, lease_group
from zerograph.comm.transports import Parcel, Transport, choose_transport
from zerograph.config import Config
from zerograph.coordination.coordinator import Roll
from zerograph.process_groups import backend_of
from zerograph.sharding.mesh import Span


@dataclass
class Traffic:
    """What this rank has done in training so far. A unit counts once, padding not at all."""

    all_gathers: int = 0
    reductions: int = 0
    sent_bytes: int = 0


@dataclass(eq=False)
class Transfer:
    """Collectives under way.

    It holds their tensors until the compute stream has waited for them. All of them were
    allocated on that stream, so the allocator needs no `record_stream`.
    """

    what: str
    works: list[Any] = field(default_factory=list)
    tensors: list[Any] = field(default_factory=list)
    then: list[Callable[[], object]] = field(default_factory=list)  # to do once all has arrived


class Communicator:
    """Starts collectives, on their own streams on a GPU, and waits for them.

    Its callers have agreed on each with the other ranks, through `roll`, where the model goes
    by the number `model`.
    """

    def __init__(
        self, group: dist.ProcessGroup, device: torch.device, config: Config, roll: Roll
    ) -> None:
        self.roll = roll
        self.model = next(roll.numbers)
        self.timeout = timeout = config.timeout
        self.group = group
        self.device = device
        self.rank = group.rank()
        self.size = group.size()
        self.transport = choose_transport(group, device)
        self.wire = self.transport.wire.configured(config)
        self._leased: dict[Span, tuple[Lease, Transport]] = {}
        self._for_reductions: dict[Span, Lease] = {}
        self._meshes: dict[Span, DeviceMesh] = {}
        self.traffic = Traffic()
        # NCCL's wait orders streams; with a timeout it would also block the host.
        self.waits_on_host = on_host = backend_of(group, device.type) == "gloo"
        self._patience = timedelta(seconds=timeout) if on_host else None
        self._under_way: set[Transfer] = set()
        at_death = timedelta(seconds=min(timeout, 30)) if on_host else None
        weakref.finalize(self, _see_through, self._under_way, at_death)
        self._gather_stream, self._reduce_stream = (
            torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
            for _ in range(2)
        )

    def open(self, spans: Iterable[Span], contended: Iterable[Span] = ()) -> None:
        """Get the process groups of these spans. All ranks call this together.

        The `contended` ones get a second for their reductions, if that is safe on all ranks.
        """
        wanted = {span for span in spans if span.size < self.size}
        if self.waits_on_host and self.device.type == "cpu" and self.size > 1:
            # Here transfers take cores from the compute, and our groups' threads take fewer.
            wanted.add(Span(self.size))
        for span in sorted(wanted - self._leased.keys()):
            lease = lease_group(self.group, span, self.roll, self.timeout)
            self._leased[span] = lease, type(self.transport)(lease.group)
        twice = sorted(set(contended) - self._for_reductions.keys())
        if twice and all(self.roll.share(subgroups.keeps_order(self.group, self.device))):
            for span in twice:
                lease = lease_group(self.group, span, self.roll, self.timeout, "reductions")
                self._for_reductions[span] = lease
                self._warm_up(self.reducing_over(span))

    def over(self, span: Span) -> Transport:
        """The transport among this rank's fellows in a span."""
        if span.size == self.size:
            return self._leased.get(Span(self.size), (None, self.transport))[1]
        return self._leased[span][1]

    def reducing_over(self, span: Span) -> Transport:
        """The same for gradients, which has its own group where it can."""
        lease = self._for_reductions.get(span)
        return self.over(span) if lease is None else type(self.transport)(lease.group)

    def mesh(self, span: Span) -> DeviceMesh:
        """For DTensors that are sharded over the span."""
        if span not in self._meshes:
            lease = None if span.size == self.size else self._leased[span][0]
            group = self.group if lease is None else lease.group
            mesh = self._meshes[span] = DeviceMesh.from_group(group, self.device.type)
            # DTensors, and torch's caches of their layouts, may outlive the model.
            if lease is not None:
                lease.keep_for(mesh)
        return self._meshes[span]

    def all_gather(
        self,
        what: str,
        parcels: Sequence[Parcel],
        own: Sequence[tuple[Tensor, Tensor]],
        span: Span,
    ) -> Transfer:
        """Copy each `(destination, shard)` of `own`, then fill in the rest of the parcels."""
        transfer, transport = Transfer(f"gathering {what}", tensors=[parcels, own]), self.over(span)
        with self._on(self._gather_stream), self.roll.waiting(transfer.what):
            _torch.copy_many(own)
            transfer.works += transport.all_gather(parcels)
        self._under_way.add(transfer)
        self.traffic.all_gathers += 1
        sent = sum(parcel.piece(transport.rank).nbytes for parcel in parcels)
        self.traffic.sent_bytes += (span.size - 1) * sent
        return transfer

    def reduce(self, what: str, legs: Sequence[Leg], beside: Sequence[Leg]) -> Transfer:
        """Run legs of which each needs the one before, and start others beside the last.

        Only the last is left running. Ranks reach their waits in different orders, so a leg that
        started at a wait could find the others at a roll call.
        """
        transfer = Transfer(f"reducing the gradients of {what}", tensors=[legs, beside])
        with self._on(self._reduce_stream), self.roll.waiting(transfer.what):
            for leg in legs:
                self._complete(transfer)
                transfer.works, transfer.then = leg.start(), [leg.finish]
            for leg in beside:
                transfer.works += leg.start()
        self._under_way.add(transfer)
        self.traffic.reductions += 1
        self.traffic.sent_bytes += sum(leg.sent_bytes for leg in (*legs, *beside))
        return transfer

    def wait(self, transfer: Transfer) -> None:
        """Make the results visible to compute. Under NCCL this does not block the host."""
        self._under_way.discard(transfer)
        with self.roll.waiting(transfer.what):
            self._complete(transfer)
        transfer.tensors.clear()

    def exchange(self, span: Span, out: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Send each rank of the span its number of rows, and return the rows that they send."""
        into, group = out.new_empty(sum(received), *out.shape[1:]), self.over(span).group
        work = dist.all_to_all_single(into, out.contiguous(), received, sent, group, async_op=True)
        self.wait(Transfer("exchanging tokens", [work], [out]))
        rows_away = len(out) - sent[span.position(self.rank)]
        self.traffic.sent_bytes += rows_away * out[:1].nbytes
        return into

    def add_up(self, what: str, tensor: Tensor, span: Span | None = None) -> None:
        """Overwrite a small tensor with its sum over the span, by default over all ranks."""
        if (transport := self.over(span or Span(self.size))).size > 1:
            work = dist.all_reduce(tensor, group=transport.group, async_op=True)
            self.wait(Transfer(f"adding up {what}", [work]))

    def broadcast(self, what: str, tensor: Tensor, source: int = 0) -> None:
        """Overwrite a contiguous tensor with that of one rank of the group."""
        if tensor.numel():
            data = tensor.view(-1).view(torch.uint8)
            work = dist.broadcast(data, group=self.group, group_src=source, async_op=True)
            self.wait(Transfer(f"broadcasting {what}", [work]))

    def _warm_up(self, transport: Transport) -> None:
        """NCCL connects and allocates at its first use, which would be at a backward's peak."""
        parcel = Parcel(torch.zeros(transport.size, dtype=torch.float32, device=self.device), 1, 0)
        leg = Scatter(transport, [parcel], Pool(self.device))
        self.wait(Transfer("connecting the group for reductions", leg.start(), [leg]))

    def _complete(self, transfer: Transfer) -> None:
        works, then, transfer.works, transfer.then = transfer.works, transfer.then, [], []
        _wait(works, self._patience)
        for step in then:
            step()

    @contextlib.contextmanager
    def _on(self, stream: torch.cuda.Stream | None) -> Iterator[None]:
        if stream is None:
            yield
            return
        # This covers both the inputs and the last use of a reused buffer.
        stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(stream):
            yield


def _see_through(under_way: set[Transfer], timeout: timedelta | None) -> None:
    """Finish what a dying model has started, since the other ranks may be waiting for it."""
    with contextlib.suppress(RuntimeError):
        for transfer in under_way:
            _wait(transfer.works, timeout)


def _wait(works: Sequence[Any], timeout: timedelta | None) -> None:
    for work in works:
        if timeout is not None:
            work.wait(timeout)
        elif work is not None:
            work.wait()
