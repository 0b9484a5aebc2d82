"""Averages gradients over the ranks, now or after later micro-steps, and adds them to `p.grad`.

[Note: the life of a gradient]
A backward graph never returns a parameter's gradient to autograd. It takes this path:

- A segment of the graph computes this rank's unsharded gradient, and the `Executor` adds it to its
  unit's bucket in the `Reducer` (executor.py). Eager code does so from an autograd function
  (eager.py).
- When the backward turns to the next unit, the schedule's nodes empty the bucket.
- If the plan postpones the unit and more micro-steps follow, an `Accumulate` node adds the gradient
  to this rank's unreduced sum, an `UnreducedGrad` in `p.grad` itself. That sum is reduced with the
  last micro-step.
- Otherwise there is a `ReduceScatter` node. `ReductionPlan` builds its collectives, and the
  `Communicator` launches them on the reduction stream (comm/communicator.py).
- At its `WaitReductions` node, the sum is scaled to a mean and added to the sharded `p.grad`. If
  that is on the host, an `Offload` node takes it there.

There is one exception. For `autograd.grad`, and for a parameter with gradient hooks, the mean goes
into `Reducer.for_autograd`, and the parameter's handle returns it to autograd (handles.py).
"""

import re
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from zerograph import _torch
from zerograph.comm.buffer_pool import BufferPool, front, view
from zerograph.comm.communicator import ReductionPlan, Transfer
from zerograph.coordination.requests import CollectiveRequest, Kind
from zerograph.errors import UnsupportedError
from zerograph.kernels.accumulate import Pair, accumulate, accumulate_sums
from zerograph.kernels.mm_accumulate import can_add_to
from zerograph.offload.copy_engine import CopyRequest, DeviceToHostQueue
from zerograph.runtime.masters import Masters
from zerograph.schedule.plan import Plan
from zerograph.sharding.mesh import Algorithm

# The tensor methods and attributes that an `UnreducedGrad` answers without its values.
_METADATA = re.compile(
    r"is_\w+|shape|size|stride|dim|ndim|ndimension|numel|nelement|nbytes|element_size|itemsize"
    r"|dtype|device|layout|untyped_storage|storage_offset|data_ptr|requires_grad_?|grad_fn|grad"
    r"|names|_base|_version|__len__|__hash__"
)


class UnreducedGrad(Tensor):
    """This rank's unsharded, unreduced sum, together with what `p.grad` held before.

    It is `p.grad` while the reduction is postponed. So `zero_grad` drops the sum as it would any
    gradient, and code that computes with it, such as clipping, gets the finished mean.
    """

    local: Tensor | None  # the sum as a plain tensor, until it has been reduced
    reduced: Tensor | None  # the part that needs no reduction, which in the end is all
    stands_in = True
    _flush: Callable[[], Callable[[], None] | None]

    def finished(self) -> Tensor:
        """Return the mean over the ranks. This is collective while the sum is unreduced."""
        if self.local is not None and (flush := self._flush()) is not None:
            flush()
        if self.local is not None or self.reduced is None:
            raise UnsupportedError(
                "This gradient was taken from its parameter while its reduction was postponed. "
                "Read p.grad after a backward outside no_sync, or after the coalescing block."
            )
        return self.reduced

    def __getattr__(self, name: str) -> Any:
        if name in ("full_tensor", "to_local", "redistribute", "placements", "device_mesh"):
            return getattr(self.finished(), name)
        raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        if self.local is None:
            return repr(self.reduced)
        return f"UnreducedGrad(shape={tuple(self.local.shape)}, dtype={self.local.dtype})"

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = func.__name__
        if name == "__get__":
            name = func.__self__.__name__  # type: ignore[attr-defined]
        if _METADATA.fullmatch(name):
            with _torch.without_torch_function():
                return func(*args, **(kwargs or {}))
        if name in ("zero_", "_foreach_zero_"):
            for tensor in _torch.tree_leaves(args):
                for part in (tensor.local, tensor.reduced) if isinstance(tensor, cls) else [tensor]:
                    if part is not None:
                        part.zero_()
            return args[0]
        args, kwargs = _torch.tree_map_only(cls, cls.finished, (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # Autograd adds the gradient of a use outside the model, such as a weight penalty.
        if func is torch.ops.aten.add_.Tensor and isinstance(args[0], cls) and not kwargs:
            unreduced, term = args
            earlier = unreduced.reduced
            unreduced.reduced = term.clone() if earlier is None else earlier.add_(term)
            return unreduced
        args, kwargs = _torch.tree_map_only(cls, cls.finished, (args, kwargs or {}))
        return func(*args, **kwargs)


class GradAccumulator:
    """Adds up one model's gradients locally while their reductions are postponed."""

    def __init__(self, masters: Masters, flush: Callable[[], None]) -> None:
        # The parameters whose postponement the other ranks do not know of yet.
        self.unannounced: set[int] = set()
        self._specs, self._params = masters.layout.specs, masters.params
        self._ever_added: set[int] = set()
        self._sums = weakref.WeakKeyDictionary[torch.UntypedStorage, int]()
        self._zeros: dict[torch.dtype, Tensor] = {}
        self._flush = weakref.WeakMethod(flush)

    def of(self, param: int) -> UnreducedGrad | None:
        """Return the parameter's gradient if it is unreduced."""
        gradient = self._params[param].grad
        waits = isinstance(gradient, UnreducedGrad) and gradient.local is not None
        return gradient if waits else None  # type: ignore[return-value]

    def among(self, params: Iterable[int]) -> set[int]:
        """Return those of the parameters whose gradients are unreduced."""
        return {p for p in self._ever_added.intersection(params) if self.of(p) is not None}

    def added_already(self, total: Tensor) -> Tensor:
        """Return zeros without memory, in place of a term that a kernel has added to this sum."""
        if total.dtype not in self._zeros:
            self._zeros[total.dtype] = total.new_zeros(())
        return self._zeros[total.dtype].expand(total.shape)

    def is_placeholder(self, term: Tensor) -> bool:
        """Whether `added_already` has made this."""
        zero = self._zeros.get(term.dtype)
        return zero is not None and term.untyped_storage() is zero.untyped_storage()

    def add(self, gradients: Mapping[int, Tensor]) -> None:
        """Add a term to this rank's sum of each of these parameters."""
        first: list[Pair] = []
        later: list[Pair] = []
        started = {}
        for param, gradient in gradients.items():
            earlier, dtype = self._params[param].grad, self._specs[param].grad_dtype
            if isinstance(earlier, UnreducedGrad):
                if earlier.local is not None:
                    later.append((earlier.local, gradient))
                    continue
                earlier = earlier.reduced
            total = gradient
            if earlier is not None and not isinstance(earlier, DTensor):
                # All ranks hold the earlier gradient whole, so it can go through the mean again.
                total, earlier = earlier, None
                later.append((total, gradient))
            elif gradient.dtype != dtype or not _torch.is_sole_owner(gradient):
                total = gradient.new_empty(gradient.shape, dtype=dtype)
                first.append((total, gradient))
            started[param] = total, earlier
        accumulate(first, overwrite=True)
        self._add_terms(later)
        for param, (total, earlier) in started.items():
            # `p.grad` has no values of its own, so that the sum can move to another tier.
            no_values = total.new_empty(()).expand(self._specs[param].full_shape)
            unreduced = _torch.make_subclass(UnreducedGrad, no_values)
            unreduced.local, unreduced.reduced, unreduced._flush = total, earlier, self._flush
            self._params[param].grad = unreduced
        self.unannounced.update(started)
        self._ever_added.update(started)
        if totals := [total for total, _ in started.values()]:
            # A unit's sums are reduced or dropped together.
            self._sums[totals[0].untyped_storage()] = sum(total.nbytes for total in totals)

    @property
    def nbytes(self) -> int:
        return sum(self._sums.values())

    def expect(self, param: int) -> UnreducedGrad:
        """Make the gradient unreduced, as it is on another rank. This rank's sum may be zero."""
        master = self._params[param]
        if self.of(param) is None:
            spec = self._specs[param]
            self.add({param: torch.zeros(spec.shape, dtype=spec.grad_dtype, device=master.device)})
        self.unannounced.discard(param)
        return cast(UnreducedGrad, master.grad)

    def close(self, params: Iterable[int], terms: dict[int, Tensor]) -> dict[int, UnreducedGrad]:
        """Add their last terms to these parameters' sums, which take their place in `terms`."""
        closed = {param: self.expect(param) for param in params}
        totals = {param: cast(Tensor, unreduced.local) for param, unreduced in closed.items()}
        for param, unreduced in closed.items():
            if unreduced.reduced is not None and not isinstance(unreduced.reduced, DTensor):
                # On a rank that began to postpone later, the plain gradient is part of the sum.
                totals[param].add_(unreduced.reduced)
                unreduced.reduced = None
        self._add_terms([(total, terms[p]) for p, total in totals.items() if p in terms])
        terms.update((p, total.to(self._specs[p].grad_dtype)) for p, total in totals.items())
        return closed

    def _add_terms(self, pairs: Iterable[Pair]) -> None:
        accumulate(pair for pair in pairs if not self.is_placeholder(pair[1]))


class _Reduction(NamedTuple):
    unit: int
    transfer: Transfer
    parts: dict[int, list[Tensor]]  # for each parameter, the terms of its sum
    scales: dict[int, float]  # from each sum to its mean
    flushed: dict[int, UnreducedGrad]


class Reducer:
    """Holds one model's gradients from their computation until they are added to `p.grad`."""

    def __init__(self, masters: Masters, plan: Plan, flush: Callable[[], None]) -> None:
        self._layout, self._params, self._communicator, self._copy_engine = masters
        self._specs, self._coordinator = masters.layout.specs, masters.communicator.coordinator
        # The gradients that no node has taken yet, by unit and parameter.
        self.buckets: dict[int, dict[int, Tensor]] = {}
        self.pool = BufferPool(masters.communicator.device)
        # The bytes of the latest reductions' gradients, until a memory limit has read them.
        self.started: deque[int] = deque(maxlen=16)
        self.postponing = False  # whether more micro-steps follow the running backward
        # Parameters whose result autograd is to deliver, with what they have so far.
        self.for_autograd: dict[int, Tensor | None] = {}
        # The parameters among those that `autograd.grad` asks for, on any rank.
        self.autograd_grad_params: set[int] = set()
        self.in_autograd_grad = False  # whether the running backward is a call of `autograd.grad`
        self.accumulator = GradAccumulator(masters, flush)
        # The parameters whose gradients hold nothing but zeros from this rank.
        self._zero_filled: set[int] = set()
        self._running: list[_Reduction] = []
        # Means on the device that are yet to be added to gradients on the host.
        self._leaving: list[CopyRequest] = []
        self._to_host_queue = DeviceToHostQueue(masters.copy_engine)
        self.adopt(plan)

    def adopt(self, plan: Plan) -> None:
        """Switch to another plan, and reduce the gradients that it has no room to postpone."""
        self.flush(but=plan.postponed)
        self.pool.set_limit(None if plan.budget is None else plan.shares.transfers)

    def add(self, unit: int, gradients: Mapping[int, Tensor]) -> None:
        for param, gradient in gradients.items():
            bucket = self.buckets.setdefault(unit, {})
            if param not in bucket or self.accumulator.is_placeholder(bucket[param]):
                bucket[param] = gradient
            # Another op may read the same gradient tensor, which then must not change.
            elif _torch.is_sole_owner(bucket[param]):
                bucket[param].add_(gradient)
            else:
                bucket[param] = bucket[param] + gradient

    def reduce(self, unit: int, algorithm: Algorithm | None) -> None:
        """Start reducing the unit's bucket, together with the sums of earlier micro-steps.

        Without an `algorithm`, only the gradients that autograd is to deliver are reduced now.
        """
        if not (gradients := self.buckets.pop(unit, None)):
            return
        if any(reduction.unit == unit for reduction in self._running):
            self.wait()
        ahead, own = self.requests_for(unit, gradients.keys(), self.unreduced_in(unit), algorithm)
        if ahead is not None:
            self._reduce(self._coordinator.take(ahead), {})
            self.wait()
        if own is not None:
            if algorithm is None:
                # Gradient hooks need the reduction now, though the schedule has no wait before it.
                self.wait()
            now = {param: gradients.pop(param) for param in own.params if param in gradients}
            self.started.append(sum(self._specs[param].nbytes for param in own.params))
            self._reduce(self._coordinator.take(own), now)
        if gradients:
            with _torch.outside_autograd():
                self.accumulator.add(gradients)

    def accumulate(self, unit: int) -> None:
        """Add the unit's bucket to this rank's unreduced sums."""
        self.reduce(unit, None)

    def sum(self, unit: int) -> None:
        """Add the bucket's terms to the unreduced sums, and leave the bucket to its node.

        So the terms of a group's micro-batches add up in one buffer, and in the gradients' dtype.
        """
        if any(reduction.unit == unit for reduction in self._running):
            self.wait()
        if self.in_autograd_grad:
            return
        bucket, accumulator = self.buckets[unit], self.accumulator
        params = list(bucket.keys() - self.for_autograd.keys())
        with _torch.outside_autograd():
            accumulator.add({param: bucket.pop(param) for param in params})
        for param in params:
            bucket[param] = accumulator.added_already(accumulator.of(param).local)  # type: ignore[arg-type,union-attr]

    def running(self) -> list[tuple[int, Collection[int]]]:
        return [(reduction.unit, tuple(reduction.parts)) for reduction in self._running]

    def wait_for(self, unit: int | None) -> None:
        """Wait for the reductions up to the unit's, or for all, and add their means to `p.grad`."""
        while any(unit in (None, reduction.unit) for reduction in self._running):
            self.offload()
            reduction = self._running.pop(0)
            self._communicator.wait(reduction.transfer)
            with _torch.outside_autograd():
                self._leaving = self._add_means(reduction)

    def offload(self) -> None:
        """Start copying the latest means to the gradients that are on the host."""
        if self._leaving:
            leaving, self._leaving = self._leaving, []
            self._to_host_queue.send(leaving)
            self._to_host_queue.wait(but=1)

    def wait(self) -> None:
        """Wait for all reductions, and start their offloads."""
        self.wait_for(None)
        self.offload()

    def finish(self) -> None:
        """Wait until all reductions have reached their gradients, on the host too."""
        self.wait()
        self._to_host_queue.wait()

    def new_gradient(self, param: int) -> Tensor:
        """Allocate an uninitialised sharded gradient, on the tier where the gradient lives."""
        master, spec = self._params[param], self._specs[param]
        device = self._communicator.device if spec.placement.gradient == "device" else "cpu"
        local = torch.empty(_torch.local_tensor(master).shape, dtype=spec.grad_dtype, device=device)
        return _torch.dtensor_like(master, local) if isinstance(master, DTensor) else local

    def flush(self, but: Collection[int] = ()) -> None:
        """Finish the postponed reductions, except those of the units in `but`."""
        self.wait()
        self.accumulator.unannounced.clear()
        units = (unit for unit in range(len(self._layout.units)) if unit not in but)
        requests = [e for unit in units if (e := self._request(unit, (), self.unreduced_in(unit)))]
        if requests:
            self._coordinator.announce(requests)
        for request in requests:
            self._reduce(self._coordinator.take(request), {})
            self.wait()
        self._to_host_queue.wait()

    def announce_unreduced(self) -> None:
        """Tell all ranks which gradients are postponed here, so that all see the same `None`s."""
        self._tell_all_ranks("announce_unreduced", self.accumulator.unannounced)

    def drop_zero_filled(self) -> None:
        """Reset to `None` the gradients to which every rank contributed only zeros."""
        self._tell_all_ranks("drop_zero_filled", self._zero_filled)

    def _tell_all_ranks(self, kind: Kind, params: Set[int]) -> None:
        if params:
            request = CollectiveRequest(kind, self._communicator.model, 0, tuple(sorted(params)))
            self.shadow(self._coordinator.take(request))

    def fills_grad_directly(self, trainable: Iterable[int]) -> bool:
        """Whether the running backward adds to `p.grad`, with no hook on any gradient."""
        hooked = (any(_torch.gradient_hooks(self._params[param])) for param in trainable)
        return not (self.in_autograd_grad or any(hooked))

    def shadow(self, request: CollectiveRequest) -> None:
        """Take part in another rank's request, with zeros for this backward's gradients."""
        with _torch.outside_autograd():
            if request.kind == "announce_unreduced":
                for param in request.params:
                    self.accumulator.expect(param)
            elif request.kind == "drop_zero_filled":
                self._drop_zero_filled(request.params)
            else:
                self._reduce(request, {})
        self.finish()

    def unreduced_in(self, unit: int) -> set[int]:
        """Return the unit's parameters that stay unreduced after the running reductions."""
        unreduced = self.accumulator.among(self._layout.units[unit].params)
        for reduction in self._running:
            if reduction.unit == unit:
                unreduced -= reduction.flushed.keys()
        return unreduced

    def open_sums(self, params: Iterable[int]) -> dict[int, Tensor]:
        """Return the unreduced sums to which a kernel may add these parameters' gradients."""
        if self.in_autograd_grad:
            return {}  # autograd.grad must not change p.grad
        in_flight = {param for reduction in self._running for param in reduction.flushed}
        sums, device = {}, self._communicator.device
        for param in set(params) - in_flight - self.for_autograd.keys():
            total = getattr(self.accumulator.of(param), "local", None)
            if total is not None and can_add_to(total.dtype, self._specs[param].dtype, device):
                sums[param] = total
        return sums

    def requests_for(
        self, unit: int, params: Set[int], unreduced: set[int], algorithm: Algorithm | None
    ) -> tuple[CollectiveRequest | None, CollectiveRequest | None]:
        """Return the reduction that must precede these gradients', if any, and their own.

        `unreduced` has the unit's postponed parameters, and is updated to those that stay
        postponed. Without an `algorithm`, the gradients are to be accumulated.
        """
        # A gradient for autograd cannot be postponed, and must not include a postponed sum.
        for_autograd = self.for_autograd.keys() & params
        ahead = self._request(unit, (), for_autograd & unreduced)
        unreduced -= for_autograd
        if self.in_autograd_grad or algorithm is None:
            unreduced |= params - for_autograd
            return ahead, self._request(unit, for_autograd, ())
        own = self._request(unit, params, unreduced, algorithm)
        unreduced.clear()
        return ahead, own

    def return_through_autograd(self, param: int, *, is_asked: bool) -> None:
        """Keep the mean out of `p.grad`, for a hook, or if `autograd.grad` has asked for it."""
        self.for_autograd.setdefault(param, None)
        if is_asked:
            self.autograd_grad_params.add(param)

    def abandon(self) -> None:
        """Forget the gradients of a backward that failed. The user may have cleared the rest."""
        self.buckets.clear()
        self.for_autograd.clear()
        self.autograd_grad_params.clear()
        while self._running:
            self._communicator.wait(self._running.pop(0).transfer)
        self.offload()
        self._to_host_queue.wait()

    def _drop_zero_filled(self, params: Sequence[int]) -> None:
        self.finish()
        own = [p for p in params if p in self._zero_filled and self.accumulator.of(p) is None]
        for param in set(own).intersection(*self._coordinator.all_gather_object(own)):
            self._params[param].grad = None
            self._zero_filled.discard(param)

    def _request(
        self, unit: int, fresh: Collection[int], postponed: Collection[int], algorithm: str = ""
    ) -> CollectiveRequest | None:
        if not (fresh or postponed):
            return None
        kind: Kind = "reduce_for_autograd" if self.in_autograd_grad and fresh else "reduce"
        params, postponed = tuple(sorted({*fresh, *postponed})), tuple(sorted(postponed))
        algorithm = algorithm or self._layout.units[unit].sharding.reduction_algorithm
        return CollectiveRequest(kind, self._communicator.model, unit, params, postponed, algorithm)

    def _fill_with_zeros(self, gradients: dict[int, Tensor], request: CollectiveRequest) -> None:
        """Give the requested parameters that have no gradient on this rank a term of zeros."""
        if lacking := {p: self._specs[p] for p in request.params if p not in gradients}:
            nbytes = max(spec.nbytes for spec in lacking.values())
            zeros = torch.zeros(nbytes, dtype=torch.uint8, device=self.pool.device)
            is_asked = request.kind == "reduce_for_autograd"
            for param, spec in lacking.items():
                gradients[param] = view(zeros.untyped_storage(), spec.dtype, 0, spec.shape)
                if is_asked or any(_torch.gradient_hooks(self._params[param])):
                    self.return_through_autograd(param, is_asked=is_asked)

    def _reduce(self, request: CollectiveRequest, gradients: dict[int, Tensor]) -> None:
        for param in request.params:
            if param in gradients or self.accumulator.of(param) is not None:
                self._zero_filled.discard(param)
            elif self._params[param].grad is None:
                self._zero_filled.add(param)
        flushed = self.accumulator.close(request.postponed, gradients)
        self._fill_with_zeros(gradients, request)
        self._zero_filled -= self.for_autograd.keys()
        name, gradients = self._layout.units[request.unit].name, dict(sorted(gradients.items()))
        plan = ReductionPlan(self._layout, request, gradients, self._communicator, self.pool)
        transfer = self._communicator.reduce(f"'{name}'", plan.stages, plan.beside)
        self._running.append(_Reduction(request.unit, transfer, plan.terms, plan.scales, flushed))

    def _add_means(self, reduction: _Reduction) -> list[CopyRequest]:
        """Add the means to the gradients, and return the copies for offloaded gradients."""
        leaving = []
        sums: dict[tuple[float, bool], list[tuple[Tensor, list[Tensor]]]] = defaultdict(list)
        for param in list(reduction.parts):
            gradient, overwrite = self._destination(param, reduction.flushed.get(param))
            shard, parts = _torch.local_tensor(gradient), reduction.parts.pop(param)
            if not shard.numel():
                continue
            if self._copy_engine.separate and self._specs[param].placement.gradient != "device":
                wide = torch.promote_types(shard.dtype, torch.float32)
                term = self.pool.empty(shard.shape, shard.dtype if overwrite else wide)
                leaving.append(CopyRequest(shard, term, overwrite))
                shard, overwrite = term, True
            terms = [front(part, shard.numel()).view_as(shard) for part in parts]
            sums[reduction.scales[param], overwrite].append((shard, terms))
        for (scale, overwrite), alike in sums.items():
            accumulate_sums(alike, scale, overwrite=overwrite)
        return leaving

    def _destination(self, param: int, unreduced: UnreducedGrad | None) -> tuple[Tensor, bool]:
        """Install the gradient that gets the parameter's mean, and say whether it is new."""
        master = self._params[param]
        gradient = self.for_autograd.get(param, master.grad) if unreduced is None else unreduced
        if isinstance(gradient, UnreducedGrad):
            gradient = gradient.reduced
        is_new = gradient is None
        if gradient is None:
            gradient = self.new_gradient(param)
        if unreduced is not None:
            unreduced.local, unreduced.reduced = None, gradient
        if unreduced is None and param in self.for_autograd:
            self.for_autograd[param] = gradient
        elif (still_unreduced := self.accumulator.of(param)) is not None:
            # Other ranks have sent this mean, and this rank's own sum stays postponed.
            still_unreduced.reduced = gradient
        else:
            master.grad = gradient
        return gradient, is_new
