"""`zerograph.hf.from_pretrained`."""

import contextlib
import ctypes
import mmap
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist
import transformers.distributed
from torch import Tensor, nn
from torch.nn.modules import module as hooks

import zerograph
from zerograph.config.reader import ConfigLike, read_config
from zerograph.errors import ConfigError
from zerograph.init.blocks import InitBlock

# Without this variable, transformers reads all tensors ahead, on threads.
_ONE_BY_ONE = "HF_DEACTIVATE_ASYNC_LOAD"


def from_pretrained(
    model_class: Any,
    name_or_path: str | os.PathLike[str],
    config: ConfigLike = None,
    *,
    process_group: dist.ProcessGroup | None = None,
    model_config: Any = None,
    adapt: Callable[[Any], nn.Module] | None = None,
    **kwargs: Any,
) -> Any:
    """A compiled model, of which no rank ever holds more than its shards and a few tensors.

    Args:
        model_class: A class of transformers, such as `AutoModelForCausalLM`.
        name_or_path: What its `from_pretrained` takes.
        config: zerograph's config.
        process_group: As for `zerograph.compile`.
        model_config: What `from_pretrained` calls `config`.
        adapt: Changes the model before it is compiled, as `peft.get_peft_model` does.
        **kwargs: Passed on. `use_kernels` is off unless it is asked for, since Inductor
            fuses what those kernels do, and they need the hub. A `distributed_config` keeps its
            tensor and expert plans, and zerograph takes the place of its FSDP2.
    """
    config = read_config(config)
    for name in ("device_map", "tp_plan"):
        if kwargs.get(name) is not None:
            raise ConfigError(f"'{name}' places the weights in its own way. Leave it out.")
    if model_config is not None:
        kwargs["config"] = model_config
    kwargs.setdefault("use_kernels", kwargs.get("kernel_config") is not None)
    with contextlib.ExitStack() as reading, contextlib.ExitStack() as sharding:
        # Under a `DistributedConfig`, transformers itself reads only this rank's shards.
        if not _spans_ranks(kwargs.get("distributed_config")):
            reading.enter_context(_reading_one_by_one())
            sharding.enter_context(InitBlock(config, process_group))
        loaded = model_class.from_pretrained(name_or_path, **kwargs)
        reading.close()
        model, *report = loaded if isinstance(loaded, tuple) else [loaded]
        model = model if adapt is None else adapt(model)
    zerograph.compile(model, config, process_group=process_group)
    return (model, *report) if report else model


def _spans_ranks(plan: Any) -> bool:
    if isinstance(plan, dict):
        plan = transformers.distributed.DistributedConfig.from_dict(plan)
    return plan is not None and plan.tp_size * plan.dp_size * plan.pp_size > 1


@contextlib.contextmanager
def _reading_one_by_one() -> Iterator[None]:
    """Copy each parameter and buffer out of its mapped file, and give the pages back.

    That undoes any edit of a tensor that is still in the file, so keep the script's code outside.
    """
    earlier, setting = _mapped_files(), os.environ.get(_ONE_BY_ONE)
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

    def copy_out(module: nn.Module, name: str, tensor: Tensor) -> None:
        if type(tensor) not in (nn.Parameter, Tensor) or tensor.is_meta or tensor.is_sparse:
            return
        if not tensor.untyped_storage().resizable():
            tensor.data = tensor.data.clone()
        for start, stop in _mapped_files() - earlier:
            madvise(start, stop - start, mmap.MADV_DONTNEED)

    os.environ[_ONE_BY_ONE] = "1"
    try:
        with (
            hooks.register_module_parameter_registration_hook(copy_out),
            hooks.register_module_buffer_registration_hook(copy_out),
        ):
            yield
    finally:
        del os.environ[_ONE_BY_ONE]
        os.environ.update({} if setting is None else {_ONE_BY_ONE: setting})


def _mapped_files() -> set[tuple[int, int]]:
    """The address ranges of mapped weights. The hub's cache names a file after its hash."""
    ranges = set()
    for line in Path("/proc/self/maps").read_text().splitlines():
        if line.endswith((".safetensors", ".bin")) or "/blobs/" in line:
            start, stop = line.partition(" ")[0].split("-")
            ranges.add((int(start, 16), int(stop, 16)))
    return ranges
