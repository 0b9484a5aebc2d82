"""Turns a DeepSpeed-style dict or file into a `Config`, and notes what became of each key."""

import functools
import logging
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

from zerograph.config import Config, accelerate_files, contradictions, expected_of, recipes, values
from zerograph.config.files import load_file, repeated_keys, require_small
from zerograph.config.keys import KEYS, SCALING_FIELDS, Feature, Hint, Logs, Sets, Switch, Table
from zerograph.errors import ConfigError, bad_value, shown

ConfigLike = Config | Mapping[str, Any] | str | os.PathLike[str] | None
Kind = Literal["honoured", "hint", "ignored"]

_OWN_BLOCK = "zerograph"


def read_config(config: ConfigLike, *, is_final: bool = False) -> Config:
    """Return the `Config` that any accepted form of config stands for.

    With `is_final`, no engine will read the config afterwards.
    """
    reading = read(config)
    # Past this function and its caller lies the user's line.
    warn_of_ignored(reading, stacklevel=3)
    if is_final:
        name_idle_logs(reading, has_engine=False)
    return reading.config


def name_idle_logs(reading: "Reading", *, has_engine: bool) -> None:
    """Log the keys that ask for a log which nothing will write."""
    for key in reading.logs:
        if reading.keys[key][0] == "hint":
            _log_once(f"The config's '{key}' has no effect, since zerograph has no such log.")
        elif not has_engine:
            _log_once(
                f"The config's '{key}' has no effect without DeepSpeed's engine. Use zerograph "
                "run or deepspeed.initialize, or log what zerograph.metrics returns."
            )


@functools.cache
def _log_once(message: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        logging.getLogger("zerograph").warning(message)


def warn_of_ignored(reading: "Reading", stacklevel: int) -> None:
    """Give the one warning for all unknown keys."""
    if reading.unknown:
        listed = ", ".join(f"'{key}'" for key in reading.unknown)
        message = f"The config's {listed}: not a key of DeepSpeed or zerograph, and ignored."
        warnings.warn(message, stacklevel=stacklevel + 1)


def read(config: ConfigLike, review: Callable[..., list[str]] | None = None) -> "Reading":
    """Read any accepted form of config. `review` may find more problems in its fields."""
    if config is None or isinstance(config, Config):
        config = config or Config()
        if review and (problems := review(vars(config))):
            raise ConfigError.of(problems)
        return Reading({_OWN_BLOCK: config.to_dict()}, config)
    source = os.fspath(config) if isinstance(config, str | os.PathLike) else None
    reading = Reading(load(config), Config())
    settings = reading.settings()
    if source is not None:
        _refuse_foreign(reading, source)
    problems = reading.problems + contradictions(settings) + (review(settings) if review else [])
    if problems:
        raise ConfigError.of(list(dict.fromkeys(problems)), source or "The config")
    reading.config = Config(**settings)
    return reading


def load(config: Any) -> Mapping[str, Any]:
    """Return the keys of a dict or a file, with those of Accelerate's translated."""
    source, folder = "The config", Path()
    if isinstance(config, str | os.PathLike):
        source, folder, config = os.fspath(config), Path(config).parent, load_file(Path(config))
    if not isinstance(config, Mapping):
        raise ConfigError(
            f"The config is a {type(config).__name__}. Pass a zerograph.Config, "
            "a DeepSpeed-style dict, or the path of a DeepSpeed config file."
        )
    require_small(config, source)
    if accelerate_files.is_accelerates(config):
        return accelerate_files.translate(config, source, folder)
    return config


def _refuse_foreign(reading: "Reading", source: str) -> None:
    """Raise for another tool's file, which has no stage and so would train at stage 0."""
    keys = {str(key) for key in reading.content if not str(key).startswith("_")}
    is_foreign = reading.unknown and 2 * len(keys - KEYS.keys()) > len(keys)
    if is_foreign and keys.isdisjoint(("zero_optimization", _OWN_BLOCK)):
        raise ConfigError(
            f"{source} seems to be another tool's config: it has no 'zero_optimization', and most "
            f"of its keys are not DeepSpeed's, such as {shown(reading.unknown[0])}. Check the "
            "path, or add 'zero_optimization': {'stage': ...}."
        )


class Reading:
    """What a dict or file says."""

    def __init__(self, content: Mapping[str, Any], config: Config) -> None:
        self.content, self.config = content, config
        self.keys: dict[str, tuple[Kind, str]] = {}  # for each key's path, its kind and a remark
        self.unknown: list[str] = []  # the top-level keys that are neither DeepSpeed's nor comments
        self.logs: dict[str, Any] = {}  # the logging keys that are on, with their values
        self.problems = list(repeated_keys(content))
        # Each field's value, with the path of the key that set it. The own block's are kept apart.
        self._set: dict[tuple[bool, str], tuple[Any, str]] = {}

    def settings(self) -> dict[str, Any]:
        """Go through all keys, whatever is wrong with some, and return the `Config`'s fields."""
        self._block(self.content, KEYS, "")
        chosen = {name: found for (_, name), found in sorted(self._set.items())}
        for (own, name), (_, path) in self._set.items():
            if not own and chosen[name][1] != path:
                self.keys[path] = "ignored", f"'{chosen[name][1]}' wins"
        if all(chosen.get(name, (None,))[0] != "fp16" for name in ("precision", "torch_autocast")):
            for name in SCALING_FIELDS & chosen.keys():
                self.keys[chosen.pop(name)[1]] = "ignored", "fp16 is off"
        return {"stage": 0} | {name: value for name, (value, _) in chosen.items()}

    def _block(self, block: Mapping[Any, Any], table: Table, prefix: str) -> None:
        for key, value in block.items():
            key, path = str(key), f"{prefix}{key}"
            try:
                if key.startswith("_"):
                    self.keys[path] = "ignored", "a comment"
                elif key in table:
                    self._key(path, value, table[key])
                else:
                    self._unknown(key, prefix, table)
            except values.Expected as expected:
                self.problems.append(bad_value(path, value, str(expected)))

    def _key(self, path: str, value: Any, use: Any) -> None:
        if isinstance(use, Logs):
            self._logs(path, value, use)
        elif value is None and path == f"{_OWN_BLOCK}.max_skipped_steps":
            self._set[True, use.field], self.keys[path] = (None, path), ("honoured", "off")
        elif values.is_unset(value) and not path.startswith(f"{_OWN_BLOCK}.memory_"):
            kind: Kind = "ignored" if isinstance(use, Feature | Switch) else "honoured"
            self.keys[path] = "hint" if isinstance(use, Hint) else kind, "the default"
        elif isinstance(use, Sets) and use.field in ("optimizer", "scheduler"):
            recipe, clipping = recipes.tidy(use.field, values.block(value), path, self.problems)
            self._assign(path, use.field, recipe)
            if clipping:
                self._assign(f"{path}.params.max_grad_norm", "gradient_clipping", clipping)
        elif isinstance(use, Sets):
            self._assign(path, use.field, use.parse(value))
        elif isinstance(use, Hint):
            use.parse(value)
            self.keys[path] = "hint", ""
        elif isinstance(use, Feature):
            if use.is_on(value):
                problem = f"'{path}' is not supported, and it is {shown(value)}."
                self.problems.append(f"{problem} Switch it off or remove it.")
            self.keys[path] = "ignored", "switches on nothing that zerograph lacks"
        elif isinstance(use, Switch):
            self._switch(path, value, use)
        elif path == "zero_optimization" and isinstance(value, bool | str):
            self._assign(path, "stage", int(values.flag(value)))
        else:
            self._block(values.block(value), use, f"{path}.")

    def _assign(self, path: str, name: str, value: Any) -> None:
        if value is None:
            self.keys[path] = "honoured", "off"
            return
        if expected := expected_of(name, value):
            raise values.Expected(expected)
        self.keys[path] = "honoured", f"sets {name}"
        place = path.startswith(f"{_OWN_BLOCK}."), name
        earlier, other = self._set.setdefault(place, (value, path))
        if name == "leaf_modules" and other != path:
            self._set[place] = [*earlier, *value], other
        elif earlier != value and name == "precision":
            self.problems.append(f"'{other}' and '{path}' are both true. Switch one off.")
        elif earlier != value:
            self.problems.append(
                f"'{other}' is {shown(earlier)} and '{path}' is {shown(value)}, but they are "
                "one setting. Keep one."
            )

    def _logs(self, path: str, value: Any, logs: Logs) -> None:
        self.keys[path] = ("hint", "") if logs.is_hint else ("honoured", "by the engine")
        if values.is_unset(value):
            return
        if callable(logs.use):
            if setting := logs.use(value):
                self.logs[path] = setting
            return
        block = value if isinstance(value, Mapping) else {"enabled": value}
        if not values.is_on(block.get("enabled")):
            return
        self.logs[path] = settings = {}
        for key, given in () if logs.is_hint else block.items():
            try:
                if key in logs.use and not values.is_unset(given):
                    settings[key] = logs.use[key](given)
                elif key not in (*logs.use, "enabled") and not str(key).startswith("_"):
                    self.problems.append(values.unknown_key(f"{path}.{key}", logs.use))
            except values.Expected as expected:
                self.problems.append(bad_value(f"{path}.{key}", given, str(expected)))

    def _switch(self, path: str, value: Any, switch: Switch) -> None:
        fields = switch.sets(value)
        for name, setting in fields.items():
            self._assign(path, name, setting)
        if switch.keys is not None and isinstance(value, Mapping):
            # Keys of a block that is off are still checked for their spelling.
            keys = switch.keys if fields else dict.fromkeys(switch.keys, Hint())
            noted = dict(self.keys)
            self._block(value, keys, f"{path}.")
            self.keys = self.keys if fields else noted
        if not fields:
            self.keys[path] = "ignored", "switches on nothing"

    def _unknown(self, key: str, prefix: str, table: Table) -> None:
        path = prefix + key
        for name in ("", "zero_optimization", "fp16", "data_types", _OWN_BLOCK):
            block: Any = KEYS[name] if name else KEYS
            if not isinstance(block.get(key, Hint()), Hint | Logs) and key != "enabled":
                place = f"the '{name}' block" if name else "the top level"
                self.problems.append(f"'{path}' is in the wrong place. Move it into {place}.")
                return
        if prefix or values.closest(key, table):
            self.problems.append(values.unknown_key(path, table))
        else:
            self.unknown.append(key)
            self.keys[path] = "ignored", "unknown"
