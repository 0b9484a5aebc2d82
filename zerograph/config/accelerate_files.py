"""Translates Accelerate's config, or the Trainer's settings for FSDP, into a DeepSpeed config."""

import copy
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from zerograph.config import values
from zerograph.config.files import load_file, repeated_keys
from zerograph.errors import ConfigError, bad_value

_OWN_KEYS = "compute_environment", "distributed_type", "deepspeed_config", "fsdp_config", "fsdp"
# The keys of `deepspeed_config`, with their places in a DeepSpeed config.
_DEEPSPEED_PLACES = {
    "zero_stage": "zero_optimization.stage",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "gradient_clipping",
    "offload_optimizer_device": "zero_optimization.offload_optimizer.device",
    "offload_optimizer_nvme_path": "zero_optimization.offload_optimizer.nvme_path",
    "offload_param_device": "zero_optimization.offload_param.device",
    "offload_param_nvme_path": "zero_optimization.offload_param.nvme_path",
    "zero3_save_16bit_model": "zero_optimization.stage3_gather_16bit_weights_on_model_save",
}
_DEEPSPEED_HINTS = (
    *("deepspeed_config_file", "deepspeed_moe_layer_cls_names", "zero3_init_flag"),
    *("deepspeed_hostfile", "deepspeed_multinode_launcher"),
    *("deepspeed_inclusion_filter", "deepspeed_exclusion_filter"),
    "seq_parallel_communication_data_type",
)
# FSDP1's strategies, which it also numbers from 1. Each has a stage, and may shard inside nodes.
_STRATEGIES = {
    "full_shard": (3, False),
    "shard_grad_op": (2, False),
    "no_shard": (0, False),
    "hybrid_shard": (3, True),
    "hybrid_shard_zero2": (2, True),
}
# The keys of `fsdp_config` that decide what is sharded. The others say how FSDP goes about it.
_FSDP_KEYS = (
    *("sharding_strategy", "reshard_after_forward", "activation_checkpointing"),
    *("offload_params", "cpu_offload"),
)
# The Trainer also reads `fsdp_config` from a file of its own, which has keys such as these.
_FSDP_MARKS = (
    *("sharding_strategy", "reshard_after_forward", "auto_wrap_policy", "state_dict_type"),
    *("transformer_layer_cls_to_wrap", "backward_prefetch", "cpu_ram_efficient_loading"),
)


def is_accelerates(content: Mapping[str, Any]) -> bool:
    """Whether this is what `accelerate config` writes, or the Trainer's settings for FSDP."""
    is_known = any(key in content for key in _OWN_KEYS) or _is_fsdp_block(content)
    return "zero_optimization" not in content and is_known


def translate(content: Mapping[str, Any], source: str, folder: Path) -> dict[str, Any]:
    """Return the same settings as a DeepSpeed config. `folder` is where the file lies."""
    for problem in repeated_keys(content):
        raise ConfigError(problem)
    if _is_fsdp_block(content):
        content = {"fsdp_config": content, "zerograph": content.get("zerograph")}
    implied = "fsdp" if content.get("fsdp_config") or content.get("fsdp") else None
    implied = "deepspeed" if content.get("deepspeed_config") else implied
    kind = values.word(content.get("distributed_type", implied))
    if kind not in ("deepspeed", "fsdp"):
        raise ConfigError(
            f"{source} is a config of Accelerate that shards nothing. Set its 'distributed_type' "
            "to DEEPSPEED or FSDP, or pass a config with 'zero_optimization': {'stage': ...}."
        )
    config = _from_deepspeed(content, folder) if kind == "deepspeed" else _from_fsdp(content)
    for key in _block(content, "parallelism_config"):
        is_size = key.endswith(("tp_size", "cp_size"))
        if is_size and _read(content["parallelism_config"], key, values.count, 1) > 1:
            raise ConfigError(f"'{key}' is above 1, which a config cannot ask for. Set it to 1.")
    mesh = _Prefixed(content, "parallelism_config", "parallelism_config_")
    if (size := mesh.read("sp_size", values.count, 1)) > 1:
        if (backend := mesh.read("sp_backend", values.word, "deepspeed")) != "deepspeed":
            raise ConfigError(bad_value(mesh.keys["sp_backend"], backend, "'deepspeed'"))
        _fill(config, "sequence_parallel_size", size)
        if _read(config, "sequence_parallel_size", values.count, 1) != size:
            raise ConfigError(
                f"'{mesh.keys['sp_size']}' is {size}, and the DeepSpeed file has another "
                "'sequence_parallel_size'. Keep one."
            )
    flagged = (name for name in ("bf16", "fp16") if _read(content, name, values.flag, False))
    precision = values.word(content.get("mixed_precision", next(flagged, None)))
    if precision in ("bf16", "fp16"):
        _fill(config, f"{precision}.enabled", True)
    elif precision not in ("no", "false", "none"):
        raise ConfigError(bad_value("mixed_precision", precision, "'no', 'bf16' or 'fp16'"))
    if "zerograph" in content:
        config["zerograph"] = {**config.get("zerograph", {}), **_block(content, "zerograph")}
    return config


def _from_deepspeed(content: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    block = _block(content, "deepspeed_config")
    for key in block.keys() - {*_DEEPSPEED_PLACES, *_DEEPSPEED_HINTS}:
        known = [*_DEEPSPEED_PLACES, *_DEEPSPEED_HINTS]
        raise ConfigError(values.unknown_key(f"deepspeed_config.{key}", known))
    config: dict[str, Any] = {}
    if name := block.get("deepspeed_config_file"):
        # Accelerate looks for it from the working directory.
        path = Path(str(name)).expanduser()
        config = copy.deepcopy(load_file(path if path.exists() else folder / path))  # type: ignore[arg-type]
    for key, place in _DEEPSPEED_PLACES.items():
        if values.word(block.get(key)) != "none":
            _fill(config, place, block[key])
    _fill(config, "zero_optimization.stage", 2)
    if leaves := block.get("deepspeed_moe_layer_cls_names"):
        names = [name.strip() for name in str(leaves).split(",")]
        _fill(config, "zero_optimization.leaf_module.classes", names)
    return config


def _is_fsdp_block(content: Mapping[str, Any]) -> bool:
    is_marked = any(str(key).startswith("fsdp_") or key in _FSDP_MARKS for key in content)
    return is_marked and not any(key in content for key in _OWN_KEYS)


def _from_fsdp(content: Mapping[str, Any]) -> dict[str, Any]:
    block = _Prefixed(content, "fsdp_config", "fsdp_")
    mesh = _Prefixed(content, "parallelism_config", "parallelism_config_")
    for name, key in block.keys.items():
        if name not in _FSDP_KEYS and values.closest(name, _FSDP_KEYS):
            known = [key.removesuffix(name) + each for each in _FSDP_KEYS]
            raise ConfigError(values.unknown_key(f"fsdp_config.{key}", known))
    strategy, offloads = _read(content, "fsdp", _options, (_STRATEGIES["full_shard"], False))
    strategy = block.read("sharding_strategy", _strategy, strategy)
    stage, inside_nodes = block.read("reshard_after_forward", _resharding, strategy)
    own: dict[str, Any] = {}
    if mesh.read("dp_replicate_size", values.count, 1) > 1:
        own["shard_size"] = mesh.read("dp_shard_size", values.count, 1)
    elif inside_nodes and "shard_size" not in _block(content, "zerograph"):
        own["shard_size"] = _node_size(content)
    if block.read("activation_checkpointing", values.flag, False):
        own["memory_limit"] = "auto"
    zero: dict[str, Any] = {"stage": stage}
    if block.read("offload_params", values.flag, block.read("cpu_offload", values.flag, offloads)):
        offloaded = ["offload_optimizer", *["offload_param"] * (stage == 3)]
        zero |= {name: {"device": "cpu"} for name in offloaded}
    return {"zero_optimization": zero, "zerograph": own}


class _Prefixed:
    """A block whose keys have a prefix in Accelerate's files, and need none in the Trainer's."""

    def __init__(self, content: Mapping[str, Any], name: str, prefix: str) -> None:
        self._block = block = _block(content, name)
        self.keys: dict[str, str] = {}  # each key as it is written, by its name without the prefix
        for key in filter(lambda key: isinstance(key, str) and not key.startswith("_"), block):
            first = self.keys.setdefault(key.removeprefix(prefix), key)
            if values.word(block[first]) != values.word(block[key]):
                raise ConfigError(f"'{name}.{first}' and '{name}.{key}' differ. Keep one.")

    def read(self, name: str, parse: Callable[[Any], Any], default: Any) -> Any:
        return _read(self._block, self.keys.get(name, name), parse, default)


def _node_size(content: Mapping[str, Any]) -> int:
    if ranks := _read(content, "num_processes", values.count, 0):
        return max(1, int(ranks // (_read(content, "num_machines", values.count, 1) or 1)))
    if not (launched := os.environ.get("LOCAL_WORLD_SIZE", "")).isdecimal():
        raise ConfigError(
            "Hybrid sharding needs the number of ranks in a node, which neither the config nor "
            "torchrun gives here. Add 'zerograph': {'shard_size': ...}."
        )
    return int(launched)


def _options(value: Any) -> tuple[tuple[int, bool], bool]:
    """Read the Trainer's `fsdp`, such as "full_shard offload", as a strategy and an offload."""
    listed = value if isinstance(value, list | tuple) else str(value).split()
    words = set(map(values.word, listed)) - {"true", "false", "auto_wrap"}
    strategies = words - {"offload"} or {"full_shard"}
    if len(strategies) > 1 or not strategies <= _STRATEGIES.keys():
        raise values.Expected("true, or one strategy and its options, as in 'full_shard offload'")
    return _STRATEGIES[strategies.pop()], "offload" in words


def _strategy(value: Any) -> tuple[int, bool]:
    numbered = {str(number): each for number, each in enumerate(_STRATEGIES.values(), 1)}
    if (strategy := (_STRATEGIES | numbered).get(values.word(value))) is None:
        raise values.Expected("true, false, or a strategy such as FULL_SHARD")
    return strategy


def _resharding(value: Any) -> tuple[int, bool]:
    is_flag = values.word(value) in ("true", "false")
    return (3 if values.flag(value) else 2, False) if is_flag else _strategy(value)


def _block(content: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    return _read(content, name, values.block, {})  # type: ignore[no-any-return]


def _read(block: Mapping[str, Any], key: str, parse: Callable[[Any], Any], default: Any) -> Any:
    try:
        return default if values.is_unset(block.get(key)) else parse(block[key])
    except values.Expected as expected:
        raise ConfigError(bad_value(key, block[key], str(expected))) from None


def _fill(config: dict[str, Any], place: str, value: Any) -> None:
    """Set a key that is missing or "auto". As in Accelerate, the DeepSpeed file's value wins."""
    *names, key = place.split(".")
    block: Any = config
    for name in names:
        block = block.setdefault(name, {}) if isinstance(block, dict) else None
    if isinstance(block, dict) and values.is_unset(block.get(key)):
        block[key] = value
