"""Keeps all but the latest parameters as shards, while constructors go on using any of them.

A parameter that is sharded keeps its shape and dtype over a stub of one element. The first torch
function that wants its values gathers it again. So any constructor runs as it is, and draws the
random numbers that it would draw in one process.
"""

import functools
import itertools
import re
import weakref
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from zerograph import _torch
from zerograph.capture.lookup import retire
from zerograph.comm.sharder import Sharder
from zerograph.errors import UnsupportedError
from zerograph.sharding.layout import ParamSpec

DOING = "zerograph.Init"
# A layer's constructor tends to make its matrices first, and to fill them afterwards.
_STAY_WHOLE = 2
# Vectors below this size are not worth a collective before the end.
_SMALL = 2**14
_METADATA = re.compile(
    r"is_\w+|shape|size|dim|ndim|numel|nelement|element_size|itemsize|nbytes|dtype|device|layout"
    r"|requires_grad_?|grad|grad_fn|__len__|__hash__|register_\w*hook"
)

# The attribute that numbers the parameters that `Init` has made, alike on all ranks.
CREATION_ORDER = "_zerograph_creation_order"
_finished = itertools.count()
# The hooks on the parameters that could not be sharded.
_refusals = WeakIdKeyDictionary()


@dataclass(eq=False)
class _Page:
    parameter: weakref.ref[nn.Parameter]
    sharder: Sharder  # of the group over which it is sharded
    number: int  # among its group's parameters, and so the same on all its ranks
    name: str
    sharded: tuple[ParamSpec, Tensor] | None = None
    stub: int = 0  # the identity of its storage while it is sharded


class Pager(TorchFunctionMode):
    """Follows the parameters that are made inside the outermost `Init`."""

    def __init__(self) -> None:
        super().__init__()
        self.pages: dict[int, _Page] = {}  # by the parameter's identity
        self._whole: dict[_Page, None] = {}  # the least recently used first
        self._by_stub: dict[int, _Page] = {}
        self._numbers = weakref.WeakKeyDictionary[Sharder, int]()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not torch.compiler.is_compiling() and self.pages:
            name = getattr(func, "__name__", "")
            if name in ("__get__", "__set__"):
                name = getattr(func.__self__, "__name__", "")  # type: ignore[attr-defined]
            if func in (torch.autograd.backward, torch.autograd.grad, Tensor.backward):
                self._use(list(self.pages.values()))
            elif not _METADATA.fullmatch(name):
                leaves = _torch.tree_leaves((args, kwargs))
                self._use([self.pages[id(leaf)] for leaf in leaves if id(leaf) in self.pages])
        return func(*args, **(kwargs or {}))

    def follow(self, parameter: nn.Parameter, name: str, sharder: Sharder) -> None:
        """Track a new parameter, and shard older ones to make room for it."""
        if id(parameter) in self.pages:
            return
        with _torch.without_any_torch_function():
            # `nn.Parameter(other)` reads the other's storage behind every torch function's back.
            if original := self._by_stub.get(_torch.storage_id(parameter.untyped_storage())):
                self._use([original])
                parameter.data = original.parameter().data  # type: ignore[union-attr]
            number = self._numbers[sharder] = self._numbers.get(sharder, 0) + 1
            forget = functools.partial(self._forget, id(parameter))
            page = _Page(weakref.ref(parameter, forget), sharder, number, name)
            self.pages[id(parameter)], self._whole[page] = page, None
            # A copy is registered nowhere, and a list of them may be the whole model.
            vars(parameter)["__deepcopy__"] = functools.partial(self._copy, page)
            self._make_room([page])

    def finish(
        self,
        parameters: Iterable[Any] | None = None,
        *,
        stay_whole: Collection[int] = (),
        alone: bool = False,
    ) -> dict[Sharder, dict[int, nn.Parameter]]:
        """Replace the parameters with DTensors, but for those whose ids are in `stay_whole`.

        If `alone`, replace only those that are sharded already, which takes no other rank.
        Return the new parameters by their groups, and by their numbers there, which start at 1.
        """
        with _torch.without_any_torch_function():
            keys = self.pages if parameters is None else set(map(id, parameters))
            pages = [page for key, page in self.pages.items() if key in keys]
            finished: dict[Sharder, dict[int, nn.Parameter]] = {page.sharder: {} for page in pages}
            wanted = [page for page in pages if id(page.parameter()) not in stay_whole]
            for sharder in () if alone else finished:
                own = [page for page in wanted if page.sharder is sharder]
                self._shard_where_all_agree(sharder, own, all_of=True)
            for page in pages:
                if (old := page.parameter()) is None:
                    continue
                vars(old).pop("__deepcopy__", None)
                self._forget(id(old))
                if page.sharded is not None:
                    spec, local = page.sharded
                    with _torch.outside_autograd():
                        stub = _torch.stand_in(local, page.sharder.communicator.device)
                        new = nn.Parameter(page.sharder.wrap(stub, spec), old.requires_grad)
                    _torch.replace_local(new, local)
                    retire(old, new)
                    vars(new)[CREATION_ORDER] = next(_finished)
                    finished[page.sharder][page.number] = new
                elif not alone and old.requires_grad:
                    _refusals[old] = old.register_hook(functools.partial(_refuse, page.name))
        return finished

    def _copy(self, page: _Page, memo: dict[int, Any]) -> nn.Parameter:
        original: Any = page.parameter()
        if id(original) not in memo:
            self.follow(nn.Parameter.__deepcopy__(original, memo), page.name, page.sharder)
        return memo[id(original)]  # type: ignore[no-any-return]

    def _forget(self, key: int, _: object = None) -> None:
        if (page := self.pages.pop(key, None)) is not None:
            self._whole.pop(page, None)
            self._by_stub.pop(page.stub, None)

    def _use(self, pages: list[_Page]) -> None:
        for page in pages:
            if page.sharded is not None and (parameter := page.parameter()) is not None:
                with _torch.without_any_torch_function():
                    self._make_room(pages)
                    spec, local = page.sharded
                    facts = {"What is read": f"parameter {page.number}, '{page.name}'"}
                    page.sharder.communicator.assert_same_across_ranks(DOING, facts)
                    parameter.data = page.sharder.whole(local, spec).to(parameter.device)
                del self._by_stub[page.stub]
                page.sharded, page.stub = None, 0
            self._whole[page] = self._whole.pop(page, None)

    def _make_room(self, needed: list[_Page]) -> None:
        """Shard all but the latest large parameters. All ranks do so, in the same constructor."""
        if not any(map(_is_large, needed)):
            return
        sharder = needed[0].sharder
        others = [p for p in list(self._whole) if p.sharder is sharder and p not in needed]
        by_use = list(filter(_is_large, reversed(others)))
        self._shard_where_all_agree(sharder, by_use[_STAY_WHOLE - 1 :], all_of=False)

    def _shard_where_all_agree(self, sharder: Sharder, pages: list[_Page], *, all_of: bool) -> None:
        """Shard the parameters that no rank has a view of. That can differ between ranks."""
        offers = {
            (page.number, page.name, tuple(whole.shape), str(whole.dtype)): (page, whole)
            for page in pages
            if page.sharded is None
            and (whole := page.parameter()) is not None
            and (all_of or _torch.is_unshared(whole))
        }
        sharder.communicator.assert_same_across_ranks(DOING)
        for key in sorted(on_all_ranks(sharder, offers)[0]):
            self._shard(*offers[key])

    def _shard(self, page: _Page, parameter: nn.Parameter) -> None:
        sharder = page.sharder
        spec = sharder.standalone_spec(page.name, parameter)
        whole = parameter.detach().to(sharder.communicator.device).contiguous()
        if sharder.communicator.rank and not whole.untyped_storage().resizable():
            # The broadcast must not write to the pages of a mapped file.
            whole = torch.empty_like(whole)
        sharder.communicator.broadcast(f"'{page.name}'", whole)
        # An inference tensor has no version counter, by which the runtime notices edits.
        with _torch.outside_autograd():
            page.sharded = spec, sharder.rows(whole, spec)
        stub = parameter.new_full((), torch.nan if parameter.is_floating_point() else 0)
        parameter.data = stub.expand(spec.shape)
        page.stub = _torch.storage_id(stub.untyped_storage())
        self._by_stub[page.stub] = page
        self._whole.pop(page, None)


def on_all_ranks(sharder: Sharder, *offers: Iterable[Any]) -> list[set[Any]]:
    """Return, for each of these collections, the members that it has on all ranks."""
    found = sharder.communicator.coordinator.all_gather_object(list(map(tuple, offers)))
    return [set.intersection(*map(set, each)) for each in zip(*found, strict=True)]


def allow_backward(parameter: nn.Parameter) -> None:
    """Let a parameter that `Init` has left whole get gradients, as `compile` takes it."""
    if (refusal := _refusals.pop(parameter, None)) is not None:
        refusal.remove()


def _refuse(name: str, _: Tensor) -> NoReturn:
    raise UnsupportedError(
        f"zerograph.Init has left '{name}' whole, since it shares its memory or differs between "
        "the ranks, so its gradient would not be averaged. Call zerograph.compile first."
    )


def _is_large(page: _Page) -> bool:
    parameter = page.parameter()
    return parameter is not None and (parameter.dim() > 1 or parameter.numel() >= _SMALL)
