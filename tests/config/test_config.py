import dataclasses
import json
import re

import pytest

from tests.launching import ROOT
from zerograph import Config, ConfigError
from zerograph.cli import main
from zerograph.config.keys import KEYS
from zerograph.config.reader import read_config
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
    ("zero", "fields"),
    [
        ({"cpu_offload": "true"}, {"offload_optimizer": "cpu"}),
        ({"offload_param": {"device": "none", "nvme_path": "/a"}}, {}),
        (
            {"offload_optimizer": {"device": "NVMe", "nvme_path": "/a", "ratio": "0.5"}},
            {"offload_optimizer": "nvme", "nvme_path": "/a", "offload_ratio": 0.5},
        ),
        (
            {"offload_optimizer": "cpu", "zenflow": {"update_interval": "4", "topk_ratio": "auto"}},
            {"offload_optimizer": "cpu", "zenflow": True, "update_interval": 4},
        ),
        (
            {"zero_hpz_partition_size": 8, "mics_shard_size": -1, "zero_quantized_weights": True},
            {"hpz_partition_size": 8, "quantized_weights": True},
        ),
    ],
)
def test_offload_and_zeropp(zero, fields):
    assert read_config({"zero_optimization": {"stage": 3, **zero}}) == Config(**fields)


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
        ({"zero_optimization": {"offload_param": {"device": "nvme"}}}, "there is no 'nvme_path'"),
        ({"zero_optimization": {"zenflow": {}}}, "needs 'offload_optimizer' and a stage above 0"),
        ({"zero_optimization": {"zenflow": {"topk_ratio": 0}}}, "zenflow.topk_ratio' is 0"),
        ({"tensor_parallel": {"autotp_size": 2}}, "'tensor_parallel' is not supported"),
        ({"bf16": {"enable": True}}, "Did you mean 'enabled'"),
        ({"bf16": {"enabled": "maybe"}}, "true or false"),
        ({"bf16": {"enabled": True}, "fp16": {"enabled": True}}, "both true"),
        ({"stage": 3}, "Move it into the 'zero_optimization' block"),
        ({"memory_budget": 3}, "Move it into the 'zerograph' block"),
        ({"zero_optimization": {"gradient_clipping": 1}}, "Move it into the top level"),
        ({"zero_optimization": {"stage": 4}}, "'zero_optimization.stage' is 4. Set it to 0, 1"),
        ({"zero_optimization": {"reduce_bucket_size": "big"}}, "size' is 'big'. Set it to a num"),
        ({"zero_optimization": {"offload_param": {"devise": "cpu"}}}, "Did you mean 'device'"),
        ({"zero_optimization": {"offload_param": {"device": "gpu"}}}, "'cpu' or 'nvme'"),
        ({"zero_optimization": {"offload_optimizer": {"device": "cpu", "ratio": 2}}}, "0 to 1"),
        ({"zero_optimization": {"zeropp_loco_param": {}}}, "zeropp_loco_param' is not supported"),
        ({"compression_training": {"a": {"b": {"enabled": True}}}}, "training' is not supported"),
        ({"compile": {"passes": ["autotp"]}}, "'compile' is .* not supported"),
        ({"fp8": {"enabled": True}}, "'fp8' is not supported"),
        ({"gradient_allreduce_op": "sum"}, "'gradient_allreduce_op' is not supported"),
        ({"gradient_clipping": -1}, "'gradient_clipping' is -1. Set it to a finite number"),
        ({"gradient_clipping": "nan"}, "'gradient_clipping' is 'nan'"),
        ({"gradient_accumulation_steps": 0}, "'gradient_accumulation_steps' is 0"),
        ({"train_batch_size": 10, "gradient_accumulation_steps": 4}, "10, which is no multiple"),
        ({"communication_data_type": "int8"}, "'fp32', 'bf16' or 'fp16'"),
        ({"bf16": {"enabled": 1}, "data_types": {"grad_accum_dtype": "fp16"}}, "'bf16' or 'fp32'"),
        ({"optimizer": {"type": "OneBitAdam"}}, "'optimizer.type' is 'OneBitAdam'"),
        ({"optimizer": {"params": {"lr": 1}}}, "'optimizer.type' is None"),
        ({"optimizer": {"type": "Adam", "params": {"weight_decai": 0}}}, "mean 'weight_decay'"),
        ({"optimizer": {"type": "SGD", "param": {}}}, "Did you mean 'params'"),
        ({"optimizer": {"type": "SGD", "params": {"lr": "fast"}}}, "params.lr' is 'fast'"),
        (
            {"gradient_clipping": 1, "optimizer": {"type": "SGD", "params": {"max_grad_norm": 2}}},
            "'gradient_clipping' is 1.0 and 'optimizer.params.max_grad_norm' is 2.0",
        ),
        ({"zerograph": {"backend": "triton"}}, "'inductor' or 'eager'"),
        ({"zerograph": {"memory_budget": "lots"}}, "a size such as '20GiB'"),
        ({"zerograph": {"memory_budget": -1}}, "'zerograph.memory_budget' is -1"),
        ({"zerograph": {"memory_budget": True}}, "'zerograph.memory_budget' is True"),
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
        ("bf16: {}\nbf16: {}", "'bf16' appears twice"),
        ('{\n"bf16": {},\n"fp16" {}\n}', "line 3: this is not JSON"),
        ("bf16:\n  enabled: true\n fp16: 1", "line 3: this is not JSON or YAML"),
        ("a: !!python/object/apply:os.getcwd []", "line 1: this is not JSON or YAML"),
        ("{" + " " * 2**20 + "}", "over 1 MiB"),
        ('{"a": ' * 33 + "1" + "}" * 33, "nested over 32 deep"),
        ('{"a": ' + "[" * 500_000, "nested over 32 deep"),
        ("a: &a [*a]", "nested over 32 deep"),
        (
            "a0: &a0 {}\n"
            + "".join(f"a{i + 1}: &a{i + 1} {{<<: [{f'*a{i},' * 9}]}}\n" for i in range(12)),
            "stands for over 1 MiB",
        ),
    ],
    ids=lambda value: value[:20],
)
def test_bad_files(tmp_path, text, match):
    (tmp_path / "ds.json").write_text(text)
    with pytest.raises(ConfigError, match=match):
        read_config(tmp_path / "ds.json")


@pytest.mark.parametrize(
    ("text", "match"),
    [
        ("distributed_type: MULTI_GPU\nnum_processes: 8\n", "of Accelerate"),
        ("compute_environment: LOCAL_MACHINE\nmixed_precision: bf16\n", "of Accelerate"),
        ('{"architectures": ["Llama"], "hidden_size": 8}', "another tool's .* 'architectures'"),
        ("base_model: x\nlora_r: 8\ngradient_accumulation_steps: 4\n", "another tool's"),
    ],
)
def test_another_tools_file_is_not_read_as_stage_0(tmp_path, text, match):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(ConfigError, match=match):
        read_config(tmp_path / "config.yaml")


def test_check_survives_a_lone_surrogate_and_names_an_auto_clipping(tmp_path, capsys):
    path = tmp_path / "ds.json"
    path.write_text(
        '{"zero_optimization": {"stage": 1}, "gradient_clipping": "auto", "\\ud800": 1}'
    )
    main(["check", str(path)])
    printed = capsys.readouterr().out
    assert "\\ud800" in printed and "'gradient_clipping' is 'auto'" in printed


def test_unknown_keys_give_one_warning():
    with pytest.warns(UserWarning, match="'gradient_checkpointing', 'my_own_key'") as warnings:
        read_config({"gradient_checkpointing": True, "my_own_key": 1, "_comment": 2})
    assert len(warnings) == 1


@pytest.mark.filterwarnings("error")
def test_a_select_interval_needs_a_strategy():
    def written(**zenflow):
        return {"zero_optimization": {"stage": 2, "cpu_offload": True, "zenflow": zenflow}}

    with pytest.raises(ConfigError, match="'select_interval' is 5, and 'select_strategy'"):
        Config(offload_optimizer="cpu", zenflow=True, select_interval=5)
    with pytest.raises(ConfigError, match="'select_interval' is 5, and 'select_strategy'"):
        read_config(written(select_interval=5, select_strategy="auto"))
    assert read_config(written(select_interval=5, select_strategy="step")).select_interval == 5
    assert read_config(written(select_interval="auto")).zenflow


def test_all_of_a_files_errors_come_at_once(tmp_path):
    (tmp_path / "ds.json").write_text("""{
      "bf16": {"enabled": true}, "fp16": {"enabled": true, "hysteresis": -1},
      "zero_optimization": {"stage": 7, "zero_quantized_nontrainable_weights": true, "stage": 7},
      "gradient_cliping": 1, "train_batch_size": 3, "gradient_accumulation_steps": 2
    }""")
    with pytest.raises(ConfigError, match=r"ds\.json has 7 problems") as error:
        read_config(tmp_path / "ds.json")
    assert [line.split("'")[1] for line in str(error.value).splitlines()[1:]] == [
        "zero_optimization.stage",
        "bf16.enabled",
        "fp16.hysteresis",
        "zero_optimization.stage",
        "zero_optimization.zero_quantized_nontrainable_weights",
        "gradient_cliping",
        "train_batch_size",
    ]


CLEAN = Config(
    stage=1,
    precision="fp16",
    initial_scale_power=12,
    gradient_clipping=0.5,
    grad_accum_dtype="fp16",
    train_batch_size=16,
    optimizer={"type": "AdamW", "params": {"betas": (0.0, 0.95), "lr": 2e-5}},
    scheduler={"type": "WarmupLR", "params": {"warmup_num_steps": 100}},
)

SPELLINGS = {
    "old": """{
      "train_batch_size": "16", "zero_optimization": true, "bfloat16": {"enabled": "false"},
      "fp16": {"enabled": True,
        "initial_scale_power": 12.0, "loss_scale": "auto"},
      "data_types": {"grad_accum_dtype": "float16"}, /* and */ "amp": {"opt_level": "O1"},
      "optimizer": {"type": "adam", "params": {
        "lr": "2e-5", "betas": [0, "0.95"], "eps": "auto", "max_grad_norm": 0.5, "torch_adam": true
      }},
      "scheduler": {"type": "warmuplr", "params": {"warmup_num_steps": 1e2, "_why": 1}},
    }""",
    "yaml": """# A comment
---
train_batch_size: 16  # in all
zero_optimization:
  stage: 1
  offload_optimizer: {device: none}
fp16: {enabled: yes, initial_scale_power: 12}
gradient_clipping: .5
data_types:
  grad_accum_dtype: fp16
optimizer:
  type: AdamW
  params:
    lr: 2e-5
    betas:
      - 0
      - 0.95
_base: &base {warmup_num_steps: 5}
scheduler: {type: WarmupLR, params: {<<: *base, warmup_num_steps: 100}}
""",
    "own block, without outer braces": f'"zerograph": {json.dumps(CLEAN.to_dict())},',
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("suffix", ["json", "yaml", "txt"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_any_spelling_gives_the_clean_config(tmp_path, spelling, suffix):
    path = tmp_path / f"ds.{suffix}"
    path.write_text(SPELLINGS[spelling], "utf-8-sig", newline="\r\n")
    assert read_config(path) == CLEAN


def test_check_prints_the_resolved_config_and_the_kind_of_each_key(tmp_path, capsys):
    path = tmp_path / "ds.json"
    path.write_text(FILE.replace('"auto"', '24, "gradient_accumulation_steps": 2, "seed": 1', 1))
    main(["check", str(path), "--world-size", "4"])
    resolved, honoured, hints, ignored, notes = capsys.readouterr().out.split("\n\n")
    assert re.search(r'precision +"bf16"', resolved) and re.search(r"per_gpu +3\n", resolved)
    assert re.search("zero_optimization.stage +sets stage", honoured)
    assert hints.split()[-1] == "zero_optimization.reduce_bucket_size"
    assert re.search("seed +unknown", ignored) and re.search("loss_scale +fp16 is off", ignored)
    assert "nothing is clipped" in notes
    with pytest.raises(SystemExit, match=r"24, which is no multiple .* ranks \(5\)"):
        main(["check", str(path), "--world-size", "5"])


@pytest.mark.parametrize(
    ("config", "match"),
    [
        ({"optimizer": {"type": "Lamb"}}, "'optimizer.type' is 'Lamb'"),
        ({"optimizer": {"type": "Adam", "params": {"momentum": 0}}}, "momentum' is not a known"),
        ({"optimizer": {"type": "SGD", "params": {"lr": -1}}}, "'optimizer.params'.*: -1"),
        ({"optimizer": {"type": "LBFGS"}, "zero_optimization": True}, "LBFGS needs whole tensors"),
        ({"scheduler": {"type": "WarmupDecay"}}, "Did you mean 'WarmupDecayLR'"),
        ({"scheduler": {"type": "WarmupDecayLR"}}, "'scheduler.params.total_num_steps' is missing"),
        ({"scheduler": {"type": "WarmupLR", "params": {"warmup_type": "cos"}}}, "'warmup_type'"),
    ],
)
def test_check_finds_what_could_not_be_built(tmp_path, config, match):
    (tmp_path / "ds.json").write_text(json.dumps(config))
    with pytest.raises(SystemExit, match=match):
        main(["check", str(tmp_path / "ds.json")])


def test_the_manual_lists_every_key():
    def names(table):
        for key, use in table.items():
            yield key.rpartition(".")[2].removeprefix("stage3_")
            yield from names(use) if isinstance(use, dict) else ()

    page = (ROOT / "docs" / "configuration.md").read_text()
    assert set(names(KEYS)) - set(re.findall(r"(?:stage3_)?(\w+)", page)) == set()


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
