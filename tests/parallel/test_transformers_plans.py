"""Stock models keep the tensor and expert plans of transformers' `DistributedConfig`."""

import copy
import json

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from transformers.distributed import DistributedConfig
from transformers.distributed.tensor_parallel import apply_tensor_parallelism

import zerograph
from tests.hf.test_transformers import loss_of, tokens
from tests.parallel.models import data_parallel, mesh_of
from tests.ranks import on_ranks, slow
from tests.world import World, capture, runtime_of
from zerograph import cli

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "vocab_size": 56}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "use_cache": False, "pad_token_id": 0}
CONFIGS = {
    "llama": lambda: hf.LlamaConfig(**SIZES, attention_bias=True, tie_word_embeddings=True),
    "glm": lambda: hf.Glm4Config(**SIZES, head_dim=4),
    "mixtral": lambda: hf.MixtralConfig(**SIZES, num_local_experts=8),
    "qwen3 moe": lambda: hf.Qwen3MoeConfig(
        **SIZES, num_experts=8, num_experts_per_tok=2, moe_intermediate_size=12, head_dim=4
    ),
}
# A rank has its rows of the gate and its rows of the projection, which lie apart in the matrix.
PACKED = {
    "model.layers.*.mlp.gate_up_proj": "packed_colwise",
    "model.layers.*.mlp.down_proj": "rowwise",
}
CONFIG = zerograph.Config(backend="eager", persistence_threshold=20, gradient_clipping=0.1)


def stored(world, name, folder):
    """Save a model, and return it."""
    torch.manual_seed(0)
    reference = hf.AutoModelForCausalLM.from_config(CONFIGS[name]())
    if world.rank == 0:
        reference.save_pretrained(folder)
    dist.barrier(world.group)
    return reference.train()


def load(folder, **plan):
    kind, plan = hf.AutoModelForCausalLM, DistributedConfig(**plan)
    return zerograph.hf.from_pretrained(kind, folder, CONFIG, distributed_config=plan).train()


def sgd(model):
    return torch.optim.SGD(model.parameters(), 2, momentum=0.5)


def train(model, optimizer, over_ranks, steps):
    for step in steps:
        for micro in range(2):
            over_ranks(lambda rank, key=(step, micro): loss_of(model, *key, rank)).backward()
        if not isinstance(optimizer, zerograph.Optimizer):
            assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize(
    ("name", "plan", "captured"),
    [
        slow("glm", {"tp_size": 2, "fsdp_size": 2}, False),
        ("mixtral", {"ep_size": 2, "fsdp_size": 4}, False),
        ("qwen3 moe", {"tp_size": 2, "ep_size": 4, "fsdp_size": 2}, False),
        ("llama", {"tp_size": 2, "dp_replicate_size": 2}, False),
        slow("llama", {"tp_size": 2, "fsdp_size": 2}, True),
        slow("mixtral", {"ep_size": 4, "fsdp_size": 4}, True),
        slow("qwen3 moe", {"tp_size": 2, "ep_size": 2, "fsdp_size": 2}, True),
        slow("mixtral", {"ep_size": 2, "fsdp_size": 2, "dp_replicate_size": 2}, False),
    ],
    ids=str,
)
@on_ranks(4)
def test_a_stock_model_trains_resumes_and_exports(world, tmp_path, name, plan, captured):
    reference = stored(world, name, tmp_path / "stock")
    model, plain = load(tmp_path / "stock", **plan), sgd(reference)
    ranks = World(runtime_of(model).communicator.group)
    assert ranks.size == 4 // plan.get("tp_size", 1)
    optimizer = zerograph.Optimizer(model, sgd(model))
    train(reference, plain, ranks.mean, range(2))
    with capture(captured):
        train(model, optimizer, ranks.own, range(2))
    torch.testing.assert_close(zerograph.full_state_dict(model), reference.state_dict())
    assert bool(zerograph.explain(model).graphs) == captured
    matrices = [p for key, p in model.named_parameters() if "experts" in key or "up_proj" in key]
    copies = 1 if "ep_size" in plan else plan.get("dp_replicate_size", 1)
    assert {p.numel() / p.to_local().numel() for p in matrices} == {4 / copies}

    with torch.no_grad(), capture(False):
        found, expected = (m(tokens(ranks.rank)).logits for m in (model, reference))
    torch.testing.assert_close(found, expected)
    zerograph.export(model, tmp_path / "export")
    model.save_pretrained(tmp_path / "saved")
    for folder in ("export", "saved"):
        again = hf.AutoModelForCausalLM.from_pretrained(tmp_path / folder)
        torch.testing.assert_close(again.state_dict(), reference.state_dict())

    zerograph.save(tmp_path / "job", model, optimizer)
    train(reference, plain, ranks.mean, [2])
    without_plan = zerograph.compile(again.train(), CONFIG, process_group=world.group)
    for other in (without_plan, load(tmp_path / "stock", **plan)):
        optimizer = zerograph.Optimizer(other, sgd(other))
        zerograph.load(tmp_path / "job", other, optimizer)
        with capture(False):
            train(other, optimizer, ranks.mean if other is without_plan else ranks.own, [2])
        torch.testing.assert_close(zerograph.full_state_dict(other), reference.state_dict())


@on_ranks(4)
def test_compile_takes_the_place_of_transformers_fsdp2_and_sends_no_expert(world, tmp_path):
    reference = stored(world, "mixtral", tmp_path)
    plan = DistributedConfig(fsdp_size=4, ep_size=4)
    model = hf.AutoModelForCausalLM.from_pretrained(tmp_path, distributed_config=plan).train()
    with pytest.raises(zerograph.ConfigError, match="Leave 'process_group' out"):
        zerograph.compile(model, CONFIG, process_group=dist.new_subgroups(2)[0])
    optimizer = sgd(model)
    zerograph.compile(model, CONFIG)
    traffic = runtime_of(model).communicator.traffic
    with capture(False):
        train(model, optimizer, world.own, [0])
    train(reference, sgd(reference), world.mean, [0])
    dense = sum(p.nbytes for key, p in reference.named_parameters() if "experts" not in key)
    assert 0 < traffic.sent_bytes <= 2 * 3 * dense * 3 / 4
    torch.testing.assert_close(zerograph.full_state_dict(model), reference.state_dict())
    with pytest.raises(zerograph.UnsupportedError, match="write the loop"):
        zerograph.hf.Trainer(model=model, args=hf.TrainingArguments(tmp_path, use_cpu=True))


@on_ranks(4)
def test_a_packed_plan_gives_a_rank_several_boxes_of_a_matrix(world, tmp_path):
    reference, mesh = stored(world, "glm", tmp_path), mesh_of(2, 2)
    with pytest.raises(zerograph.UnsupportedError, match=r"gate_up_proj\.weight' in a wrong order"):
        load(tmp_path, tp_size=2, fsdp_size=2, tp_plan=PACKED)
    model, ranks = copy.deepcopy(reference), data_parallel(mesh)
    styles = {key.replace("*", "0"): style for key, style in PACKED.items()}
    apply_tensor_parallelism(
        model, mesh["tp"], {f"{k}.weight": v for k, v in styles.items()} | styles
    )
    ranks.compile(model)
    with capture(False):
        train(model, sgd(model), ranks.own, [0])
    train(reference, sgd(reference), ranks.mean, [0])
    zerograph.save(tmp_path / "job", model)
    model.load_state_dict({k: 0 * v for k, v in reference.state_dict().items()})
    for each in (model, world.compile(hf.AutoModelForCausalLM.from_config(CONFIGS["glm"]()))):
        zerograph.load(tmp_path / "job", each)
        torch.testing.assert_close(zerograph.full_state_dict(each), reference.state_dict())


def run(capsys, *words):
    cli.main([*map(str, words), "--seq=8", "--format=json"])
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(("name", "flag"), [slow("llama", "--tp=2"), ("mixtral", "--ep=2")])
def test_schedule_and_plan_count_the_parts_and_the_plans_collectives(tmp_path, capsys, name, flag):
    config = CONFIGS[name]()
    config.num_hidden_layers = 1
    config.save_pretrained(tmp_path)
    step = run(capsys, "schedule", tmp_path, "--world-size=2", flag)
    own = sum(node.get("sent_bytes", 0) for node in step["nodes"] if node["op"] == "compute")
    tokens_bytes = 8 * 16 * 4
    with torch.device("meta"):
        sizes = {
            k: p.nbytes for k, p in hf.AutoModelForCausalLM.from_config(config).named_parameters()
        }
    if name == "mixtral":
        # Each token goes to two experts and back, in both directions. Half of them are away.
        assert own == 4 * tokens_bytes
        assert step["memory"]["model_states"]["parameters"] == sum(sizes.values()) / 2
    else:
        # The all-reduces of the embedding and two rowwise layers, and of six inputs' gradients.
        assert own == 9 * tokens_bytes + 8 * 56 * 4 / 2 == step["traffic"]["sent_bytes_per_step"]
        assert step["memory"]["model_states"]["parameters"] < 0.52 * sum(sizes.values())
        flags = "--world-size=4", flag, "--device-memory=1MiB", "--tokens-per-step=32"
        found = run(capsys, "plan", tmp_path, *flags)
        best = found["plans"][0]
        assert (found["world_size"], best["micro_batch"] * best["micro_steps"]) == (4, 2)
