"""A step in the Trace Event format, which Perfetto opens."""

from typing import Any

from zerograph.analysis.render.text import phase_of, subject

LANES = {
    "compute": "compute",
    "all_gather": "communication",
    "reduce_scatter": "communication",
    "reload": "reload",
    "offload": "offload",
}
_THREADS = {"compute": 1, "communication": 2, "reload": 3, "offload": 4}
_DETAILS = "sent_bytes", "host_bytes", "nvme_bytes", "flops", "critical"


def lanes_of(step: dict[str, Any]) -> list[str]:
    """List the lanes that have events. Compute and the link are always among them."""
    used = {LANES.get(node["op"]) for node in step["nodes"]}
    return [lane for lane, thread in _THREADS.items() if thread <= 2 or lane in used]


def render_trace(step: dict[str, Any]) -> dict[str, Any]:
    events = [_event("M", "process_name", {"name": "rank 0"}, tid=0)]
    events += [_event("M", "thread_name", {"name": n}, tid=_THREADS[n]) for n in lanes_of(step)]
    for node in step["nodes"]:
        issued = _microseconds(node["issued_seconds"])
        events.append(_event("C", "memory", node["memory"], ts=issued))
        if node["op"] in LANES:
            start, end = _microseconds(node["start_seconds"]), _microseconds(node["end_seconds"])
            details = {"phase": phase_of(node, step["assumes"]["micro_steps"])}
            details |= {key: node[key] for key in _DETAILS if key in node}
            name, thread = f"{node['op']} {subject(node)}".strip(), _THREADS[LANES[node["op"]]]
            slice_ = {"cat": node["op"], "ts": start, "dur": end - start}
            events.append(_event("X", name, details, tid=thread, **slice_))
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _event(phase: str, name: str, args: dict[str, Any], **fields: Any) -> dict[str, Any]:
    return {"ph": phase, "name": name, "pid": 1, **fields, "args": args}


def _microseconds(seconds: float) -> float:
    # Binary fractions subtract exactly, so slices that touch never seem to overlap.
    return round(seconds * 1e6 * 1024) / 1024
