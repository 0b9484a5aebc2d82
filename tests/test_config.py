import dataclasses
import json

import pytest

from zerograph import Config, ConfigError
from zerograph.front.config_reader import read_config
from zerograph.quantities import parse_bandwidth

FILE = """{
  // as people write them
  "train_batch_size": "auto",
  "_comment": "anything",
  "bf16": {"enabled": "true"},
  "fp16": {"enabled": "auto", "loss_scale": 0},
  "zero_optimization": {
    "stage": "3",
    "offload_param": {"device": "none", "pin_memory": true},
    "zero_hpz_partition_size": 1,
    "reduce_bucket_size": 5e8,
    "stage3_param_persistence_threshold": 1e4,
  },
  "tensor_parallel": {"autotp_size": 1},
  "zerograph": {"backend": "eager", "timeout": 30},
}"""


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_deepspeed_file(tmp_path, encoding):
    path = tmp_path / "ds.conf"
    path.write_text(FILE, encoding, newline="\r\n")
    expected = Config(precision="bf16", backend="eager", timeout=30, persistence_threshold=10_000)
    assert read_config(path) == read_config(str(path)) == expected


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (None, Config(stage=3)),
        ({}, Config(stage=0)),
        ({"zero_optimization": True}, Config(stage=1)),
        ({"bfloat16": {"enabled": True}}, Config(stage=0, precision="bf16")),
        ({"bf16": {"enabled": "false"}}, Config(stage=0)),
        ({"zero_optimization": {"stage": 3, "param_persistence_threshold": "auto"}}, Config()),
        ({"zero_optimization": {"stage": 1}, "zerograph": {"stage": 2}}, Config(stage=2)),
        ({"zerograph": {"memory_budget": "Auto"}}, Config(stage=0, memory_budget="auto")),
        ({"zerograph": {"passes": ["a.b:c"]}}, Config(stage=0, passes=("a.b:c",))),
        (
            {"zero_optimization": {"leaf_module": {"classes": "Moe", "name_suffixes": [".mlp"]}}},
            Config(stage=0, leaf_modules=("Moe", "mlp")),
        ),
        ({"zerograph": json.loads(json.dumps(dataclasses.asdict(Config())))}, Config()),
    ],
)
def test_dicts(config, expected):
    assert read_config(config) == expected


@pytest.mark.parametrize(
    ("config", "match"),
    [
        ({"zero_optimization": {"leaf_module": {"name": []}}}, "Did you mean 'names'"),
        ({"zero_optimization": {"leaf_module": {"names": [1]}}}, "a list of names"),
        ({"zerograph": {"leaf_modules": "Moe"}}, "a list of module classes"),
        (3, "Pass a zerograph.Config"),
        ("no-such-file.json", "Cannot read no-such-file.json"),
        ({"zero_optimisation": {}}, "Did you mean 'zero_optimization'"),
        ({"zero_optimization": {"stag": 3}}, "'zero_optimization.stag'.*'stage'"),
        ({"zero_optimization": {"stage": 2.5}}, "whole number"),
        ({"zero_optimization": {"stage": True}}, "'zero_optimization.stage' is True"),
        ({"zero_optimization": 3}, "block of keys"),
        ({"zero_optimization": {"offload_param": {"device": "cpu"}}}, "offload_param' is not supp"),
        ({"zero_optimization": {"zenflow": {}}}, "zenflow' is not supported"),
        ({"tensor_parallel": {"autotp_size": 2}}, "'tensor_parallel' is not supported"),
        ({"bf16": {"enable": True}}, "Did you mean 'enabled'"),
        ({"bf16": {"enabled": "maybe"}}, "true or false"),
        ({"bf16": {"enabled": True}, "fp16": {"enabled": True}}, "both true"),
        ({"stage": 3}, "Move it into the 'zerograph' block"),
        ({"zerograph": {"backend": "triton"}}, "'inductor' or 'eager'"),
        ({"zerograph": {"memory_budget": "lots"}}, "a size such as '20GiB'"),
        ({"zerograph": {"memory_budget": -1}}, "'memory_budget' is -1"),
        ({"zerograph": {"memory_budget": True}}, "'memory_budget' is True"),
        ({"zerograph": {"passes": "a.b:c"}}, "a list of functions"),
        ({"zerograph": {"timeout": 0}}, "positive number"),
        ({"zerograph": {"precison": "bf16"}}, "Did you mean 'precision'"),
    ],
)
def test_bad_configs(config, match):
    with pytest.raises(ConfigError, match=match):
        read_config(config)


@pytest.mark.parametrize(
    ("text", "match"),
    [
        ('{"bf16": {}, "bf16": {}}', "'bf16' appears twice"),
        ('{"bf16": {', "not JSON"),
        ("", "holds no settings"),
        ("[1]", "holds no settings"),
    ],
)
def test_bad_files(tmp_path, text, match):
    (tmp_path / "ds.json").write_text(text)
    with pytest.raises(ConfigError, match=match):
        read_config(tmp_path / "ds.json")


def test_keys_that_compile_does_not_apply_give_one_warning():
    with pytest.warns(UserWarning, match="'gradient_clipping'.*'my_own_key'") as warnings:
        read_config({"gradient_clipping": 1.0, "my_own_key": 1})
    assert len(warnings) == 1


@pytest.mark.parametrize(
    ("budget", "nbytes"),
    [(7, 7), (2e9, 2 * 10**9), ("20GiB", 20 * 2**30), ("1.5 mb", 1_500_000), ("512Ki", 2**19)],
)
def test_budgets_as_people_write_them(budget, nbytes):
    assert read_config({"zerograph": {"memory_budget": budget}}).budget_bytes == nbytes


def test_a_bandwidth_is_in_bits_or_bytes():
    spellings = "25GB/s", "25e9", "200Gbit/s", "200 Gbps", "200Gb/s"
    assert set(map(parse_bandwidth, spellings)) == {25e9}


def test_config_is_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        Config().stage = 1
