"""Everything that `compile` checks before it changes the model."""

import importlib.util
import itertools
import os
import shutil

import torch
from torch import nn

from zerograph import _torch
from zerograph.compiler.modules import site_of
from zerograph.config import Config
from zerograph.errors import RankMismatchError, ToolchainError, UnsupportedError
from zerograph.layout import Layout
from zerograph.runtime.communicator import Communicator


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


def check_ranks_agree(
    model: nn.Module, config: Config, layout: Layout, communicator: Communicator
) -> None:
    """Raise on every rank if any has another model or config than rank 0."""
    facts = {f"The config's '{k}'": repr(v) for k, v in config.to_dict().items()}
    # Two spellings of one size agree.
    facts["The config's 'memory_budget'"] = repr(config.budget_bytes or config.memory_budget)
    # These change nothing about what is sent.
    del facts["The config's 'timeout'"], facts["The config's 'backend'"]
    for slot, parameter in zip(layout.slots, model.parameters(), strict=True):
        state = "" if parameter.requires_grad else ", frozen"
        state += "".join(f", tied to '{name}'" for name in slot.names[1:])
        facts[f"'{slot.name}'"] = f"{slot.shape} {parameter.dtype}{state}"
    for name, buffer in model.named_buffers():
        facts[f"'{name}'"] = f"a {tuple(buffer.shape)} {buffer.dtype} buffer"
    for position, slot in enumerate(layout.slots):
        facts[f"Parameter number {position}"] = f"'{slot.name}'"

    first, *others = communicator.share("zerograph.compile", facts)
    ranks = torch.distributed.get_process_group_ranks(communicator.group)
    for rank, other in zip(ranks[1:], others, strict=True):
        for key in first | other:
            if first.get(key) != other.get(key):
                raise RankMismatchError(
                    f"{key} is {first.get(key, 'missing')} on rank {ranks[0]} and "
                    f"{other.get(key, 'missing')} on rank {rank}. "
                    "Give zerograph.compile the same model and config on every rank."
                )
