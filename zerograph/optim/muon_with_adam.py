"""The optimizer of a config's `"type": "Muon"`: Muon for hidden matrices, and Adam for the rest."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.adam import adam

from zerograph import _torch
from zerograph.config import recipes
from zerograph.lookup import RetiredParameter, current
from zerograph.optim.muon import MuonUpdate
from zerograph.optim.sharded_update import Member, inherits, members_of
from zerograph.state import lookup

_MOMENTS = "exp_avg", "exp_avg_sq"
# DeepSpeed gives a matrix to Adam if its name has one of these.
_NOT_HIDDEN = "embed", "lm_head"


class MuonWithAdam(Optimizer):
    """Splits each group in two, as DeepSpeed does. A group's `use_muon` says which half it is.

    Args:
        settings: The config's, with the parameters or groups. A group's own settings win over the
            config's, and frozen parameters are left out.
        names: The parameters' names by their `id`, unless their model is compiled already.
    """

    def __init__(self, settings: recipes.Muon, names: Mapping[int, str] | None = None) -> None:
        muon, others = settings.of_muon(), settings.of_adam()
        # torch checks the values, and adds its defaults.
        stand_in = [torch.zeros(1, 1, device="cpu")]
        self._halves = {
            "muon": torch.optim.Muon(stand_in, **muon).defaults,
            "adam": {key: torch.optim.Adam(stand_in, **others).defaults[key] for key in others},
        }
        self._names = names or {}
        params = list(settings.params)
        groups = [group for group in params if isinstance(group, dict)]
        if loose := [parameter for parameter in params if not isinstance(parameter, dict)]:
            groups.append({"params": loose})
        if len(groups) > 1:
            groups = [{"name": f"group{number}", **group} for number, group in enumerate(groups)]
        super().__init__(groups, {})
        if not self.param_groups:
            raise ValueError("no parameter requires a gradient")

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add the group's matrices for Muon, and then its other parameters for Adam."""
        given = param_group["params"]
        given = [given] if isinstance(given, Tensor) else given
        params = [current(p) if isinstance(p, RetiredParameter) else p for p in given]
        for half, defaults in self._halves.items():
            use_muon = half == "muon"
            members = [p for p in params if p.requires_grad and self._suits_muon(p) == use_muon]
            # A group's `eps` is Adam's.
            keys = param_group.keys() & defaults.keys() - ({"eps"} if use_muon else set())
            name = "-".join(filter(None, (param_group.get("name"), half, "params")))
            if members:
                own = {key: param_group[key] for key in keys}
                super().add_param_group(
                    {"params": members, **defaults, **own, "use_muon": use_muon, "name": name}
                )

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update all parameters that have gradients."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            members = [member for member in members_of(self) if member.parameter.grad is not None]
            MuonWithAdamUpdate(self).step(members)
        return loss

    def _suits_muon(self, parameter: Tensor) -> bool:
        sharded = lookup(parameter)
        name = self._names.get(id(parameter)) if sharded is None else sharded.spec.name
        if name is None:
            return parameter.dim() >= 2 and bool(getattr(parameter, "use_muon", True))
        return parameter.dim() >= 2 and not any(word in name.lower() for word in _NOT_HIDDEN)


class MuonWithAdamUpdate(MuonUpdate):
    """The step of `MuonWithAdam`."""

    @classmethod
    def replaces(cls, kind: type) -> bool:
        return inherits(kind, "zerograph", MuonWithAdam.__name__, "step")

    def new_keys(self, member: Member) -> Collection[str]:
        return super().new_keys(member) if member.group["use_muon"] else _MOMENTS

    def communicates(self, member: Member) -> bool:
        return member.group["use_muon"] and super().communicates(member)

    def step(self, members: Sequence[Member]) -> None:
        super().step([member for member in members if member.group["use_muon"]])
        for group in self.optimizer.param_groups:
            if not group["use_muon"]:
                self._step_adam(group, [member for member in members if member.group is group])

    def _step_adam(self, group: Mapping[str, Any], members: Sequence[Member]) -> None:
        states = [self.state_of(member, step=torch.zeros((), device="cpu")) for member in members]
        means, variances = ([_torch.local_tensor(s[key]) for s in states] for key in _MOMENTS)
        adam(
            [member.master for member in members],
            [member.gradient for member in members],
            means,
            variances,
            [],
            [state["step"] for state in states],
            decoupled_weight_decay=group["decoupled_weight_decay"],
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )
