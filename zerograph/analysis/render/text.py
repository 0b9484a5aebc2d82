"""A step as text, with repeated blocks folded."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from zerograph.quantities import format_bytes, format_decimal, format_seconds

# A block's number in a dotted name.
_INDEX = re.compile(r"(?<![^. ])(\d+)(?![^., ])")
_LONGEST_BODY = 32
_FEWEST_REPEATS = 3


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def subject(node: dict[str, Any]) -> str:
    """The units that a node is about."""
    units = ", ".join([node["unit"]] if "unit" in node else node.get("units", []))
    return " of ".join(filter(None, (node.get("what"), units)))


def amount(node: dict[str, Any]) -> str:
    """What a node sends or computes."""
    if node["op"] != "compute" and (node.get("sent_bytes") or node.get("via")):
        size = format_bytes(node["sent_bytes"]) if "sent_bytes" in node else ""
        return ", ".join(filter(None, (size, node.get("via"))))
    if tiers := [tier for tier in ("host", "nvme") if node.get(f"{tier}_bytes")]:
        return ", ".join(f"{format_bytes(node[f'{tier}_bytes'])} {tier}" for tier in tiers)
    parts = [format_decimal(node["flops"], "FLOP")] if node.get("flops") else []
    if (again := node.get("recomputed_flops")) is not None:
        parts.append(f"recomputes {format_decimal(again, 'FLOP') if again else 'pointwise ops'}")
    if node.get("sent_bytes"):
        parts.append(f"sends {format_bytes(node['sent_bytes'])}")
    return ", ".join(parts)


def phase_of(node: dict[str, Any], micro_steps: int) -> str:
    """The heading under which a node stands."""
    if "graph" in node:
        where = "code outside a graph" if node["graph"] is None else f"graph {node['graph']}"
        return f"{node['direction']} of {where}"
    if micro_steps == 1 or node["direction"] == "update":
        return str(node["direction"])
    first, last = node["micro_step"] + 1, node["micro_step"] + node["repeats"]
    which = f"micro-step {first}" if first == last else f"each of micro-steps {first} to {last}"
    return f"{node['direction']} of {which}"


def passes_of(step: dict[str, Any]) -> int:
    """How many forwards a step has, if a group of micro-batches counts as one."""
    return int(-(-step["assumes"]["micro_steps"] // step["assumes"]["group_size"]))


def figures(step: dict[str, Any]) -> list[tuple[str, list[tuple[str, str]]]]:
    """The predictions, as headed lists of labelled figures."""
    memory, traffic, time, given = (step[key] for key in ("memory", "traffic", "time", "assumes"))
    peak = [("model states", format_bytes(memory["model_states_bytes"]))]
    peak += [("peak", format_bytes(memory["peak_bytes"]))]
    peak += [(f"  {kind}", format_bytes(n)) for kind, n in memory["at_peak"].items() if n]
    if memory["fits"] is not None:
        spare = format_bytes(abs(memory["device_bytes"] - memory["peak_bytes"]))
        outcome = f"yes, with {spare} to spare" if memory["fits"] else f"no, {spare} too much"
        peak += [(f"fits {format_bytes(memory['device_bytes'])}", outcome)]
    sent = [
        ("bytes", format_bytes(traffic["sent_bytes_per_step"])),
        ("model sizes", f"{traffic['model_sizes_per_step']:.2f} x (N-1)/N"),
        ("gathers", str(traffic["all_gathers_per_step"])),
        ("reductions", str(traffic["reductions_per_step"])),
    ]
    if traffic["optimizer_bytes_per_step"]:
        sent.insert(1, ("  in the optimizer", format_bytes(traffic["optimizer_bytes_per_step"])))
    if given["ranks_per_node"] < step["world_size"]:
        sent[1:1] = [
            ("  inside its node", format_bytes(traffic["inside_node_bytes_per_step"])),
            ("  to other nodes", format_bytes(traffic["between_nodes_bytes_per_step"])),
        ]
    for key, label in (("host", "the host"), ("nvme", "NVMe")):
        if memory[f"{key}_bytes"]:
            peak.append((f"besides, on {label}", format_bytes(memory[f"{key}_bytes"])))
        if traffic[f"{key}_bytes_per_step"]:
            sent.append((f"to and from {label}", format_bytes(traffic[f"{key}_bytes_per_step"])))
    labels: tuple[str, ...] = ("step", "compute", "communication", "exposed communication")
    labels += ("offload",) if time["offload_seconds"] else ()
    times = [
        (label, format_seconds(time[f"{label.replace(' ', '_')}_seconds"])) for label in labels
    ]
    link = format_decimal(given["bandwidth"], "B/s")
    if given["inter_node_bandwidth"] and given["ranks_per_node"] < step["world_size"]:
        link += f" ({format_decimal(given['inter_node_bandwidth'], 'B/s')} between nodes)"
    rates = link, format_decimal(given["flops"], "FLOP/s")
    return [
        ("Memory of a rank", peak),
        (f"Sent by a rank in a step of {count(given['micro_steps'], 'micro-step')}", sent),
        (f"Time at {' and '.join(rates)}", times),
    ]


def render_step(summary: str, step: dict[str, Any]) -> str:
    lines = [summary, *render_nodes(step["nodes"], passes_of(step))]
    for heading, rows in figures(step):
        lines += ["", heading, *(f"  {label:<24}{value}" for label, value in rows)]
    return printable("\n".join(lines))


def render_formulas(step: dict[str, Any]) -> str:
    lines = [f"{name} = {formula}" for name, formula in step["formulas"].items()]
    symbols = (f"  {s} = {v['value']:g}: {v['meaning']}" for s, v in step["symbols"].items())
    return "\n".join([*lines, "at", *symbols])


def render_nodes(nodes: Sequence[dict[str, Any]], micro_steps: int = 1) -> Iterator[str]:
    for heading, group in itertools.groupby(nodes, lambda node: phase_of(node, micro_steps)):
        yield from ("", heading)
        yield from _fold([(node["op"], subject(node), amount(node)) for node in group])


def printable(text: str) -> str:
    """Names come from the model, and must not drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def _line(op: str, name: str, size: str, indent: int = 2) -> str:
    return f"{' ' * indent}{op:<17}{name:<{46 - indent}} {size}".rstrip()


def _fold(rows: list[tuple[str, str, str]]) -> Iterator[str]:
    """Write runs that differ only in the blocks' numbers as loops."""
    parts = [_INDEX.split(name) for _, name, _ in rows]
    shapes = [(op, part[::2], size) for (op, _, size), part in zip(rows, parts, strict=True)]
    numbers = [list(map(int, part[1::2])) for part in parts]

    def strides(start: int, period: int) -> list[list[int]] | None:
        first, second = slice(start, start + period), slice(start + period, start + 2 * period)
        if shapes[first] != shapes[second]:
            return None
        pairs = zip(numbers[first], numbers[second], strict=True)
        return [[b - a for a, b in zip(*pair, strict=True)] for pair in pairs]

    def repeats(start: int, period: int) -> int:
        first, found = strides(start, period), 1
        if first is None or len({stride for row in first for stride in row} - {0}) != 1:
            return 1
        while strides(start + (found - 1) * period, period) == first:
            found += 1
        return found

    start = 0
    while start < len(rows):
        runs = ((period, repeats(start, period)) for period in range(1, _LONGEST_BODY + 1))
        period, times = max(runs, key=lambda run: (run[1] >= _FEWEST_REPEATS) * run[0] * run[1])
        if times < _FEWEST_REPEATS:
            yield _line(*rows[start])
            start += 1
            continue
        body = list(zip(range(start, start + period), strides(start, period) or [], strict=True))
        # The loop counts the block that computes.
        moving = [
            (rows[row][0] != "compute", number, stride)
            for row, row_strides in body
            for number, stride in zip(numbers[row], row_strides, strict=True)
            if stride
        ]
        _, first, stride = min(moving, key=lambda entry: entry[0])
        yield f"  for i in {first}, {first + stride}, ... {first + stride * (times - 1)}:"
        for row, row_strides in body:
            name = parts[row][:]
            for place, (number, moves) in enumerate(zip(numbers[row], row_strides, strict=True)):
                if moves:
                    name[2 * place + 1] = f"{{i{number - first:+}}}".replace("+0", "")
            yield _line(rows[row][0], "".join(name), rows[row][2], indent=4)
        start += period * times
