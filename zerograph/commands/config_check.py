"""`zerograph check`: what a config file resolves to."""

import argparse
import json
from collections.abc import Mapping
from typing import Any

from zerograph.config import batch_sizes, recipes, values
from zerograph.config.reader import Reading, read
from zerograph.init.preflight import idle_offloads
from zerograph.optim import from_config

_HEADINGS = {"honoured": "Honoured", "hint": "Hints, which change no result", "ignored": "Ignored"}


def run(arguments: argparse.Namespace) -> str:
    """Report the resolved config, the file's keys by kind, and what the script must supply."""
    world_size = arguments.world_size

    def review(fields: Mapping[str, Any]) -> list[str]:
        sizes = batch_sizes.problems_with(fields, world_size) if world_size else []
        return sizes + from_config.problems_in(fields)

    reading = read(arguments.file, review)
    config = reading.config.to_dict()
    if world_size:
        config.update(zip(batch_sizes.NAMES, batch_sizes.solve(config, world_size), strict=True))
    keys = {
        kind: {path: remark for path, (own, remark) in reading.keys.items() if own == kind}
        for kind in _HEADINGS
    }
    notes = _notes(reading)
    if arguments.format == "json":
        return json.dumps({"config": config, "keys": keys, "notes": notes}, indent=1, default=str)
    sections = {
        "Resolved config": {name: json.dumps(value, default=str) for name, value in config.items()},
        **{_HEADINGS[kind]: remarks for kind, remarks in keys.items()},
        "Notes": dict.fromkeys(notes, ""),
    }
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
    if config.gradient_clipping is None:
        is_auto = values.is_auto(reading.content.get("gradient_clipping"))
        unset = "'gradient_clipping' is 'auto', so nothing is clipped until it is set."
        notes.append(unset if is_auto else from_config.NO_CLIPPING)
    return notes
