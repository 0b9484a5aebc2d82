"""Everything that `compile` checks before it changes the model."""

import importlib.util
import itertools
import os
import shutil
import warnings

import torch
from torch import nn

from zerograph import _torch
from zerograph.compiler.modules import site_of
from zerograph.config import Config
from zerograph.errors import ToolchainError, UnsupportedError
from zerograph.layout import Layout
from zerograph.units import find_leaves


def check_model(model: nn.Module, *, needs_values: bool = True) -> None:
    """Raise for a model that cannot be sharded."""
    if not isinstance(model, nn.Module):
        raise UnsupportedError(f"The model is a {type(model).__name__}. Pass a torch.nn.Module.")
    for path, module in model.named_modules():
        what = f"'{path}'" if path else "The model"
        if site_of(module) is not None:
            raise UnsupportedError(f"{what} is compiled already. Call zerograph.compile once.")
        if _torch.is_compiled_wrapper(module) or isinstance(
            module, torch.jit.ScriptModule | nn.parallel.DistributedDataParallel | nn.DataParallel
        ):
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
        if tensor.is_meta and needs_values:
            raise UnsupportedError(f"'{name}' is on the meta device. Give it values first.")
    for name, parameter in model.named_parameters():
        if type(parameter) is not nn.Parameter or parameter.layout != torch.strided:
            raise UnsupportedError(
                f"'{name}' is a {type(parameter).__name__} with layout {parameter.layout}. Only "
                "plain dense parameters can be sharded, and each by one model only."
            )


def check_leaves(model: nn.Module, config: Config) -> None:
    """Warn of leaves that the model lacks. One config file often serves several models."""
    for leaf in config.leaf_modules:
        if next(find_leaves(model, leaf), None) is None:
            message = f"{leaf!r} of 'leaf_modules' is no module or class of the model. Check it."
            warnings.warn(message, stacklevel=3)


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
    """What must be the same on all ranks, under the names by which an error knows it."""
    facts = {f"The config's '{k}'": repr(v) for k, v in config.to_dict().items()}
    # Two spellings of one amount agree.
    facts["The config's 'memory_budget'"] = repr(config.budget_bytes or config.memory_budget)
    facts["The config's 'timeout'"] = f"{config.timeout:g}"
    for slot, parameter in zip(layout.slots, model.parameters(), strict=True):
        state = "" if parameter.requires_grad else ", frozen"
        state += "".join(f", tied to '{name}'" for name in slot.names[1:])
        facts[f"'{slot.name}'"] = f"{slot.shape} {parameter.dtype}{state}"
    for name, buffer in model.named_buffers():
        facts[f"'{name}'"] = f"a {tuple(buffer.shape)} {buffer.dtype} buffer"
    for position, slot in enumerate(layout.slots):
        facts[f"Parameter number {position}"] = f"'{slot.name}'"
        facts[f"The unit of '{slot.name}'"] = f"'{layout.units[slot.unit].name}'"
    for position, (name, _) in enumerate(model.named_buffers()):
        facts[f"Buffer number {position}"] = f"'{name}'"
    return facts
