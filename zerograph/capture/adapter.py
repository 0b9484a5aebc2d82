"""The interface through which the other packages reach the code that knows a library's models."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

from torch import Tensor, nn

from zerograph import _torch
from zerograph.config import Config


class Adapter:
    """Fits a library's models to zerograph. Each compiled model has an instance.

    This base class knows no library. `import zerograph` registers the subclass in `zerograph.hf`.
    """

    registered: ClassVar[type["Adapter"]]
    # The packages whose forwards share no global, and those whose hooks share none either.
    packages: ClassVar[tuple[str, ...]] = ()
    packages_with_hooks: ClassVar[tuple[str, ...]] = ()

    def __init__(self, config: Config) -> None:
        self.config = config

    @classmethod
    def register(cls) -> None:
        """Use this class for all models that are compiled from now on."""
        Adapter.registered = cls

    @staticmethod
    def take_over_layout(model: nn.Module, config: Config, group: Any) -> tuple[Config, Any]:
        """Undo a library's own sharding, and return the config and the group to compile with."""
        return config, group

    @staticmethod
    def describe_export(model: nn.Module) -> Any:
        """Return the `Description` of the files in which a library saves the model, if one does."""

    @staticmethod
    def needs_regions(model: nn.Module) -> bool:
        """Whether each block must be captured by itself, however few blocks the model has."""
        return False

    @staticmethod
    def finish_subclass(subclass: type, base: type, *, has_limit: bool) -> None:
        """Adjust the class that the modules of class `base` get in a compiled model."""

    @staticmethod
    def tensors_in(output: Any) -> Iterator[Tensor]:
        """Yield the tensors that a forward's output holds."""
        return (leaf for leaf in _torch.tree_leaves(output) if isinstance(leaf, Tensor))

    def install(self, model: nn.Module, planned: Iterable[nn.Module]) -> None:
        """Adjust a model as it is compiled. A memory plan recomputes the `planned` blocks."""

    def begin_forward(self) -> None:
        """Note that an outermost forward begins, which is no recomputation."""

    @contextlib.contextmanager
    def around_region(
        self, region: nn.Module, kind: type, args: Any, kwargs: Any, *, whole: bool = False
    ) -> Iterator[tuple[Any, Any]]:
        """Wrap the call of a region whose own class is `kind`, and yield the arguments to use.

        With `whole`, the call is one graph, or else none of its code runs.
        """
        yield args, kwargs

    def arguments_to_repeat(self, region: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Return arguments for one more call of a region, which leave no trace in the given ones.

        Call this before the region has run, and again on the result before each repetition.
        """
        return args, kwargs


Adapter.register()
