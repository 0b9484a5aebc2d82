"""`deepspeed.runtime.zero`."""

import dataclasses
from typing import Any

import torch.distributed as dist
from torch import nn

import zerograph
from zerograph import GatheredParameters, unwrap_model_for_generation
from zerograph.config.reader import ConfigLike
from zerograph.deepspeed.comm import data_parallel_group as _group_of
from zerograph.deepspeed.runtime.zero import offload_config

__all__ = [
    "GatheredParameters",
    "Init",
    "offload_config",
    "register_external_parameter",
    "unwrap_model_for_generation",
]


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
                    for name, parameter in list(
                        member.named_parameters(recurse=False, remove_duplicate=False)
                    ):
                        member.register_parameter(name, parameter)

    def __enter__(self) -> "Init":
        if self._enabled:
            super().__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        if self._enabled:
            super().__exit__(*error)


def register_external_parameter(module: nn.Module, parameter: nn.Parameter) -> None:
    """Nothing needs registering: any module may read any other's parameter."""
