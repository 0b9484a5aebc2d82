"""The peers' sequence parallelism: a batch split by hand, and all-to-alls around attention."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.nn import functional

from benchmarks.workloads import IGNORED, Batch
from zerograph.coordination import process_groups


def on_slices(step: Callable[[list[Batch]], Tensor], size: int) -> Callable[[list[Batch]], Tensor]:
    """Give `step` this rank's positions, and return the loss of the group's whole batch."""
    group, _ = dist.new_subgroups(size)

    def own_slice(batch: Batch) -> Batch:
        ids = batch["input_ids"]
        labels = functional.pad(batch["labels"][:, 1:], (0, 1), value=IGNORED)
        positions = torch.arange(ids.shape[1], device=ids.device)[None]
        whole = {"input_ids": ids, "position_ids": positions, "shift_labels": labels}
        own = {name: each.chunk(size, 1)[group.rank()].contiguous() for name, each in whole.items()}
        # The ranks' gradients are averaged, so each divides its sum by their mean count.
        count = (labels != IGNORED).sum() / size
        return {**own, "labels": own["shift_labels"], "num_items_in_batch": count}

    def split_step(batches: list[Batch]) -> Tensor:
        dist.all_reduce(loss := step([*map(own_slice, batches)]), group=group)
        return loss / size

    return split_step


def register_deepspeeds(model: Any, size: int, rows: int) -> Any:
    """Replace SDPA in all models of this process, and return the `mpu` for `initialize`."""
    from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF

    return UlyssesSPAttentionHF.register_with_transformers(model, "sdpa", size, rows)


def use_the_experts(model: Any, size: int) -> None:
    """Compile the exchanges with the block, and send queries, keys and values as one message."""
    from transformers import AttentionInterface

    with process_groups.as_batch():
        group, _ = dist.new_subgroups(size)

    def exchange(parts: Tensor) -> Tensor:
        return all_to_all_single_autograd(parts.contiguous(), None, None, group)

    def attend(_: Any, *states: Any, scaling: float, **__: Any) -> tuple[Tensor, None]:
        # Each becomes [ranks, positions, rows, heads of one rank, width].
        parts = [
            each.repeat_interleave(max(1, size // each.shape[1]), 1)
            .unflatten(1, (size, -1))
            .permute(1, 3, 0, 2, 4)
            for each in states[:3]
        ]
        whole = exchange(torch.cat(parts, 3)).flatten(0, 1).permute(1, 2, 0, 3)
        result = functional.scaled_dot_product_attention(
            *whole.split([part.shape[3] for part in parts], 1),
            is_causal=True,
            scale=scaling,
            enable_gqa=True,
        )
        own = exchange(result.permute(2, 0, 1, 3).unflatten(0, (size, -1)))
        return own.permute(2, 1, 0, 3, 4).flatten(2, 3), None

    AttentionInterface.register("ulysses", attend)
    model.config._attn_implementation = "ulysses"
