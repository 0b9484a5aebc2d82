"""Reads what FSDP jobs save with `torch.distributed.checkpoint`.

`.metadata` lists each entry's path in the saved dict, each tensor's chunks, and where in the
`.distcp` files `torch.save` has written each chunk or other value. The layout of that dict is up to
the script, so the model, the optimizer and the scheduler are recognized by their content.
Where several entries fit equally well, the caller chooses by their keys.
"""

import functools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from zerograph.checkpoint.folders import damaged, parsing
from zerograph.checkpoint.foreign import unpickling
from zerograph.checkpoint.foreign.foreign_save import ForeignSave, SavedGroup, Tree, unwrapped_name
from zerograph.checkpoint.foreign.unpickling import FileTensor
from zerograph.checkpoint.stored import LazyTensor
from zerograph.errors import CheckpointError
from zerograph.optim.update import Member
from zerograph.sharding.boxes import Box, assemble, box_of, overlap

_METADATA = ".metadata"
# What accelerate and the Trainer write: a folder each, or with FULL_STATE_DICT a file each.
_MODEL_FOLDER, _OPTIMIZER_FOLDER = "pytorch_model_fsdp_0", "optimizer_0"
_MODEL_FILE, _OPTIMIZER_FILE = "pytorch_model_fsdp.bin", "optimizer.bin"
_MODEL_KEYS = "model", "state_dict", "module", "model_state_dict", "model_state"
_NOTHING = object()
# A list's empty dicts leave no entry, so an index alone could ask for any length.
_MOST_MISSING = 2**16

KeyPath = tuple[str, ...]  # the keys and indices that lead to an entry


class _Place(NamedTuple):
    path: Path
    start: int = 0
    length: int | None = None


class _Chunked(LazyTensor):
    """A tensor that is stored as boxes, each by the rank that held it."""

    def __init__(self, name: str, entry: Tree, places: dict[Any, _Place]) -> None:
        properties = entry["properties"].state
        dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
        super().__init__(entry["size"], dtype, self._assemble)
        self.name, self.chunks = name, {}
        for chunk in (record.state for record in entry["chunks"]):
            sides = zip(chunk["offsets"], chunk["sizes"], strict=True)
            if all(box := [range(start, start + size) for start, size in sides]):
                self.chunks[places[name, tuple(chunk["offsets"])]] = box

    def open_chunk(self, place: _Place) -> FileTensor:
        chunk, shape = unpickling.load_torch(*place), tuple(map(len, self.chunks[place]))
        if not isinstance(chunk, FileTensor) or (chunk.shape, chunk.dtype) != (shape, self.dtype):
            raise damaged(place.path, f"its chunk of '{self.name}' is not what {_METADATA} says")
        return chunk

    def is_covered(self) -> bool:
        """Whether the chunks fill the tensor without overlap."""
        boxes = sorted(self.chunks.values(), key=lambda box: [side.start for side in box])
        whole = box_of(self.shape)
        for position, box in enumerate(boxes):
            if overlap(box, whole) != box:
                return False
            for later in range(position + 1, len(boxes)):
                if box and boxes[later][0].start >= box[0].stop:
                    break
                if all(overlap(box, boxes[later])):
                    return False
        return sum(math.prod(map(len, box)) for box in boxes) == self.numel()

    def _assemble(self, box: Box) -> Tensor:
        chunks = ((own, functools.partial(self._read, at)) for at, own in self.chunks.items())
        return assemble(box, self.dtype, chunks)

    def _read(self, place: _Place, part: tuple[slice, ...]) -> Tensor:
        return self.open_chunk(place).read_part(part)


class DcpSave(ForeignSave):
    """A folder that `dcp.save` has written, or one with accelerate's FSDP files in it."""

    @staticmethod
    def is_in(folder: Path) -> bool:
        marks = _METADATA, _MODEL_FOLDER, _MODEL_FILE
        return any((folder / name).exists() for name in marks) or any(folder.glob("*.distcp"))

    def __init__(self, folder: Path, keys: Sequence[str]) -> None:
        super().__init__(folder)
        self._chunked: list[_Chunked] = []
        self._others: list[_Place] = []  # the other values, and whole files
        self._model_node: Tree | None = None
        self._keys = keys
        with parsing(folder):
            self._tree = self._read_tree()
            nodes = dict(_nodes(self._tree))
            self._optimizers = {path: node for path, node in nodes.items() if _is_optimizer(node)}
            self._schedulers = _schedulers_in(nodes)
            others = self._optimizers.keys() | self._schedulers.keys() - {()}
            self._models = {p: n for p, n in nodes.items() if p not in others and _tensors_in(n)}
            if (scaler := self._read_file("scaler.pt")) and "scale" in scaler:
                scale = {"value": scaler["scale"], "clean_steps": scaler["_growth_tracker"]}
                self.wrapper_state["loss_scale"] = scale | {"hysteresis": 1}
        paths = [*self._models, *self._optimizers, *self._schedulers]
        for key in keys:
            if not any(_is_under(path, key) for path in paths):
                raise CheckpointError(
                    f"{self.folder} has no model, optimizer or scheduler under '{key}'. "
                    f"Choose among {_listed(paths)}."
                )

    def verify(self, position: int = 0, among: int = 1) -> None:
        for tensor in self._chunked[position::among]:
            if not tensor.is_covered():
                raise damaged(self.folder, f"its chunks do not cover '{tensor.name}'")
            for place in tensor.chunks:
                unpickling.verify_torch(*place)
                tensor.open_chunk(place)
        for place in self._others[position::among]:
            unpickling.verify_torch(*place)

    def contents(self) -> set[str]:
        held = {"optimizer": self._optimizers, "scheduler": self._schedulers}
        return {name for name, found in held.items() if found}

    def fit(self, model: nn.Module | None = None, optimizer: Any = None) -> None:
        state = {} if model is None else model.state_dict(keep_vars=True)
        names = set(map(unwrapped_name, state))
        if not self._models:
            raise CheckpointError(f"{self.folder} has no model. Give the folder that has it.")
        # A copy, such as an average, may lack the buffers and the frozen weights.
        trained = {n: v for n, v in state.items() if getattr(v, "requires_grad", False)} or state
        node = self._choose("models", self._models, lambda _, node: _model_likeness(node, trained))

        def is_weight(name: str) -> bool:
            if node is not self._tree or unwrapped_name(name) in names:
                return True
            # At the top, the weights lie among the script's own entries.
            return isinstance(node[name], LazyTensor) and ("." in name or not names)

        self.weights = {name: node[name] for name in filter(is_weight, node)}
        self._model_node = node
        super().fit(model, optimizer)

    def extra(self, rank: int) -> Any:
        sharded: list[str] = []
        rest = self._rest_of(self._tree, sharded)
        self.script_state = {} if rest is _NOTHING else rest
        if sharded:
            warnings.warn(
                f"{self.folder} has sharded tensors beside the model and the optimizer, such as "
                f"'{sharded[0]}'. They are left out of what load returns. To load them into "
                "another compiled model, name their entry in 'keys'.",
                stacklevel=3,
            )
        return super().extra(rank)

    def saved_groups(self, members: list[Member]) -> list[SavedGroup] | None:
        if not self._optimizers:
            return None
        found = {path: _unflattened(node) for path, node in self._optimizers.items()}
        names = {unwrapped_name(member.name) for member in members}

        def likeness(_: KeyPath, saved: Tree) -> tuple[int, bool]:
            keys = [key for group in saved["param_groups"] for key in group["params"]]
            matches = len(names.intersection(unwrapped_name(str(key)) for key in keys))
            return matches, len(keys) == len(names)

        return self.groups_in(self._choose("optimizers", found, likeness), members)

    def scheduler_state(self, scheduler: Any) -> Any:
        if self._schedulers:
            self.scheduler = self._choose("schedulers", self._schedulers, _scheduler_likeness)
        return super().scheduler_state(scheduler)

    def _choose(self, kind: str, entries: dict[KeyPath, Tree], rate: Callable[..., Any]) -> Tree:
        """Return the entry that rates highest, of those under the caller's keys if any are."""
        named = [path for path in entries if any(_is_under(path, key) for key in self._keys)]
        ratings = {path: rate(path, entries[path]) for path in named or entries}
        highest = max(ratings.values())
        paths = [path for path in ratings if ratings[path] == highest]
        if len(paths := _conventional(paths) if kind == "models" else paths) > 1:
            raise CheckpointError(
                f"{self.folder} has several {kind} that could be meant: {_listed(paths)}. Name one "
                "in 'keys' of zerograph.load, or in --key of zerograph export."
            )
        return entries[paths[0]]

    def _rest_of(self, node: Any, sharded: list[str]) -> Any:
        """Return a value without the model, the optimizers and other sharded tensors."""
        if isinstance(node, _Chunked) and len(node.chunks) > 1:
            sharded.append(node.name)
            return _NOTHING
        if isinstance(node, list) and node:
            items = [self._rest_of(item, sharded) for item in node]
            if all(item is _NOTHING for item in items):
                return _NOTHING
            return [None if item is _NOTHING else item for item in items]
        if not isinstance(node, dict) or not node:
            return node
        if _is_optimizer(node):
            return _NOTHING
        weights = self.weights if node is self._model_node else ()
        rest = {key: self._rest_of(node[key], sharded) for key in node if key not in weights}
        return {key: item for key, item in rest.items() if item is not _NOTHING} or _NOTHING

    # The files

    def _read_tree(self) -> Tree:
        folder = self.folder
        if (folder / _MODEL_FOLDER).exists():
            tree = self._read_folder(folder / _MODEL_FOLDER)
            if (folder / _OPTIMIZER_FOLDER).exists():
                tree |= self._read_folder(folder / _OPTIMIZER_FOLDER)
        elif (folder / _MODEL_FILE).exists():
            tree = {"model": self._read_file(_MODEL_FILE)}
            if optimizer := self._read_file(_OPTIMIZER_FILE):
                tree["optimizer"] = optimizer
        else:
            # Lightning keeps the rest of its checkpoint in this file.
            return (self._read_file("meta.pt") or {}) | self._read_folder(folder)
        scheduler = self.scheduler_in(folder)
        return tree if scheduler is None else tree | {"scheduler": scheduler}

    def _read_file(self, name: str) -> Any:
        if not (path := self.folder / name).is_file():
            return None
        self._others.append(_Place(path))
        return unpickling.load_torch(path)

    def _read_folder(self, folder: Path) -> Tree:
        """Rebuild the dict that was saved, with lazy tensors."""
        if not (folder / _METADATA).exists():
            raise CheckpointError(
                f"{folder} is incomplete: it lacks {_METADATA}, which is written last, and not at "
                "all with use_collectives=False. Load an earlier save."
            )
        metadata = getattr(unpickling.load_pickle(folder / _METADATA), "state", None)
        if not isinstance(metadata, dict):
            raise damaged(folder / _METADATA, "it is no index of a distributed checkpoint")
        places = {
            (index.state["fqn"], tuple(index.state.get("offset") or ())): self._place(folder, info)
            for index, info in metadata["storage_data"].items()
        }
        tree: Tree = {}
        for name, entry in metadata["state_dict_metadata"].items():
            if entry.origin.endswith(".TensorStorageMetadata"):
                self._chunked.append(value := _Chunked(name, entry.state, places))
            else:
                self._others.append(places[name, ()])
                value = unpickling.load_torch(*places[name, ()])
            *parents, last = (metadata.get("planner_data") or {}).get(name, (name,))
            parent = functools.reduce(lambda node, key: node.setdefault(key, {}), parents, tree)
            parent[last] = value
        return dict(_with_lists(tree))

    def _place(self, folder: Path, info: unpickling.Record) -> _Place:
        name = info.state["relative_path"]
        if name != Path(name).name:
            raise damaged(folder / _METADATA, "it lists a file outside its folder")
        if transforms := info.state.get("transform_descriptors"):
            what = f"was written through the extension {transforms[0]}"
            raise self.unsupported(what, "Save it again without extensions.")
        return _Place(folder / name, info.state["offset"], info.state["length"])


def _with_lists(node: Any) -> Any:
    """Restore the lists, whose indices are the only keys in a path that are not strings."""
    if type(node) is not dict:
        return node
    if node and all(type(key) is int for key in node):
        if max(node) > len(node) + _MOST_MISSING:
            raise ValueError(f"a list lacks over {_MOST_MISSING} of its items")
        # An item that is missing was an empty dict.
        return [_with_lists(node.get(index, {})) for index in range(max(node) + 1)]
    return {key: _with_lists(item) for key, item in node.items()}


def _nodes(node: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Tree]]:
    """Yield each dict with its path, outermost first, but none from inside an optimizer."""
    if isinstance(node, list):
        for index, item in enumerate(node):
            yield from _nodes(item, (*path, str(index)))
    elif isinstance(node, dict):
        yield path, node
        if not _is_optimizer(node):
            for key, item in node.items():
                yield from _nodes(item, (*path, str(key)))


def _is_under(path: KeyPath, key: str) -> bool:
    return f"{'.'.join(path)}.".startswith(f"{key}.")


def _listed(paths: Sequence[KeyPath]) -> str:
    return ", ".join(f"'{'.'.join(path)}'" if path else "its top level" for path in paths)


def _tensors_in(node: Tree) -> dict[str, LazyTensor]:
    return {unwrapped_name(str(k)): v for k, v in node.items() if isinstance(v, LazyTensor)}


def _model_likeness(node: Tree, state: Mapping[str, Any]) -> tuple[int, int, bool]:
    """Rate a dict by the names that it shares with a model, and then by their shapes.

    Where no name tells, as in an export, any dict with a matrix may be the model.
    """
    saved = _tensors_in(node)
    pairs = [(saved[n], state[name]) for name in state if (n := unwrapped_name(name)) in saved]
    fitting = sum(theirs.shape == getattr(ours, "shape", None) for theirs, ours in pairs)
    return len(pairs), fitting, bool(pairs) or any(len(t.shape) > 1 for t in saved.values())


def _conventional(paths: list[KeyPath]) -> list[KeyPath]:
    """Prefer the top level, or an entry such as "model", to those that lie beside it or deeper."""
    named = [path for path in paths if not path or path[-1] in _MODEL_KEYS]
    outermost = [p for p in named if all(other[: len(p[:-1])] == p[:-1] for other in paths)]
    return outermost if len(outermost) == 1 else paths


def _is_optimizer(node: Tree) -> bool:
    return any(str(key).partition(".")[0] == "param_groups" for key in node)


def _scheduler_likeness(path: KeyPath, node: Tree) -> int:
    """Rate a dict: torch's schedulers are known by their state, and others only by their key."""
    key = next((key for key in reversed(path) if not key.isdecimal()), "")
    is_named = "sched" in key and not all(isinstance(item, dict) for item in node.values())
    is_torchs = "last_epoch" in node and not node.keys().isdisjoint({"base_lrs", "_last_lr"})
    # A ChainedScheduler has no epoch of its own.
    return 2 if is_torchs or node.keys() >= {"_schedulers", "_last_lr"} else is_named


def _schedulers_in(nodes: Mapping[KeyPath, Tree]) -> dict[KeyPath, Tree]:
    """Find the schedulers, without those that are a part of one of torch's."""
    ratings = {path: _scheduler_likeness(path, node) for path, node in nodes.items()}
    return {
        path: nodes[path]
        for path, rating in ratings.items()
        if rating and all(ratings.get(path[:n]) != 2 for n in range(len(path)))
    }


def _unflattened(optimizer: Tree) -> Tree:
    """Undo `flatten_optimizer_state_dict`, which repeats a group's settings for each parameter."""
    if "param_groups" in optimizer:
        return optimizer
    tables: dict[str, Tree] = {"state": {}, "param_groups": {}}
    for path, value in optimizer.items():
        table, _, rest = path.partition(".")
        name, _, key = rest.rpartition(".")
        tables[table].setdefault(name, {})[key] = value
    groups = [settings | {"params": [name]} for name, settings in tables["param_groups"].items()]
    return {"state": tables["state"], "param_groups": groups}
