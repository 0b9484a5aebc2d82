"""`zerograph plan`: prints the fastest settings that fit, and writes the best as a config file."""

import argparse
import dataclasses
import functools
import json
import sys
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from zerograph.analysis import expert_parallelism
from zerograph.analysis.formulas import SEQUENCE
from zerograph.analysis.render import text
from zerograph.analysis.settings_search import Candidate, Search, Settings
from zerograph.commands import offline_schedule
from zerograph.config import batch_sizes
from zerograph.config.reader import read, read_config
from zerograph.errors import ConfigError
from zerograph.hf.meta_models import find_experts
from zerograph.planning.planner import Planner
from zerograph.quantities import format_bytes, format_seconds, parse_bytes
from zerograph.sharding.mesh import sequence_dims

_SHOWN = 5
# The keys that the search decides, wherever the given config has them.
_SEARCHED = (
    *batch_sizes.NAMES,
    *Settings._fields,
    *("zero_hpz_partition_size", "mics_shard_size", "cpu_offload", "cpu_offload_param"),
    *("memory_limit", "ranks_per_node"),
)


def run(arguments: argparse.Namespace) -> str:
    """Search, write the file if one was asked for, and return what to print."""
    result = _search(arguments)
    if arguments.out is not None:
        if not result["plans"]:
            raise ConfigError(f"{_nothing_fits(result)} '{arguments.out}' was not written.")
        arguments.out.write_text(json.dumps(result["plans"][0]["config"], indent=2) + "\n")
    if arguments.format == "json":
        return json.dumps(result)
    written = [] if arguments.out is None else ["", f"Wrote the first to {arguments.out}"]
    return text.printable("\n".join([*_render(result), *written]))


def _search(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the best settings as plain data, or else the fewest ranks on which some would fit."""
    device, ranks = arguments.device, offline_schedule.data_parallel_ranks(arguments)
    reading = read(arguments.config or {"bf16": {"enabled": device == "cuda"}})
    node_size = offline_schedule.node_size_of(arguments, reading.config)
    given = offline_schedule.read_machine(arguments, 1)
    limit = offline_schedule.limit_of(reading.config, given, device)
    host_limit = parse_bytes(arguments.host_memory or str(2 * (given.device_memory or limit)))
    if host_limit is None:
        raise ConfigError(f"--host-memory is '{arguments.host_memory}'. Set it to a size.")
    # Only the job can tell what is free on its GPU, and how much fragments will take.
    is_auto = device == "cuda" and reading.config.limit_bytes is None
    fixed = {"memory_limit": "auto" if is_auto else limit, "ranks_per_node": node_size}

    started = time.monotonic()

    def report(message: str) -> None:
        print(f"[{time.monotonic() - started:3.0f} s] {message}", file=sys.stderr, flush=True)

    @functools.cache
    def planner_for(settings: Settings, ranks: int) -> Planner:
        config = read_config(_with_settings(reading.content, settings, fixed))
        return offline_schedule.build_planner(traces.model, config, device, ranks)

    def describe(found: Candidate, length: int) -> dict[str, Any]:
        plan, sizes = found.step.plan, (found.micro_batch, found.micro_steps)
        content = _with_settings(reading.content, found.settings, fixed)
        return {
            **found.settings._asdict(),
            "micro_batch": found.micro_batch,
            "micro_steps": found.micro_steps,
            "group_size": found.step.explanation.job.group_size,
            "blocks_save": Counter(level.name.lower() for level in sorted(plan.levels.values())),
            "offloads_activations": plan.offloads,
            "lazy_logits": plan.lazy_logits,
            "budget_bytes": plan.budget,
            "peak_bytes": plan.peak,
            "host_bytes": found.host_bytes,
            "step_seconds": found.seconds,
            "tokens_per_step": round(ranks * length * found.samples),
            "tokens_per_second": ranks * length * found.speed,
            "config": dict(zip(batch_sizes.NAMES[1:], sizes, strict=True)) | content,
        }

    size = arguments.sp or reading.config.sequence_parallel_size
    config = dataclasses.replace(
        reading.config, stage=3, memory_limit=limit, sequence_parallel_size=size
    )
    sequence_dims(config, ranks)
    is_fixed = arguments.sp or size > 1 or config.compacts_tokens or arguments.tp * arguments.ep > 1
    can_split = arguments.tp * arguments.ep == 1 and not (arguments.lora or arguments.load_in_4bit)
    report("Building the model")
    with offline_schedule.traces_of(arguments, config, None, False) as traces:
        traces.report = report
        sizes = traces.example.sizes
        given, length = dataclasses.replace(given, sizes=sizes), sizes.get(SEQUENCE, 1)
        layout = planner_for(Settings(), ranks).layout
        described = find_experts(traces.model) if can_split else None
        experts = described and expert_parallelism.Experts(*described)
        # Split sequences do not help then, and the longest one is that of a plan with `--ep`.
        is_crowded = experts is not None and experts.crowd(layout, limit)
        group, tokens = size if is_fixed or is_crowded else None, arguments.tokens_per_step
        space = Search(traces, planner_for, given, limit, host_limit, report, tokens, group)
        # The first test needs no trace.
        if space.samples(ranks, group or ranks) == 0 or (
            tokens and not any(space.samples(ranks, each) for each in space.groups(ranks))
        ):
            raise ConfigError(
                f"--tokens-per-step is {tokens:,}, and one sequence on each "
                f"{'rank' if size == 1 else 'group'} is {ranks // size * length:,} already. "
                "Raise it, or lower --seq or --world-size."
            )
        found = space.candidates(ranks, node_size or ranks)[:_SHOWN]
        longest = None if arguments.seq or is_crowded else space.longest(ranks)
        ep_size = max(1, arguments.ep // arguments.tp)
        fewest = None if found else space.fewest_ranks(ranks, node_size or 1, ep_size)
        # Split experts have as many model states, so those need the further ranks in any case.
        if experts and fewest and not space.holds_states(ranks):
            layout = planner_for(Settings(), fewest).layout
    advice = experts and expert_parallelism.advise(experts, layout, given, limit, *found[:1])
    return {
        "version": 1,
        "model": offline_schedule.name_of(arguments.model),
        "sequence": sizes.get(SEQUENCE),
        "world_size": arguments.world_size,
        "memory_limit_bytes": limit,
        "plans": [describe(each, length) for each in found],
        "longest": longest and {"sequence": longest[0], **describe(longest[1], longest[0])},
        "fewest_gpus": fewest and fewest * arguments.tp,
        "expert_parallelism": advice and advice._asdict(),
    }


def _with_settings(
    content: Mapping[str, Any], settings: Settings, fixed: Mapping[str, Any]
) -> dict[str, Any]:
    """Return a config file's content with these settings in place of those that it has."""

    def with_keys(block: Any, keys: Mapping[str, Any]) -> dict[str, Any]:
        entries = block.items() if isinstance(block, Mapping) else ()
        rest = {key: value for key, value in entries if key not in _SEARCHED}
        return rest | {key: value for key, value in keys.items() if value}

    zero = {
        "stage": settings.stage,
        "zero_hpz_partition_size": settings.hpz_partition_size,
        "mics_shard_size": settings.shard_size,
        "offload_optimizer": settings.offload_optimizer and {"device": "cpu"},
        "offload_param": settings.offload_param and {"device": "cpu"},
    }
    own = {**fixed, "communication_data_type": settings.bf16_reductions and "bf16"}
    own["sequence_parallel_size"] = (size := settings.sequence_parallel_size) > 1 and size
    blocks = {"zero_optimization": zero, "zerograph": own}
    return with_keys(content, {k: with_keys(content.get(k), keys) for k, keys in blocks.items()})


def _nothing_fits(result: Mapping[str, Any]) -> str:
    limit, ranks = format_bytes(result["memory_limit_bytes"]), result["world_size"]
    start = f"Nothing fits on {text.count(ranks, 'GPU')} of {limit}."
    remedies = [_expert_advice(result)] if result["expert_parallelism"] else []
    if (fewest := result["fewest_gpus"]) is not None:
        remedies.insert(0, f"The fewest GPUs that would fit are {fewest}.")
    hopeless = "No number of GPUs would: use a shorter --seq, or GPUs with more memory."
    return f"{start} {' '.join(remedies) or hopeless}"


def _expert_advice(result: Mapping[str, Any]) -> str:
    ranks, size, lacks = result["expert_parallelism"].values()
    cause = {
        "memory": "each rank gathers all experts of a layer, which crowd its memory",
        "bandwidth": "the step waits for gathers of all experts, of which a token uses only a few",
    }[lacks]
    return (
        f"This job needs expert parallelism: {cause}. Plan again with --world-size {ranks} "
        f"--ep {size}, and load the model with "
        f"DistributedConfig(fsdp_size={ranks}, ep_size={size})."
    )


def _render(result: Mapping[str, Any]) -> Iterator[str]:
    sequence = f", sequence {result['sequence']:,}" if result["sequence"] else ""
    ranks, limit = text.count(result["world_size"], "rank"), result["memory_limit_bytes"]
    yield from (f"{result['model']}{sequence}, on {ranks} of {format_bytes(limit)} each", "")
    if plans := result["plans"]:
        yield from _table(plans)
        yield from ("", f"A step of the first has {plans[0]['tokens_per_step']:,} tokens.")
        if result["expert_parallelism"]:
            yield _expert_advice(result)
    else:
        yield _nothing_fits(result)
    if any(plan["group_size"] > 1 for plan in plans):
        yield "Micro-batches go together under zerograph.accumulate, and in zerograph.hf.Trainer."
    if longest := result["longest"]:
        yield from ("", f"The longest sequence that fits has {longest['sequence']:,} tokens:", "")
        yield from _table([longest])


def _table(plans: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    rows = [("settings", "micro-batches", "peak", "step", "tokens a second", "blocks save")]
    rows += [
        (
            _name(plan),
            f"{plan['micro_steps']} of {plan['micro_batch']}"
            + f", {plan['group_size']} together" * (plan["group_size"] > 1),
            format_bytes(plan["peak_bytes"]),
            format_seconds(plan["step_seconds"]),
            f"{plan['tokens_per_second']:,.0f}",
            ", ".join(f"{level} ({count})" for level, count in plan["blocks_save"].items())
            + ", on the host" * plan["offloads_activations"],
        )
        for plan in plans
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield from ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _name(plan: Mapping[str, Any]) -> str:
    name = str(Settings(*(plan[field] for field in Settings._fields)))
    return f"{name} ({format_bytes(plan['host_bytes'])})" if plan["offload_optimizer"] else name
