"""`ForwardContext`, which holds what belongs to one outermost forward of a model."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from zerograph.tokens.forwards import ForwardTokens
from zerograph.tokens.stacks import Visit


class Block(NamedTuple):
    """The call of a block that is to run as one graph."""

    name: str | None = None  # if a memory limit chooses its level
    visit: Visit | None = None  # if it may compute fewer tokens


@dataclasses.dataclass(eq=False)
class ForwardContext:
    """One outermost forward, or a checkpoint's recomputation of a part of one.

    A context stays in `ZeroState.context` until the next one begins, since a recomputation must run
    as its forward did. Dynamo reads only `is_running`, so a new context fails no guard.

    Attributes:
        is_eager: Whether no code is captured.
        is_training: Whether this is a forward with gradients, and no recomputation.
        input_casts: The torch function mode for inputs of another dtype, once one has needed it.
        recomputes_region: Whether this is the recomputation of a region.
        loss_chunking: The torch function mode around a root's forward that is not captured itself.
        tokens: What is known of the batch, and which of its tokens the blocks compute.
        block: The running block, until its graph takes it.
        is_in_block: Whether a block is running that the limit takes as a whole.
        threads: The threads that run the forward. To all others, the parameters stay sharded.
    """

    is_eager: bool = False
    is_training: bool = False
    input_casts: Any = None
    recomputes_region: bool = False
    loss_chunking: Any = None
    is_running: bool = False
    tokens: ForwardTokens | None = None
    block: Block | None = None
    is_in_block: bool = False
    threads: set[int] = dataclasses.field(default_factory=set)
    _label: str | None = None

    def for_recomputation(self, *, of_region: bool) -> "ForwardContext":
        """Return the context in which a checkpoint repeats a part of this forward."""
        return dataclasses.replace(
            self, is_training=False, recomputes_region=of_region, threads=set()
        )

    @contextlib.contextmanager
    def running(self, label: str) -> Iterator[None]:
        """Run the forward of the module with this label, on the calling thread."""
        self.is_running, self._label = True, label
        self.admit_thread()
        try:
            yield
        finally:
            self.is_running = False

    def admit_thread(self) -> None:
        """Count the calling thread as part of the forward."""
        self.threads.add(threading.get_ident())

    @contextlib.contextmanager
    def in_region(self, label: str) -> Iterator[None]:
        """Run the region with this label."""
        outer, self._label = self._label, label
        try:
            yield
        finally:
            self._label = outer

    @contextlib.contextmanager
    def in_block(self, block: Block | None) -> Iterator[None]:
        """Run a block as one graph, or with `None` one that a memory limit takes as a whole."""
        self.block, self.is_in_block = block, block is None
        try:
            yield
        finally:
            self.block, self.is_in_block = None, False

    def take_block(self) -> Block:
        """Return the running block, to the first graph that asks."""
        block, self.block = self.block, None
        return block or Block()

    def take_label(self) -> str | None:
        """Return the running module's label for the compile log, which names each call once."""
        label, self._label = self._label, None
        return label

    @contextlib.contextmanager
    def chunking_loss(self, mode: Any) -> Iterator[None]:
        """Run the root's eager code under this torch function mode."""
        self.loss_chunking = mode
        try:
            with mode:
                yield
        finally:
            self.loss_chunking = None
