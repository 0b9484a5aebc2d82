"""Accelerate's YAML, and the Trainer's settings for FSDP, as a config."""

import pytest

from zerograph import Config, ConfigError
from zerograph.config.reader import read_config

START = "compute_environment: LOCAL_MACHINE\nnum_processes: 16\nnum_machines: 2\n"
DEEPSPEED = f"{START}distributed_type: DEEPSPEED\ndeepspeed_config:\n"
FSDP = f"{START}distributed_type: FSDP\nfsdp_config:\n  fsdp_state_dict_type: FULL_STATE_DICT\n"
SPLIT = "parallelism_config:\n  parallelism_config_sp_size: 2\n"
OFFLOAD = {"offload_optimizer": "cpu", "offload_param": "cpu"}


def read(tmp_path, text):
    (tmp_path / "default_config.yaml").write_text(text)
    return read_config(tmp_path / "default_config.yaml")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("text", "fields"),
    [
        (f"{DEEPSPEED}  zero3_init_flag: false\nmixed_precision: no\n", {"stage": 2}),
        (
            f"{DEEPSPEED}  zero_stage: 3\n  gradient_clipping: 0.5\n  offload_param_device: none\n"
            "  offload_optimizer_device: nvme\n  offload_optimizer_nvme_path: /disk\n"
            "  deepspeed_moe_layer_cls_names: A, B\nmixed_precision: 'bf16'\n"
            "zerograph:\n  memory_limit: auto\n",
            {"precision": "bf16", "gradient_clipping": 0.5, "offload_optimizer": "nvme"}
            | {"nvme_path": "/disk", "leaf_modules": ["A", "B"], "memory_limit": "auto"},
        ),
        (f"{FSDP}  fsdp_version: 2\nmixed_precision: fp16\n", {"precision": "fp16"}),
        (f"{FSDP}  fsdp_reshard_after_forward: false\n", {"stage": 2}),
        (f"{FSDP}  fsdp_reshard_after_forward: HYBRID_SHARD\n", {"shard_size": 8}),
        (f"{FSDP}  fsdp_sharding_strategy: 2\n", {"stage": 2}),
        (
            f"{FSDP}  fsdp_offload_params: true\n  fsdp_activation_checkpointing: true\n",
            {"offload_optimizer": "cpu", "offload_param": "cpu", "memory_limit": "auto"},
        ),
        (
            f"{FSDP}parallelism_config:\n  parallelism_config_dp_replicate_size: 4\n"
            "  parallelism_config_dp_shard_size: 4\n  parallelism_config_tp_size: 1\n",
            {"shard_size": 4},
        ),
        (
            f"{FSDP}parallelism_config:\n  dp_replicate_size: 8\n  dp_shard_size: 2\n",
            {"shard_size": 2},
        ),
        (
            '{"fsdp": "full_shard auto_wrap", "fsdp_config": {"activation_checkpointing": true}}',
            {"memory_limit": "auto"},
        ),
        (
            '{"fsdp": true, "bf16": true, "fsdp_config": {"cpu_offload": true}}',
            OFFLOAD | {"precision": "bf16"},
        ),
        ('{"fsdp": ["shard_grad_op", "offload"]}', {"stage": 2, "offload_optimizer": "cpu"}),
        ('{"fsdp": "hybrid_shard", "zerograph": {"shard_size": 4}}', {"shard_size": 4}),
        (
            f"{DEEPSPEED}  zero_stage: 3\n  seq_parallel_communication_data_type: bf16\n{SPLIT}"
            "  parallelism_config_sp_backend: deepspeed\n  parallelism_config_dp_shard_size: 4\n",
            {"sequence_parallel_size": 2},
        ),
        # The Trainer's `fsdp_config` in a file of its own.
        ('{"fsdp_version": 2, "reshard_after_forward": false}', {"stage": 2}),
    ],
)
def test_its_settings_become_fields(tmp_path, text, fields):
    assert read(tmp_path, text) == Config(**fields)


def test_hybrid_sharding_without_the_number_of_ranks_takes_torchruns_nodes(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert read_config({"fsdp": "hybrid_shard"}) == Config(shard_size=4)
    monkeypatch.delenv("LOCAL_WORLD_SIZE")
    with pytest.raises(ConfigError, match="number of ranks in a node"):
        read_config({"fsdp": "hybrid_shard"})


def test_the_deepspeed_file_that_it_names_is_read_and_its_auto_is_filled(tmp_path):
    (tmp_path / "ds.json").write_text(
        '{"zero_optimization": {"stage": 1}, "bf16": {"enabled": "auto"}, "train_batch_size": 8}'
    )
    config = read(tmp_path, f"{DEEPSPEED}  deepspeed_config_file: ds.json\nmixed_precision: bf16\n")
    assert config == Config(stage=1, precision="bf16", train_batch_size=8)


@pytest.mark.parametrize(
    ("text", "match"),
    [
        (f"{DEEPSPEED}  zero_stag: 3\n", "Did you mean 'zero_stage'"),
        (f"{DEEPSPEED}  zero_stage: 3\n  zero_stage: 2\n", "zero_stage' appears twice"),
        (f"{DEEPSPEED}  deepspeed_config_file: gone.json\n", "Cannot read .*gone.json"),
        (f"{FSDP}mixed_precision: fp8\n", "'mixed_precision' is 'fp8'"),
        (f"{FSDP}  fsdp_reshard_after_forward: often\n", "'fsdp_reshard_after_forward' is 'often'"),
        (f"{FSDP}parallelism_config:\n  parallelism_config_cp_size: 2\n", "cp_size' is above 1"),
        (f"{DEEPSPEED}{SPLIT}  parallelism_config_sp_backend: torch\n", "sp_backend' is 'torch'"),
        (f"{FSDP}  activation_checkpoint: true\n", "Did you mean 'activation_checkpointing'"),
        (f"{FSDP}  fsdp_ofload_params: true\n", "Did you mean 'fsdp_offload_params'"),
        (f"{FSDP}  cpu_offload: true\n  fsdp_cpu_offload: false\n", "cpu_offload' differ"),
        ('{"fsdp": "full_shard no_shard"}', "'fsdp' is 'full_shard no_shard'"),
    ],
)
def test_what_cannot_be_followed_is_named(tmp_path, text, match):
    with pytest.raises(ConfigError, match=match):
        read(tmp_path, text)
