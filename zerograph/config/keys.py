"""Every key of a DeepSpeed config, and what zerograph does with it."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from zerograph.config import FIELDS, RULES, values
from zerograph.config.values import Expected, Parser, dtype, flag, is_unset, names, number, word


class Sets(NamedTuple):
    """An honoured key. If its parser returns `None`, the field is left alone."""

    field: str
    parse: Parser


class Hint(NamedTuple):
    """A key that changes no result."""

    parse: Parser = values.anything


class Logs(NamedTuple):
    """A key of the engine's logging: a value, or a block with these keys that `enabled` turns on.

    With `is_hint`, zerograph writes no such log.
    """

    use: Parser | Mapping[str, Parser]
    is_hint: bool = False


class Feature(NamedTuple):
    """A key that is refused when it is on."""

    is_on: Callable[[Any], bool]


class Switch(NamedTuple):
    """A block that sets fields as a whole. Its own keys count only if it sets any."""

    sets: Callable[[Any], Mapping[str, Any]]
    keys: "Table | None" = None


Table = Mapping[str, "Sets | Hint | Logs | Feature | Switch | Table"]


def _hints(keys: str, parse: Parser = values.anything) -> dict[str, Hint]:
    return dict.fromkeys(keys.split(), Hint(parse))


def _features(keys: str, is_on: Callable[[Any], bool]) -> dict[str, Feature]:
    return dict.fromkeys(keys.split(), Feature(is_on))


def _sets(field: str) -> Sets:
    return Sets(field, RULES[field]["parse"])


def _same(fields: str) -> dict[str, Sets]:
    """Return the keys that have their fields' names."""
    return {field: _sets(field) for field in fields.split()}


def _switches(block: Mapping[str, Any]) -> Iterator[bool]:
    if "enabled" in block:
        yield values.is_on(block["enabled"])
        return
    for key, value in block.items():
        if isinstance(value, Mapping):
            yield from _switches(value)
        elif key in ("autotp_size", "tp_size", "autoep_size", "stages") and not is_unset(value):
            yield _above_one(value)


def _switched_on(value: Any) -> bool:
    """Whether a feature is on whose block needs an entry such as `enabled` to switch it on."""
    return any(_switches(value)) if isinstance(value, Mapping) else flag(value)


def _present(value: Any) -> bool:
    """Whether a feature is on whose block switches it on unless an entry says otherwise."""
    return all(_switches(value)) if isinstance(value, Mapping) else flag(value)


def _above_one(value: Any) -> bool:
    return number(value) > 1


def _offload(field: str, path_field: str, ratio: Sets | Hint) -> Switch:
    """Describe the block `offload_optimizer` or `offload_param`."""

    def sets(value: Any) -> dict[str, Any]:
        device = value.get("device") if isinstance(value, Mapping) else value
        if not is_unset(device) and word(device) not in ("none", "false", "cpu", "nvme"):
            raise Expected("a block whose 'device' is 'none', 'cpu' or 'nvme'")
        return {field: word(device)} if word(device) in ("cpu", "nvme") else {}

    keys = {"device": _sets(field), "nvme_path": _sets(path_field), "ratio": ratio}
    keys |= _hints("buffer_count buffer_size max_in_cpu cpuadam_cores_perc", number)
    keys |= _hints("pin_memory pipeline_read pipeline_write fast_init super_offload", flag)
    return Switch(sets, keys)


def _if_on(field: str, setting: str) -> Sets:
    """Return a switch that sets the field to this, or else leaves it alone."""
    return Sets(field, lambda value: setting if flag(value) else None)


def _compile_offloads(value: Any) -> dict[str, Any]:
    block = value if isinstance(value, Mapping) else {}
    if any(name in word(block.get("passes")) for name in ("autosp", "autotp")):
        raise Expected("a block without 'autosp' and 'autotp' passes, which are not supported")
    meanings: dict[str, dict[str, Any]] = {
        "offload_activation": {"offload_activations": True},
        "offload_opt_states": {"offload_optimizer": "cpu", "offload_update": "device"},
        "offload_parameters": {"offload_param": "cpu"},
    }
    asked = (key for key in meanings if values.is_on(block.get(key)))
    return {field: setting for key in asked for field, setting in meanings[key].items()}


def _autocast(value: Any) -> dict[str, Any]:
    if not _switched_on(value):
        return {}
    given = value.get("dtype") if isinstance(value, Mapping) else None
    return {"torch_autocast": "fp16" if is_unset(given) else dtype(given)}


def _number_or(zero: str) -> Parser:
    """Return the parser of a number, for which this word stands for 0."""
    return lambda value: 0 if word(value) == zero else number(value)


def _group_size(value: Any) -> int | None:
    return values.integer(value) if _above_one(value) else None


_ZENFLOW: Table = {
    "enabled": _sets("zenflow"),
    **_same("select_strategy select_interval steps_per_epoch topk_ratio"),
    **_same("update_interval auto_ratio overlap_step full_warm_up_rounds"),
    **_hints("offload", flag),
    **_hints("pt_reserved_cores_perc", number),
}

# Each key may also be written with the prefix `stage3_`.
_ZERO: Table = {
    "stage": _sets("stage"),
    "param_persistence_threshold": _sets("persistence_threshold"),
    "zero_hpz_partition_size": Sets("hpz_partition_size", _group_size),
    "mics_shard_size": Sets("shard_size", _group_size),
    "zero_quantized_weights": _sets("quantized_weights"),
    "zero_quantized_gradients": _sets("quantized_gradients"),
    "leaf_module": {k: Sets("leaf_modules", names) for k in ("classes", "names", "name_suffixes")},
    **_hints(
        """allgather_bucket_size reduce_bucket_size prefetch_bucket_size sub_group_size
        max_live_parameters max_reuse_distance model_persistence_threshold
        module_granularity_threshold""",
        number,
    ),
    **_hints(
        """allgather_partitions overlap_comm reduce_scatter contiguous_gradients
        round_robin_gradients gather_16bit_weights_on_model_save gather_fp16_weights_on_model_save
        use_all_reduce_for_fetch_params use_multi_rank_bucket_allreduce allgather_sequential
        memory_efficient_linear ignore_unused_parameters load_from_fp32_weights elastic_checkpoint
        legacy_stage1 cpu_offload_use_pin_memory override_module_apply log_trace_cache_warnings
        pipeline_loading_checkpoint mics_hierarchical_params_gather compute_grad_norm
        retain_gpu_grad_partition_until_step parameter_alignment enable_sanity_checks
        save_muon_momentum_buffer_in_memory""",
        flag,
    ),
    "offload_optimizer": _offload("offload_optimizer", "nvme_path", _sets("offload_ratio")),
    "offload_param": _offload("offload_param", "param_nvme_path", Hint(number)),
    "zenflow": Switch(lambda value: {"zenflow": True} if _present(value) else {}, _ZENFLOW),
    "cpu_offload": _if_on("offload_optimizer", "cpu"),
    **dict.fromkeys(("cpu_offload_param", "cpu_offload_params"), _if_on("offload_param", "cpu")),
    **_features("reflow zeropp_loco_param", _present),
    **_features("zero_quantized_nontrainable_weights", flag),
}

_SCALING = {
    "loss_scale": Sets("loss_scale", _number_or("dynamic")),
    **_same("min_loss_scale initial_scale_power loss_scale_window"),
    **_same("hysteresis consecutive_hysteresis"),
}
SCALING_FIELDS = frozenset(_SCALING)

_DTYPE_HINTS = _hints("auto_cast immediate_grad_update check_grad_overflow check_overflow", flag)

_BF16: Table = {
    "enabled": _if_on("precision", "bf16"),
    **_DTYPE_HINTS,
    **_hints(" ".join(_SCALING)),
    **_features("bf16_master_weights_and_grads bf16_optimizer_states", flag),
}

_LOOP: Table = {
    **_same("train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps"),
    **_same("dataloader_drop_last managed_gradient_accumulation communication_data_type"),
    "gradient_clipping": Sets("gradient_clipping", _number_or("false")),
    **_same("optimizer scheduler"),
}

_FILES = dict.fromkeys(("output_path", "job_name"), values.text)
_LOGGING: Table = {
    "steps_per_print": Logs(number),
    "wall_clock_breakdown": Logs(flag),
    "flops_profiler": Logs(
        {"detailed": flag, "output_file": values.text, "recompute_fwd_factor": number}
        | dict.fromkeys(("profile_step", "module_depth", "top_modules"), values.integer)
    ),
    "csv_monitor": Logs(_FILES),
    "tensorboard": Logs(_FILES),
    "wandb": Logs(dict.fromkeys(("team", "group", "project"), values.text)),
    **dict.fromkeys(("memory_breakdown", "dump_state"), Logs(flag, is_hint=True)),
    **dict.fromkeys(("comet", "comms_logger", "monitor_config"), Logs({}, is_hint=True)),
    "log_level": Logs(values.anything, is_hint=True),
}

KEYS: Table = {
    **_LOOP,
    **_LOGGING,
    "zerograph": {**_same(" ".join(FIELDS)), **_LOOP, **_SCALING},
    "zero_optimization": {**_ZERO, **{f"stage3_{key}": use for key, use in _ZERO.items()}},
    "bf16": _BF16,
    "bfloat16": _BF16,
    "fp16": {
        "enabled": _if_on("precision", "fp16"),
        **_SCALING,
        **_DTYPE_HINTS,
        **_features("fp16_master_weights_and_grads", flag),
    },
    "data_types": {
        **_same("grad_accum_dtype"),
        **_features("param_dtype buffer_dtype keep_in_fp32_modules", bool),
    },
    **_hints("gradient_predivide_factor data_parallel_size", number),
    **_hints(
        """disable_allgather prescale_gradients sparse_gradients zero_allow_untested_optimizer
        zero_force_ds_cpu_optimizer graph_harvesting disable_python_gc
        use_data_before_expert_parallelism""",
        flag,
    ),
    **_hints(
        """activation_checkpointing aio checkpoint comms_config timers vocabulary_size
        seq_parallel_communication_data_type"""
    ),
    **_features(
        """tensor_parallel pipeline expert_parallel amp hybrid_engine
        compression_training quantize_training progressive_layer_drop curriculum_learning
        data_efficiency elasticity autotuning eigenvalue nebula datastates""",
        _switched_on,
    ),
    **_features("fp8 sparse_attention weight_quantization", _present),
    "sequence_parallel_size": Sets("sequence_parallel_size", lambda value: _group_size(value) or 1),
    "compile": Switch(_compile_offloads),
    **_features("gradient_allreduce_op", lambda value: word(value) != "mean"),
    "torch_autocast": Switch(_autocast, _hints("enabled dtype lower_precision_safe_modules")),
    # TRL writes these into the top level, where DeepSpeed does not read them either.
    **_hints(
        """zero_optimization.reduce_bucket_size zero_optimization.stage3_prefetch_bucket_size
        zero_optimization.stage3_param_persistence_threshold"""
    ),
}
