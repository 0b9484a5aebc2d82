"""Matches another library's save to a model, an optimizer and a scheduler.

Such a save says less than ours. It names no classes, may store tied weights twice, and may have
dropped empty groups or numbered its parameters. `ForeignSave.fit` fills that in from the job that
loads, and lays the result out as our own index, so that the same code checks and loads both.
"""

import itertools
import re
import warnings
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from zerograph.checkpoint import codec
from zerograph.checkpoint.folders import parsing
from zerograph.checkpoint.foreign import unpickling
from zerograph.checkpoint.optimizer_state import family_of, layers_of, named_members
from zerograph.checkpoint.stored import LazyTensor, Save
from zerograph.checkpoint.tensor_files import Description, meta_like
from zerograph.errors import CheckpointError
from zerograph.optim.update import Member, is_elementwise
from zerograph.sharding.boxes import box_of, slices_of

_WRAPPERS = re.compile(
    r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|_forward_module)\."
)
# The settings that tell one kind of optimizer from another, and the state that torch's need.
_TELLING_SETTINGS = {"betas", "eps", "momentum", "alpha", "rho", "max_coeff", "use_muon"}
_NEEDED_STATE = {
    **{family: {"step", "exp_avg", "exp_avg_sq"} for family in ("Adam", "RAdam")},
    "NAdam": {"step", "exp_avg", "exp_avg_sq", "mu_product"},
    "Adamax": {"step", "exp_avg", "exp_inf"},
    "Adagrad": {"step", "sum"},
    "Adadelta": {"step", "square_avg", "acc_delta"},
    "RMSprop": {"step", "square_avg"},
}
# The lists in a scheduler's state that have an item for each of the optimizer's groups.
_BY_GROUP = {"base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "base_momentums", "max_momentums"}

Tree = dict[Any, Any]  # a state dict, or a part of one


class SavedGroup(NamedTuple):
    """A parameter group, with each parameter's state under its name."""

    settings: Tree
    states: dict[str, Tree]


class ForeignSave(Save):
    """What the readers of DeepSpeed's and of torch's format share."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.outer_folder = folder  # where a Trainer would have put the model's config
        self.weights: Tree = {}  # the model's state dict, with lazy tensors
        self.buffers: set[str] = set()  # the names there that are known not to be parameters
        self.frozen: set[str] = set()  # the parameters that are known not to train
        self.wrapper_state: Tree = {}  # as `zerograph.Optimizer.own_state` returns it
        self.scheduler: Any = None  # the scheduler's state, if there is one
        self.script_state: Tree = {}  # what `extra` returns, with lazy tensors
        # For each of the loading optimizer's groups, the saved group that it continues.
        self._sources: list[int | None] = []
        self._saved_group_count = 0

    @abstractmethod
    def saved_groups(self, members: list[Member]) -> list[SavedGroup] | None:
        """Return the groups of the saved optimizer that these parameters belong to."""

    def fit(self, model: nn.Module | None = None, optimizer: Any = None) -> None:
        part: Tree = {"export": self._description()._asdict(), "optimizer_state": {}}
        if model is not None and optimizer is not None:
            part |= self._fit_optimizer(layers_of(optimizer)[0], model)
        self.parts = [part | {"model": self._fit_model(model)}]

    def extra(self, rank: int) -> Any:
        replaced: set[str] = set()
        extra = unpickling.as_data(self.script_state, replaced)
        if replaced:
            warnings.warn(
                f"{self.folder} has objects of {', '.join(sorted(replaced))}. Loading them could "
                "run code, so they come back as plain data.",
                stacklevel=3,
            )
        return extra

    def scheduler_state(self, scheduler: Any) -> Any:
        kind, own = type(scheduler).__name__, scheduler.state_dict()
        if not isinstance(self.scheduler, dict):
            raise self.misfit(f"has no scheduler, and this is a {kind}")
        saved = unpickling.as_data(self.scheduler, set())
        # DeepSpeed's schedulers save nothing else, and ours have it as a property.
        if saved.keys() == {"last_batch_iteration"} and hasattr(scheduler, "last_batch_iteration"):
            return saved
        if others := [k for k in saved if k not in (*own, "verbose") and not k.startswith("_")]:
            raise self.misfit(f"has a scheduler with '{others[0]}', which this {kind} lacks")
        return self._overlaid(own, saved)

    def unsupported(self, what: str, remedy: str) -> CheckpointError:
        return CheckpointError(f"{self.folder} {what}, which zerograph cannot read. {remedy}")

    def scheduler_in(self, folder: Path) -> Any:
        """Read the scheduler that the Trainer or accelerate has saved to a file of its own."""
        paths = (folder / name for name in ("scheduler.pt", "scheduler.bin"))
        return next((unpickling.load_torch(path) for path in paths if path.is_file()), None)

    def by_position(
        self, groups: Sequence[Any], members: list[Member]
    ) -> list[tuple[Any, list[Member]]]:
        """Pair the saved groups with this optimizer's, for a save that has no names for them."""
        own = [list(run) for _, run in itertools.groupby(members, lambda member: member.number)]
        if len(groups) != len(own):
            raise self.misfit(f"has {len(groups)} parameter groups, and this has {len(own)}")
        return list(zip(groups, own, strict=True))

    def groups_in(self, state_dict: Any, members: list[Member]) -> list[SavedGroup]:
        """Read an optimizer's state dict, which has the parameters' names or their numbers."""
        # A distributed checkpoint turns the numbers into strings.
        states = {str(key): state for key, state in state_dict.get("state", {}).items()}
        groups = [group for group in state_dict["param_groups"] if group["params"]]
        names = [group["params"] for group in groups]
        if not all(isinstance(key, str) for own in names for key in own):
            names = [[m.name for m in own] for _, own in self.by_position(groups, members)]
        result = []
        for group, own in zip(groups, names, strict=True):
            if len(own) != len(keys := group["params"]):
                raise self.misfit(f"has {len(keys)} parameters in a group that here has {len(own)}")
            pairs = zip(own, keys, strict=True)
            result.append(SavedGroup(group, {n: states.get(str(key), {}) for n, key in pairs}))
        return result

    # The model

    def _fit_model(self, model: nn.Module | None) -> Tree:
        state = {} if model is None else model.state_dict(keep_vars=True)
        entries: Tree = {}
        keys: dict[LazyTensor, str] = {}
        for name, value in self.weights.items():
            if not isinstance(value, LazyTensor):
                entries[name] = {"value": self._encode(value, f"The model's '{name}'")}
                continue
            self.tensors[key := keys.setdefault(value, f"model.{name}")] = value
            if name in self.buffers:
                entries[name] = {"value": {"tensor": key}}
            else:
                entries[name] = {"parameter": key, "frozen": name in self.frozen}
        own_names = {unwrapped_name(name): name for name in state}
        adapter_names = _adapter_names(model, state)
        is_adapter = any(unwrapped_name(name) in adapter_names for name in entries)
        own_names |= adapter_names if is_adapter else {}
        entries = {own_names.get(n := unwrapped_name(name), n): e for name, e in entries.items()}

        ties: dict[int, list[str]] = {}
        for name, value in state.items():
            if isinstance(value, Tensor):
                ties.setdefault(id(value), []).append(name)
        # Either all frozen parameters were left out, or each that is missing is a fault.
        parameters = (name for name, *_ in ties.values() if isinstance(state[name], nn.Parameter))
        frozen = {name for name in parameters if not state[name].requires_grad}
        lacks_frozen = frozen.isdisjoint(entries)
        for names in ties.values():
            self._tie(names, entries)
            value = state[names[0]]
            if names[0] in entries:
                continue
            if not value.numel():
                empty = torch.empty(value.shape, dtype=value.dtype, device="cpu")
                entries |= dict.fromkeys(names, {"parameter": self._keep(empty)})  # noqa: RUF024
            elif is_adapter or (lacks_frozen and names[0] in frozen):
                entries |= {name: {"parameter": None} for name in names}
        return entries

    def _tie(self, names: Sequence[str], entries: Tree) -> None:
        """Give a tied weight's names one tensor, unless the save has different values for them."""
        saved = [name for name in names if entries.get(name, {}).get("parameter")]
        if len(names) == 1 or not saved:
            return
        tensors = {name: self.tensors[entries[name]["parameter"]] for name in saved}
        # One name may have the master, and the others its 16-bit copy.
        source = max(saved, key=lambda name: tensors[name].dtype.itemsize)
        for name in names:
            is_equal = name in saved and look_equal(tensors[source], tensors[name])
            if is_equal or name not in entries:
                entries[name] = entries[source]

    def _description(self) -> Description:
        """Describe an export of all tensors, with the config that a Trainer has left there."""
        paths = (self.outer_folder / name for name in ("config.json", "generation_config.json"))
        files = {path.name: path.read_text(errors="replace") for path in paths if path.is_file()}
        is_transformers = '"model_type"' in files.get("config.json", "")
        return Description("model", files if is_transformers else {}, None, [])

    # The optimizer

    def _fit_optimizer(self, optimizer: torch.optim.Optimizer, model: nn.Module) -> Tree:
        """Give each of the optimizer's groups the settings that its parameters were saved with."""
        members, model_state = named_members(optimizer, model), model.state_dict(keep_vars=True)
        with parsing(self.folder):
            if (groups := self.saved_groups(members)) is None:
                return {}
        # A tied weight may have been saved under any of its names.
        by_id = {id(member.parameter): member.name for member in members}
        own_names = {unwrapped_name(n): by_id.get(id(value), n) for n, value in model_state.items()}
        saved = {
            own_names.get(unwrapped_name(name), name): (number, state)
            for number, group in enumerate(groups)
            for name, state in group.states.items()
        }
        saved_settings = [unpickling.as_data(group.settings, set()) for group in groups]
        entries: Tree = {name: {} for name, (_, state) in saved.items() if state}
        settings: list[Tree] = [{} for _ in optimizer.param_groups]
        self._sources, self._saved_group_count = [None] * len(settings), len(groups)
        for member in members:
            entries[member.name] = {"group": member.number, "state": {}}
            if member.name not in saved:
                if member.parameter.requires_grad and member.parameter.numel():
                    raise self.misfit(f"has no '{member.name}' in its optimizer")
                continue
            number, state = saved[member.name]
            own = self._fit_settings(saved_settings[number], member.group, type(optimizer).__name__)
            if self._sources[member.number] is None:
                self._sources[member.number], settings[member.number] = number, own
            elif self._sources[member.number] != number and own != settings[member.number]:
                raise self.misfit(
                    f"has other settings for '{member.name}' than for the rest of the optimizer's "
                    f"group {member.number}",
                )
            if state and "step" in saved_settings[number]:
                state = {"step": saved_settings[number]["step"]} | state  # as apex's Adam has it
            entries[member.name]["state"] = self._fit_state(state, member, family_of(optimizer))
        encoded = self._encode({"groups": settings, "own": self.wrapper_state}, "The optimizer")
        summary = {"family": family_of(optimizer), "settings": encoded}
        return {"optimizer": summary, "optimizer_state": entries}

    def _fit_settings(self, saved: Tree, own: Tree, kind: str) -> Tree:
        """Keep the settings that the optimizer knows. Those that the save lacks do not change."""
        differences = (saved.keys() ^ own.keys()) & _TELLING_SETTINGS
        if saved.get("use_muon") and own.get("use_muon"):
            # torch's Muon has the `eps` of its iteration as a setting, and DeepSpeed's has not.
            differences.discard("eps")
        # DeepSpeed's elastic checkpoints have no settings to tell by.
        if differences and saved.keys() - {"lr", "step"}:
            key = min(differences)
            how = "with" if key in saved else "without"
            raise self.misfit(f"has an optimizer {how} '{key}', and this is {kind}")
        if not saved.get("bias_correction", True) and "bias_correction" not in own:
            raise self.misfit(f"has an optimizer without bias correction, and this is {kind}")
        known = {*own, "initial_lr"} - {"params", "param_names"}
        return {key: value for key, value in saved.items() if key in known}

    def _fit_state(self, saved: Mapping[str, Any], member: Member, family: str) -> Tree:
        if saved and (missing := _NEEDED_STATE.get(family, set()) - saved.keys()):
            raise self.misfit(f"has no '{min(missing)}' for '{member.name}', which {family} needs")
        state = {}
        for key, value in saved.items():
            place = f"optimizer.{member.name}.{key}"
            if isinstance(value, LazyTensor):
                if value.numel() > 1 or is_elementwise(key, meta_like(value), member.parameter):
                    self.tensors[place], state[key] = value, {"rows": place}
                    continue
            elif key == "step" and (hasattr(torch.optim, family) or family == "MuonWithAdam"):
                # DeepSpeed's optimizers count in an integer, and torch's in a tensor.
                value = torch.tensor(float(value), device="cpu")
            state[key] = self._encode(value, f"'{place}'")
        return state

    def _overlaid(self, own: Any, saved: Any, key: Any = None) -> Any:
        """Lay a scheduler's saved state over its present one.

        A distributed checkpoint has made strings of the keys, and has lost the empty dicts.
        """
        if isinstance(own, dict) and isinstance(saved, dict):
            if type(own) is not dict or not all(isinstance(name, str) for name in own):
                numbered = {int(k) if str(k).isdecimal() else k: v for k, v in saved.items()}
                return type(own)(numbered)
            return own | {k: self._overlaid(own.get(k), item, k) for k, item in saved.items()}
        if not (isinstance(own, list) and isinstance(saved, list)):
            return saved
        if key in _BY_GROUP:
            if (len(saved), len(own)) == (self._saved_group_count, len(self._sources)):
                pairs = zip(own, self._sources, strict=True)
                saved = [item if source is None else saved[source] for item, source in pairs]
            elif len(saved) != len(own):
                return own
        if len(saved) != len(own):
            return saved
        return [self._overlaid(*pair) for pair in zip(own, saved, strict=True)]

    def _encode(self, value: Any, place: str) -> Any:
        return codec.encode(unpickling.as_data(value, set()), place, self._keep)

    def _keep(self, tensor: Tensor) -> str:
        """Add a tensor that is in memory, and return its key."""
        copy = LazyTensor(tensor.shape, tensor.dtype, lambda box: tensor[slices_of(box)].clone())
        self.tensors[key := str(len(self.tensors))] = copy
        return key


def unwrapped_name(name: str) -> str:
    """Remove what `torch.compile`, activation checkpointing and others add to a name."""
    return _WRAPPERS.sub("", name)


def look_equal(wide: Any, narrow: Any) -> bool:
    """Whether two lazy tensors have one shape, and the first's top rows round to the other's."""
    if wide is narrow or wide.shape != narrow.shape or not wide.numel():
        return bool(wide.shape == narrow.shape)
    rows = wide.shape[0] if wide.shape else 1
    top = box_of(wide.shape, 0, (0, min(rows, 1 + 4096 * rows // wide.numel())))
    first, second = wide.read(top).to(narrow.dtype), narrow.read(top)
    return torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)


def _adapter_names(model: Any, state: Mapping[str, Any]) -> dict[str, str]:
    """Map the names in PEFT's state dict of the active adapter to the model's own."""
    adapter = getattr(model, "active_adapter", None)
    if not isinstance(adapter, str):
        return {}
    own_part = re.compile(rf"(\.modules_to_save)?\.{re.escape(adapter)}(?![^.])")
    return {own_part.sub("", unwrapped_name(n)): n for n in state if own_part.search(n)}
