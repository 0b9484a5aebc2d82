"""What the cost model makes of a mixture of experts."""

import json

import pytest
import transformers as hf

from zerograph.cli import main

WIDTH, HIDDEN, EXPERTS, CHOSEN = 64, 512, 16, 2


@pytest.fixture
def run(tmp_path, capsys):
    def run(command, flags, layers=1, **settings):
        sizes = {"hidden_size": WIDTH, "intermediate_size": HIDDEN, "num_hidden_layers": layers}
        sizes |= {"num_local_experts": EXPERTS, "num_experts_per_tok": CHOSEN, "vocab_size": 32}
        config = hf.MixtralConfig(num_attention_heads=1, num_key_value_heads=1, **sizes)
        config.save_pretrained(tmp_path)
        content = {"zerograph": {"stage": 3, "backend": "eager", "precision": "bf16", **settings}}
        (tmp_path / "ds.json").write_text(json.dumps(content))
        main([command, str(tmp_path), "--config", str(tmp_path / "ds.json"), *flags.split()])
        return capsys.readouterr()

    return run


def test_few_tokens_wait_for_the_matrices_of_all_experts(run):
    step = json.loads(run("schedule", "--gpu a100 --world-size 1 --seq 24 --format json").out)
    matrices, rows = EXPERTS * 3 * WIDTH * HIDDEN, 24 * CHOSEN * (2 * WIDTH + 3 * HIDDEN)
    # Each of the two products of the forward has two in the backward.
    moved, launches = 3 * 2 * (matrices + 2 * rows), 3 * 2 * EXPERTS
    assert sum(node.get("expert_bytes", 0) for node in step["nodes"]) == moved
    arithmetic = sum(node.get("flops", 0) for node in step["nodes"]) / 180e12
    assert moved / 1600e9 > 10 * arithmetic
    expected = arithmetic + moved / 1600e9 + launches * 10e-6
    assert step["time"]["step_seconds"] == pytest.approx(expected)
    assert {"M", "K"} <= set(step["formulas"]["step_seconds"])


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--world-size 4 --bandwidth 1GB/s", (4, 4, "bandwidth")),
        ("--world-size 4 --bandwidth 1PB/s --latency 0", None),
        ("--world-size 1", None),
        ("--world-size 8 --bandwidth 1GB/s --device-memory 16MiB", (8, 8, "memory")),
    ],
)
def test_the_plan_says_when_it_needs_expert_parallelism(run, flags, expected):
    flags += " --gpu h100 --seq 32 --sp 1 --format json --tokens-per-step "
    result = json.loads(run("plan", flags + str(32 * int(flags.split()[1]))).out)
    keys = "world_size", "ep_size", "lacks"
    assert result["expert_parallelism"] == (expected and dict(zip(keys, expected, strict=True)))


@pytest.mark.exhaustive
def test_ranks_that_cannot_hold_the_states_get_advice_for_the_fewest_that_can(run):
    flags = "--gpu h100 --world-size 1 --device-memory 24MiB --host-memory 1 --seq 32 --format json"
    result = json.loads(run("plan", flags).out)
    assert not result["plans"]
    assert result["expert_parallelism"]["world_size"] == result["fewest_gpus"] > 1


@pytest.mark.exhaustive
def test_the_advice_names_the_flag_whose_plan_is_faster(run):
    flags = "--gpu h100 --world-size 4 --bandwidth 1GB/s --seq 32 --tokens-per-step 128"
    text = run("plan", flags).out
    assert "--ep 4" in text and "DistributedConfig(fsdp_size=4, ep_size=4)" in text
    whole, split = (json.loads(run("plan", f"{flags} --ep {n} --format json").out) for n in (1, 4))
    assert split["plans"][0]["step_seconds"] < 0.5 * whole["plans"][0]["step_seconds"]
    assert split["expert_parallelism"] is None


@pytest.mark.exhaustive
def test_a_limit_checkpoints_blocks_whose_tokens_leave_the_node(run):
    # The ranks do not divide the 62 rows that each sends.
    flags = "--gpu h100 --world-size 4 --ep 4 --ranks-per-node 2 --seq 31 --memory-limit 1GiB"
    flags += " --inter-node-bandwidth 1kB/s --format json"
    step = json.loads(run("schedule", flags, layers=2, capture="blocks").out)
    assert list(step["plan"]["blocks_save"].values()) == ["input"] * 2
    computes = [node for node in step["nodes"] if node["op"] == "compute"]
    # Tokens go there and back in the forward, its recomputation, and the backward.
    sent = 2 * 6 * (31 * CHOSEN * WIDTH * 2) * 3 // 4
    assert sum(node.get("sent_bytes", 0) for node in computes) == sent
    assert step["time"]["compute_seconds"] == pytest.approx(sent * 2 / 3 / 1e3, rel=0.01)
