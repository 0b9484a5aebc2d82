"""Makes a Trainer take the ranks that split one sequence for a single data-parallel process."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from accelerate.data_loader import DataLoaderDispatcher  # type: ignore[import-untyped]
from accelerate.utils import recursively_apply  # type: ignore[import-untyped]
from torch import Tensor

from zerograph.errors import UnsupportedError


class _StateOfGroups:
    """A state of Accelerate that counts groups as processes. The main process stays one rank."""

    def __init__(self, state: Any, size: int) -> None:
        self._state = state
        self.num_processes = max(1, state.num_processes // size)
        self.process_index = state.process_index // size

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_state"), name)


def count_groups(trainer: Any, size: int) -> None:
    """Have the trainer's accelerator shard data over the groups, and gather one value from each."""
    if hasattr(trainer.args, "use_vllm"):
        # These gather their rewards from all ranks, past the accelerator.
        raise UnsupportedError(
            f"{type(trainer.args).__name__} is for a trainer that generates its batches, which "
            "cannot split sequences. Set 'sequence_parallel_size' to 1."
        )
    accelerator = trainer.accelerator
    ranks, is_first = accelerator.num_processes, accelerator.process_index % size == 0
    gather, reduce = accelerator.gather, accelerator.reduce
    for_metrics, prepare = accelerator.gather_for_metrics, accelerator.prepare_data_loader

    def of_first_ranks(gathered: Tensor) -> Tensor:
        return torch.cat(gathered.tensor_split(ranks)[::size])

    def gather_for_metrics(data: Any, use_gather_object: bool = False) -> Any:
        try:
            recursively_apply(lambda tensor: tensor, data, error_on_other_type=True)
        except TypeError:
            use_gather_object = True
        return for_metrics(data if is_first or not use_gather_object else [], use_gather_object)

    def reduce_over_groups(data: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        is_copy = reduction == "sum" and not is_first
        return reduce(
            recursively_apply(torch.zeros_like, data) if is_copy else data, reduction, scale
        )

    accelerator.state = _StateOfGroups(accelerator.state, size)
    accelerator.gather = lambda tensor: recursively_apply(of_first_ranks, gather(tensor))
    accelerator.gather_for_metrics, accelerator.reduce = gather_for_metrics, reduce_over_groups
    accelerator.prepare_data_loader = lambda *a, **kw: dispatch_to_groups(prepare(*a, **kw), size)
    trainer.gather_function = lambda data: gather_for_metrics(
        data, trainer.args.eval_use_gather_object
    )


def dispatch_to_groups(loader: Any, size: int) -> Any:
    """Accelerate's loader of a stream asks a state of its own how many processes there are."""
    if size > 1 and isinstance(loader, DataLoaderDispatcher):
        is_adapted = isinstance(loader.state, _StateOfGroups)
        loader.state = loader.state if is_adapted else _StateOfGroups(loader.state, size)
    return loader


@contextlib.contextmanager
def counting_groups(args: Any, size: int) -> Iterator[None]:
    """Let the training arguments' `world_size` and `process_index` count groups for a while."""
    if size == 1 or (state := args.distributed_state) is None:
        yield
        return
    args.distributed_state = _StateOfGroups(state, size)
    try:
        yield
    finally:
        args.distributed_state = state
