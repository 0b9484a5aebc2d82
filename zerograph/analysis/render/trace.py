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
    events: list[dict[str, Any]] = [_name("process_name", 0, "rank 0")]
    events += [_name("thread_name", _THREADS[lane], lane) for lane in lanes_of(step)]
    for node in step["nodes"]:
        issued = _microseconds(node["issued_seconds"])
        events.append({"ph": "C", "name": "memory", "pid": 1, "ts": issued, "args": node["memory"]})
        if node["op"] in LANES:
            start, end = _microseconds(node["start_seconds"]), _microseconds(node["end_seconds"])
            details = {key: node[key] for key in _DETAILS if key in node}
            events.append(
                {
                    "ph": "X",
                    "name": f"{node['op']} {subject(node)}".strip(),
                    "cat": node["op"],
                    "pid": 1,
                    "tid": _THREADS[LANES[node["op"]]],
                    "ts": start,
                    "dur": end - start,
                    "args": {"phase": phase_of(node, step["assumes"]["micro_steps"]), **details},
                }
            )
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _name(kind: str, thread: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": kind, "pid": 1, "tid": thread, "args": {"name": name}}


def _microseconds(seconds: float) -> float:
    # Binary fractions subtract exactly, so slices that touch never seem to overlap.
    return round(seconds * 1e6 * 1024) / 1024
