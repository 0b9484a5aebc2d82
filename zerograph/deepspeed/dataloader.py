"""The engine's data loader."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from zerograph.config.batch_sizes import Batches

NO_BATCH_SIZE = (
    "'train_micro_batch_size_per_gpu' and 'train_batch_size' are both missing or 'auto', and the "
    "batch size is needed. Set one of them."
)


class DeepSpeedDataLoader(DataLoader[Any]):
    """A plain loader. Each epoch has the same order, until `data_sampler.set_epoch` is called."""

    @property
    def data_sampler(self) -> Any:
        return self.sampler


class RepeatingLoader(Iterator[Any]):
    """Starts a loader again whenever it ends."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader = loader
        self._batches = iter(loader)

    def __next__(self) -> Any:
        for batch in self._batches:
            return batch
        self._batches = iter(self.loader)
        return next(self._batches)


def problems_with(dataset: Any, batches: Batches, ranks: int) -> list[str]:
    """List why no loader can be made of this dataset."""
    problems = [] if batches.micro else [NO_BATCH_SIZE]
    is_indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    is_stream = isinstance(dataset, IterableDataset)
    if ranks > 1 if is_stream else not is_indexed:
        problems.append(
            f"'training_data' is a {type(dataset).__name__}, which cannot be split between the "
            "ranks by index. Pass a dataset with a length, or build the loader yourself."
        )
    return problems
