"""`zerograph check`: what a config file resolves to."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zerograph.config import batch_sizes, recipes, values
from zerograph.config.reader import Reading, read
from zerograph.init.preflight import idle_offloads
from zerograph.optim import from_config

_HEADINGS = {
    "honoured": "Honoured",
    "hint": "Hints, which change no result",
    "ignored": "Ignored",
}


def check(path: Path, world_size: int | None) -> dict[str, Any]:
    """Report the resolved config, the file's keys by kind, and what the script must supply."""

    def review(fields: Mapping[str, Any]) -> list[str]:
        sizes = batch_sizes.problems_with(fields, world_size) if world_size else []
        return sizes + from_config.problems_in(fields)

    reading = read(path, review)
    config = reading.config.to_dict()
    if world_size:
        config.update(zip(batch_sizes.NAMES, batch_sizes.solve(config, world_size), strict=True))
    keys = {
        kind: {path: remark for path, (own, remark) in reading.keys.items() if own == kind}
        for kind in _HEADINGS
    }
    return {"config": config, "keys": keys, "notes": _notes(reading)}


def render(result: dict[str, Any], format: str) -> str:
    if format == "json":
        return json.dumps(result, indent=1, default=str)
    fields = {name: json.dumps(value, default=str) for name, value in result["config"].items()}
    sections = {"Resolved config": fields} | {_HEADINGS[k]: v for k, v in result["keys"].items()}
    sections["Notes"] = dict.fromkeys(result["notes"], "")
    blocks = []
    for heading, rows in sections.items():
        width = max((len(name) for name, text in rows.items() if text), default=0)
        lines = (f"  {name:{width}}  {text}".rstrip() for name, text in rows.items())
        blocks += ["\n".join([heading, *lines])] if rows else []
    return "\n\n".join(blocks)


def _notes(reading: Reading) -> list[str]:
    config, notes = reading.config, []
    for name, block in (("optimizer", config.optimizer), ("scheduler", config.scheduler)):
        resolved = None if block is None else recipes.resolve(name, block, [])
        notes += [
            f"'{name}.params.{key}' is 'auto', with no default. Set it, or pass the {name}."
            for key in (resolved.open if resolved else ())
        ]
    notes += idle_offloads(config)
    if config.gradient_clipping is None and values.is_auto(
        reading.content.get("gradient_clipping")
    ):
        notes.append("'gradient_clipping' is 'auto', so nothing is clipped until it is set.")
    elif config.gradient_clipping is None:
        notes.append(from_config.NO_CLIPPING)
    return notes
