"""`OffloadedUpdate`, which keeps state on the host or in files, and updates it by portions."""

import contextlib
import copy
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from zerograph import _torch
from zerograph.comm.buffer_pool import BufferPool
from zerograph.coordination.coordinator import raise_on_all_ranks
from zerograph.errors import OffloadError, UnsupportedError
from zerograph.kernels import adamw
from zerograph.offload import files, storage_tiers
from zerograph.offload.copy_engine import WaitFunction
from zerograph.optim import adam, zenflow_columns
from zerograph.optim.update import Step, Update, managed_step, moments_in, twin_of
from zerograph.schedule import nodes
from zerograph.sharding.layout import ON_DEVICE
from zerograph.sharding.portions import Portion
from zerograph.state import ZeroState

# By the index of a parameter, the keys and dtypes of state to allocate in its shape.
Wanted = Mapping[int, Mapping[str, torch.dtype]]

_HOST = torch.device("cpu")
# Some optimizers factor the state of a matrix only from this many rows and columns on.
_TRIAL_WIDTH = 128
_HALF_APPLIED = (
    "An optimizer step was applied only in part, so the weights and the optimizer's state cannot "
    "be used any more. Resume from a checkpoint."
)


class OffloadedUpdate(Update):
    """Streams the offloaded parameters through a few buffers, and leaves the rest to `inner`."""

    def __init__(self, inner: Update) -> None:
        super().__init__(inner.optimizer)
        self._inner = inner

    def step(self, step: Step) -> None:
        if _torch.has_step_hooks(self.optimizer):
            raise UnsupportedError(
                "The inner optimizer's step hooks would not see the offloaded parameters. Register "
                "them on the zerograph.Optimizer."
            )
        streams = {}
        for zero_state in step.zero_states:
            if zero_state.planner.update.portions:
                # Only another library's loop may turn out to need whole tensors.
                if zero_state not in self._inner.stepped and not self._inner.runs_in_slices():
                    _require_elementwise(self.optimizer, zero_state)
                with raise_on_all_ranks(zero_state.coordinator, "The step has changed nothing."):
                    streams[zero_state] = _Stream(self.optimizer, zero_state)
                streams[zero_state].install_new_state()
        self._before_streaming(step)
        done = []
        for zero_state, stream in streams.items():
            with changing(zero_state):
                done += stream.run(step.divisor)
        gradients = [(parameter, parameter.grad) for parameter in done]
        try:
            for parameter in done:
                parameter.grad = None
            self._inner.step(step)
        finally:
            for parameter, gradient in gradients:
                parameter.grad = gradient

    def load(self, state_dict: Mapping[str, Any], zero_states: Sequence[ZeroState]) -> None:
        """torch's own method would move all state to the device, and cast ZenFlow's indices."""
        numbers = (number for group in state_dict["param_groups"] for number in group["params"])
        parameters = (id(p) for group in self.optimizer.param_groups for p in group["params"])
        number_of = dict(zip(parameters, numbers, strict=False))
        others = dict(state_dict["state"])
        ours: dict[Tensor, dict[str, Any]] = {}
        for zero_state in zero_states:
            given = {
                param: others.pop(number)
                for param, _ in offloaded(self.optimizer, zero_state)
                if (number := number_of.get(id(zero_state.params[param]))) in others
            }
            ours |= _copies_on_tiers(zero_state, given)
        self._inner.load({**state_dict, "state": others}, zero_states)
        self.optimizer.state.update(ours)

    def _before_streaming(self, step: Step) -> None:
        """Let a subclass update some parameters itself, and clear their gradients."""


@contextlib.contextmanager
def changing(zero_state: ZeroState) -> Iterator[None]:
    """Wrap a part of a step. If it fails on any rank, the model refuses further use on all."""
    zero_state.set_damage(_HALF_APPLIED)
    try:
        with raise_on_all_ranks(zero_state.coordinator, _HALF_APPLIED):
            yield
    except OffloadError as error:
        zero_state.set_damage(str(error))
        raise
    zero_state.set_damage(None)


def offloaded(optimizer: Optimizer, zero_state: ZeroState) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the optimizer's offloaded parameters, each with its parameter group."""
    groups = {id(p): group for group in optimizer.param_groups for p in group["params"]}
    for param, spec in enumerate(zero_state.layout.specs):
        if spec.placement != ON_DEVICE and (group := groups.get(id(zero_state.params[param]))):
            yield param, group


def zeros(zero_state: ZeroState, wanted: Wanted) -> dict[int, dict[str, Tensor]]:
    """Create new optimizer state on its storage tiers."""
    params, specs = zero_state.params, zero_state.layout.specs
    made: dict[int, dict[str, Tensor]] = {param: {} for param in wanted}
    for tier in {specs[param].placement.state for param in wanted if wanted[param]}:
        here = [(p, key) for p in wanted if specs[p].placement.state == tier for key in wanted[p]]
        kinds = [(_torch.local_tensor(params[p]).shape, wanted[p][key]) for p, key in here]
        if tier == "device":
            buffers = [torch.zeros(shape, dtype=d, device=zero_state.device) for shape, d in kinds]
        else:
            folder = storage_tiers.folder_of(zero_state.config, masters=False)
            buffers = storage_tiers.allocate(kinds, tier, folder)
        for (param, key), buffer in zip(here, buffers, strict=True):
            if isinstance(master := params[param], DTensor):
                buffer = _torch.dtensor_like(master, buffer)
            made[param][key] = buffer
    return made


def _move_to_tiers(optimizer: Optimizer, zero_state: ZeroState) -> None:
    """Move the state that the optimizer has made itself, or had before `compile`."""
    pairs = zip(zero_state.params, zero_state.layout.specs, strict=True)
    away = (parameter for parameter, spec in pairs if spec.placement.state != "device")
    tensors = [t for p in away for t in moments_in(optimizer.state.get(p, {}), p).values()]
    tier = zero_state.config.offload_optimizer or "device"
    storage_tiers.move(tensors, tier, storage_tiers.folder_of(zero_state.config, masters=False))


def _copies_on_tiers(
    zero_state: ZeroState, given: Mapping[int, Mapping[str, Any]]
) -> dict[Tensor, dict[str, Any]]:
    """Copy these parameters' entries of a state dict to their storage tiers."""
    params: Sequence[Tensor] = zero_state.params
    copies = {}
    wanted = {p: dict.fromkeys(moments_in(given[p], params[p]), params[p].dtype) for p in given}
    for param, made in zeros(zero_state, wanted).items():
        for key, buffer in made.items():
            rows = _torch.local_tensor(zero_state.reshard(param, given[param][key]))
            if not isinstance(given[param][key], DTensor):
                rows = zero_state.layout.specs[param].shard_of(rows, zero_state.rank)
            files.store(_torch.local_tensor(buffer).view(-1), files.resident(rows).reshape(-1))
        made |= zenflow_columns.reshard(zero_state, param, given[param])
        entries = given[param].items()
        copies[params[param]] = {k: made[k] if k in made else copy.deepcopy(v) for k, v in entries}
    return copies


@dataclass(eq=False)
class _Task:
    """The update of one parameter."""

    parameter: Tensor
    group: dict[str, Any]
    moments: dict[str, Tensor]  # its elementwise state, with room for what this step adds
    fresh: frozenset[str]  # the keys of the moments that this step adds
    before: dict[str, Any]  # the rest of its state, from which each run starts
    after: dict[str, Any] = field(default_factory=dict)  # that rest, as the runs leave it


class _Run(NamedTuple):
    """The flat tensors of one range of a parameter's elements, all on one device."""

    task: _Task
    gradient: Tensor
    tensors: dict[str, Tensor]  # the moments by their keys, and the master by ""


class _Staged(NamedTuple):
    runs: list[_Run]
    copies: list[tuple[Tensor, Tensor]]  # each buffer, with the offloaded run that it stands for
    job: WaitFunction


class _Stream:
    """One optimizer step on one model's offloaded parameters."""

    def __init__(self, optimizer: Optimizer, zero_state: ZeroState) -> None:
        """Allocate new state and check the files first, so that most faults change nothing."""
        self._optimizer, self._zero_state = optimizer, zero_state
        self._copy_engine = zero_state.copy_engine
        self._is_adam = adam.is_plain_adam(optimizer)
        self._pools = {"device": BufferPool(zero_state.device), "cpu": BufferPool(_HOST)}
        groups = dict(offloaded(optimizer, zero_state))
        groups = {p: group for p, group in groups.items() if zero_state.params[p].grad is not None}
        _move_to_tiers(optimizer, zero_state)
        new = zeros(zero_state, self._lacking(groups))
        self._tasks = {}
        self._first_states: dict[Tensor, dict[str, Tensor]] = {}
        for param, group in groups.items():
            parameter = zero_state.params[param]
            state = optimizer.state[parameter]
            if self._is_adam and not state:
                state = {"step": torch.zeros((), device="cpu"), **new.pop(param)}
                self._first_states[parameter] = state
            moments, fresh = moments_in(state, parameter), new.get(param, {})
            before = {key: value for key, value in state.items() if key not in moments}
            self._tasks[param] = _Task(parameter, group, moments | fresh, frozenset(fresh), before)
            for tensor in (parameter, *moments.values()):
                files.require_whole(_torch.local_tensor(tensor))

    def install_new_state(self) -> None:
        """Give the optimizer the state that it lacked, once all ranks have allocated theirs."""
        for parameter, state in self._first_states.items():
            self._optimizer.state[parameter].update(state)

    def run(self, divisor: float) -> list[Tensor]:
        """Update the parameters that still have gradients, and return them."""
        self._tasks = {p: t for p, t in self._tasks.items() if t.parameter.grad is not None}
        if not self._tasks:
            return []
        schedule = self._zero_state.planner.update
        staged: dict[int, _Staged] = {}
        writes: deque[WaitFunction] = deque()
        try:
            for node in schedule.nodes:
                portion = schedule.portions[node.portion]
                match node:
                    case nodes.Reload():
                        while len(writes) > 1:
                            writes.popleft()()
                        staged[node.portion] = self._read(portion)
                    case nodes.WaitReload():
                        staged[node.portion].job()
                    case nodes.Update():
                        self._update(staged[node.portion].runs, divisor)
                    case nodes.Offload():
                        writes.append(self._write(portion, staged.pop(node.portion).copies))
            while writes:
                writes.popleft()()
        finally:
            for job in (*writes, *(each.job for each in staged.values())):
                # A second error would hide the first.
                with contextlib.suppress(Exception):
                    job()
        for task in self._tasks.values():
            self._optimizer.state[task.parameter].update(task.after | task.moments)
        updated = [task.parameter for task in self._tasks.values()]
        torch.autograd.graph.increment_version(updated)
        return updated

    def _lacking(self, groups: dict[int, dict[str, Any]]) -> Wanted:
        known: dict[object, dict[str, torch.dtype]] = {}
        lacking = {}
        for param, group in groups.items():
            state = self._optimizer.state[parameter := self._zero_state.params[param]]
            kind = id(group), parameter.dtype, *((k, v is None) for k, v in state.items())
            if self._is_adam:
                known[kind] = dict.fromkeys(() if state else adam.MOMENTS, parameter.dtype)
            elif kind not in known:
                known[kind] = _moments_added(self._optimizer, group, parameter, state)
            lacking[param] = known[kind]
        return lacking

    def _read(self, portion: Portion) -> _Staged:
        on_device = portion.placement.gradient == "device"
        runs, reads, copies = [], [], []
        # The tensors that need a buffer, each by its run and its key.
        away: list[tuple[_Run, str]] = []
        for param, start, stop in portion.runs:
            if (task := self._tasks.get(param)) is None:
                continue
            tensors = {"": task.parameter, **task.moments}
            assert task.parameter.grad is not None
            gradient = _torch.local_tensor(task.parameter.grad).reshape(-1)[start:stop]
            flats = {k: _torch.local_tensor(t).view(-1)[start:stop] for k, t in tensors.items()}
            runs.append(_Run(task, gradient, flats))
            for key, flat in flats.items():
                tier = portion.placement.state if key else portion.placement.master
                crosses = on_device and tier != "device" and self._copy_engine.separate
                if flat.numel() and (crosses or files.is_in_file(flat)):
                    away.append((runs[-1], key))
        buffers = self._buffers(portion, [run.tensors[key] for run, key in away])
        for (run, key), buffer in zip(away, buffers, strict=True):
            copies.append((buffer, run.tensors[key]))
            if key not in run.task.fresh:
                reads.append(copies[-1])
            run.tensors[key] = buffer
        stream = self._copy_engine.h2d
        move = stream.to_device if on_device else files.load
        job = stream.start(lambda: [move(*pair) for pair in reads]) if reads else lambda: None
        return _Staged(runs, copies, job)

    def _update(self, runs: Sequence[_Run], divisor: float) -> None:
        alike: dict[tuple[adamw.Settings, int], list[adamw.Shard]] = defaultdict(list)
        for task, gradient, moments in runs:
            master = moments.pop("")
            if self._is_adam and master.dtype == torch.float32:
                task.after = task.after or {"step": task.before["step"] + 1}
                kind = adam.settings_of(task.group), int(task.after["step"])
                mean, variance = (moments[key] for key in adam.MOMENTS)
                alike[kind].append(adamw.Shard(master, gradient, mean, variance, None))
                continue
            known = {key: moments[key] for key in moments.keys() - task.fresh}
            state = copy.deepcopy(task.before) | known
            unscaled = gradient.to(master.dtype) / divisor
            _step_alone(self._optimizer, task.group, master, unscaled, state)
            for key, room in moments.items():
                if (result := state.pop(key)) is not room:
                    room.copy_(result)
            task.after = state
        for (settings, count), shards in alike.items():
            device = shards[0].master.device
            steps = torch.full([len(shards)], count, dtype=torch.float32, device=device)
            adamw.update(shards, steps, settings, adamw.GradScale.known(divisor, device))

    def _write(self, portion: Portion, copies: list[tuple[Tensor, Tensor]]) -> WaitFunction:
        stream = self._copy_engine.d2h
        move = stream.to_host if portion.placement.gradient == "device" else files.store
        writes = [(home, buffer) for buffer, home in copies]
        return stream.start(lambda: [move(*pair) for pair in writes]) if writes else lambda: None

    def _buffers(self, portion: Portion, runs: Sequence[Tensor]) -> list[Tensor]:
        if not runs:
            return []
        sizes = [files.paged(run.nbytes) for run in runs]
        pool = self._pools[portion.placement.gradient]
        parts = files.page_aligned(pool.take(sum(sizes) + files.PAGE))[: sum(sizes)].split(sizes)
        return [part[: run.nbytes].view(run.dtype) for part, run in zip(parts, runs, strict=True)]


def _moments_added(
    optimizer: Optimizer, group: dict[str, Any], parameter: Tensor, state: Mapping[str, Any]
) -> dict[str, torch.dtype]:
    """Return the dtypes of the elementwise state that a step would add, by a trial on a dummy."""
    master = torch.ones(2, dtype=parameter.dtype, device="cpu")
    known = {k: master.to(v.dtype, copy=True) for k, v in moments_in(state, parameter).items()}
    trial = {key: known[key] if key in known else copy.deepcopy(state[key]) for key in state}
    _step_alone(optimizer, group, master, torch.ones_like(master), trial)
    return {k: v.dtype for k, v in moments_in(trial, master).items() if k not in known}


def _require_elementwise(optimizer: Optimizer, zero_state: ZeroState) -> None:
    """Raise if a dummy's first row is stepped differently when it is flat and its last row changes.

    An optimizer such as LAMB would take its norms over each run, and not over the parameter.
    """

    def trial(group: dict[str, Any], master: Tensor) -> str:
        state: dict[str, Any] = {}
        with torch.random.fork_rng(devices=[]):
            for _ in range(2):
                group = _step_alone(optimizer, group, master, master.cos() * master, state)
        return repr([master.view(-1)[:_TRIAL_WIDTH].tolist(), {**group, "params": None}])

    for group in {id(group): group for _, group in offloaded(optimizer, zero_state)}.values():
        if group.get("lr") is not None:
            # A warm-up starts from 0. A rate that is a tensor stays one.
            group = {**group, "lr": group["lr"] * 0 + 0.01}
        matrix = torch.linspace(1, 2, _TRIAL_WIDTH**2, device="cpu").view(_TRIAL_WIDTH, -1)
        flat = torch.cat([matrix[:-1], 100 * matrix[-1:]]).view(-1)
        if trial(group, matrix) != trial(group, flat):
            raise UnsupportedError(
                f"{type(optimizer).__name__} is not elementwise, and offloaded parameters are "
                "updated in runs that cut across their rows. Turn off 'offload_optimizer' and "
                "'offload_param', or use AdamW."
            )


def _step_alone(
    optimizer: Optimizer, group: Any, master: Tensor, gradient: Tensor, state: dict[str, Any]
) -> dict[str, Any]:
    """Step one tensor with copies of the optimizer and the group, and return that of the group."""
    master = master.detach()
    master.grad = gradient
    plain = dict.fromkeys(group.keys() & {"fused", "foreach", "capturable"}, False)
    # The original's counters must stay, since each run takes the same step.
    own = {**group, **plain, "params": [master]}
    twin = twin_of(optimizer, param_groups=[own], state=defaultdict(dict, {master: state}))
    managed_step(twin)
    state.update(twin.state[master])
    return own
