"""Turns a DeepSpeed-style dict or file into a `Config`."""

import dataclasses
import difflib
import json
import os
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from zerograph.config import Config
from zerograph.errors import ConfigError
from zerograph.front import config_keys as keys

ConfigLike = Config | Mapping[str, Any] | str | os.PathLike[str] | None

_FIELDS = tuple(field.name for field in dataclasses.fields(Config))


def read_config(config: ConfigLike) -> Config:
    """Return the `Config` that any accepted form of config stands for."""
    if config is None:
        return Config()
    if isinstance(config, Config):
        return config
    if isinstance(config, str | os.PathLike):
        config = load_file(Path(config))
    if not isinstance(config, Mapping):
        raise ConfigError(
            f"The config is a {type(config).__name__}. Pass a zerograph.Config, "
            "a DeepSpeed-style dict, or the path of a DeepSpeed config file."
        )
    settings = {"stage": 0, **_zero(config), **_precision(config), **_own_block(config)}
    resolved = Config(**settings)
    _review_other_keys(config)
    return resolved


def read_loop(config: Mapping[str, Any], world_size: int) -> tuple[int | None, int | None, int]:
    """The micro-batch and micro-steps that a config gives, and its optimizer's states a master."""
    names = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
    given = [config.get(name) for name in names]
    whole, batch, steps = (
        None if value is None or _is_auto(value) else _count(name, value)
        for name, value in zip(names, given, strict=True)
    )
    # A file is written for one world size, and may be tried here at others.
    if whole and not batch:
        batch = max(1, whole // (world_size * (steps or 1)))
    if whole and batch and not steps:
        steps = max(1, whole // (world_size * batch))
    optimizer = _block(config, "optimizer")
    kind, settings = str(optimizer.get("type", "")).lower(), _block(optimizer, "params")
    momentum = settings.get("momentum") not in (None, 0, "auto")
    states = {"sgd": momentum, "rmsprop": 1 + momentum, "adagrad": 1, "lion": 1}
    return batch, steps, int(states.get(kind, 2 + (settings.get("amsgrad") is True)))


def load_file(path: Path) -> dict[str, Any]:
    """The keys in a DeepSpeed config file."""
    # Loaded here, so that a checkout runs without it where nothing can be installed.
    import hjson

    def without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        block: dict[str, Any] = {}
        for key, value in pairs:
            if key in block:
                raise ConfigError(f"'{key}' appears twice in {path}. Keep one.")
            block[key] = value
        return block

    try:
        raw = path.expanduser().read_bytes()
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    text = raw.decode(json.detect_encoding(raw), errors="replace")
    try:
        content = hjson.loads(text, object_pairs_hook=without_duplicates)
    except (hjson.HjsonDecodeError, IndexError) as error:
        raise ConfigError(f"{path} is not JSON or Hjson: {error}. Mend the file.") from None
    if not isinstance(content, dict) or not (content or "{" in text):
        raise ConfigError(f"{path} holds no settings. It should be one {{...}} block of keys.")
    return content


def _zero(config: Mapping[str, Any]) -> dict[str, Any]:
    value = config.get("zero_optimization")
    if isinstance(value, bool | str):
        return {"stage": int(_flag("zero_optimization", value))}
    known = keys.ZERO_HONOURED | keys.ZERO_HINTS | keys.ZERO_UNSUPPORTED
    settings: dict[str, Any] = {}
    for key, value in _block(config, "zero_optimization").items():
        path, name = f"zero_optimization.{key}", key.removeprefix("stage3_")
        if name not in known:
            raise _unknown(path, key, known | {f"stage3_{other}" for other in known})
        if name in keys.ZERO_UNSUPPORTED:
            _require_off(path, value)
        elif name == "leaf_module":
            settings["leaf_modules"] = _leaves(path, _block({path: value}, path))
        elif name in keys.ZERO_HONOURED and not _is_auto(value):
            settings["stage" if name == "stage" else "persistence_threshold"] = _count(path, value)
    return settings


def _leaves(path: str, block: Mapping[str, Any]) -> list[type | str]:
    leaves: list[type | str] = []
    for key, value in block.items():
        if key not in keys.LEAF_LISTS:
            raise _unknown(f"{path}.{key}", key, keys.LEAF_LISTS)
        names = value if isinstance(value, list | tuple) else [] if value is None else [value]
        if not all(isinstance(name, type | str) for name in names):
            raise ConfigError(f"'{path}.{key}' is {value!r}. Set it to a list of names.")
        # A suffix may begin with its dot.
        leaves += (name.removeprefix(".") if isinstance(name, str) else name for name in names)
    return leaves


def _precision(config: Mapping[str, Any]) -> dict[str, Any]:
    enabled = set()
    for name, precision in (("bf16", "bf16"), ("bfloat16", "bf16"), ("fp16", "fp16")):
        for key, value in _block(config, name).items():
            if key == "enabled":
                if _flag(f"{name}.enabled", value):
                    enabled.add(precision)
            elif key not in keys.PRECISION_HINTS:
                raise _unknown(f"{name}.{key}", key, {"enabled", *keys.PRECISION_HINTS})
    if len(enabled) > 1:
        raise ConfigError("'bf16.enabled' and 'fp16.enabled' are both true. Switch one off.")
    if "fp16" in enabled:
        _warn("zerograph.compile does not scale the loss in fp16. Scale it, or use bf16.")
    return {"precision": enabled.pop()} if enabled else {}


def _own_block(config: Mapping[str, Any]) -> dict[str, Any]:
    settings = {}
    for key, value in _block(config, "zerograph").items():
        path = f"zerograph.{key}"
        if key not in _FIELDS:
            raise _unknown(path, key, _FIELDS)
        if _is_auto(value):
            if key != "memory_budget":
                continue
            value = "auto"
        elif key == "timeout":
            value = _number(path, value)
        elif key in ("stage", "persistence_threshold", "prefetch"):
            value = _count(path, value)
        settings[key] = value
    return settings


def _review_other_keys(config: Mapping[str, Any]) -> None:
    known = keys.HONOURED | keys.LOOP | keys.HINTS | keys.UNSUPPORTED
    ignored = []
    for key, value in _entries(config).items():
        if key in keys.UNSUPPORTED:
            _require_off(key, value)
        elif key in keys.LOOP:
            if not _is_auto(value) and value:
                ignored.append(f"'{key}' (your training loop does this)")
        elif key in _FIELDS:
            raise ConfigError(f"'{key}' is at the top level. Move it into the 'zerograph' block.")
        elif key not in known:
            if _closest(key, known):
                raise _unknown(key, key, known)
            ignored.append(f"'{key}' (unknown)")
    if ignored:
        _warn(f"zerograph.compile does not apply {', '.join(ignored)}.")


def _entries(block: Mapping[Any, Any]) -> dict[str, Any]:
    """The block without its comments, which are the keys that start with an underscore."""
    return {str(key): value for key, value in block.items() if not str(key).startswith("_")}


def _block(config: Mapping[str, Any], name: str) -> dict[str, Any]:
    block = config.get(name)
    if block is not None and not isinstance(block, Mapping):
        raise ConfigError(f"'{name}' is {block!r}. Write it as a {{...}} block of keys.")
    return _entries(block or {})


def _is_auto(value: Any) -> bool:
    return isinstance(value, str) and value.strip().lower() == "auto"


def _flag(path: str, value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "1", "false", "0", "auto"):
        raise ConfigError(f"'{path}' is {value!r}. Set it to true or false.")
    return word in ("true", "1")


def _number(path: str, value: Any) -> float:
    try:
        return float(str(value))
    except ValueError:
        raise ConfigError(f"'{path}' is {value!r}. Set it to a number.") from None


def _count(path: str, value: Any) -> int:
    number = _number(path, value)
    if number < 0 or not number.is_integer():
        raise ConfigError(f"'{path}' is {value!r}. Set it to a whole number, 0 or more.")
    return int(number)


def _is_on(path: str, value: Any) -> bool:
    if isinstance(value, Mapping):
        for switch in ("enabled", "device", "autotp_size", "tp_size", "stages", "grad_accum_dtype"):
            if switch in value:
                return _is_on(switch, value[switch])
        # An offload block is off without a device, and a ZenFlow block is on by being there.
        return path.endswith("zenflow") or (bool(value) and "offload" not in path)
    off = {"none", "auto", "false", "0", "fp32"}
    if path.endswith(("_size", "stages")):
        off |= {"1", "-1"}
    return str(value).strip().lower().removesuffix(".0") not in off


def _require_off(path: str, value: Any) -> None:
    if _is_on(path, value):
        raise ConfigError(f"'{path}' is not supported. Switch it off or remove it.")


def _closest(key: str, known: Collection[str]) -> str | None:
    return next(iter(difflib.get_close_matches(key.strip().lower(), known, n=1, cutoff=0.75)), None)


def _unknown(path: str, key: str, known: Collection[str]) -> ConfigError:
    closest = _closest(key, known)
    remedy = f"Did you mean '{closest}'?" if closest else "Remove it."
    return ConfigError(f"'{path}' is not a known key. {remedy}")


def _warn(message: str) -> None:
    # Past this function, its caller, read_config and compile lies the user's line.
    warnings.warn(message, stacklevel=5)
