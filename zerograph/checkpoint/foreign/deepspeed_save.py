"""Reads DeepSpeed's checkpoints of stages 0 to 3.

[Note: DeepSpeed's layout]
A *model file* has the module's state dict, the counters, the scheduler and the client's state.
Stage 3 writes one on each rank, with empty tensors for the parameters. An *optimizer file* has one
rank's partitions: vectors of fp32 masters, and the state of the optimizer that steps those vectors.
`param_shapes` in the model file lists the parameters of each vector, in order.

- Stages 1 and 2 lay a group's parameters end to end, and cut the result among the ranks.
- Stage 3 pads each parameter and cuts it among the ranks. A rank lays its cuts end to end, with one
  vector for each sub-group. Frozen parameters are cut alike, and lie in the model files.
- Stage 0 has the optimizer in the model file, and no names for its parameters.
- Muon's momentum is cut like the masters, except at stages 1 and 2 without offload. There a rank
  has all of each matrix that reaches into its partition. Stage 0 sorts Muon's matrices by shape.
"""

import bisect
import functools
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from zerograph.checkpoint.folders import damaged, parsing
from zerograph.checkpoint.foreign import foreign_save, unpickling
from zerograph.checkpoint.foreign.foreign_save import ForeignSave, SavedGroup, unwrapped_name
from zerograph.checkpoint.foreign.unpickling import FileTensor, Record
from zerograph.checkpoint.stored import LazyTensor
from zerograph.errors import CheckpointError
from zerograph.optim.update import Member
from zerograph.sharding.boxes import Box, assemble, slices_of

LATEST = "latest"  # the file that names the newest tag
COUNTERS = "global_steps", "global_samples", "skipped_steps"

_MODEL_FILE = "mp_rank_00_model_states.pt"
_STAGE_3_MASTERS, _MASTERS = "fp32_flat_groups", "single_partition_of_fp32_groups"
_MOMENTUM = "momentum_buffer"
# The rest of a model file is the client's state.
_ENGINE_KEYS = {
    *("module", "buffer_names", "optimizer", "param_shapes", "shared_params", "lr_scheduler"),
    *("frozen_param_shapes", "frozen_param_fragments", "data_sampler", "random_ltd"),
    *("dp_world_size", "mp_world_size", "checkpoint_parallel_dimensions", "ds_config"),
    *("ds_version", "universal_checkpoint_info", "sparse_tensor_module_names"),
    "csr_tensor_module_names",
}
_CONVERT = "Have DeepSpeed or the model's library write its whole weights, and start from those."
# Files and folders that show a kind of checkpoint with another layout.
_UNSUPPORTED = {
    r"(layer_\d+_)?expert_\d+_.*|expp_rank_.*": "has the expert files of DeepSpeed's MoE",
    r"layer_\d+-model_.*": "is from pipeline parallelism",
    r".*mp_rank_(?!00_)\d+_.*": "is from tensor or pipeline parallelism",
    r"offloaded_tensors": "has its state in the swap files of NVMe offload",
    r"zero": "is in DeepSpeed's universal format",
}


class DeepSpeedSave(ForeignSave):
    """The folder of one tag. See [Note: DeepSpeed's layout]."""

    @staticmethod
    def is_in(folder: Path) -> bool:
        return any(folder.glob("*mp_rank_*_states.pt"))

    def __init__(self, folder: Path, rank: int = 0) -> None:
        super().__init__(folder)
        self._names = {path.name for path in folder.iterdir()}
        for pattern, what in _UNSUPPORTED.items():
            if any(re.fullmatch(pattern, name) for name in self._names):
                raise self.unsupported(what, _CONVERT)
        self._is_stage_3 = any(re.fullmatch(r"zero_pp_.*_model_states\.pt", n) for n in self._names)
        if self._is_stage_3 and _MODEL_FILE in self._names:
            raise damaged(folder, "it has the model files of two saves, of different stages")
        self._files: list[Path] = []
        with parsing(folder):
            self._first = first = self._load(self._model_file(0))
            self._require_data_parallel()
            self._partitions = self._load_partitions() if first.get("param_shapes") else []
            count = (len(self._partitions) or first["dp_world_size"]) if self._is_stage_3 else 1
            self._model_files = [self._require(self._model_file(r)) for r in range(count)]
            own = self._load_model_file(rank % count)
            self._read_weights(own)
            self._read_counters(own)
        latest = folder.parent / LATEST
        if latest.is_file() and latest.read_text().strip() == folder.name:
            # The Trainer and accelerate keep their own files beside the tag's folder.
            self.outer_folder = folder.parent
            self.scheduler = self.scheduler or self.scheduler_in(folder.parent)

    def verify(self, position: int = 0, among: int = 1) -> None:
        largest_first = sorted(set(self._files), key=lambda path: (-path.stat().st_size, path))
        for path in largest_first[position::among]:
            unpickling.verify_torch(path)

    def contents(self) -> set[str]:
        held = {"optimizer": self._partitions or self._first.get("optimizer")}
        return {"counters"} | {k for k, v in (held | {"scheduler": self.scheduler}).items() if v}

    def saved_groups(self, members: list[Member]) -> list[SavedGroup] | None:
        if self._partitions:
            return self._partitioned_groups()
        if not (saved := self._first.get("optimizer")):
            return None
        members = _in_muons_order(saved.get("optimizer_state_dict", saved)["param_groups"], members)
        if "optimizer_state_dict" not in saved:
            return self.groups_in(saved, members)
        return self._mixed_precision_groups(saved, members)

    # The files

    def _model_file(self, rank: int) -> str:
        return f"zero_pp_rank_{rank}_{_MODEL_FILE}" if self._is_stage_3 else _MODEL_FILE

    def _require(self, name: str) -> str:
        if name not in self._names:
            raise CheckpointError(
                f"{self.folder} is incomplete: it lacks {name}. If each node has saved to its own "
                "disk, copy all files into one folder."
            )
        self._files.append(self.folder / name)
        return name

    def _load(self, name: str) -> dict[str, Any]:
        content = unpickling.load_torch(self.folder / self._require(name))
        needed = "module" if name.endswith(_MODEL_FILE) else "optimizer_state_dict"
        if not isinstance(content, dict) or needed not in content:
            raise damaged(self.folder / name, f"it has no '{needed}'")
        return content

    def _load_model_file(self, rank: int) -> dict[str, Any]:
        content = self._load(self._model_files[rank]) if rank else self._first
        if content["global_steps"] != self._first["global_steps"]:
            raise damaged(self.folder / self._model_files[rank], "it is from another step")
        return content

    def _require_data_parallel(self) -> None:
        # Sequence parallelism counts in `mp_world_size`, and has whole replicas.
        degrees = self._first.get("checkpoint_parallel_dimensions")
        degrees = degrees.values() if degrees else [self._first.get("mp_world_size", 1)]
        if max(degrees) > 1 or self._first["module"] is None:
            raise self.unsupported("is from tensor or pipeline parallelism", _CONVERT)

    def _load_partitions(self) -> list[dict[str, Any]]:
        """Read each rank's optimizer file."""
        prefixes = {n.partition("zero_pp")[0] for n in self._names if n.endswith("optim_states.pt")}
        if len(prefixes) > 1:
            raise damaged(self.folder, "it has the optimizer files of two saves, in two precisions")
        pattern = "".join(prefixes) + "zero_pp_rank_{}_mp_rank_00_optim_states.pt"
        partitions = [self._load(pattern.format(0))["optimizer_state_dict"]]
        counts = partitions[0]["partition_count"]
        sizes = set(counts) if isinstance(counts, list) else {counts}
        if len(sizes) > 1 or "ds_zero_partition_groups" in partitions[0]:
            raise self.unsupported("is from expert parallelism", _CONVERT)
        for rank in range(1, max(sizes)):
            partitions.append(self._load(pattern.format(rank))["optimizer_state_dict"])
            if partitions[-1]["partition_count"] != counts:
                raise damaged(self.folder / pattern.format(rank), "it is from another world size")
        return partitions

    # The weights

    def _read_weights(self, own: Mapping[str, Any]) -> None:
        first = self._first
        self.buffers = set(first.get("buffer_names") or ())
        found = self._frozen_partitions() if self._is_stage_3 else {}
        key = _STAGE_3_MASTERS if self._is_stage_3 else _MASTERS
        masters: dict[str, LazyTensor] = {}
        for index in range(len(first.get("param_shapes") or ())):
            masters |= self._split(index, [partition[key][index] for partition in self._partitions])
        # A module may have other names in its state dict than in `named_parameters`.
        found = {unwrapped_name(name): tensor for name, tensor in (found | masters).items()}
        shared = first.get("shared_params") or {}
        shared = {unwrapped_name(name): unwrapped_name(source) for name, source in shared.items()}
        trained = set(map(id, masters.values()))
        for name, value in own["module"].items():
            is_parameter = isinstance(value, LazyTensor) and name not in self.buffers
            plain_name = unwrapped_name(name)
            whole = found.get(plain_name) or found.get(shared.get(plain_name, ""))
            if is_parameter and whole and (self._is_stage_3 or whole.shape == value.shape):
                self.weights[name] = whole
            elif not (is_parameter and self._is_stage_3 and value.shape == (0,)):
                self.weights[name] = value
            if is_parameter and masters and id(self.weights.get(name)) not in trained:
                self.frozen.add(name)

    def _frozen_partitions(self) -> dict[str, LazyTensor]:
        if not (shapes := self._first.get("frozen_param_shapes")):
            return {}
        ranks = range(len(self._model_files))
        fragments = [self._load_model_file(rank)["frozen_param_fragments"] for rank in ranks]
        return {
            name: self._join(name, shape, [own[name] for own in fragments])
            for name, shape in shapes.items()
        }

    def _split(self, index: int, vectors: Sequence[FileTensor]) -> dict[str, LazyTensor]:
        """Find each parameter in all ranks' partitions of one group or sub-group."""
        shapes, tensors, offset = self._first["param_shapes"][index], {}, 0
        paddings = self._partitions[0].get("param_alignment_paddings")
        for position, (name, shape) in enumerate(shapes.items()):
            if self._is_stage_3:
                length = -(-math.prod(shape) // len(vectors))
                cuts = [cut for vector in vectors for cut in _cut([vector], offset, length)]
                tensors[name] = self._join(name, shape, cuts)
                offset += length
            else:
                tensors[name] = self._join(name, shape, vectors, offset)
                offset += math.prod(shape) + (paddings[index][position] if paddings else 0)
        if self._is_stage_3 and any(vector.numel() != offset for vector in vectors):
            raise damaged(self.folder, f"its partitions of sub-group {index} have the wrong size")
        return tensors

    def _join(
        self, name: str, shape: Sequence[int], vectors: Sequence[FileTensor], start: int = 0
    ) -> LazyTensor:
        cuts = _cut(vectors, start, math.prod(shape))
        if sum(cut.numel() for cut in cuts) != math.prod(shape):
            raise damaged(self.folder, f"its partitions do not cover '{name}'")
        dtype = vectors[0].dtype if vectors else torch.float32
        return LazyTensor(shape, dtype, functools.partial(_read_joined, cuts, shape, dtype))

    # The optimizer

    def _partitioned_groups(self) -> list[SavedGroup]:
        key = "optimizer_state_dict" if self._is_stage_3 else "base_optimizer_state"
        optimizers = [partition[key] for partition in self._partitions]
        if isinstance(optimizers[0], list):
            return self._elastic_groups(optimizers)
        groups, index = [], 0
        for settings in optimizers[0]["param_groups"]:
            groups.append(SavedGroup(settings, {}))
            for vector in settings["params"]:
                states = [optimizer["state"].get(vector, {}) for optimizer in optimizers]
                split = self._split_momentum if settings.get("use_muon") else self._split_state
                groups[-1].states.update(split(index, states))
                index += 1
        return groups

    def _elastic_groups(self, optimizers: Sequence[Any]) -> list[SavedGroup]:
        """Read what `elastic_checkpoint` saves: each group's state, and none of its settings."""
        step = self._partitions[0].get("base_optimizer_state_step")
        rates, groups = (self.scheduler or {}).get("_last_lr", ()), []
        for index, states in enumerate(zip(*optimizers, strict=True)):
            settings = {} if step is None else {"step": step}
            if len(rates) == len(optimizers[0]):
                settings["lr"] = rates[index]
            groups.append(SavedGroup(settings, self._split_state(index, states)))
        return groups

    def _split_state(self, index: int, states: Sequence[Any]) -> dict[str, dict[str, Any]]:
        """Turn all ranks' optimizer state of one vector into that of each of its parameters."""
        result: dict[str, dict[str, Any]] = {n: {} for n in self._first["param_shapes"][index]}
        for key, value in states[0].items():
            values = [state[key] for state in states]
            if _is_vector(value) and key != "step":
                own = self._split(index, values)
            elif isinstance(value, list | dict | Record):
                what = f"has '{key}' in its optimizer's state as a {type(value).__name__}"
                raise self.unsupported(what, "Load it without the optimizer.")
            else:
                if key == "step" and len({float(unpickling.as_data(v, set())) for v in values}) > 1:
                    raise damaged(self.folder, "its optimizer files are from different steps")
                own = dict.fromkeys(result, value)
            for name, state in result.items():
                state[key] = own[name]
        return result

    def _split_momentum(self, index: int, states: Sequence[Any]) -> dict[str, dict[str, Any]]:
        """Turn all ranks' momentum of one of Muon's vectors into that of each of its matrices."""
        vectors = [state.get(_MOMENTUM) for state in states]
        if not any(vectors):
            return {name: {} for name in self._first["param_shapes"][index]}
        whole = None if self._is_stage_3 else self._whole_matrices(index, vectors)
        momenta = whole or self._split(index, vectors)
        # Except where it offloads the optimizer, DeepSpeed adds fp16's scaled gradients to it.
        scaler = self._partitions[0].get("loss_scaler")
        if scaler and (whole or self._is_stage_3) and not self._offloads_optimizer():
            momenta = {n: _unscaled(each, scaler.state["cur_scale"]) for n, each in momenta.items()}
        return {name: {_MOMENTUM: momentum} for name, momentum in momenta.items()}

    def _whole_matrices(self, index: int, vectors: Sequence[Any]) -> dict[str, LazyTensor] | None:
        """Find each matrix in the first vector that has all of it, if they have that layout."""
        shapes = self._first["param_shapes"][index]
        paddings = self._partitions[0].get("param_alignment_paddings")
        ends = list(itertools.accumulate(p[_MASTERS][index].numel() for p in self._partitions))
        places, used, start = {}, [0] * len(ends), 0
        for position, (name, shape) in enumerate(shapes.items()):
            size = math.prod(shape)
            first, last = (bisect.bisect_right(ends, at) for at in (start, start + size - 1))
            places[name] = first, used[first]
            for rank in range(first, last + 1):
                used[rank] += size
            start += size + (paddings[index][position] if paddings else 0)
        if used != [vector.numel() if vector else 0 for vector in vectors]:
            return None
        return {n: self._join(n, shapes[n], [vectors[r]], at) for n, (r, at) in places.items()}

    def _offloads_optimizer(self) -> bool:
        zero = self._first["ds_config"].get("zero_optimization", {})
        device = (zero.get("offload_optimizer") or {}).get("device", "none")
        return bool(zero.get("cpu_offload")) or device != "none"

    def _mixed_precision_groups(self, saved: Any, members: list[Member]) -> list[SavedGroup]:
        """Read stage 0's 16-bit optimizers, and put their masters in the place of the weights.

        The fused one has a vector for each group, and the other a master for each parameter.
        """
        inner, is_flat, groups = saved["optimizer_state_dict"], "fp32_groups_flat" in saved, []
        masters = saved["fp32_groups_flat" if is_flat else "fp32_groups"]
        pairs = list(zip(inner["param_groups"], masters, strict=True))
        for (settings, stored), own in self.by_position(pairs, members):
            states = [inner["state"].get(key, {}) for key in settings["params"]]
            sizes = [tensor.numel() for tensor in ([stored] if is_flat else stored)]
            if sum(sizes) != sum(member.parameter.numel() for member in own) or not is_flat:
                # Only some releases of DeepSpeed leave frozen and empty parameters out.
                trained = [m for m in own if m.parameter.requires_grad and m.parameter.numel()]
                own = own if len(own) == len(sizes) and not is_flat else trained
            if sum(sizes) != sum(member.parameter.numel() for member in own):
                raise self.misfit(f"has other parameters in the group of '{members[0].name}'")
            groups.append(SavedGroup(settings, {}))
            offset = 0
            for position, member in enumerate(own):
                if is_flat:
                    place = offset, *member.parameter.shape
                    master, flat = stored.view(*place), states[0].items()
                    state = {k: v.view(*place) if _is_vector(v) else v for k, v in flat}
                    offset += member.parameter.numel()
                else:
                    master, state = stored[position], states[position]
                self._use_master(member.name, master)
                groups[-1].states[member.name] = state
        return groups

    def _use_master(self, name: str, master: FileTensor) -> None:
        """Replace a 16-bit weight, which also shows whether the master's position was right."""
        saved_name = name if name in self.weights else unwrapped_name(name)
        weight = self.weights.get(saved_name)
        if weight is None or not foreign_save.look_equal(master, weight):
            raise self.misfit(f"has another parameter in the optimizer's place of '{name}'")
        self.weights[saved_name] = master

    def _read_counters(self, own: Mapping[str, Any]) -> None:
        self.scheduler = own.get("lr_scheduler")
        self.script_state = {k: v for k, v in own.items() if k not in _ENGINE_KEYS}
        self.wrapper_state = {"skipped_steps": own["skipped_steps"]}
        wrapper = self._partitions[0] if self._partitions else own.get("optimizer") or {}
        if wrapper.get("dynamic_loss_scale"):
            scaler = wrapper["loss_scaler"].state if "loss_scaler" in wrapper else wrapper
            clean = scaler["cur_iter"] - scaler["last_overflow_iter"] - 1
            self.wrapper_state["loss_scale"] = {
                "value": scaler["cur_scale"],
                # DeepSpeed's window opens after the first clean step, and ours before it.
                "clean_steps": (clean - 1) % scaler["scale_window"] if clean else -1,
                "hysteresis": scaler.get("cur_hysteresis", 1),
            }


def _in_muons_order(groups: Sequence[Any], members: list[Member]) -> list[Member]:
    """Sort the members of Muon's groups as DeepSpeed does, the largest shape first."""
    ordered = []
    flags = (group.get("use_muon") for group in groups if group["params"])
    for _, own in itertools.groupby(members, lambda member: member.number):
        is_muon = next(flags, False)
        ordered += sorted(own, key=lambda m: m.parameter.shape if is_muon else (), reverse=True)
    return ordered


def _cut(vectors: Sequence[FileTensor], start: int, length: int) -> list[FileTensor]:
    """Return the parts of the vectors that make up a range of their concatenation."""
    cuts = []
    for vector in vectors:
        first, end = max(start, 0), min(start + length, vector.numel())
        if first < end:
            cuts.append(vector.view(first, end - first))
        start -= vector.numel()
    return cuts


def _read_joined(
    vectors: Sequence[FileTensor], shape: Sequence[int], dtype: torch.dtype, box: Box
) -> Tensor:
    """Read a box of a tensor whose elements are those of some vectors, one after the other."""
    if not all(box):
        return torch.empty([*map(len, box)], dtype=dtype, device="cpu")
    # As a matrix with the dimensions from `dim` on in its rows, the box lies in some columns.
    dim = next((dim for dim, side in enumerate(box) if len(side) < shape[dim]), 0)
    side, inner = box[dim] if box else range(1), math.prod(shape[dim + 1 :])
    columns = [range(math.prod(shape[:dim])), range(side.start * inner, side.stop * inner)]
    values = assemble(columns, dtype, _rectangles(vectors, math.prod(shape[dim:])))
    values = values.view([*map(len, box[: dim + 1]), *shape[dim + 1 :]])
    return values[(slice(None),) * len(box[: dim + 1]) + slices_of(box[dim + 1 :])]


def _rectangles(vectors: Sequence[FileTensor], width: int) -> Iterator[tuple[Box, Any]]:
    """Cut each vector into the end of a row, whole rows and the start of a row, with readers."""
    position = 0
    for vector in vectors:
        used = 0
        while left := vector.numel() - used:
            row, column = divmod(position + used, width)
            columns = min(width - column, left)
            rows = left // width if columns == width else 1
            box = [range(row, row + rows), range(column, column + columns)]
            yield box, vector.view(used, rows, columns).read_part
            used += rows * columns
        position += used


def _unscaled(tensor: LazyTensor, scale: float) -> LazyTensor:
    """Take the loss scale out of a tensor that was saved with it."""
    return LazyTensor(tensor.shape, torch.float32, lambda box: tensor.read(box).float() / scale)


def _is_vector(value: Any) -> bool:
    return isinstance(value, FileTensor) and bool(value.shape)
