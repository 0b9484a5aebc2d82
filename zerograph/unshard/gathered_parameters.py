"""`zerograph.GatheredParameters`."""

import contextlib
import itertools
import re
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from zerograph import _torch
from zerograph.capture.lookup import current
from zerograph.comm.communicator import Communicator
from zerograph.comm.sharder import Sharder
from zerograph.config import Config
from zerograph.coordination.group_state import GroupState
from zerograph.coordination.process_groups import pick_device
from zerograph.errors import ConfigError, UnsupportedError, bad_value
from zerograph.init import blocks
from zerograph.init.pager import CREATION_ORDER
from zerograph.sharded_param import ShardedParam
from zerograph.sharding.layout import ParamSpec
from zerograph.state import lookup, zero_states
from zerograph.tensors import history, ops
from zerograph.unshard.copies import fingerprint, lend

_BLOCK = "GatheredParameters"
_UNNAMED = "a parameter"
_IN_A_FORWARD = (
    f"{_BLOCK} cannot begin inside a forward or a backward. A parameter that is read as its "
    "module's attribute is whole there already."
)
# The attributes that stay the shard's own, since autograd and the runtime use them.
_OWN = re.compile(r"grad|grad_dtype|grad_fn|is_leaf|requires_grad_?|_version|__hash__|\w*hooks?")


class _Gathered(DTensor):
    """The class of a sharded parameter while it stands for its whole copy."""

    __slots__ = ()
    whole: nn.Parameter
    stands_in = True

    @classmethod
    def __torch_function__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if _OWN.fullmatch(ops.classify(func).name):
            with _torch.without_torch_function():
                return func(*args, **(kwargs or {}))
        first = args[0] if args else None
        args, kwargs = _torch.tree_map_only(cls, lambda p: p.whole, (args, kwargs or {}))
        result = func(*args, **kwargs)
        # `module.weight += x` assigns the result.
        return first if isinstance(first, cls) and result is first.whole else result

    def full_tensor(self, **_: Any) -> Tensor:
        return self.whole

    to_local = full_tensor

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return repr(self.whole)


@dataclass(eq=False)
class _Loan:
    """One parameter of a block. Its `whole` value is the user's from `open` to `close`."""

    parameter: Any
    spec: ParamSpec
    sharder: Sharder
    lender: ShardedParam | None = None  # unless no model has it, or an outer block has lent it

    def open(self) -> None:
        self.whole = parameter = self.parameter
        if isinstance(parameter, DTensor):
            whole = self.sharder.whole(parameter, self.spec)
            self.whole = lend(whole, parameter, self.spec.name, _BLOCK)
            self._class = type(parameter)
            vars(parameter)["whole"], parameter.__class__ = self.whole, _Gathered
        else:
            # A whole parameter is edited in place. While this view exists, Init does not shard it.
            self._data, self._before = parameter.data, parameter.detach().clone()
        self.print = fingerprint(self.whole)

    def close(self) -> None:
        """Restore the parameter, and keep this rank's whole `value` and whether it `is_edited`."""
        self.value, parameter = self.whole.detach(), self.parameter
        self.is_edited = fingerprint(self.value) != self.print
        if isinstance(parameter, _Gathered):
            self.parameter.__class__ = self._class
            del vars(parameter)["whole"]
            # The shard may be offloaded, or have come back meanwhile.
            _torch.replace_local(parameter, _torch.local_tensor(parameter))
        elif self.is_edited or self.value.data_ptr() != self._data.data_ptr():
            self.value = self.value.clone()
            parameter.data = self._data.copy_(self._before)

    def take_from(self, source: int) -> None:
        """Write one rank's whole value into every rank's shard."""
        communicator, spec, parameter = self.sharder.all_ranks, self.spec, self.parameter
        whole = torch.empty(spec.full_shape, dtype=parameter.dtype, device=communicator.device)
        if communicator.rank == source:
            whole.copy_(self.value)
        communicator.broadcast(f"'{spec.name}'", whole, source)
        if self.first_holder(source) == self.first_holder(communicator.rank):
            self.keep(whole)

    def first_holder(self, rank: int) -> int:
        """Return the first rank that has the same parameter here, and not another expert."""
        holders = self.spec.sharding.data_parallel_group
        return holders.members(rank)[0] if self.spec.is_own_expert else 0

    def keep(self, whole: Tensor) -> None:
        """Write this rank's part of a whole value into its shard."""
        parameter, rank = self.parameter, self.sharder.communicator.rank
        rows = self.spec.shard_of(whole, rank) if isinstance(parameter, DTensor) else whole
        _torch.local_tensor(parameter).copy_(rows)
        torch.autograd.graph.increment_version(parameter)


class GatheredParameters(contextlib.AbstractContextManager[None]):
    """Makes parameters whole inside the block, as masters. All ranks enter and leave together.

    Args:
        params: A parameter, or any number of them. Those that nothing shards are left alone.
        modifier_rank: The global rank whose edits are kept, as the block ends. Without one, all
            ranks must make the same edits.
        fwd_module: Unused, as in DeepSpeed's signature.
        enabled: If false, the block does nothing.
    """

    def __init__(
        self,
        params: Tensor | Iterable[Tensor | None] | None,
        modifier_rank: int | None = None,
        fwd_module: nn.Module | None = None,
        enabled: bool = True,
    ) -> None:
        given: Any = [params] if params is None or isinstance(params, Tensor) else params
        self._params = [p for p in given if p is not None] if enabled else []
        if not all(isinstance(parameter, Tensor) for parameter in self._params):
            raise UnsupportedError(f"{_BLOCK} takes parameters. Pass model.parameters().")
        self._modifier = modifier_rank
        self._entered: list[tuple[Iterable[list[_Loan]], contextlib.ExitStack]] = []

    def __enter__(self) -> None:
        groups = _find(self._params)
        for group_state, loans in groups.items():
            if group_state.busy:
                raise UnsupportedError(_IN_A_FORWARD)
            if self._modifier not in (None, *group_state.coordinator.ranks):
                expected = f"None or one of {list(group_state.coordinator.ranks)}"
                raise ConfigError(bad_value("modifier_rank", self._modifier, expected))
            specs = enumerate(loan.spec for loan in loans)
            facts = {f"Parameter {i}": f"'{spec.name}' {spec.full_shape}" for i, spec in specs}
            facts["'modifier_rank'"] = str(self._modifier)
            facts |= history.as_facts(loan.parameter for loan in loans)
            loans[0].sharder.all_ranks.assert_same_across_ranks(_BLOCK, facts)
        with contextlib.ExitStack() as undo:
            for loan in itertools.chain(*groups.values()):
                with torch.inference_mode(False):
                    loan.open()
                undo.callback(loan.close)
                if loan.lender is not None:
                    _guard_forwards(loan, loan.lender, undo)
            self._entered.append((groups.values(), undo.pop_all()))

    def __exit__(self, kind: Any, *_: Any) -> None:
        groups, undo = self._entered.pop()
        undo.close()
        if kind is None or issubclass(kind, Exception):
            # A second error would hide the first.
            with contextlib.suppress(Exception) if kind else contextlib.nullcontext():
                for loans in groups:
                    _write_back(loans, self._modifier, raised=kind is not None)


def _find(parameters: Iterable[Any]) -> dict[GroupState, list[_Loan]]:
    """Make a loan for each parameter that something shards, and sort them by their groups."""
    lent = {id(p): z.sharded_params[n] for z in zero_states() for n, p in z.unsharded.items()}
    groups: dict[GroupState, list[_Loan]] = {}
    sharders: dict[Any, Sharder] = {}

    def order(parameter: Tensor) -> tuple[int, int]:
        if sharded := lookup(parameter) or lent.get(id(parameter)):
            return sharded.zero_state.communicator.model, sharded.index
        return -1, vars(parameter).get(CREATION_ORDER, 0)

    # The parameters may come from a set, whose order differs between the ranks.
    for parameter in sorted({id(p): p for p in map(current, parameters)}.values(), key=order):
        sharded = lookup(parameter) or lent.get(id(parameter))
        # A reshaped parameter's spec is outdated until its model is compiled again.
        if sharded is not None and not sharded.is_reshaped:
            loan = _loan_from_model(sharded)
        else:
            parameter = getattr(parameter, "whole", parameter)
            if (sharder := blocks.sharder_of(parameter)) is None:
                if not isinstance(parameter, DTensor):
                    continue
                if (group := parameter.device_mesh.get_group()) not in sharders:
                    device = pick_device(group, parameter.device)
                    sharders[group] = Sharder(Communicator(group, device, Config()), Config())
                sharder = sharders[group]
            loan = _Loan(parameter, sharder.standalone_spec(_UNNAMED, parameter), sharder)
        groups.setdefault(loan.sharder.all_ranks.group_state, []).append(loan)
    return groups


def _loan_from_model(sharded: ShardedParam) -> _Loan:
    zero_state, spec = sharded.zero_state, sharded.spec
    zero_state.require_consistent()
    if zero_state.group_state.busy:
        raise UnsupportedError(_IN_A_FORWARD)
    # A copy that an outer block has lent gets this block's edits.
    parameter = zero_state.unsharded.get(sharded.index, sharded.master)
    if spec.model_parallel and _torch.is_dtensor(parameter):
        raise UnsupportedError(
            f"Inside an unwrap, '{spec.name}' stays split by its plan. Use {_BLOCK} outside, or "
            "the parameter's full_tensor()."
        )
    lender = None if sharded.index in zero_state.unsharded else sharded
    if lender is not None and parameter.requires_grad and parameter.dtype != spec.master_dtype:
        # It was frozen until now, and no forward has widened it yet.
        lender.widen()
    return _Loan(parameter, spec, zero_state.sharder, lender)


def _guard_forwards(loan: _Loan, lender: ShardedParam, undo: contextlib.ExitStack) -> None:
    """Make a forward inside the block raise after an edit, since it uses the shards."""
    alive, zero_state, param = weakref.ref(loan), lender.zero_state, lender.index

    def is_over() -> bool:
        if (loan := alive()) is None or param not in zero_state.unsharded:
            return True
        if loan.whole is not loan.parameter and fingerprint(loan.whole) != loan.print:
            raise UnsupportedError(
                f"'{loan.spec.name}' was edited inside {_BLOCK}, and a forward would miss that "
                "until the block ends. Run it afterwards, or use unwrap_model_for_generation."
            )
        return False

    zero_state.lend(param, loan.whole)
    zero_state.add_guard(is_over)
    undo.callback(zero_state.take_back, param)
    undo.callback(zero_state.remove_guard, is_over)


def _write_back(loans: list[_Loan], modifier: int | None, *, raised: bool) -> None:
    """Keep the modifier's edits, or those that all holders have made alike. Else keep none."""
    communicator = loans[0].sharder.all_ranks
    communicator.assert_same_across_ranks(f"the end of {_BLOCK}")
    # An exception leaves an edit half made.
    kept = () if raised else enumerate(loans)
    own = {position: fingerprint(loan.value) for position, loan in kept if loan.is_edited}
    edits, ranks = communicator.coordinator.all_gather_object(own), communicator.coordinator.ranks

    def named(position: int) -> str:
        name = loans[position].spec.name
        return f"parameter {position} of those given" if name == _UNNAMED else f"'{name}'"

    for position in sorted(set().union(*edits)) if modifier is None else ():
        for member, made in enumerate(edits):
            first = loans[position].first_holder(member)
            if made.get(position) != edits[first].get(position):
                rank = ranks[first if position in edits[first] else member]
                raise UnsupportedError(
                    f"rank {rank} has edited {named(position)} inside {_BLOCK} without a "
                    "modifier_rank, and not all ranks alike, so the block's edits are undone. Pass "
                    f"modifier_rank={rank} to keep that rank's."
                )
    for made in edits if modifier is None else [edits[ranks.index(modifier)]]:
        for position, (shape, *_) in made.items():
            if shape != loans[position].spec.full_shape:
                raise UnsupportedError(
                    f"{named(position)} became {shape} inside {_BLOCK}, so no edit of the block is "
                    "kept. Give a parameter its shape before it is sharded."
                )
    if modifier is None:
        for position in own:
            loans[position].keep(loans[position].value)
    else:
        for position in edits[ranks.index(modifier)]:
            loans[position].take_from(ranks.index(modifier))
