"""Everything that `compile` checks before it changes the model."""

import importlib.util
import itertools
import os
import shutil
import warnings
from collections.abc import Collection

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from zerograph import _torch
from zerograph.capture.lookup import current
from zerograph.capture.modules import module_state_of
from zerograph.config import PATHS, Config
from zerograph.errors import ToolchainError, UnsupportedError
from zerograph.init.shared_memory import tied_parameters
from zerograph.quantized.codecs import has_codec
from zerograph.sharding.layout import Layout
from zerograph.sharding.units import common_names, find_leaves
from zerograph.state import ZeroState, zero_states
from zerograph.tensors.sharded_tensor import ShardedTensor, ShardedView
from zerograph.tensors.unsharded import NarrowedParameter, WholeTensor


def check_uncompiled(model: nn.Module) -> None:
    """Raise unless this is a module of which no part is compiled."""
    if not isinstance(model, nn.Module):
        raise UnsupportedError(f"The model is a {type(model).__name__}. Pass a torch.nn.Module.")
    for path, module in model.named_modules():
        if module_state_of(module) is not None:
            what = f"'{path}'" if path else "The model"
            raise UnsupportedError(f"{what} is compiled already. Call zerograph.compile once.")


def check_model(model: nn.Module, config: Config, former: Collection[ZeroState] = ()) -> None:
    """Raise for a model that cannot be sharded. It may have the masters of the `former` states."""
    for path, module in model.named_modules():
        what = f"'{path}'" if path else "The model"
        if "FSDPModule" in {kind.__name__ for kind in type(module).__mro__}:
            raise UnsupportedError(f"{what} is sharded by FSDP. Pass the plain module.")
        wrappers = torch.jit.ScriptModule, nn.parallel.DistributedDataParallel, nn.DataParallel
        if _torch.is_compiled_wrapper(module) or isinstance(module, wrappers):
            raise UnsupportedError(
                f"{what} is wrapped as {type(module).__name__}. Pass the plain module; "
                "zerograph compiles and distributes it."
            )
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            if module.sparse:
                raise UnsupportedError(f"{what} has sparse gradients. Set sparse=False.")
            if module.max_norm is not None:
                raise UnsupportedError(
                    f"{what} changes its weight in the forward. Set max_norm=None, and "
                    "renormalize the weight between steps."
                )
    for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise UnsupportedError(f"'{name}' has no shape yet. Run one forward before compiling.")
    tied_parameters(model, config)
    others = (zero_state for zero_state in zero_states() if zero_state not in former)
    taken = {id(parameter) for zero_state in others for parameter in zero_state.params}
    for name, parameter in model.named_parameters():
        parameter = current(parameter)
        if isinstance(parameter, DTensor) and config.stage == 0 and id(parameter) not in taken:
            raise UnsupportedError(
                f"'{name}' is sharded, and stage 0 shards nothing. Choose a higher stage, or "
                "give Init this config."
            )
        if has_codec(parameter):
            if not parameter.requires_grad:
                continue
            raise UnsupportedError(
                f"'{name}' is a {type(parameter).__name__} that requires a gradient. A tensor "
                "subclass is sharded in its packed form, which cannot train. Freeze it, and train "
                "adapters."
            )
        kinds = nn.Parameter, NarrowedParameter, WholeTensor, ShardedTensor, ShardedView
        plain = type(parameter) in kinds or _torch.is_dtensor(parameter)
        if not plain or parameter.layout != torch.strided or id(parameter) in taken:
            raise UnsupportedError(
                f"'{name}' is a {type(parameter).__name__} with layout {parameter.layout}. Only "
                "dense parameters, 4-bit weights and frozen subclasses with __tensor_flatten__ or "
                "FSDP2's hooks can be sharded, and each by one model only."
            )


def check_leaves(model: nn.Module, config: Config) -> None:
    """Warn of leaves that the model lacks. One config file often serves several models."""
    for leaf in config.leaf_modules:
        if next(find_leaves(model, leaf), None) is None:
            message = f"{leaf!r} of 'leaf_modules' is no module or class of the model. Check it."
            warnings.warn(message, stacklevel=3)


def idle_offloads(config: Config) -> list[str]:
    """List the offload settings that the stage ignores. DeepSpeed's files often have some."""
    return [
        f"'{name}' is ignored at stage {config.stage}. It needs stage {stage}."
        for name, stage in (("offload_optimizer", 1), ("offload_param", 3))
        if getattr(config, name) and config.stage < stage
    ]


def check_toolchain(config: Config, device: torch.device) -> None:
    """Raise if Inductor could not build kernels for the device."""
    if config.backend != "inductor":
        return
    if device.type == "cuda":
        if importlib.util.find_spec("triton") is None:
            raise ToolchainError(
                "Inductor needs Triton on a GPU. Install it, or set backend='eager'."
            )
        language, variable, defaults = "C", "CC", ["gcc", "clang"]
    else:
        language, variable, defaults = "C++", "CXX", _torch.cpp_compilers()
    candidates = [os.environ[variable]] if os.environ.get(variable) else defaults
    if not any(map(shutil.which, candidates)):
        raise ToolchainError(
            f"Inductor needs a {language} compiler, and found no {' or '.join(candidates)}. "
            f"Install one, point {variable} at one, or set backend='eager'."
        )


def facts_of(model: nn.Module, config: Config, layout: Layout) -> dict[str, str]:
    """Describe what must be the same on all ranks, under the names that an error gives it."""
    facts = {f"The config's '{k}'": repr(v) for k, v in config.to_dict().items() if k not in PATHS}
    # Two spellings of one budget, such as 1024 and "1KiB", must compare equal.
    facts["The config's 'memory_budget'"] = repr(config.budget_bytes or config.memory_budget)
    # Each rank plans its own recomputation, so their limits may differ.
    facts["The config's 'memory_limit'"] = "unset" if config.memory_limit is None else "set"
    facts["The config's 'timeout'"] = f"{config.timeout:g}"
    for spec, parameter in zip(layout.specs, model.parameters(), strict=True):
        state = "" if parameter.requires_grad else ", frozen"
        state += f", quantized as {spec.quantized}" if spec.quantized else ""
        state += "".join(f", tied to '{name}'" for name in spec.names[1:])
        state += f", {spec.model_parallel}" if spec.model_parallel else ""
        facts[f"'{spec.name}'"] = f"{spec.full_shape} {parameter.dtype}{state}"
    if config.quantized_gradients:
        facts["The number of ranks on a node"] = str(layout.node_size)
    for position, spec in enumerate(layout.specs):
        facts[f"Parameter number {position}"] = f"'{spec.name}'"
        facts[f"The unit of '{spec.name}'"] = f"'{layout.units[spec.unit].name}'"
    return facts


def buffer_facts(model: nn.Module) -> dict[str, str]:
    """Describe the buffers, which must be alike in a data-parallel group."""
    rename = common_names(model)
    buffers = {rename(name): buffer for name, buffer in model.named_buffers()}
    facts = {f"'{name}'": f"a {tuple(b.shape)} {b.dtype} buffer" for name, b in buffers.items()}
    return facts | {f"Buffer number {number}": f"'{name}'" for number, name in enumerate(buffers)}
