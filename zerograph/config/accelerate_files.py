"""Translates Accelerate's config for DeepSpeed or FSDP into a DeepSpeed config."""

import copy
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from zerograph.config import values
from zerograph.config.files import load_file
from zerograph.errors import ConfigError, bad_value

_OWN_KEYS = "compute_environment", "distributed_type", "deepspeed_config", "fsdp_config"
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
)
# FSDP1's strategies, which it also numbers from 1. Each has a stage, and may shard inside nodes.
_STRATEGIES = {
    "full_shard": (3, False),
    "shard_grad_op": (2, False),
    "no_shard": (0, False),
    "hybrid_shard": (3, True),
    "hybrid_shard_zero2": (2, True),
}


def is_accelerates(content: Mapping[str, Any]) -> bool:
    """Whether this is what `accelerate config` writes."""
    return "zero_optimization" not in content and any(key in content for key in _OWN_KEYS)


def translate(content: Mapping[str, Any], source: str, folder: Path) -> dict[str, Any]:
    """Return the same settings as a DeepSpeed config. `folder` is where the file lies."""
    for name in ("deepspeed_config", "fsdp_config", "parallelism_config"):
        for key in getattr(_block(content, name), "repeated", ()):
            raise ConfigError(f"'{name}.{key}' appears twice. Keep one.")
    for key in getattr(content, "repeated", ()):
        raise ConfigError(f"'{key}' appears twice. Keep one.")
    implied = next((kind for kind in ("deepspeed", "fsdp") if content.get(f"{kind}_config")), None)
    kind = values.word(content.get("distributed_type", implied))
    if kind not in ("deepspeed", "fsdp"):
        raise ConfigError(
            f"{source} is a config of Accelerate that shards nothing. Set its 'distributed_type' "
            "to DEEPSPEED or FSDP, or pass a config with 'zero_optimization': {'stage': ...}."
        )
    config = _from_deepspeed(content, folder) if kind == "deepspeed" else _from_fsdp(content)
    for key in _block(content, "parallelism_config"):
        is_size = key.endswith(("tp_size", "cp_size", "sp_size"))
        if is_size and _read(content["parallelism_config"], key, values.count, 1) > 1:
            raise ConfigError(f"'{key}' is above 1, which a config cannot ask for. Set it to 1.")
    precision = values.word(content.get("mixed_precision"))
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


def _from_fsdp(content: Mapping[str, Any]) -> dict[str, Any]:
    """Read the settings that decide what is sharded. The others say how FSDP goes about it."""
    block, mesh = _block(content, "fsdp_config"), _block(content, "parallelism_config")
    older = _read(block, "fsdp_sharding_strategy", _strategy, _STRATEGIES["full_shard"])
    stage, inside_nodes = _read(block, "fsdp_reshard_after_forward", _resharding, older)
    own: dict[str, Any] = {}
    if inside_nodes:
        ranks = _read(content, "num_processes", values.count, 1)
        own["shard_size"] = max(1, ranks // (_read(content, "num_machines", values.count, 1) or 1))
    if _read(mesh, "parallelism_config_dp_replicate_size", values.count, 1) > 1:
        own["shard_size"] = _read(mesh, "parallelism_config_dp_shard_size", values.count, 1)
    if _read(block, "fsdp_activation_checkpointing", values.flag, False):
        own["memory_limit"] = "auto"
    zero: dict[str, Any] = {"stage": stage}
    if _read(block, "fsdp_offload_params", values.flag, False):
        offloaded = ["offload_optimizer", *["offload_param"] * (stage == 3)]
        zero |= {name: {"device": "cpu"} for name in offloaded}
    return {"zero_optimization": zero, "zerograph": own}


def _strategy(value: Any) -> tuple[int, bool]:
    numbered = {str(number): each for number, each in enumerate(_STRATEGIES.values(), 1)}
    if (strategy := (_STRATEGIES | numbered).get(values.word(value))) is None:
        raise values.Expected("true, false, or a strategy such as FULL_SHARD")
    return strategy


def _resharding(value: Any) -> tuple[int, bool]:
    is_flag = values.word(value) in ("true", "false")
    return (3 if values.flag(value) else 2, False) if is_flag else _strategy(value)


def _block(content: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    return _read(content, name, _mapping, {})  # type: ignore[no-any-return]


def _mapping(value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise values.Expected("a block of keys")
    return value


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
