"""The keys of a DeepSpeed config, sorted by what zerograph does with them."""


def _keys(names: str) -> frozenset[str]:
    return frozenset(names.split())


HONOURED = _keys("zero_optimization bf16 bfloat16 fp16 zerograph")

# These describe the training loop, which stays the caller's under `zerograph.compile`.
LOOP = _keys("optimizer scheduler gradient_clipping")

HINTS = _keys("""
    train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps
    steps_per_print wall_clock_breakdown memory_breakdown dump_state disable_allgather
    prescale_gradients gradient_predivide_factor sparse_gradients dataloader_drop_last
    zero_allow_untested_optimizer zero_force_ds_cpu_optimizer activation_checkpointing
    aio checkpoint compile comms_config comms_logger monitor_config flops_profiler
    tensorboard wandb comet csv_monitor timers graph_harvesting
""")

UNSUPPORTED = _keys("""
    tensor_parallel pipeline sequence_parallel_size amp torch_autocast fp8 hybrid_engine
    compression_training quantize_training sparse_attention progressive_layer_drop
    curriculum_learning data_efficiency elasticity autotuning eigenvalue
    communication_data_type data_types
""")

# Keys of `zero_optimization`, written without their optional `stage3_` prefix.
ZERO_HONOURED = _keys("stage param_persistence_threshold leaf_module")

ZERO_HINTS = _keys("""
    allgather_partitions allgather_bucket_size overlap_comm reduce_scatter reduce_bucket_size
    contiguous_gradients round_robin_gradients sub_group_size prefetch_bucket_size
    max_live_parameters max_reuse_distance model_persistence_threshold
    gather_16bit_weights_on_model_save gather_fp16_weights_on_model_save
    module_granularity_threshold use_all_reduce_for_fetch_params use_multi_rank_bucket_allreduce
    memory_efficient_linear ignore_unused_parameters load_from_fp32_weights elastic_checkpoint
    legacy_stage1 cpu_offload_use_pin_memory override_module_apply log_trace_cache_warnings
    pipeline_loading_checkpoint mics_hierarchical_params_gather
""")

ZERO_UNSUPPORTED = _keys("""
    offload_optimizer offload_param cpu_offload cpu_offload_param cpu_offload_params zenflow
    zero_hpz_partition_size zero_quantized_weights zero_quantized_nontrainable_weights
    zero_quantized_gradients zeropp_loco_param mics_shard_size
""")

LEAF_LISTS = "classes", "names", "name_suffixes"

# Keys of `bf16` and `fp16` besides `enabled`.
PRECISION_HINTS = _keys("""
    auto_cast loss_scale loss_scale_window initial_scale_power hysteresis consecutive_hysteresis
    min_loss_scale immediate_grad_update check_grad_overflow
""")
