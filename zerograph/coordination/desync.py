"""The error messages that say what each rank does, when they cannot go on together."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from zerograph.coordination.edits import Evidence, agree
from zerograph.coordination.requests import Phase, RankStatus

_MOST_NAMED = 8

_JOIN = "If a rank has fewer batches, loop over zerograph.join(model, batches)."
_DROPPED = " The gradients are dropped, since they lack some ranks' parts."
EDIT_ALIKE = (
    "Make each edit on every rank with the same values, or on one rank inside "
    "zerograph.GatheredParameters(..., modifier_rank=0)."
)
# The fact that holds the history of a collective call's operands.
HISTORY = "The history"


class Heartbeat(NamedTuple):
    """What a rank posts about itself when it has completed no exchange for a while."""

    exchanges: int
    state: Literal["waiting", "elsewhere", "exited"]
    text: str


def summary(error: BaseException) -> str:
    line = str(error).strip().partition("\n")[0][:200]
    return f"{type(error).__name__}({line!r})" if line else type(error).__name__


def out_of_step(
    ranks: Sequence[int], statuses: Sequence[RankStatus], places: Sequence[str], dropped: bool
) -> str:
    """Build the message for ranks whose statuses cannot be reconciled."""
    (first_rank, first), *others = zip(ranks, statuses, strict=True)
    if {(each.phase, each.doing) for each in statuses} == {(Phase.COLLECTIVE_CALL, first.doing)}:
        rank, other = next((rank, status) for rank, status in others if status != first)
        facts, differing = first.facts or {}, other.facts or {}
        key = next(key for key in facts | differing if facts.get(key) != differing.get(key))
        if key == HISTORY:
            return (
                f"Rank {first_rank} and rank {rank} have edited or computed a sharded tensor "
                f"differently, before {first.doing}. Each rank keeps only its own rows, so the "
                f"result would mix them. {EDIT_ALIKE} For values that differ by rank, use a plain "
                "tensor, such as torch.zeros(p.shape, device=p.device)."
            )
        return (
            f"{key} is {facts.get(key, 'missing')} on rank {first_rank} and "
            f"{differing.get(key, 'missing')} on rank {rank}, in {first.doing}. "
            "Make it the same on every rank."
        )
    by_rank = dict(zip(ranks, statuses, strict=True))
    wanted = {request.model: rank for rank in ranks for request in by_rank[rank].pending}
    for rank, status in by_rank.items():
        for model in wanted.keys() - status.models:
            return (
                f"The model that rank {wanted[model]} runs is one that rank {rank} has dropped, "
                "with its shards. Keep it alive on every rank."
            )
    sides = {
        rank: f"raised {status.raised} in {status.doing}"
        if status.raised
        else f"is in {status.doing}, {place}"
        for rank, status, place in zip(ranks, statuses, places, strict=True)
    }
    remedy = f"Every rank must make these calls in the same order. {_JOIN}"
    if any(request.kind == "exchange" for status in statuses for request in status.pending):
        remedy = (
            "With 'sequence_parallel_size', all ranks must run the same forwards, and use the same "
            "outputs that have positions. With 'ep_size' above 1, they must run the same MoE "
            "layers equally often: for generate, use unwrap_model_for_generation."
        )
    if any(status.raised for status in statuses):
        remedy = "Mend that, or catch both errors and skip the batch on every rank."
    if dropped:
        remedy += _DROPPED
    return f"The ranks are out of step: {_sides(sides)}. {remedy}"


def edits_differ(
    ranks: Sequence[int],
    statuses: Sequence[RankStatus],
    name: str,
    found: Mapping[int, Evidence],
    dropped: bool,
) -> str:
    """Build the message for a tensor that its holders, given by position, have not edited alike."""
    least = min(found.values(), key=lambda evidence: evidence.edits)
    sides = {}
    for position, evidence in found.items():
        how = "more often" if evidence.edits > least.edits else "in another way"
        news = "" if agree(evidence, least) else f" and has edited its shards {how}"
        sides[ranks[position]] = f"is in {statuses[position].doing}{news}"
    remedy = "Every use of it raises until all ranks have overwritten it, as by loading weights."
    if name.startswith("the gradient"):
        remedy = "To go on, clear the gradients on every rank."
    if len({status.phase for status in statuses}) > 1:
        remedy += " Before an edit, call zerograph.barrier(model) if others may still evaluate."
    return (
        f"The ranks have not edited {name} alike: {_sides(sides)}. {EDIT_ALIKE} {remedy}"
        + _DROPPED * dropped
    )


def would_mix(ranks: Sequence[int], statuses: Sequence[RankStatus], early: Sequence[bool]) -> str:
    """Build the message for an all-gather that would mix shards from before and after an edit."""
    sides = {
        rank: f"is in {status.doing}" + (" and has edited its shards" if edited else "")
        for rank, status, edited in zip(ranks, statuses, early, strict=True)
    }
    return (
        f"An evaluation would mix old and new weights: {_sides(sides)}. Edit on every rank, and "
        "call zerograph.barrier(model) first if some ranks may still be evaluating."
    )


def timed_out(heartbeats: Mapping[int, Heartbeat | None], timeout: float) -> str:
    """Build the message for a timeout, from each rank's latest heartbeat."""
    absent, waiting = {}, {}
    for rank, heartbeat in heartbeats.items():
        if heartbeat is None:
            absent[rank] = "did not come, and gives no sign of life"
        elif heartbeat.state == "waiting":
            waiting[rank] = f"waited in {heartbeat.text}"
        else:
            absent[rank] = f"did not come: it {_fate(heartbeat)}"
    if not absent:
        return (
            f"No message arrived in {timeout:g} s, though all ranks are there: {_sides(waiting)}. "
            "Check the network, or raise 'timeout'."
        )
    return (
        f"After {timeout:g} s, {_sides(absent)}. Meanwhile {_sides(waiting)}. {_JOIN} "
        "If it is only slow, raise 'timeout'."
    )


def departed(
    rank: int, what: str, gone: Mapping[int, Heartbeat | None], store_is_gone: bool
) -> str:
    """Build the message for ranks that have closed their connections."""
    fates = {
        other: _fate(last) if last and last.state == "exited" else "has exited or died"
        for other, last in gone.items()
    }
    hint = " The group's store is gone too, so its host, usually rank 0, was the first."
    hint = hint if store_is_gone else ""
    return f"While rank {rank} waited in {what}, {_sides(fates)}.{hint} See its log. {_JOIN}"


def _fate(heartbeat: Heartbeat) -> str:
    return f"{'has exited with' if heartbeat.state == 'exited' else 'is'} {heartbeat.text}"


def _sides(texts: Mapping[int, str]) -> str:
    """Say what each rank does. The fewest ranks come first, since they are usually at fault."""
    parties = defaultdict(list)
    for rank, text in texts.items():
        parties[text].append(rank)
    ordered = sorted(parties.items(), key=lambda party: len(party[1]))
    clauses = [f"{'each of ' * (len(ranks) > 1)}{listed(ranks)} {text}" for text, ranks in ordered]
    if len(clauses) > _MOST_NAMED:
        clauses[_MOST_NAMED - 1 : -1] = ["..."]
    return "; ".join(clauses)


def listed(ranks: Sequence[int]) -> str:
    """Name some ranks, or the first few of many."""
    names = [f"rank {rank}" for rank in ranks[:_MOST_NAMED]]
    if len(ranks) > _MOST_NAMED:
        names.append(f"{len(ranks) - _MOST_NAMED} more")
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
