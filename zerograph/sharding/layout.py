"""Where each parameter lies: its unit, its place in that unit's buffer, its shards and their tier.

The layout follows from the model, the config and the world size alone, so all ranks agree on it.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, cast

import torch
from torch import nn

from zerograph.config import DTYPES, Config
from zerograph.sharding.boxes import Box, box_of
from zerograph.sharding.mesh import MeshDim, ShardingSpec, choose_sharding
from zerograph.sharding.model_parallel import MODEL_PARALLEL_MARK, ModelParallel
from zerograph.sharding.units import CODECS_MARK, Use, find_experts, find_uses

Tier = Literal["device", "cpu", "nvme"]


class OffloadPlacement(NamedTuple):
    """The storage tiers of one parameter. Its update runs where its gradient is."""

    master: Tier = "device"
    gradient: Tier = "device"
    state: Tier = "device"
    mirrored: bool = False  # whether the device keeps this rank's rows in the compute dtype


ON_DEVICE = OffloadPlacement()


def choose_placements(
    config: Config, sizes: Sequence[int], trained: Sequence[bool]
) -> list[OffloadPlacement]:
    """Place parameters of these sizes, in model order. Those of size 0 stay on the device."""
    master: Tier = (config.stage == 3 and config.offload_param) or "device"
    state: Tier = (config.stage > 0 and config.offload_optimizer) or "device"
    moved = OffloadPlacement(master, "device", state)
    if state != "device" and config.offload_update == "host" and not config.zenflow:
        mirrored = master == "device" and config.stage == 3
        moved = OffloadPlacement("cpu" if master == "device" else master, "cpu", state, mirrored)

    left = config.offload_ratio * sum(s for s, trains in zip(sizes, trained, strict=True) if trains)
    placements = []
    for size, trains in zip(sizes, trained, strict=True):
        moves = trains and size <= 2 * left
        left -= size * moves
        placements.append(ON_DEVICE if not size else moved if moves else OffloadPlacement(master))
    return placements


# Generated kernels assume aligned inputs, and NCCL is fastest on them.
_ALIGNMENT = 256
# A parameter stays on dimension 0 while its largest shard is at most so many even ones.
_MOST_IMBALANCE = 1.25
# Copying this much takes about as long as the host's work for one message.
SINGLE_MESSAGE_BYTES = 64 << 10


@dataclass(frozen=True)
class ParamSpec:
    """The shape, dtypes, unit and sharding of one parameter."""

    names: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype  # the whole weight's dtype, as compute sees it
    master_dtype: torch.dtype  # the shard's dtype, while it trains
    grad_dtype: torch.dtype  # the dtype in which its gradient accumulates
    unit: int
    offset: int  # bytes into the unit's buffer
    sharded: bool
    sharding: ShardingSpec
    placement: OffloadPlacement = ON_DEVICE
    dim: int = 0  # the dimension along which it is sharded
    # The format and the shape of the quantized weight whose bytes it holds, as in "nf4 64x32".
    quantized: str | None = None
    # If it is set, `shape` and all that follows from it describe this rank's part of the parameter.
    model_parallel: ModelParallel | None = None

    @classmethod
    def standalone(cls, name: str, tensor: torch.Tensor, world_size: int, dim: int) -> "ParamSpec":
        """Build the spec of a tensor that is in no layout, and is sharded over a whole group."""
        shape, dtypes = tuple(tensor.shape), (tensor.dtype,) * 3
        sharding = ShardingSpec(MeshDim(world_size))
        return cls((name,), shape, *dtypes, 0, 0, bool(shape), sharding, dim=dim)

    @functools.cached_property
    def rows(self) -> int:
        """The length of a full shard along `dim`. The last ranks may hold less, or nothing."""
        return -(-self.shape[self.dim] // self.sharding.shard_group.size) if self.sharded else 0

    @property
    def name(self) -> str:
        return self.names[0]

    @functools.cached_property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def model_numel(self) -> int:
        """How many of the model's parameters it stands for."""
        return _model_numel(math.prod(self.full_shape), self.quantized)

    @property
    def full_shape(self) -> tuple[int, ...]:
        """The shape that the parameter has in one process."""
        return self.shape if self.model_parallel is None else self.model_parallel.shape

    @property
    def distinct_shards(self) -> int:
        """How many of all the model's ranks hold different elements in its place."""
        split, sharding = self.model_parallel, self.sharding
        parts = sharding.expert_group.size if split is None else split.parts()
        return parts * (sharding.shard_group.size if self.sharded else 1)

    @property
    def is_own_expert(self) -> bool:
        """Whether other ranks have another expert of a `zerograph.MoE` in its place."""
        return self.sharding.expert_group.size > 1 and self.model_parallel is None

    @property
    def nbytes(self) -> int:
        """Bytes in the whole weight."""
        return self.numel * self.dtype.itemsize

    @functools.cached_property
    def row_numel(self) -> int:
        """Elements in a slice of length 1 along `dim`."""
        return math.prod(size for dim, size in enumerate(self.shape) if dim != self.dim)

    @functools.cached_property
    def chunk(self) -> int:
        """Elements in a full shard."""
        return self.rows * self.row_numel

    @functools.cached_property
    def geometry(self) -> tuple[tuple[int, ...], tuple[int, ...], int]:
        """The weight's shape, strides and offset in its unit's buffer, in elements."""
        sizes = [max(1, size) for size in self.shape]
        strides = tuple(math.prod(sizes[dim + 1 :]) for dim in range(len(sizes)))
        return self.shape, strides, self.offset // self.dtype.itemsize

    @functools.cached_property
    def is_strided(self) -> bool:
        """Whether the ranks' shards interleave in the whole weight, so collectives need a copy."""
        return self.sharding.shard_group.size > 1 and math.prod(self.shape[: self.dim]) > 1

    @functools.cached_property
    def travels(self) -> bool:
        """Whether gathering it takes communication."""
        return self.sharded and self.numel > 0

    @property
    def staged_bytes(self) -> int:
        """What its rows take on the device, between their reload and the end of their gather."""
        passes_through = self.placement.master != "device" and not self.placement.mirrored
        return aligned(self.chunk * self.dtype.itemsize) if passes_through else 0

    def describe(self, device: torch.device) -> str:
        """Write the weight's metadata as a string, which Dynamo never makes symbolic."""
        dtype = str(self.dtype).removeprefix("torch.")
        return " ".join([str(device), dtype, *map(str, self.shape)])

    def extent(self, rank: int) -> tuple[int, int]:
        """Where a rank's shard starts along `dim`, and its length there."""
        size = self.shape[self.dim]
        start = min(size, self.sharding.shard_group.position(rank) * self.rows)
        return start, min(self.rows, size - start)

    def shard_of(self, whole: torch.Tensor, rank: int) -> torch.Tensor:
        """What a rank holds of a tensor in `shape`, or this rank of one in `full_shape`."""
        if self.model_parallel is not None and whole.shape != self.shape:
            whole = self.model_parallel.part_of(whole)
        return whole.narrow(self.dim, *self.extent(rank)) if self.sharded else whole

    def boxes(self, rank: int) -> list[tuple[Box, Box]]:
        """Pair the boxes that this rank's shard has in the whole tensor with those in the shard."""
        box = box_of(self.shape, self.dim, self.extent(rank) if self.sharded else None)
        if self.model_parallel is not None:
            return self.model_parallel.boxes(box)
        return [(box, [range(len(side)) for side in box])] if all(box) else []

    def matching_views(
        self, whole: torch.Tensor, flat: torch.Tensor
    ) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Pair views of the whole tensor with those of a buffer that has the shards in rank order.

        Copying each pair converts between the two. The buffer's padding follows its first `numel`
        elements, and is in no view.
        """
        if not self.is_strided:
            return [(whole, flat[: self.numel].view(self.shape))]
        count, rest = divmod(self.shape[self.dim], self.rows)
        full, last = whole.split([count * self.rows, rest], self.dim)
        full = full.unflatten(self.dim, (count, self.rows)).movedim(self.dim, 0)
        pieces = flat[: self.numel].split([full.numel(), last.numel()])
        pairs = zip((full, last), pieces, strict=True)
        return [(part, piece.view(part.shape)) for part, piece in pairs if part.numel()]


@dataclass(frozen=True)
class Unit:
    """Parameters that are all-gathered and reduced together, like an FSDP2 parameter group."""

    name: str
    params: tuple[int, ...]
    nbytes: int
    packed: bool  # whether it holds small parameters from all over the model
    tied: bool  # whether several places in the model read it
    sharding: ShardingSpec
    single_message: bool = False  # whether its shards are copied together, to travel as one

    @property
    def scattered(self) -> bool:
        """Whether it can get gradients from anywhere, until the very end of a backward."""
        return self.packed or self.tied


@dataclass(frozen=True)
class Layout:
    """All parameters and units, in model order."""

    world_size: int
    node_size: int
    specs: tuple[ParamSpec, ...]
    units: tuple[Unit, ...]
    # The order in which a forward and a backward are expected to need the units.
    forward_order: tuple[int, ...]
    backward_order: tuple[int, ...]

    slots = property(lambda self: self.specs)  # docs/architecture.md shows this name too

    @functools.cached_property
    def packed_units(self) -> frozenset[int]:
        """The units of small parameters."""
        return frozenset(unit for unit, members in enumerate(self.units) if members.packed)

    @functools.cached_property
    def sharded_units(self) -> frozenset[int]:
        """The units whose all-gather needs the other ranks."""
        return frozenset(spec.unit for spec in self.specs if spec.travels)

    @functools.cached_property
    def uneven_params(self) -> tuple[int, ...]:
        """The parameters that some persistence threshold would not shard on dimension 0."""
        return tuple(
            param
            for param, spec in enumerate(self.specs)
            if spec.sharded and choose_shard_dim(spec.shape, spec.sharding.shard_group.size, 0)
        )

    def has_offloaded_shards(self, unit: int) -> bool:
        """Whether the unit's all-gather needs shards that are not on the device."""
        return any(self.specs[p].placement.master != "device" for p in self.units[unit].params)

    def has_offloaded_gradients(self, params: Iterable[int]) -> bool:
        """Whether any of these parameters' sharded gradients is kept off the device."""
        return any(self.specs[param].placement.gradient != "device" for param in params)

    def staged_bytes(self, unit: int) -> int:
        return sum(self.specs[param].staged_bytes for param in self.units[unit].params)


def build_layout(
    model: nn.Module, config: Config, world_size: int, node_size: int | None = None
) -> Layout:
    """Lay out a model. It reads shapes and dtypes only, so a meta model will do."""
    node_size = min(world_size, config.ranks_per_node or node_size or world_size)
    uses = list(find_uses(model, config.leaf_modules))
    uses_of: dict[nn.Parameter, list[Use]] = {parameter: [] for parameter in model.parameters()}
    for use in uses:
        uses_of[use.parameter].append(use)
    index = {parameter: i for i, parameter in enumerate(uses_of)}
    dtypes = {parameter: _compute_dtype(own, config) for parameter, own in uses_of.items()}
    ep_sizes = {p: size for _, experts, size in find_experts(model) for p in experts.parameters()}
    splits = {p: split for p, own in uses_of.items() if (split := _model_parallel(own))}
    ep_sizes |= {parameter: split.ep_size for parameter, split in splits.items()}

    # A unit is the parameters that the same places read. Small ones go by dtype instead.
    members: dict[tuple[torch.dtype | tuple[str, ...], int], list[nn.Parameter]] = defaultdict(list)
    for parameter, own in uses_of.items():
        numel = _model_numel(parameter.numel(), _quantized_as(own[0]))
        places = tuple(dict.fromkeys(use.place for use in own))
        key = dtypes[parameter] if numel < config.persistence_threshold else places
        members[key, ep_sizes.get(parameter, 1)].append(parameter)

    sizes = [parameter.numel() if parameter.dim() else 0 for parameter in index]
    # ZenFlow takes all matrices, whenever they train, and updates vectors on the device.
    trained = [p.dim() > 1 if config.zenflow else p.requires_grad for p in index]
    placements = choose_placements(config, sizes, trained)
    specs: dict[nn.Parameter, ParamSpec] = {}
    units: list[Unit] = []
    for (key, ep_size), parameters in members.items():
        sharding = choose_sharding(config, world_size, node_size, ep_size)
        if any(dtypes[p] not in DTYPES.values() for p in parameters):
            sharding = replace(sharding, quantized_weights=False, quantized_gradients=False)
        offset, ranks = 0, sharding.shard_group.size
        for parameter in parameters:
            names = tuple(use.name for use in uses_of[parameter])
            split = splits.get(parameter)
            shape = tuple(parameter.shape) if split is None else split.part_shape
            sharded = config.stage > 0 and len(shape) > 0
            cast = config.precision is not None and parameter.is_floating_point()
            master = torch.float32 if cast else parameter.dtype
            grad = DTYPES[config.grad_accum_dtype or "fp32"] if master == torch.float32 else master
            largest = shape if split is None else split.first_part_shape
            dim = choose_shard_dim(largest, ranks, config.persistence_threshold) if sharded else 0
            if split is not None and split.is_strided(dim):
                # No placement of DTensor's could describe a shard of such a part.
                dim = (dim + 1) % len(shape)
            spec = specs[parameter] = ParamSpec(
                names,
                shape,
                dtype=dtypes[parameter],
                master_dtype=master,
                grad_dtype=grad,
                unit=len(units),
                offset=offset,
                sharded=sharded,
                sharding=sharding,
                placement=placements[index[parameter]],
                dim=dim,
                quantized=_quantized_as(uses_of[parameter][0]),
                model_parallel=split,
            )
            # A strided shard arrives in another buffer, which has the padding.
            numel = spec.chunk * ranks if sharded and not spec.is_strided else spec.numel
            offset += aligned(numel * spec.dtype.itemsize)
        # hpZ cuts the whole buffer into equal pieces.
        pieces = sharding.secondary_group.size
        nbytes = aligned(-(-offset // pieces)) * pieces
        params = tuple(index[parameter] for parameter in parameters)
        if isinstance(key, torch.dtype):
            name = f"small {str(key).removeprefix('torch.')}" + " of experts" * (ep_size > 1)
            units.append(Unit(name, params, nbytes, True, False, sharding, single_message=True))
        else:
            name = " = ".join(place or "(root)" for place in key)
            single = _suits_single_message([specs[p] for p in parameters], config)
            units.append(Unit(name, params, nbytes, False, len(key) > 1, sharding, single))

    def order(uses: list[Use]) -> tuple[int, ...]:
        stops = dict.fromkeys((use.place, specs[use.parameter].unit) for use in uses)
        return tuple(unit for _, unit in stops if not units[unit].packed)

    # The gradient of a lookup does not read the table.
    backward_order = order([use for use in uses if not isinstance(use.module, nn.Embedding)])[::-1]
    in_order = tuple(specs[parameter] for parameter in index)
    return Layout(world_size, node_size, in_order, tuple(units), order(uses), backward_order)


def choose_shard_dim(shape: Sequence[int], ranks: int, threshold: int) -> int:
    """Dimension 0, unless a parameter of `threshold` elements or more divides badly there."""
    if not shape or math.prod(shape) < max(1, threshold):
        return 0
    imbalances = [-(-size // ranks) * ranks / size for size in shape]
    return 0 if imbalances[0] <= _MOST_IMBALANCE else imbalances.index(min(imbalances))


def _suits_single_message(specs: Sequence[ParamSpec], config: Config) -> bool:
    """Whether a message for each parameter would cost more than copying them all into one.

    That must add no padding, and take nothing from a budget.
    """
    size = specs[0].sharding.shard_group.size
    even = all(spec.chunk * size == spec.numel and not spec.is_strided for spec in specs)
    alike = size > 1 and len(specs) > 1 and len({spec.dtype for spec in specs}) == 1
    small = sum(spec.nbytes for spec in specs) <= SINGLE_MESSAGE_BYTES
    on_device = all(spec.placement == ON_DEVICE for spec in specs)
    return even and alike and small and on_device and config.memory_budget is None


def picked_columns(config: Config, spec: ParamSpec) -> int:
    """How many of a matrix's columns ZenFlow updates at every step."""
    # 0.29 * 100 falls just short of 29.
    return max(1, math.floor(config.topk_ratio * math.prod(spec.shape[1:]) + 1e-9))


def aligned(nbytes: int) -> int:
    """The size rounded up, so that what follows it in a buffer is aligned."""
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


def _model_numel(numel: int, quantized: str | None) -> int:
    return math.prod(map(int, quantized.split()[1].split("x"))) if quantized else numel


def _model_parallel(uses: list[Use]) -> ModelParallel | None:
    for use in uses:
        if split := vars(use.module).get(MODEL_PARALLEL_MARK, {}).get(use.name.rpartition(".")[2]):
            # The parameter may have been resized since.
            return replace(cast(ModelParallel, split), shape=tuple(use.parameter.shape))
    return None


def _quantized_as(use: Use) -> str | None:
    codec: str = vars(use.module).get(CODECS_MARK, {}).get(use.name.rpartition(".")[2], "")
    return codec.rpartition(" ")[0] or None


def _compute_dtype(uses: list[Use], config: Config) -> torch.dtype:
    parameter, module = uses[0].parameter, uses[0].module
    if config.compute_dtype is None or not parameter.is_floating_point():
        return parameter.dtype
    # Buffers keep their dtype, and batch norm's kernels want weights of its statistics' dtype.
    statistics = getattr(module, "running_mean", None)
    return statistics.dtype if isinstance(statistics, torch.Tensor) else config.compute_dtype
