"""The messages for ranks that cannot go on together."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from zerograph.coordination.requests import Call, Phase

_MOST_NAMED = 8

_JOIN = "If a rank has fewer batches, loop over zerograph.join(model, batches)."


class Notice(NamedTuple):
    """What a rank says of itself when it has not met the others for a while."""

    exchanges: int
    state: Literal["waiting", "elsewhere", "exited"]
    text: str


def summary(error: BaseException) -> str:
    """An exception in one short line."""
    line = str(error).strip().partition("\n")[0][:200]
    return f"{type(error).__name__}({line!r})" if line else type(error).__name__


def out_of_step(
    ranks: Sequence[int], calls: Sequence[Call], places: Sequence[str], dropped: bool
) -> str:
    """For calls that cannot be reconciled."""
    (first_rank, first), *others = zip(ranks, calls, strict=True)
    if all((call.phase, call.doing) == (Phase.TOGETHER, first.doing) for call in calls):
        rank, other = next((rank, call) for rank, call in others if call != first)
        facts, differing = first.facts or {}, other.facts or {}
        key = next(key for key in facts | differing if facts.get(key) != differing.get(key))
        return (
            f"{key} is {facts.get(key, 'missing')} on rank {first_rank} and "
            f"{differing.get(key, 'missing')} on rank {rank}, in {first.doing}. "
            "Make it the same on every rank."
        )
    wanted = {
        wish.model: rank for rank, call in zip(ranks, calls, strict=True) for wish in call.wishes
    }
    for rank, call in zip(ranks, calls, strict=True):
        for model in wanted.keys() - call.models:
            return (
                f"The model that rank {wanted[model]} runs is one that rank {rank} has dropped, "
                "with its shards. Keep it alive on every rank."
            )
    sides = {
        rank: f"raised {call.raised} in {call.doing}"
        if call.raised
        else f"is in {call.doing}, {place}"
        for rank, call, place in zip(ranks, calls, places, strict=True)
    }
    remedy = f"Every rank must make these calls in the same order. {_JOIN}"
    if any(wish.kind == "exchange" for call in calls for wish in call.wishes):
        remedy = (
            "With 'ep_size' above 1, all ranks must run the same MoE layers equally often. "
            "For generate, use unwrap_model_for_generation."
        )
    if any(call.raised for call in calls):
        remedy = "Mend that, or catch both errors and skip the batch on every rank."
    if dropped:
        remedy += " The gradients are dropped, since they lack some ranks' parts."
    return f"The ranks are out of step: {_sides(sides)}. {remedy}"


def would_mix(ranks: Sequence[int], calls: Sequence[Call], early: Sequence[bool]) -> str:
    """For shards that would be gathered from before and after an edit."""
    sides = {
        rank: f"is in {call.doing}" + (" and has edited its shards" if edited else "")
        for rank, call, edited in zip(ranks, calls, early, strict=True)
    }
    return (
        f"An evaluation would mix old and new weights: {_sides(sides)}. Edit on every rank, and "
        "call zerograph.barrier(model) first if some ranks may still be evaluating."
    )


def timed_out(notices: Mapping[int, Notice | None], timeout: float) -> str:
    """For a wait that has lasted too long, given what each rank has said."""
    absent, waiting = {}, {}
    for rank, notice in notices.items():
        if notice is None:
            absent[rank] = "did not come, and gives no sign of life"
        elif notice.state == "waiting":
            waiting[rank] = f"waited in {notice.text}"
        else:
            absent[rank] = f"did not come: it {_fate(notice)}"
    if not absent:
        return (
            f"No message arrived in {timeout:g} s, though all ranks are there: {_sides(waiting)}. "
            "Check the network, or raise 'timeout'."
        )
    return (
        f"After {timeout:g} s, {_sides(absent)}. Meanwhile {_sides(waiting)}. {_JOIN} "
        "If it is only slow, raise 'timeout'."
    )


def departed(rank: int, what: str, gone: Mapping[int, Notice | None], store_is_gone: bool) -> str:
    """For ranks that have closed their connections."""
    fates = {
        other: _fate(notice) if notice and notice.state == "exited" else "has exited or died"
        for other, notice in gone.items()
    }
    hint = ""
    if store_is_gone:
        hint = " The group's store is gone too, so its host, usually rank 0, was the first."
    return f"While rank {rank} waited in {what}, {_sides(fates)}.{hint} See its log. {_JOIN}"


def absent_at_compile(rank: int, absent: Sequence[int], timeout: float) -> str:
    """For ranks that never reached the first `compile` of a group."""
    return (
        f"After {timeout:g} s, {_names(absent)} did not come, while rank {rank} waited in "
        "zerograph.compile. Call it on every rank, or raise 'timeout' if one is only slow."
    )


def no_connection(rank: int) -> str:
    """For ranks that have all come, and cannot reach each other."""
    return (
        f"All ranks have called zerograph.compile, but rank {rank} cannot reach the others over "
        "gloo. Set GLOO_SOCKET_IFNAME to the network interface that the nodes share."
    )


def connection_lost(rank: int, what: str, error: BaseException) -> str:
    """For a transfer that failed early, between ranks that all live."""
    return (
        f"While rank {rank} waited in {what}, its process group failed with {summary(error)}. "
        "Check the network, and the other ranks' logs for an earlier timeout."
    )


def unanswered(name: str, rank: int) -> str:
    """For a gradient that autograd has no way to return on a rank."""
    return (
        f"On another rank, autograd.grad asks for the gradient of '{name}', which the loss of "
        f"rank {rank} does not reach, so its shard would be lost. Use backward(inputs=...)."
    )


def missed_edit(name: str) -> str:
    """For an edit that a rank learns of after a forward that asked nobody."""
    return (
        f"Only other ranks' rows of '{name}' were edited, so the latest forward without gradients "
        "on this rank may have used the old values. After such an edit, call "
        "zerograph.invalidate(model) on every rank."
    )


def no_batches(ranks: Sequence[int]) -> str:
    """For ranks that `join` has nothing to repeat on."""
    return (
        f"zerograph.join got no batch at all on {_names(ranks)}, so it has none to repeat there. "
        "Give every rank at least one."
    )


def _fate(notice: Notice) -> str:
    return f"has exited with {notice.text}" if notice.state == "exited" else f"is {notice.text}"


def _sides(texts: Mapping[int, str]) -> str:
    """What each rank does, with the smallest parties first: they are usually at fault."""
    parties = defaultdict(list)
    for rank, text in texts.items():
        parties[text].append(rank)
    ordered = sorted(parties.items(), key=lambda party: len(party[1]))
    clauses = [
        f"{'each of ' if len(ranks) > 1 else ''}{_names(ranks)} {text}" for text, ranks in ordered
    ]
    if len(clauses) > _MOST_NAMED:
        clauses[_MOST_NAMED - 1 : -1] = ["..."]
    return "; ".join(clauses)


def _names(ranks: Sequence[int]) -> str:
    names = [f"rank {rank}" for rank in ranks[:_MOST_NAMED]]
    if len(ranks) > _MOST_NAMED:
        names.append(f"{len(ranks) - _MOST_NAMED} more")
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
