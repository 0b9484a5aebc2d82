"""The nested blocks of `zerograph.Init`, which hand each new parameter to one `Pager`."""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any, Self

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
from zerograph.config.reader import ConfigLike, read_config
from zerograph.coordination.group_state import group_state_of
from zerograph.coordination.process_groups import join_group, pick_device
from zerograph.errors import ConfigError
from zerograph.init.pager import Finished, InitGroup, Pager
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
        work = _work() or _Work()
        init_group, config = work.init_groups[-1] if work.init_groups else None, self.config
        with suspended():
            group = self._group or (init_group.sharder.communicator.group if init_group else None)
            device = pick_device(group, torch.device("cpu"))
            group = join_group(group, device, config.timeout)
            hpz = _hpz_groups(self, group, work)
            group_state = group_state_of(group, config.timeout)
            if init_group is None or init_group.group_state is not group_state:
                communicator = Communicator(group, device, config, group_state.coordinator)
                init_group = InitGroup(Sharder(communicator, config), group_state)
            init_group.assert_same_across_ranks(
                {"hpZ's groups": str(hpz), "The stage": "above 0" if config.stage else "0"}
            )
            if hpz and not any(work.hpz):
                init_group.sharder.communicator.open([MeshDim(len(hpz[0]))])
                work.hpz_communicators.append(init_group.sharder.communicator)
        work.enter(init_group, config.stage > 0, hpz)
        return self

    def __exit__(self, kind: Any, *_: Any) -> None:
        work = _work()
        assert work is not None
        finished, modules = work.leave(failed=kind is not None)
        for init_group, parameters in finished.items():
            self._hand_over(init_group, parameters, modules)

    def _hand_over(
        self, init_group: InitGroup, parameters: dict[int, nn.Parameter], modules: list[nn.Module]
    ) -> None:
        """Take a group's parameters, by their numbers, after the outermost block has ended well."""


def finish_early(model: nn.Module) -> None:
    """Shard the parameters of a model that is compiled inside an `Init` block."""
    if work := _work():
        work.pager.finish(model.parameters(), stay_whole=sharing_memory(model.modules()))


def init_group_of(parameter: nn.Parameter) -> InitGroup | None:
    """Return the group over which an open `Init` block shards this parameter, if any."""
    page = (work := _work()) and work.pager.pages.get(id(parameter))
    return page.init_group if page else None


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


class _Work:
    """The state that nested `Init` blocks share."""

    def __init__(self) -> None:
        self.pager = Pager()
        # Each open block has one entry in each of these three stacks.
        self.init_groups: list[InitGroup] = []
        self.shards: list[bool] = []
        self.hpz: list[list[list[int]]] = []
        # These communicators keep hpZ's process groups alive for `compile`.
        self.hpz_communicators: list[Communicator] = []
        # The modules that were built, as an ordered set.
        self._modules: weakref.WeakKeyDictionary[nn.Module, None] = weakref.WeakKeyDictionary()
        self._undo = contextlib.ExitStack()

    def enter(self, init_group: InitGroup, shards: bool, hpz: list[list[int]]) -> None:
        if not self.init_groups:
            _thread.work = self
            self._undo.enter_context(register_module_parameter_registration_hook(self._parameter))
            self._undo.enter_context(register_module_module_registration_hook(self._module))
            self._undo.enter_context(self.pager)
        self.init_groups.append(init_group)
        self.shards.append(shards)
        self.hpz.append(hpz)

    def leave(self, failed: bool) -> tuple[Finished, list[nn.Module]]:
        """End a block. The outermost returns the parameters that it sharded, and all modules."""
        for stack in (self.init_groups, self.shards, self.hpz):
            stack.pop()
        if self.init_groups:
            # An outer constructor may yet initialise what was built here.
            return {}, []
        _thread.work = None
        self._undo.close()
        modules = list(dict.fromkeys(m for module in self._modules for m in module.modules()))
        try:
            # `compile` ties the parameters that share memory, or refuses them.
            finished = {} if failed else self.pager.finish(stay_whole=sharing_memory(modules))
        finally:
            self.pager.finish(alone=True)
            replace_retired(modules)
        if self.hpz_communicators:
            for module in modules:
                if _torch.own_parameters(module):
                    weakref.finalize(module, lambda _: None, self.hpz_communicators).atexit = False
        return finished, modules

    def _parameter(self, module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if _work() is not self:
            return None
        self._modules[module] = None
        parameter = current(parameter)
        if self.shards[-1] and _is_quantized(parameter):
            sharder = self.init_groups[-1].sharder
            with suspended(), _torch.without_mode(self.pager):
                place = sharder.communicator.device, sharder.config.compute_dtype
                parameter = pack(module, name, parameter, *place)
        is_ours = type(parameter) is nn.Parameter and parameter.layout == torch.strided
        if self.shards[-1] and is_ours and not parameter.is_meta and lookup(parameter) is None:
            self.pager.follow(parameter, f"{type(module).__name__}.{name}", self.init_groups[-1])
        return parameter

    def _module(self, module: nn.Module, name: str, child: nn.Module | None) -> None:
        if _work() is self:
            self._modules[module] = None


def _is_quantized(parameter: Any) -> bool:
    """Whether a weight is packed. A 4-bit layer is built with plain values, and quantized later."""
    is_final = getattr(parameter, "bnb_quantized", True)
    return has_codec(parameter) and is_final and not (parameter.requires_grad or parameter.is_meta)


def _hpz_groups(block: InitBlock, group: dist.ProcessGroup, work: _Work) -> list[list[int]]:
    """Return a block's hpZ groups by global rank. They must agree with an outer block's."""
    ranks = dist.get_process_group_ranks(group)
    size = hpz_mesh_dim(block.config, min(len(ranks), block.config.shard_size or len(ranks))).size
    own = [ranks[first : first + size] for first in range(0, len(ranks), size)] if size > 1 else []
    outer = next(filter(None, work.hpz), None)
    if own and outer and not all(members in outer for members in own):
        raise ConfigError(
            f"The hpZ groups of an outer Init are {outer}. This one has hpZ size "
            f"{block.config.hpz_partition_size} over the data-parallel group {ranks}, which "
            f"gives {own}. Use one 'zero_hpz_partition_size', and data-parallel groups that are "
            "made of whole hpZ groups."
        )
    return own
