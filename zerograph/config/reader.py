"""Turns a DeepSpeed-style dict or file into a `Config`, and notes what became of each key."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from zerograph.config import Config, accelerate_files, contradictions, expected_of, recipes, values
from zerograph.config.files import load_file, require_small
from zerograph.config.keys import KEYS, SCALING_FIELDS, Feature, Hint, Recipe, Sets, Switch, Table
from zerograph.errors import ConfigError, bad_value, shown

ConfigLike = Config | Mapping[str, Any] | str | os.PathLike[str] | None
Kind = Literal["honoured", "hint", "ignored"]

_OWN_BLOCK = "zerograph"


@dataclass
class Reading:
    """What a dict or file says.

    Attributes:
        keys: For each key's path, its kind and a remark.
        unknown: The top-level keys that are neither DeepSpeed's nor comments.
    """

    content: Mapping[str, Any]
    config: Config = field(default_factory=Config)
    keys: dict[str, tuple[Kind, str]] = field(default_factory=dict)
    unknown: list[str] = field(default_factory=list)


def read_config(config: ConfigLike) -> Config:
    """Return the `Config` that any accepted form of config stands for."""
    reading = read(config)
    # Past this function and its caller lies the user's line.
    warn_of_ignored(reading, stacklevel=3)
    return reading.config


def warn_of_ignored(reading: Reading, stacklevel: int) -> None:
    """Give the one warning for all unknown keys."""
    if reading.unknown:
        listed = ", ".join(f"'{key}'" for key in reading.unknown)
        message = f"The config's {listed}: not a key of DeepSpeed or zerograph, and ignored."
        warnings.warn(message, stacklevel=stacklevel + 1)


def read(config: ConfigLike, review: Callable[..., list[str]] | None = None) -> Reading:
    """Read any accepted form of config. `review` may find more problems in its fields."""
    if config is None or isinstance(config, Config):
        config = config or Config()
        if review and (problems := review(vars(config))):
            raise ConfigError.of(problems)
        return Reading({_OWN_BLOCK: config.to_dict()}, config)
    is_file = isinstance(config, str | os.PathLike)
    source, config = os.fspath(config) if is_file else "The config", load(config)  # type: ignore[arg-type]
    reader = _Reader(config)
    settings = reader.settings()
    _refuse_foreign(reader.reading, source, is_file)
    problems = reader.problems + contradictions(settings) + (review(settings) if review else [])
    if problems:
        raise ConfigError.of(list(dict.fromkeys(problems)), source)
    reader.reading.config = Config(**settings)
    return reader.reading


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


def _refuse_foreign(reading: Reading, source: str, is_file: bool) -> None:
    """Raise for another tool's config, which has no stage and so would train at stage 0."""
    keys = [str(key) for key in reading.content if not str(key).startswith("_")]
    if "zero_optimization" in keys or _OWN_BLOCK in keys:
        return
    foreign = [key for key in keys if key not in KEYS]
    if is_file and reading.unknown and 2 * len(foreign) > len(keys):
        raise ConfigError(
            f"{source} seems to be another tool's config: it has no 'zero_optimization', and most "
            f"of its keys are not DeepSpeed's, such as {shown(reading.unknown[0])}. Check the "
            "path, or add 'zero_optimization': {'stage': ...}."
        )


class _Reader:
    """Goes through all keys, whatever is wrong with some."""

    def __init__(self, content: Mapping[str, Any]) -> None:
        self.reading = Reading(content)
        self.problems = [f"'{path}' appears twice. Keep one." for path in _repeated(content, "")]
        # By field, with the path of the key that set it. The own block's are kept apart.
        self._set: dict[tuple[bool, str], tuple[Any, str]] = {}
        self._block(content, KEYS, "")

    def settings(self) -> dict[str, Any]:
        """The fields of the `Config`."""
        chosen = {name: found for (_, name), found in sorted(self._set.items())}
        for (own, name), (_, path) in self._set.items():
            if not own and chosen[name][1] != path:
                self._note(path, "ignored", f"'{chosen[name][1]}' wins")
        if all(chosen.get(name, (None,))[0] != "fp16" for name in ("precision", "torch_autocast")):
            for name in SCALING_FIELDS & chosen.keys():
                self._note(chosen.pop(name)[1], "ignored", "fp16 is off")
        return {"stage": 0} | {name: value for name, (value, _) in chosen.items()}

    def _block(self, block: Mapping[Any, Any], table: Table, prefix: str) -> None:
        for key, value in block.items():
            key, path = str(key), f"{prefix}{key}"
            try:
                if key.startswith("_"):
                    self._note(path, "ignored", "a comment")
                elif key in table:
                    self._key(path, value, table[key])
                else:
                    self._unknown(key, prefix, table)
            except values.Expected as expected:
                self.problems.append(bad_value(path, value, str(expected)))

    def _key(self, path: str, value: Any, use: Any) -> None:
        if values.is_unset(value) and not path.startswith(f"{_OWN_BLOCK}.memory_"):
            kind: Kind = "ignored" if isinstance(use, Feature | Switch) else "honoured"
            self._note(path, "hint" if isinstance(use, Hint) else kind, "the default")
        elif isinstance(use, Sets):
            self._assign(path, use.field, use.parse(value))
        elif isinstance(use, Hint):
            use.parse(value)
            self._note(path, "hint", "")
        elif isinstance(use, Feature):
            self._feature(path, value, use)
        elif isinstance(use, Switch):
            self._switch(path, value, use)
        elif path == "zero_optimization" and isinstance(value, bool | str):
            self._assign(path, "stage", int(values.flag(value)))
        elif not isinstance(value, Mapping):
            raise values.Expected("a {...} block of keys")
        elif isinstance(use, Recipe):
            self._recipe(path, value, use.field)
        else:
            self._block(value, use, f"{path}.")

    def _assign(self, path: str, name: str, value: Any) -> None:
        if value is None:
            self._note(path, "honoured", "off")
            return
        if expected := expected_of(name, value):
            raise values.Expected(expected)
        self._note(path, "honoured", f"sets {name}")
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

    def _feature(self, path: str, value: Any, feature: Feature) -> None:
        if feature.is_on(value):
            self.problems.append(
                f"'{path}' is not supported, and it is {shown(value)}. Switch it off or remove it."
            )
        self._note(path, "ignored", "switches on nothing that zerograph lacks")

    def _switch(self, path: str, value: Any, switch: Switch) -> None:
        fields = switch.sets(value)
        for name, setting in fields.items():
            self._assign(path, name, setting)
        if switch.keys is not None and isinstance(value, Mapping):
            # Keys of a block that is off are still checked for their spelling.
            keys = switch.keys if fields else dict.fromkeys(switch.keys, Hint())
            noted = dict(self.reading.keys)
            self._block(value, keys, f"{path}.")
            self.reading.keys = self.reading.keys if fields else noted
        if not fields:
            self._note(path, "ignored", "switches on nothing")

    def _recipe(self, path: str, block: Mapping[str, Any], name: str) -> None:
        recipe, clipping = recipes.tidy(name, block, path, self.problems)
        self._assign(path, name, recipe)
        if clipping:
            self._assign(f"{path}.params.max_grad_norm", "gradient_clipping", clipping)

    def _unknown(self, key: str, prefix: str, table: Table) -> None:
        path = prefix + key
        placements = [
            f"the '{name}' block" if name else "the top level"
            for name in ("", "zero_optimization", "fp16", "data_types", _OWN_BLOCK)
            if not isinstance(_table(name).get(key, Hint()), Hint) and key != "enabled"
        ]
        if placements:
            self.problems.append(f"'{path}' is in the wrong place. Move it into {placements[0]}.")
        elif prefix or values.closest(key, table):
            self.problems.append(values.unknown_key(path, table))
        else:
            self.reading.unknown.append(key)
            self._note(path, "ignored", "unknown")

    def _note(self, path: str, kind: Kind, remark: str) -> None:
        self.reading.keys[path] = kind, remark


def _table(name: str) -> Any:
    return KEYS[name] if name else KEYS


def _repeated(block: Any, prefix: str) -> Iterator[str]:
    repeated = map(str, getattr(block, "repeated", ()))
    yield from (prefix + key for key in repeated if not key.startswith("_"))
    for key, value in block.items():
        if isinstance(value, Mapping):
            yield from _repeated(value, f"{prefix}{key}.")
