"""`deepspeed.zero`: `Init`, `GatheredParameters`, and `p.ds_*`."""

import dataclasses
import enum
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import zerograph
from zerograph import _torch, unwrap_model_for_generation
from zerograph.capture.lookup import zero_state_of
from zerograph.config.reader import ConfigLike
from zerograph.deepspeed import aliases
from zerograph.deepspeed.comm import data_parallel_group as _group_of
from zerograph.offload.storage_tiers import KINDS
from zerograph.state import lookup
from zerograph.tensors import shards
from zerograph.tensors.sharded_tensor import ShardedTensor

# transformers replaces this while it builds a model. Our `Init` changes no tensor's dtype, so
# nothing calls it.
zero_wrapper_for_fp_tensor_constructor = None

_ids = itertools.count()

# Whether a parameter is whole on this rank.
ZeroParamStatus = enum.Enum("ZeroParamStatus", "AVAILABLE NOT_AVAILABLE INFLIGHT")
OffloadDeviceEnum = enum.StrEnum("OffloadDeviceEnum", "none cpu nvme")
OffloadStateTypeEnum = enum.StrEnum("OffloadStateTypeEnum", KINDS)  # type: ignore[misc]


class Init(zerograph.Init):
    """`zerograph.Init` with DeepSpeed's arguments.

    Parameters keep the dtype that their constructors give them, whatever `dtype` says. The config's
    precision applies at `initialize`.
    """

    def __init__(
        self,
        module: nn.Module | None = None,
        data_parallel_group: dist.ProcessGroup | None = None,
        mem_efficient_linear: bool = True,
        remote_device: str | None = None,
        pin_memory: bool = False,
        config_dict_or_path: ConfigLike = None,
        config: ConfigLike = None,
        enabled: bool = True,
        dtype: Any = None,
        mpu: Any = None,
    ) -> None:
        self._enabled = enabled
        settings = config if config_dict_or_path is None else config_dict_or_path
        super().__init__(settings if enabled else None, _group_of(mpu, data_parallel_group))
        if str(remote_device).lower() in ("cpu", "nvme") and not self.config.offload_param:
            # The shards then wait for `initialize` on the host.
            self.config = dataclasses.replace(self.config, offload_param="cpu")
        if module is not None:
            with self:
                for member in module.modules():
                    own = member.named_parameters(recurse=False, remove_duplicate=False)
                    for name, parameter in list(own):
                        member.register_parameter(name, parameter)
                    for name, child in list(member.named_children()):
                        member.register_module(name, child)

    def __enter__(self) -> "Init":
        if self._enabled:
            super().__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        if self._enabled:
            super().__exit__(*error)

    def _hand_over(
        self, sharder: Any, parameters: dict[int, nn.Parameter], modules: list[nn.Module]
    ) -> None:
        super()._hand_over(sharder, parameters, modules)
        if self.config.stage == 3:
            _describe(parameters.values())


class EngineParameters(Iterator[nn.Parameter]):
    """What `engine.parameters()` returns: an iterator that knows its model."""

    def __init__(self, model: nn.Module, parameters: Iterator[nn.Parameter]) -> None:
        self.model, self._parameters = model, parameters
        self.is_unused = True

    def __next__(self) -> nn.Parameter:
        self.is_unused = False
        return next(self._parameters)


class GatheredParameters(zerograph.GatheredParameters):
    """`zerograph.GatheredParameters`, which also serves the libraries that generate inside it.

    Under `zerograph run`, `GatheredParameters(engine.parameters())` at stage 3 is
    `unwrap_model_for_generation`. As in DeepSpeed, the weights then have the compute dtype, and
    a forward needs no other rank.
    """

    def __init__(
        self,
        params: Any,
        modifier_rank: int | None = None,
        fwd_module: nn.Module | None = None,
        enabled: bool = True,
    ) -> None:
        self._model: nn.Module | None = None  # the model that is unwrapped instead
        is_all = isinstance(params, EngineParameters) and params.is_unused
        if is_all and enabled and modifier_rank is None and aliases.are_installed():
            zero_state = zero_state_of(params.model)
            if zero_state.config.stage == 3 and not zero_state.unsharded:
                self._model = params.model
        super().__init__(params, modifier_rank, fwd_module, enabled and self._model is None)

    def __enter__(self) -> None:
        if self._model is None:
            super().__enter__()
        else:
            self._unwrap = unwrap_model_for_generation(self._model)
            self._unwrap.__enter__()

    def __exit__(self, *error: Any) -> None:
        if self._model is None:
            super().__exit__(*error)
        else:
            self._unwrap.__exit__(*error)


def register_external_parameter(module: nn.Module, parameter: nn.Parameter) -> None:
    """Nothing needs registering: any module may read any other's parameter."""


def add_attributes(model: nn.Module) -> None:
    """Give a model at stage 3 the `ds_` attributes by which libraries know its parameters."""
    _describe(zero_state_of(model).params)
    # DeepSpeed's method lists other modules' parameters that this one uses. None is registered.
    vars(model)["ds_external_parameters"] = tuple


def _describe(parameters: Iterable[Tensor]) -> None:
    for parameter in parameters:
        sharded = lookup(parameter)
        shape = torch.Size(sharded.spec.shape) if sharded else parameter.shape
        own = _torch.local_tensor(parameter).numel()
        vars(parameter).update(
            ds_id=next(_ids),
            ds_shape=shape,
            ds_numel=shape.numel(),
            ds_active_sub_modules=set(),
            partition_numel=functools.partial(int, (sharded and sharded.spec.chunk) or own),
        )
    # TRL also asks for the status of whole weights, in a forward and among saved tensors.
    Tensor.ds_status = ZeroParamStatus.AVAILABLE  # type: ignore[attr-defined]
    ShardedTensor.ds_status = property(_status)  # type: ignore[attr-defined]


def _status(tensor: ShardedTensor) -> ZeroParamStatus:
    is_released = hasattr(tensor, "ds_id") and not shards.is_in_forward(tensor)
    return ZeroParamStatus.NOT_AVAILABLE if is_released else ZeroParamStatus.AVAILABLE
