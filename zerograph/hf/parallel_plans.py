"""`--tp` and `--ep`: lays a model out by transformers' plans, in a process that has no peers."""

import argparse
import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from zerograph import _torch
from zerograph.config import Config
from zerograph.errors import ConfigError
from zerograph.hf.distributed_config import take_over_layout
from zerograph.init import model_parallel

_EVEN_ROUTING = "zerograph_even_routing"


def data_parallel_ranks(arguments: argparse.Namespace) -> int:
    """Return how many ranks get batches of their own, or raise if the sizes do not fit."""
    ranks, tp, ep = arguments.world_size, arguments.tp, arguments.ep
    if ranks % tp or ranks % ep or (ep > 1 and ep % tp):
        raise ConfigError(
            f"--tp is {tp} and --ep is {ep}. Both must divide --world-size, which is {ranks}, and "
            "--ep must be 1 or a multiple of --tp."
        )
    return int(ranks // tp)


@contextlib.contextmanager
def laid_out(model: Any, config: Config, arguments: argparse.Namespace) -> Iterator[None]:
    """Split the model as the first rank of the mesh would. Its forward runs inside the block."""
    tp, ep = arguments.tp, arguments.ep
    if tp == ep == 1:
        yield
        return
    for flag, size, plan in (("--tp", tp, "tp_plan"), ("--ep", ep, "ep_plan")):
        if size > 1 and (
            arguments.lora or arguments.load_in_4bit or not getattr(model, plan, None)
        ):
            raise ConfigError(
                f"{flag} needs a Hugging Face model with a '{plan}', and neither --lora nor "
                "--load-in-4bit."
            )
    from transformers.distributed import DistributedConfig, expert_parallel, utils

    expert_parallel.EPImplementationInterface.register(_EVEN_ROUTING, _even_routing)
    # One copy of the mesh says how a parameter is split, whatever the number of copies.
    size = max(tp, ep)
    plan = DistributedConfig(tp, fsdp_size=size // tp, ep_size=ep, ep_implementation=_EVEN_ROUTING)
    _torch.init_fake_group(size)
    try:
        names = ("pp", "dp_replicate", "fsdp", "tp"), ("pp", "dp_replicate", "efsdp", "ep")
        meshes = (
            init_device_mesh("cpu", (1, 1, size // inner, inner), mesh_dim_names=own)
            for inner, own in zip((tp, ep), names, strict=True)
        )
        # `from_pretrained` too ties weights only after it has split them.
        for module in model.modules():
            table = _torch.own_parameters(module)
            table.update({k: copy.deepcopy(p) for k, p in table.items()})
        try:
            model.maybe_distribute_model(model, plan, utils.TransformersDeviceMesh(*meshes))
        except ValueError as error:
            raise ConfigError(f"transformers cannot split the model so: {error}") from None
        model.tie_weights()
        _, group = take_over_layout(model, config, None)
        assert group is not None
        model_parallel.mark_split_parameters(model, config, group)
        yield
    finally:
        dist.destroy_process_group()


def _even_routing(experts: Any, ep_mesh: DeviceMesh, tp_mesh: DeviceMesh) -> Callable[..., Tensor]:
    """Stand in for transformers' all-to-all, whose sizes depend on the tokens.

    Every rank gets as many tokens as it sends.
    """
    forward, group = experts.forward, ep_mesh.get_group()

    def own_share(tokens: Tensor) -> Tensor:
        whole = DTensor.from_local(tokens, tp_mesh, [Replicate()])
        return whole.redistribute(placements=[Shard(0)]).to_local()

    def dispatch(tokens: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        tokens, chosen, weights = map(own_share, (tokens, chosen, weights))
        arrived = _torch.all_to_all(tokens.repeat_interleave(chosen.shape[1], 0), group)
        numbers = chosen.reshape(-1, 1) % experts.num_experts
        results = _torch.all_to_all(forward(arrived, numbers, numbers.to(arrived.dtype)), group)
        total = (results.view(*weights.shape, -1) * weights[..., None]).sum(1)
        return DTensor.from_local(total, tp_mesh, [Shard(0)]).full_tensor()

    return dispatch
