"""The small functions that users call on a compiled model."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
from torch import nn

from zerograph.analysis.assumptions import DEFAULTS, read_assumptions
from zerograph.analysis.explanation import Explanation, explain_pieces
from zerograph.capture.lookup import unwrapped, zero_state_of
from zerograph.capture.modules import module_state_of
from zerograph.coordination.uneven_data import with_repeats
from zerograph.errors import ConfigError, UnsupportedError, bad_value
from zerograph.offload import files, storage_tiers
from zerograph.offload.storage_tiers import KINDS
from zerograph.optim.choose_update import with_optimizer
from zerograph.optim.from_config import footprint_of
from zerograph.sharding.footprint import ADAMW, OptimizerFootprint
from zerograph.state import ZeroState

Batch = TypeVar("Batch")


def coalesce_grad_reduction(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Make every reduction in the block wait, and run one for each unit by its end.

    With a `memory_budget`, as many wait as fit. All ranks enter and leave the block together.
    """
    return zero_state_of(model, provisional=True).coalesce()


def barrier(model: nn.Module) -> None:
    """Wait for all ranks, and meanwhile join the collectives of those that still run forwards."""
    zero_state = zero_state_of(model, provisional=True)
    zero_state.assert_same_across_ranks("zerograph.barrier", uses_values=False)


def join(
    model: nn.Module, batches: Iterable[Batch], *, average: Literal["active", "all"] = "active"
) -> Iterator[Batch]:
    """Loop over this rank's batches, and keep it in the loop until all ranks are out of theirs.

    A rank that is out gets its last batch again, and the gradients from that count for nothing.

    Args:
        model: A compiled model. All others in its process group are covered too.
        batches: This rank's. Run each one's backward before taking the next.
        average: Whether a gradient is the mean over the `"active"` ranks, which still have
            batches, or the sum of theirs divided by the number of `"all"` ranks.
    """
    if average not in ("active", "all"):
        raise ConfigError(f"'average' is {average!r}. Set it to 'active' or 'all'.")
    zero_state = zero_state_of(model, provisional=True)
    return with_repeats(zero_state.group_state, iter(batches), average, zero_state.config.timeout)


def metrics(model: nn.Module) -> dict[str, Any]:
    """Describe this rank's optimizer steps since the last call. What is not known is left out.

    It neither communicates nor waits for the GPU. The keys are `steps`, `step_seconds`,
    `tokens_per_second`, `flops_per_second`, `mfu`, `peak_bytes`, `compile_seconds`,
    `wait_seconds`, `slowest_rank` and `skipped_steps`.
    """
    # Unlike `zero_state_of`, this does not compile a changed model again, which is collective.
    module_state = module_state_of(unwrapped(model))
    return (module_state.zero_state if module_state else zero_state_of(model)).metrics()


def should_stop(model: nn.Module) -> bool:
    """Whether any rank has had SIGTERM or SIGUSR1. All ranks call this together, and agree.

    From the first call on, these signals do not end the process. The script's handlers still run.
    """
    return zero_state_of(model).should_stop()


def explain(
    model: nn.Module,
    *,
    micro_steps: int = 1,
    bandwidth: float | str = DEFAULTS["bandwidth"],
    flops: float | str = DEFAULTS["flops"],
    device_memory: int | str | None = None,
    host_bandwidth: float | str = DEFAULTS["host_bandwidth"],
    disk_bandwidth: float | str = DEFAULTS["disk_bandwidth"],
    inter_node_bandwidth: float | str | None = None,
    latency: float | str | None = None,
) -> Explanation:
    """The schedule in force: that of the latest forward and backward. It does not communicate.

    Args:
        model: A compiled model.
        micro_steps: How many the predicted step has. All but the last run under `no_sync`.
        bandwidth: What a rank sends, in bytes a second or as `"400Gbit/s"`.
        flops: What a rank computes in a second.
        device_memory: What the predicted peak should fit into.
        host_bandwidth: Between the device and the host, in each direction.
        disk_bandwidth: A rank's share of the disk's.
        inter_node_bandwidth: What a rank sends to other nodes, if that link is another one.
        latency: What a collective takes beyond its bytes, in seconds or as `"50us"`.
    """
    assumptions = read_assumptions(**locals())
    zero_state = zero_state_of(model, provisional=True)
    return explain_pieces(
        unwrapped(model),
        zero_state.planner,
        {direction: ran.pieces for direction, ran in zero_state.ran.items()},
        assumptions,
        optimizer_states=_footprint(zero_state),
        coalescing=zero_state.coalescing,
        orders={direction: ran.order for direction, ran in zero_state.ran.items()},
        group_size=zero_state.ran["backward"].micro_batches,
        epoch=zero_state.epoch,
        subject=type(unwrapped(model)).__name__,
        memory_plan=zero_state.memory_plan,
        tokens=zero_state.context.tokens and zero_state.context.tokens.report(),
        read_eagerly=tuple(sorted(zero_state.read_eagerly)),
        traffic=dataclasses.asdict(zero_state.communicator.traffic)
        | {"host_bytes": sum(stream.moved_bytes for stream in zero_state.copy_engine.streams)},
    )


def _footprint(zero_state: ZeroState) -> OptimizerFootprint:
    """Return that of the optimizers which the model has met, or else that of the config's."""
    footprint = zero_state.optimizer_states
    if footprint is None and not zero_state.optimizers:
        with contextlib.suppress(ConfigError):
            block = zero_state.config.optimizer
            return footprint_of(block, zero_state.layout, zero_state.planner.trainable)
    footprint = footprint or ADAMW
    for optimizer in zero_state.optimizers:
        footprint = with_optimizer(footprint, optimizer, zero_state)
    return footprint


def invalidate(model: nn.Module) -> None:
    """Drop the schedule. The next forward plans again, with the same kernels."""
    zero_state_of(model, provisional=True).invalidate()


def offload_states(
    model: nn.Module,
    include: Iterable[Any] | str | None = None,
    device: Any = "cpu",
    nvme_path: str | os.PathLike[str] | None = None,
) -> None:
    """Move state off the device, until `reload_states` or its next use. It does not communicate.

    Args:
        model: A compiled model.
        include: Any of `"optim_states"`, `"hp_params"`, `"lp_params"`, `"lp_grads"` and
            `"contiguous_grad_buffer"`, as strings or as members of an enum. By default all.
        device: `"cpu"` or `"nvme"`.
        nvme_path: The folder for the files. By default the config's.
    """
    zero_state = zero_state_of(model, provisional=True)
    tier = str(getattr(device, "value", device))
    given: Any = KINDS if include is None else include
    given = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    kinds = [getattr(kind, "name", kind) for kind in given]
    for kind in kinds:
        if kind not in KINDS:
            raise ConfigError(bad_value("include", kind, f"any of {', '.join(KINDS)}"))
    if tier not in ("cpu", "nvme"):
        raise ConfigError(bad_value("device", tier, "'cpu' or 'nvme'"))
    if zero_state.group_state.busy or zero_state.unsharded:
        raise UnsupportedError(
            "offload_states cannot run inside a forward, a backward, GatheredParameters or "
            "unwrap_model_for_generation. Call it before."
        )
    folder = storage_tiers.folder_of(zero_state.config, masters=False)
    if nvme_path is not None:
        folder = files.Folder(Path(nvme_path).expanduser(), folder.direct)
    if tier == "nvme":
        if not (nvme_path or zero_state.config.nvme_path or zero_state.config.param_nvme_path):
            raise ConfigError(bad_value("nvme_path", nvme_path, "a folder on the disk"))
        folder.prepare()

    zero_state.offload_states(kinds, "nvme" if tier == "nvme" else "cpu", folder)
    if zero_state.device.type == "cuda":
        torch.cuda.empty_cache()


def reload_states(model: nn.Module) -> None:
    """Bring back all that `offload_states` has moved. It does not communicate."""
    zero_state_of(model, provisional=True).reload_states()
