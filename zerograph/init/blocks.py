"""The nested blocks of `zerograph.Init`, which hand each new parameter to one `Pager`."""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from zerograph import _torch
from zerograph.capture.lookup import current, replace_retired
from zerograph.comm.communicator import Communicator
from zerograph.comm.sharder import Sharder
from zerograph.config import Config
from zerograph.config.reader import ConfigLike, read_config
from zerograph.coordination.group_state import group_state_of
from zerograph.coordination.process_groups import join_group, pick_device
from zerograph.errors import ConfigError
from zerograph.init.pager import DOING, Pager
from zerograph.init.shared_memory import sharing_memory
from zerograph.quantized.codecs import has_codec
from zerograph.quantized.modules import pack
from zerograph.sharding.mesh import MeshDim, hpz_mesh_dim
from zerograph.state import lookup

# Like torch's own modes, a block covers the thread that entered it.
_thread = threading.local()


class InitBlock(contextlib.ContextDecorator):
    """Shards the parameters that are registered inside. They are `DTensor`s after the outermost."""

    def __init__(
        self, config: ConfigLike = None, process_group: dist.ProcessGroup | None = None
    ) -> None:
        self.config = read_config(config)
        self._group = process_group

    def __enter__(self) -> Self:
        work, config = _work() or _Work(), self.config
        sharder = work.blocks[-1].sharder if work.blocks else None
        outer_hpz = next((block.hpz for block in work.blocks if block.hpz), [])
        with suspended():
            group = self._group or (sharder.communicator.group if sharder else None)
            device = pick_device(group, torch.device("cpu"))
            group = join_group(group, device, config.timeout)
            hpz = _hpz_groups(config, group, outer_hpz)
            group_state = group_state_of(group, config.timeout)
            if sharder is None or sharder.communicator.group_state is not group_state:
                sharder = Sharder(Communicator(group, device, config), config)
            facts = {"hpZ's groups": str(hpz), "The stage": "above 0" if config.stage else "0"}
            sharder.communicator.assert_same_across_ranks(DOING, facts)
            if hpz and not outer_hpz:
                sharder.communicator.open([MeshDim(len(hpz[0]))])
                work.hpz_communicators.append(sharder.communicator)
        if not work.blocks:
            _thread.work = work
            work.undo.enter_context(register_module_parameter_registration_hook(work.on_parameter))
            work.undo.enter_context(register_module_module_registration_hook(work.on_module))
            work.undo.enter_context(work.pager)
        work.blocks.append(_OpenBlock(sharder, config.stage > 0, hpz))
        return self

    def __exit__(self, kind: Any, *_: Any) -> None:
        work: _Work = _thread.work
        work.blocks.pop()
        if work.blocks:
            # An outer constructor may yet initialise what was built here.
            return
        _thread.work = None
        work.undo.close()
        modules = list(dict.fromkeys(m for module in work.modules for m in module.modules()))
        try:
            # `compile` ties the parameters that share memory, or refuses them.
            finished = {} if kind else work.pager.finish(stay_whole=sharing_memory(modules))
        finally:
            work.pager.finish(alone=True)
            replace_retired(modules)
        for module in filter(_torch.own_parameters, modules if work.hpz_communicators else ()):
            weakref.finalize(module, lambda _: None, work.hpz_communicators).atexit = False
        for sharder, parameters in finished.items():
            self._hand_over(sharder, parameters, modules)

    def _hand_over(
        self, sharder: Sharder, parameters: dict[int, nn.Parameter], modules: list[nn.Module]
    ) -> None:
        """Take a group's parameters, by their numbers, after the outermost block has ended well."""


def finish_early(model: nn.Module) -> None:
    """Shard the parameters of a model that is compiled inside an `Init` block."""
    if work := _work():
        work.pager.finish(model.parameters(), stay_whole=sharing_memory(model.modules()))


def sharder_of(parameter: nn.Parameter) -> Sharder | None:
    """Return the sharder with which an open `Init` block shards this parameter, if any."""
    page = (work := _work()) and work.pager.pages.get(id(parameter))
    return page.sharder if page else None


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Leave alone the parameters that are registered meanwhile."""
    work, _thread.work = _work(), None
    try:
        yield
    finally:
        _thread.work = work


def _work() -> "_Work | None":
    return getattr(_thread, "work", None)


class _OpenBlock(NamedTuple):
    sharder: Sharder
    shards: bool  # whether its stage is above 0
    hpz: list[list[int]]


class _Work:
    """The state that nested `Init` blocks share."""

    def __init__(self) -> None:
        self.pager = Pager()
        self.blocks: list[_OpenBlock] = []
        # These communicators keep hpZ's process groups alive for `compile`.
        self.hpz_communicators: list[Communicator] = []
        # The modules that were built, as an ordered set.
        self.modules = weakref.WeakKeyDictionary[nn.Module, None]()
        self.undo = contextlib.ExitStack()

    def on_parameter(self, module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if _work() is not self:
            return None
        self.modules[module] = None
        parameter, (sharder, shards, _) = current(parameter), self.blocks[-1]
        if shards and _is_quantized(parameter):
            with suspended(), _torch.without_mode(self.pager):
                place = sharder.communicator.device, sharder.config.compute_dtype
                parameter = pack(module, name, parameter, *place)
        is_ours = type(parameter) is nn.Parameter and parameter.layout == torch.strided
        if shards and is_ours and not parameter.is_meta and lookup(parameter) is None:
            self.pager.follow(parameter, f"{type(module).__name__}.{name}", sharder)
        return parameter

    def on_module(self, module: nn.Module, name: str, child: nn.Module | None) -> None:
        if _work() is self:
            self.modules[module] = None


def _is_quantized(parameter: Any) -> bool:
    """Whether a weight is packed. A 4-bit layer is built with plain values, and quantized later."""
    is_final = getattr(parameter, "bnb_quantized", True)
    return has_codec(parameter) and is_final and not (parameter.requires_grad or parameter.is_meta)


def _hpz_groups(
    config: Config, group: dist.ProcessGroup, outer: list[list[int]]
) -> list[list[int]]:
    """Return a block's hpZ groups by global rank. They must agree with an outer block's."""
    ranks = dist.get_process_group_ranks(group)
    size = hpz_mesh_dim(config, min(len(ranks), config.shard_size or len(ranks))).size
    own = [ranks[first : first + size] for first in range(0, len(ranks), size)] if size > 1 else []
    if own and outer and not all(members in outer for members in own):
        raise ConfigError(
            f"The hpZ groups of an outer Init are {outer}. This one has hpZ size "
            f"{config.hpz_partition_size} over the data-parallel group {ranks}, which "
            f"gives {own}. Use one 'zero_hpz_partition_size', and data-parallel groups that are "
            "made of whole hpZ groups."
        )
    return own
