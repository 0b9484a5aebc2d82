"""`zerograph.GatheredParameters`."""

import contextlib
import re
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from zerograph import _torch
from zerograph.capture.lookup import current
from zerograph.comm.communicator import Communicator
from zerograph.comm.sharder import Sharder
from zerograph.config import Config
from zerograph.coordination.group_state import GroupState, group_state_of
from zerograph.coordination.process_groups import pick_device
from zerograph.errors import ConfigError, UnsupportedError, bad_value
from zerograph.init import blocks
from zerograph.init.pager import CREATION_ORDER
from zerograph.sharding.layout import ParamSpec
from zerograph.state import ZeroState, lookup, zero_states
from zerograph.tensors import history
from zerograph.unshard.copies import fingerprint, lend

_BLOCK = "GatheredParameters"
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
        name = func.__name__
        if name in ("__get__", "__set__"):
            name = getattr(func.__self__, "__name__", "")  # type: ignore[attr-defined]
        if _OWN.fullmatch(name):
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


class _Loan:
    """One parameter's state while it is gathered."""

    def __init__(self, parameter: Any, spec: ParamSpec, sharder: Sharder) -> None:
        self.parameter, self.spec, self.sharder = parameter, spec, sharder
        self.whole = parameter
        if isinstance(parameter, DTensor):
            self.whole = lend(sharder.whole(parameter, spec), parameter, spec.name, _BLOCK)
            self._class = type(parameter)
            vars(parameter)["whole"], parameter.__class__ = self.whole, _Gathered
        else:
            # A whole parameter is edited in place. While this view exists, Init does not shard it.
            self._data, self._before = parameter.data, parameter.detach().clone()
        self.print = fingerprint(self.whole)

    def close(self) -> tuple[Tensor, bool]:
        """Restore the parameter, and return this rank's whole value and whether it was edited."""
        value, parameter = self.whole.detach(), self.parameter
        edited = fingerprint(value) != self.print
        if isinstance(parameter, _Gathered):
            self.parameter.__class__ = self._class
            del vars(parameter)["whole"]
            # The shard may be offloaded, or have come back meanwhile.
            _torch.replace_local(parameter, _torch.local_tensor(parameter))
        elif edited or value.data_ptr() != self._data.data_ptr():
            value = value.clone()
            parameter.data = self._data.copy_(self._before)
        return value, edited

    def take_from(self, source: int, value: Tensor) -> None:
        """Write one rank's whole value into every rank's shard."""
        communicator, spec, parameter = self.sharder.all_ranks, self.spec, self.parameter
        whole = torch.empty(spec.full_shape, dtype=parameter.dtype, device=communicator.device)
        if communicator.rank == source:
            whole.copy_(value)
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
        self._loans: dict[GroupState, list[_Loan]] = {}
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> None:
        wanted = self._find()
        for group_state, entries in wanted.items():
            if group_state.busy:
                raise UnsupportedError(_IN_A_FORWARD)
            if self._modifier not in (None, *group_state.coordinator.ranks):
                expected = f"None or one of {list(group_state.coordinator.ranks)}"
                raise ConfigError(bad_value("modifier_rank", self._modifier, expected))
            facts = {
                f"Parameter {i}": f"'{e[1].name}' {e[1].full_shape}" for i, e in enumerate(entries)
            }
            facts["'modifier_rank'"] = str(self._modifier)
            facts |= history.as_facts(entry[0] for entry in entries)
            group_state.assert_same_across_ranks(_BLOCK, entries[0][2].communicator.timeout, facts)
        try:
            for group_state, entries in wanted.items():
                for parameter, spec, sharder, lender in entries:
                    with torch.inference_mode(False):
                        loan = _Loan(parameter, spec, sharder)
                    self._loans.setdefault(group_state, []).append(loan)
                    if lender is not None:
                        self._register(loan, lender.zero_state, lender.index)
        except BaseException:
            self._close()
            raise

    def __exit__(self, kind: Any, *_: Any) -> None:
        closed = self._close()
        if kind is None:
            self._write_back(closed, raised=False)
        elif issubclass(kind, Exception):
            # A second error would hide the first.
            with contextlib.suppress(Exception):
                self._write_back(closed, raised=True)

    def _find(self) -> dict[GroupState, list[tuple[nn.Parameter, ParamSpec, Sharder, Any]]]:
        unwrapped = {
            id(p): o.sharded_params[n] for o in zero_states() for n, p in o.unsharded.items()
        }
        wanted: dict[GroupState, list[Any]] = {}
        sharders: dict[GroupState, Sharder] = {}

        def order(parameter: Tensor) -> tuple[int, int]:
            if sharded := lookup(parameter) or unwrapped.get(id(parameter)):
                return sharded.zero_state.communicator.model, sharded.index
            return -1, vars(parameter).get(CREATION_ORDER, 0)

        # The parameters may come from a set, whose order differs between the ranks.
        for parameter in sorted({id(p): p for p in map(current, self._params)}.values(), key=order):
            sharded = lookup(parameter) or unwrapped.get(id(parameter))
            lender = None
            # A reshaped parameter's spec is outdated until its model is compiled again.
            if sharded is None or sharded.is_reshaped:
                sharded, parameter = None, getattr(parameter, "whole", parameter)
            if sharded is not None:
                zero_state, spec = sharded.zero_state, sharded.spec
                # A copy that an outer block has lent gets this block's edits.
                lender = None if sharded.index in zero_state.unsharded else sharded
                parameter = zero_state.unsharded.get(sharded.index, parameter)
                zero_state.require_consistent()
                group_state, sharder = zero_state.all_ranks.group_state, zero_state.sharder
                if zero_state.group_state.busy:
                    raise UnsupportedError(_IN_A_FORWARD)
                if spec.model_parallel and _torch.is_dtensor(parameter):
                    raise UnsupportedError(
                        f"Inside an unwrap, '{spec.name}' stays split by its plan. Use {_BLOCK} "
                        "outside, or the parameter's full_tensor()."
                    )
            elif (init_group := blocks.init_group_of(parameter)) is not None:
                group_state, sharder = init_group.group_state, init_group.sharder
                spec = sharder.standalone_spec("a parameter", parameter)
            elif isinstance(parameter, DTensor):
                group, config = parameter.device_mesh.get_group(), Config()
                group_state = group_state_of(group, config.timeout)
                if group_state not in sharders:
                    device = pick_device(group, parameter.device)
                    communicator = Communicator(group, device, config, group_state.coordinator)
                    sharders[group_state] = Sharder(communicator, config)
                sharder = sharders[group_state]
                spec = sharder.standalone_spec("a parameter", parameter)
            else:
                continue
            wanted.setdefault(group_state, []).append((parameter, spec, sharder, lender))
        return wanted

    def _register(self, loan: _Loan, zero_state: ZeroState, param: int) -> None:
        """Make a forward inside the block raise after an edit, since it uses the shards."""
        alive = weakref.ref(loan)

        def is_over() -> bool:
            if (loan := alive()) is None or param not in zero_state.unsharded:
                return True
            if loan.whole is not loan.parameter and fingerprint(loan.whole) != loan.print:
                raise UnsupportedError(
                    f"'{loan.spec.name}' was edited inside {_BLOCK}, and a forward would miss "
                    "that until the block ends. Run it afterwards, or use "
                    "unwrap_model_for_generation."
                )
            return False

        zero_state.lend(param, loan.whole)
        zero_state.add_guard(is_over)
        self._undo.callback(zero_state.take_back, param)
        self._undo.callback(zero_state.remove_guard, is_over)

    def _close(self) -> dict[GroupState, list[tuple[_Loan, Tensor, bool]]]:
        self._undo.close()
        loans, self._loans = self._loans, {}
        return {key: [(loan, *loan.close()) for loan in own] for key, own in loans.items()}

    def _write_back(
        self, closed: dict[GroupState, list[tuple[_Loan, Tensor, bool]]], raised: bool
    ) -> None:
        for group_state, loans in closed.items():
            coordinator = group_state.coordinator
            group_state.assert_same_across_ranks(
                f"the end of {_BLOCK}", loans[0][0].sharder.communicator.timeout
            )
            # An exception leaves an edit half made.
            own = {
                position: (tuple(value.shape), fingerprint(value))
                for position, (_, value, edited) in enumerate(loans)
                if edited and not raised
            }
            edits = coordinator.all_gather_object(own)
            source = None if self._modifier is None else coordinator.ranks.index(self._modifier)
            if source is None:
                _require_alike(loans, edits, coordinator.ranks)
            for made in edits if source is None else [edits[source]]:
                for position, (shape, _) in made.items():
                    if shape != loans[position][0].spec.full_shape:
                        raise UnsupportedError(
                            f"{_named(loans, position)} became {shape} inside {_BLOCK}, so no edit "
                            "of the block is kept. Give a parameter its shape before it is sharded."
                        )
            for position in own if source is None else edits[source]:
                loan, value, _ = loans[position]
                if source is None:
                    loan.keep(value)
                else:
                    loan.take_from(source, value)


def _require_alike(
    loans: list[tuple[_Loan, Tensor, bool]], edits: Sequence[dict[int, Any]], ranks: Sequence[int]
) -> None:
    """Raise unless all ranks that hold a parameter have made the same edit of it."""
    for position in sorted(set().union(*edits)):
        for member, made in enumerate(edits):
            first = loans[position][0].first_holder(member)
            if made.get(position) != edits[first].get(position):
                rank = ranks[first if position in edits[first] else member]
                raise UnsupportedError(
                    f"rank {rank} has edited {_named(loans, position)} inside {_BLOCK} without a "
                    "modifier_rank, and not all ranks alike, so the block's edits are undone. Pass "
                    f"modifier_rank={rank} to keep that rank's."
                )


def _named(loans: list[tuple[_Loan, Tensor, bool]], position: int) -> str:
    name = loans[position][0].spec.name
    return f"parameter {position} of those given" if name == "a parameter" else f"'{name}'"
