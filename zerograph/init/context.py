"""`zerograph.Init`. See [Note: provisional compilation] in compile.py."""

from collections.abc import Hashable, Sequence
from typing import Any

from torch import nn

from zerograph import _torch
from zerograph.init.blocks import InitBlock
from zerograph.init.compile import can_compile_provisionally, compile_provisionally, dissolve
from zerograph.init.pager import InitGroup


class Init(InitBlock):
    """Shards the parameters of the modules that are built inside, as they are made.

    All ranks enter it together and run the same constructors. Rank 0's values win. Blocks nest,
    and after the outermost a model behaves as a compiled one at stage 3, whose forward runs
    eagerly. `zerograph.compile` then gives it its settings.

    Args:
        config: The model's. At stage 0 nothing is sharded.
        process_group: The ranks to shard over. By default an outer block's, else all.
    """

    def _hand_over(
        self, init_group: InitGroup, parameters: dict[int, nn.Parameter], modules: list[nn.Module]
    ) -> None:
        """Compile the largest modules that have only these parameters, provisionally."""
        numbers = {id(parameter): number for number, parameter in parameters.items()}
        # A module goes by its parameters' numbers, and by its size among those with the same ones.
        candidates: dict[tuple[tuple[int, ...], int], nn.Module] = {}
        for module in modules:
            own = tuple(numbers.get(id(p), 0) for p in nn.Module.parameters(module))
            if own and all(own):
                candidates.setdefault((own, len(list(module.modules()))), module)
        # A constructor's garbage may have been collected on some ranks only.
        left, roots = _common(init_group, list(parameters), list(candidates))
        place = init_group.sharder.config, init_group.sharder.communicator.group
        with _torch.outside_autograd():
            for key in sorted(roots, key=lambda key: (-len(key[0]), -key[1], key)):
                if left.issuperset(key[0]) and can_compile_provisionally(candidates[key]):
                    compile_provisionally(candidates[key], *place)
                    left.difference_update(key[0])
            if left:
                # These parameters fill no module, and become sharded tensors without a model.
                holder = nn.ParameterList(parameters[number] for number in sorted(left))
                compile_provisionally(holder, *place)
                dissolve(holder)


def _common(init_group: InitGroup, *offers: Sequence[Hashable]) -> list[set[Any]]:
    """Return, for each of these lists, the members that it has on all ranks."""
    found = init_group.group_state.coordinator.all_gather_object(offers)
    return [set.intersection(*map(set, lists)) for lists in zip(*found, strict=True)]
