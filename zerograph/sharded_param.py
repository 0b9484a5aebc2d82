"""`ShardedParam`, one parameter of a compiled model.

[Note: a parameter's states]
A parameter exists in up to four forms.

- The *master* is what `model.parameters()` yields and the optimizer updates. At stages 1 to 3 it is
  a `DTensor` that holds this rank's shard. Offload may keep that shard on the host or in a file.
- The *weight* is the unsharded copy in the compute dtype. It lives in its unit's all-gather buffer,
  from the unit's `AllGather` node to its `Release`. A *kept* unit stays gathered until one of its
  masters changes, which `DirtyTracker` detects.
- The *handle* is a one-element tensor that stands for the parameter in captured graphs and in
  autograd, so that neither holds on to the weight.
- Inside `GatheredParameters` and `unwrap_model_for_generation`, the user has an unsharded copy of
  their own, in `ZeroState.unsharded`. Its edits go back to the shards when the block ends.
"""

import weakref
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from zerograph import _torch
from zerograph.coordination.edits import History
from zerograph.offload import storage_tiers
from zerograph.runtime.eager import attach_copy
from zerograph.runtime.reduce_scatter import UnreducedGrad
from zerograph.runtime.token_dispatch import TokenDispatcher

if TYPE_CHECKING:
    from zerograph.state import ZeroState


class ShardedParam:
    """One parameter of a compiled model."""

    def __init__(self, zero_state: "ZeroState", index: int) -> None:
        self.index = index  # its position in `model.parameters()`, by which schedules name it
        self.master = zero_state.params[index]
        self.spec = spec = zero_state.layout.specs[index]
        self.handle = zero_state.runtime.handles.of(index)
        self.description = spec.describe(zero_state.device)  # for the `read` marker
        self.model_parallel = spec.model_parallel  # for Dynamo to guard on
        self.shares_memory = False  # with another master, as after `b.data = a.data`
        self.is_reshaped = False  # whether `set_data` has given it another shape or dtype
        self._zero_state = weakref.ref(zero_state)

    @property
    def is_alive(self) -> bool:
        """Whether its model still exists."""
        return self._zero_state() is not None

    @property
    def zero_state(self) -> "ZeroState":
        zero_state = self._zero_state()
        assert zero_state is not None
        return zero_state

    @property
    def unreduced_grad(self) -> UnreducedGrad | None:
        """`master.grad`, if its reduction was postponed."""
        gradient = self.master.grad
        return gradient if isinstance(gradient, UnreducedGrad) else None

    def track(self, history: History) -> None:
        """Make this the master's history, which the ranks compare before they use it."""
        self.zero_state.runtime.edit_log.histories[self.index] = history

    def forget_edits(self) -> None:
        """Record that all ranks have overwritten the master's shards from one source."""
        self.zero_state.runtime.edit_log.histories[self.index].restart(hash((self.index,)))

    def new_gradient(self) -> Tensor:
        return self.zero_state.runtime.reducer.new_gradient(self.index)

    def next_all_gather_input(self) -> Tensor | None:
        """Return the tensor into which the next all-gather would cast this rank's shard, if known.

        An optimizer kernel that writes there, and then calls `mark_prefilled`, saves that cast.
        """
        if self.shares_memory:
            return None
        return self.zero_state.runtime.gatherer.next_all_gather_input(self.index)

    def mark_prefilled(self) -> None:
        """Record that `next_all_gather_input` holds the master's current values."""
        self.zero_state.runtime.gatherer.mark_prefilled(self.index)

    def current_weight(self) -> Tensor | None:
        return self.zero_state.runtime.gatherer.current_weight(self.index)

    def read(self, dtype: torch.dtype | None) -> Tensor:
        """All-gather a copy of the master outside a forward. Other ranks shadow that."""
        whole = self.zero_state.runtime.read(self.index, as_computed=dtype == self.spec.dtype)
        return whole.to(dtype or whole.dtype)

    def shadow_reads(self) -> None:
        """Wait as `read` does, for the ranks that lack a copy which this rank has."""
        if self.current_weight() is None:
            with self.zero_state.runtime.reading(self.index):
                pass

    def attach(self, whole: Tensor) -> Tensor:
        """Tie a whole copy into autograd, so that its gradient is averaged as a weight's is."""
        self.zero_state.refresh()
        return attach_copy(self.zero_state.runtime, self.index, whole)

    def widen(self) -> None:
        """Give a master that is stored in 16 bits its full precision."""
        self.zero_state.sharder.widen(self.master, self.spec)
        self._place()

    def set_data(self, data: DTensor) -> bool:
        """Give the master other memory, and return whether it still fits the model's layout."""
        spec, local = self.spec, _torch.local_tensor(data)
        device = self.zero_state.device if spec.placement.master == "device" else local.device
        is_cast = spec.master_dtype != spec.dtype and local.is_floating_point()
        dtype = spec.master_dtype if is_cast and local.dtype != self.master.dtype else local.dtype
        fits = data.shape == spec.full_shape and dtype in (spec.master_dtype, self.master.dtype)
        new = _torch.dtensor_like(data, local.to(device, dtype), self.master.device)
        _torch.replace_data(self.master, new)
        if fits:
            self._place()
        else:
            self.master.grad = None
            self.is_reshaped = True
        return fits

    def _place(self) -> None:
        folder = storage_tiers.folder_of(self.zero_state.config, masters=True)
        storage_tiers.move([self.master], self.spec.placement.master, folder)

    def token_dispatcher(self, counts: Tensor) -> TokenDispatcher:
        """Start an exchange of tokens for the MoE layer whose expert has this parameter."""
        return TokenDispatcher(self.zero_state.runtime, self.index, counts)
