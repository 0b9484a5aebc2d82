"""A step as one page, with no script and nothing to fetch. All text passes through `escape`."""

import itertools
from collections.abc import Iterator
from html import escape
from typing import Any

from zerograph.analysis.memory_tracker import KINDS
from zerograph.analysis.render import text
from zerograph.analysis.render.trace import LANES, lanes_of
from zerograph.quantities import format_bytes, format_seconds

_ZOOMS = (1, 4, 16, 64)
_COLOURS = {
    "forward": "#4c8dd6",
    "backward": "#2a5a9b",
    "all_gather": "#d9892b",
    "reduce_scatter": "#b5483a",
    "reload": "#3f9663",
    "offload": "#2c7873",
    "parameters": "#59636e",
    "optimizer": "#8c959f",
    "gradients": "#c3cad2",
    "weights": "#e9b872",
    "unreduced": "#d98577",
    "transfers": "#a77fcf",
    "activations": "#7fb0e6",
}
_STYLE = """
body { font: 14px/1.45 system-ui, sans-serif; color: #1f2328; background: #fff; margin: 24px 32px }
h1 { font-size: 20px; margin: 0 0 4px } h2 { font-size: 14px; margin: 0 0 6px }
p { margin: 0 0 16px } h1 + p, pre { white-space: pre-wrap; overflow-wrap: anywhere }
.note { color: #59636e } summary { cursor: pointer; font-weight: 600; margin: 8px 0 }
.figures { display: flex; flex-wrap: wrap; gap: 16px 56px; margin: 20px 0 }
td { padding: 0 20px 0 0; white-space: pre } td + td { text-align: right }
.chart { display: grid; grid-template-columns: 124px minmax(0, 1fr); margin: 8px 0 }
.names div { display: flex; align-items: center } .scroll { overflow-x: auto }
.lane, .names div { position: relative; height: 32px; margin-bottom: 4px }
.lane { background: #f6f8fa } .axis, .names .axis { height: 20px; background: none }
.memory, .names .memory { height: 200px } svg { display: block; width: 100%; height: 100% }
.lane > span { position: absolute; top: 0; height: 100%; overflow: hidden; white-space: nowrap;
  box-sizing: border-box; font-size: 11px; line-height: 32px; color: #fff; text-indent: 3px;
  box-shadow: inset -0.5px 0 #fff; container-type: inline-size }
.lane > span > b { font-weight: 400 } @container (max-width: 70px) { b { display: none } }
.axis > span { color: #59636e; line-height: 20px; box-shadow: inset 1px 0 #8c959f }
.lane > .critical { border-bottom: 4px solid #1f2328 }
.line { position: absolute; left: 0; right: 0; padding: 0 3px; font-size: 11px;
  border-bottom: 1px dashed }
.device { color: #b5483a; border-bottom: 2px solid; text-align: right }
.tick { position: absolute; right: 0; padding-right: 4px; font-size: 11px; line-height: 13px;
  color: #59636e; border-bottom: 1px solid #8c959f }
.key { display: inline-block; margin-right: 14px } label { margin-right: 10px }
.key i { display: inline-block; width: 11px; height: 11px; margin-right: 5px }
"""


def render_html(subject: str, summary: str, step: dict[str, Any]) -> str:
    title, rest = (subject, summary) if subject else summary.split("\n", 1)
    nodes, micro_steps = step["nodes"], text.passes_of(step)
    end = max((node["end_seconds"] for node in nodes), default=0) or 1
    top = 1.12 * max(step["memory"]["peak_bytes"], step["memory"]["device_bytes"] or 0, 1)
    zooms = "".join(f"#zoom{z}:checked ~ .chart .lanes {{ width: {z}00% }}\n" for z in _ZOOMS)
    listing = "\n".join(text.render_nodes(nodes, micro_steps)).strip()
    parts = [
        '<!DOCTYPE html><html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width">',
        '<meta http-equiv="Content-Security-Policy"'
        " content=\"default-src 'none'; style-src 'unsafe-inline'\">",
        f"<title>{escape(title)}</title><style>{_STYLE}{zooms}</style></head><body>",
        f'<h1>{escape(title)}</h1><p class="note">{escape(rest)}</p>Zoom',
        *(
            f'<input type="radio" name="zoom" id="zoom{zoom}"{" checked" * (zoom == 1)}>'
            f'<label for="zoom{zoom}">{zoom}x</label>'
            for zoom in _ZOOMS
        ),
        '<div class="chart"><div class="names"><div class="axis"></div>',
        *(f"<div>{lane}</div>" for lane in lanes_of(step)),
        '<div class="memory">memory',
        *(
            f'<span class="tick" style="bottom:{100 * n / top:.2f}%">{format_bytes(n)}</span>'
            for n in range(0, int(0.97 * top), 1 << max(0, int(top).bit_length() - 3))
        ),
        '</div><div class="axis"></div></div>',
        '<div class="scroll"><div class="lanes">',
        *_phases(nodes, micro_steps, end),
        *(part for lane in lanes_of(step) for part in _lane(lane, nodes, end)),
        *_memory(step, end, top),
        '<div class="lane axis">',
        *(_box(i / 8, 1 / 8, format_seconds(end * i / 8)) for i in range(8)),
        "</div></div></div></div><p>",
        *(
            f'<span class="key" title="{escape(KINDS.get(name, name))}">'
            f'<i style="background:{colour}"></i>{name}</span>'
            for name, colour in _COLOURS.items()
            if name in lanes_of(step) or name not in ("reload", "offload")
        ),
        '<span class="note">A dark edge marks the critical path.</span></p><div class="figures">',
        *itertools.starmap(_table, text.figures(step)),
        f"</div><details><summary>Nodes</summary><pre>{escape(listing)}</pre></details>",
        "<details><summary>Formulas</summary>",
        f"<pre>{escape(text.render_formulas(step))}</pre></details></body></html>",
    ]
    return "\n".join(parts)


def _box(left: float, width: float, label: str, attributes: str = "", style: str = "") -> str:
    return (
        f'<span {attributes} style="left:{100 * left:.4f}%;width:{100 * width:.4f}%;{style}">'
        f"<b>{escape(label)}</b></span>"
    )


def _phases(nodes: list[dict[str, Any]], micro_steps: int, end: float) -> Iterator[str]:
    groups = itertools.groupby(nodes, lambda node: text.phase_of(node, micro_steps))
    starts = [(name, next(group)["issued_seconds"] / end) for name, group in groups]
    yield '<div class="lane axis">'
    for (name, start), (_, stop) in itertools.pairwise([*starts, ("", 1)]):
        yield _box(start, stop - start, name, f'title="{escape(name)}"')
    yield "</div>"


def _lane(lane: str, nodes: list[dict[str, Any]], end: float) -> Iterator[str]:
    yield f'<div class="lane" id="{lane}">'
    for node in nodes:
        if LANES.get(node["op"]) == lane:
            start, seconds = node["start_seconds"], node["end_seconds"] - node["start_seconds"]
            name = text.subject(node)
            tip = f"{node['op']} {name}\n{text.amount(node)}, {format_seconds(seconds)}"
            attributes = f'title="{escape(tip)}"' + ' class="critical"' * node["critical"]
            colour = _COLOURS.get(node["op"]) or _COLOURS[node["direction"]]
            yield _box(start / end, seconds / end, name, attributes, f"background:{colour}")
    yield "</div>"


def _memory(step: dict[str, Any], end: float, top: float) -> Iterator[str]:
    """Draw the memory by kind as stacked areas, the highest first."""
    nodes, memory = step["nodes"], step["memory"]
    times = [f"{1000 * node['issued_seconds'] / end:.3f}" for node in nodes] + ["1000"]
    yield '<div class="lane memory" id="memory">'
    yield '<svg viewBox="0 0 1000 100" preserveAspectRatio="none">'
    stacks = [list(itertools.accumulate(node["memory"][kind] for kind in KINDS)) for node in nodes]
    for depth, kind in reversed(list(enumerate(KINDS))):
        steps = zip(stacks, times[1:], strict=True)
        outline = "".join(f"V{100 - 100 * stack[depth] / top:.2f}H{x}" for stack, x in steps)
        tip = escape(f"{KINDS[kind]}: {format_bytes(memory['at_peak'][kind])} at the peak")
        yield f'<path d="M0 100{outline}V100Z" fill="{_COLOURS[kind]}"><title>{tip}</title></path>'
    yield "</svg>"
    for name in ("peak", "device"):
        if (nbytes := memory[f"{name}_bytes"]) is not None:
            yield f'<div class="line {name}" style="bottom:{100 * nbytes / top:.2f}%">'
            yield f"{name} {format_bytes(nbytes)}</div>"
    yield "</div>"


def _table(heading: str, rows: list[tuple[str, str]]) -> str:
    cells = "".join(f"<tr><td>{escape(a)}</td><td>{escape(b)}</td></tr>" for a, b in rows)
    return f"<div><h2>{escape(heading)}</h2><table>{cells}</table></div>"
