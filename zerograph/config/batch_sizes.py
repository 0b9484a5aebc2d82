"""The three batch sizes, of which any two and the number of ranks fix the third."""

from collections.abc import Mapping
from typing import Any, NamedTuple

NAMES = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"


class Batches(NamedTuple):
    """The three sizes. `whole` and `micro` are `None` if the config gives neither."""

    whole: int | None
    micro: int | None
    micro_steps: int


def data_parallel_size(fields: Mapping[str, Any], ranks: int) -> int:
    """Return how many different micro-batches this many ranks take at a time."""
    return max(1, ranks // int(fields.get("sequence_parallel_size", 1)))


def solve(fields: Mapping[str, Any], ranks: int) -> Batches:
    """Return the sizes nearest to the config's for which whole = micro x micro_steps x ranks.

    The ranks that split one sequence count as one.
    """
    whole, micro, steps = map(fields.get, NAMES)
    ranks = data_parallel_size(fields, ranks)
    if whole and not micro:
        micro = max(1, whole // (ranks * (steps or 1)))
    if whole and micro and not steps:
        steps = max(1, whole // (ranks * micro))
    steps = steps or 1
    return Batches(micro and micro * steps * ranks, micro, steps)


def problems_with(fields: Mapping[str, Any], ranks: int) -> list[str]:
    """Say why the config's batch sizes do not fit this many ranks."""
    whole, micro, steps = map(fields.get, NAMES)
    if ranks % (size := fields.get("sequence_parallel_size", 1)):
        return [
            f"'sequence_parallel_size' is {size}, which does not divide the {ranks} ranks. "
            "Set it to a divisor, such as the number of ranks on a node."
        ]
    if whole in (None, solve(fields, ranks).whole):
        return []
    if whole % ((micro or 1) * (steps or 1)):
        # `Config` refuses this at any number of ranks.
        return []
    factors = [f"'{name}' ({fields[name]})" for name in NAMES[1:] if fields.get(name)]
    counted = "ranks" if size == 1 else "groups that split a sequence"
    product = " times ".join([*factors, f"the number of {counted} ({ranks // size})"])
    relation = "not" if micro and steps else "no multiple of"
    return [
        f"'train_batch_size' is {whole}, which is {relation} {product}. "
        "Change one, or leave one out."
    ]
