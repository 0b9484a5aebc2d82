"""Which ranks a unit lies on, and between which of them it travels."""

from dataclasses import dataclass
from typing import NamedTuple

from zerograph.config import Config
from zerograph.errors import ConfigError


class Span(NamedTuple):
    """A way to split the ranks into equal groups, whose members are `stride` apart."""

    size: int
    stride: int = 1

    def position(self, rank: int) -> int:
        """The rank's place in its group."""
        return rank // self.stride % self.size

    def members(self, rank: int) -> range:
        """The rank's group."""
        first = rank - self.position(rank) * self.stride
        return range(first, first + self.size * self.stride, self.stride)


_ALONE = Span(1)


@dataclass(frozen=True)
class Spread:
    """How one unit lies over the ranks. It is the same on all, whatever graphs they run."""

    shards: Span
    copies: Span = _ALONE  # hybrid sharding: these hold the same shard
    near: Span = _ALONE  # hpZ: these hold a second set of shards
    experts: Span = _ALONE  # these hold other experts in its place
    quantized_weights: bool = False
    quantized_gradients: bool = False
    on_a_node: int = 1  # how many of `shards` in a row share a node

    @property
    def holders(self) -> Span:
        """The ranks that compute with it."""
        return Span(self.shards.size * self.copies.size, self.shards.stride)

    @property
    def hops(self) -> tuple[Span, ...]:
        """The all-to-alls of a quantized reduction: inside the node, and then between nodes."""
        (size, stride), inner = self.shards, self.on_a_node
        if not 1 < inner < size or size % inner:
            return (self.shards,)
        return Span(inner, stride), Span(size // inner, stride * inner)

    @property
    def spans(self) -> set[Span]:
        """Those that need a process group."""
        optional = self.copies, self.near, self.experts
        hops = self.hops if self.quantized_gradients else ()
        return {self.shards, *hops, *(span for span in optional if span.size > 1)}

    def gather(self, first: bool | None = None) -> str:
        """How its first gather in a step travels, or a later one, or by default either."""
        later = f"hpZ of {self.near.size}" * (self.near.size > 1)
        if first is None:
            return ", then ".join(filter(None, (self.gather(first=True), later)))
        return "int8" * self.quantized_weights if first else later

    @property
    def reduction(self) -> str:
        """How its gradients travel."""
        hops = " in two hops" * (len(self.hops) > 1)
        copies = f"all-reduce of {self.copies.size} copies" * (self.copies.size > 1)
        return ", then ".join(filter(None, (f"int4{hops}" * self.quantized_gradients, copies)))


def choose_spread(config: Config, world_size: int, node_size: int, ep_size: int = 1) -> Spread:
    """For a unit of experts that are split over `ep_size` ranks, or with 1 for any other."""
    if config.stage == 0:
        return Spread(Span(world_size))
    shards = Span(_dividing("'shard_size' (mics_shard_size)", config.shard_size, world_size))
    near = hpz_span(config, shards.size)
    if config.stage < 3 or near.size == shards.size or ep_size > 1:
        near = _ALONE
    copies = Span(world_size // shards.size, shards.size)
    if ep_size > 1:
        shards, copies = Span(world_size // ep_size, ep_size), _ALONE
    # Among experts, one rank may be the only holder, and then nothing is sent.
    travels = shards.size > 1 or ep_size == 1
    return Spread(
        shards,
        copies,
        near,
        Span(ep_size),
        config.quantized_weights and travels,
        config.quantized_gradients and travels,
        max(1, node_size // shards.stride),
    )


def hpz_span(config: Config, ranks: int) -> Span:
    """hpZ's groups among this many ranks."""
    return Span(_dividing("hpZ's 'zero_hpz_partition_size'", config.hpz_partition_size, ranks))


def _dividing(what: str, size: int | None, ranks: int) -> int:
    capped = min(size or ranks, ranks)
    if ranks % capped:
        raise ConfigError(
            f"{what} is {size}, which does not divide the {ranks} ranks that share the shards. "
            "Set it to a divisor, such as the number of ranks on a node."
        )
    return capped
