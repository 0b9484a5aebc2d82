"""`deepspeed.checkpoint.utils`."""

from typing import Any

import torch
from torch import Tensor

from zerograph import _torch
from zerograph.tensors import shards


def clone_tensors_for_torch_save(item: Any, device: torch.device | str = "cpu") -> Any:
    """Copy the tensors of a state dict as whole ones. Tied weights stay one tensor.

    At stages 1 and 2 one rank may call this alone. It gets the weights in the compute dtype.
    """
    copies: dict[int, Tensor] = {}

    def clone(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, shards.Shard):
            return tensor.detach().to(device, copy=True)
        master = shards.master_of(tensor)
        key = id(tensor if master is None else master)
        if key not in copies:
            whole = shards.held_whole(tensor, exact=False)
            whole = shards.whole(tensor) if whole is None else whole
            sharded = shards.sharded_param_of(tensor)
            copies[key] = whole.to(device, whole.dtype if sharded is None else sharded.spec.dtype)
        return copies[key]

    with torch.no_grad():
        return _torch.tree_map_only(Tensor, clone, item)
