"""Says over which ranks a unit is sharded, replicated and reduced."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from zerograph.config import Config
from zerograph.errors import ConfigError

# How a collective travels: exactly, from hpZ's secondary shards, or quantized as in ZeRO++.
Algorithm = Literal["plain", "hpz", "int8", "int4"]


class MeshDim(NamedTuple):
    """A dimension of the device mesh: groups of `size` ranks, whose members are `stride` apart."""

    size: int
    stride: int = 1

    def position(self, rank: int) -> int:
        return rank // self.stride % self.size

    def members(self, rank: int) -> range:
        first = rank - self.position(rank) * self.stride
        return range(first, first + self.size * self.stride, self.stride)


_ALONE = MeshDim(1)


@dataclass(frozen=True)
class ShardingSpec:
    """How one unit is laid out over the ranks. It is the same on all, whatever graphs they run."""

    shard_group: MeshDim
    replicate_group: MeshDim = _ALONE  # hybrid sharding: these hold the same shard
    secondary_group: MeshDim = _ALONE  # hpZ: these hold a second set of shards
    expert_group: MeshDim = _ALONE  # these hold other experts in its place
    quantized_weights: bool = False
    quantized_gradients: bool = False
    on_a_node: int = 1  # how many consecutive ranks of `shard_group` share a node

    @property
    def data_parallel_group(self) -> MeshDim:
        """The ranks that compute with the unit."""
        return MeshDim(self.shard_group.size * self.replicate_group.size, self.shard_group.stride)

    @property
    def hops(self) -> tuple[MeshDim, ...]:
        """The all-to-alls of a quantized reduction: inside the node, and then between nodes."""
        (size, stride), inner = self.shard_group, self.on_a_node
        if not 1 < inner < size or size % inner:
            return (self.shard_group,)
        return MeshDim(inner, stride), MeshDim(size // inner, stride * inner)

    @property
    def mesh_dims(self) -> set[MeshDim]:
        """The mesh dimensions that need a process group."""
        optional = self.replicate_group, self.secondary_group, self.expert_group
        hops = self.hops if self.quantized_gradients else ()
        return {self.shard_group, *hops, *(mesh_dim for mesh_dim in optional if mesh_dim.size > 1)}

    def gather_algorithm(self, has_secondary: bool) -> Algorithm:
        """Choose the algorithm of an all-gather, given whether hpZ's secondary shards exist."""
        return "hpz" if has_secondary else "int8" if self.quantized_weights else "plain"

    @property
    def reduction_algorithm(self) -> Algorithm:
        return "int4" if self.quantized_gradients else "plain"

    def gather(self, first: bool | None = None) -> str:
        """Name the algorithm of the first all-gather in a step, of a later one, or of both."""
        later = f"hpZ of {self.secondary_group.size}" * (self.secondary_group.size > 1)
        if first is None:
            return ", then ".join(filter(None, (self.gather(first=True), later)))
        return "int8" * self.quantized_weights if first else later

    @property
    def reduction(self) -> str:
        """The name of the reduction's algorithm, which is empty for a plain reduce-scatter."""
        first = "int4" + " in two hops" * (len(self.hops) > 1) if self.quantized_gradients else ""
        copies = self.replicate_group.size
        second = f"all-reduce of {copies} copies" if copies > 1 else ""
        return ", then ".join(filter(None, (first, second)))


def choose_sharding(
    config: Config, world_size: int, node_size: int, ep_size: int = 1
) -> ShardingSpec:
    """Choose the sharding of experts that are split `ep_size` ways, or with 1 of any other unit."""
    if config.stage == 0:
        return ShardingSpec(MeshDim(world_size))
    shard_size = _dividing("'shard_size' (mics_shard_size)", config.shard_size, world_size)
    shard_group = MeshDim(shard_size)
    secondary_group = hpz_mesh_dim(config, shard_group.size)
    if config.stage < 3 or secondary_group.size == shard_group.size or ep_size > 1:
        secondary_group = _ALONE
    replicate_group = MeshDim(world_size // shard_group.size, shard_group.size)
    if ep_size > 1:
        shard_group, replicate_group = MeshDim(world_size // ep_size, ep_size), _ALONE
    # Among experts, one rank may be the only holder, and then nothing is sent.
    travels = shard_group.size > 1 or ep_size == 1
    return ShardingSpec(
        shard_group,
        replicate_group,
        secondary_group,
        MeshDim(ep_size),
        config.quantized_weights and travels,
        config.quantized_gradients and travels,
        max(1, node_size // shard_group.stride),
    )


def hpz_mesh_dim(config: Config, ranks: int) -> MeshDim:
    return MeshDim(_dividing("hpZ's 'zero_hpz_partition_size'", config.hpz_partition_size, ranks))


def _dividing(what: str, size: int | None, ranks: int) -> int:
    capped = min(size or ranks, ranks)
    if ranks % capped:
        raise ConfigError(
            f"{what} is {size}, which does not divide the {ranks} ranks that share the shards. "
            "Set it to a divisor, such as the number of ranks on a node."
        )
    return capped


def sequence_dims(config: Config, world_size: int) -> list[MeshDim]:
    """List the mesh dimension along which sequences are split, if they are."""
    if world_size % (size := config.sequence_parallel_size):
        raise ConfigError(
            f"'sequence_parallel_size' is {size}, which does not divide the {world_size} ranks. "
            "Set it to a divisor, such as the number of ranks on a node."
        )
    return [MeshDim(size)] * (size > 1)
