"""`zerograph plan`, and the machine that it and `zerograph schedule` assume."""

import json

import pytest
import sympy
import torch
import transformers as hf

import zerograph
from tests.hf.test_transformers import tokens
from tests.models import Block, Stack
from tests.ranks import on_ranks
from zerograph.analysis import trace
from zerograph.analysis.settings_search import fewest_that_fit, longest_that_fits
from zerograph.cli import main
from zerograph.commands import model_sources
from zerograph.commands import plan as plan_command
from zerograph.config.reader import read_config

MIB = 2**20


def llama_config(layers=2):
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 2}
    return hf.LlamaConfig(vocab_size=128, num_hidden_layers=layers, use_cache=False, **sizes)


def long_stack():
    return Stack(depth=16, width=16, hidden=16), torch.ones(1, 1, 2**14, 16)


@pytest.fixture
def run(tmp_path, capsys):
    llama_config().save_pretrained(tmp_path / "llama")
    (tmp_path / "eager.json").write_text(json.dumps({"zerograph": {"backend": "eager"}}))

    def run(command, flags, format="json", model=None):
        words = [command, model or tmp_path / "llama", "--config", tmp_path / "eager.json"]
        main([*map(str, words), "--format", format, *flags.split()])
        output, run.progress = capsys.readouterr()
        return json.loads(output) if format == "json" else output

    return run


def test_the_best_plan_is_written_and_the_schedule_of_that_file_agrees(run, tmp_path):
    machine = "--gpu h100 --device-memory 60MiB --world-size 16 --seq 1024"
    machine += " --inter-node-bandwidth 1Gbit/s --host-memory 1"
    result = run("plan", f"{machine} --sp 1 --tokens-per-step 128K --out {tmp_path}/ds.json")
    speeds = [plan["tokens_per_second"] for plan in result["plans"]]
    assert len(speeds) > 2 and speeds == sorted(speeds, reverse=True)
    assert all(plan["peak_bytes"] < 0.9 * 60 * MIB for plan in result["plans"])
    assert all(plan["tokens_per_step"] == 2**17 for plan in result["plans"])
    # With so slow a link between the nodes, the shards stay inside each.
    best = result["plans"][0]
    assert best["shard_size"] == 8 and best["micro_batch"] * best["micro_steps"] == 8
    config = read_config(tmp_path / "ds.json")
    assert (config.shard_size, config.backend, config.ranks_per_node) == (8, "eager", 8)
    assert config.memory_limit == "auto"
    flags = machine.removesuffix(" --host-memory 1")
    step = run("schedule", f"{flags} --config {tmp_path}/ds.json")
    assert step["memory"]["peak_bytes"] == pytest.approx(best["peak_bytes"], rel=0.05)
    assert step["time"]["step_seconds"] == pytest.approx(best["step_seconds"], rel=0.05)
    assert any("recomputed_flops" in node for node in step["nodes"])


@pytest.mark.exhaustive
def test_where_nothing_fits_it_names_the_fewest_gpus(run, tmp_path):
    flags = "--device cpu --device-memory 24MiB --seq 16 --world-size"
    fewest = run("plan", f"{flags} 1")["fewest_gpus"]
    assert fewest > 2 and run("plan", f"{flags} {fewest}")["plans"]
    with pytest.raises(SystemExit, match=f"fewest GPUs that would fit are {fewest}.*not written"):
        run("plan", f"{flags} {fewest - 1} --out {tmp_path}/ds.json")
    assert not (tmp_path / "ds.json").exists()


@pytest.mark.parametrize(
    ("fitting", "unfit", "node_size", "expected"),
    [
        (range(3, 10**5), 1, 8, 3),
        (range(41, 10**5), 16, 8, 48),
        (range(41, 10**5), 40, 6, 42),
        # DeepSeek-V3's 256 experts need further buffers on other numbers of ranks.
        ((128, 256), 16, 8, 128),
        ((128, 256), 512, 8, 128),
        ((), 16, 8, None),
    ],
)
def test_the_fewest_gpus_are_found_where_more_would_not_fit(fitting, unfit, node_size, expected):
    assert fewest_that_fit(fitting.__contains__, unfit, node_size) == expected


@pytest.mark.parametrize(
    ("most", "least", "expected"),
    [(3_712_345, 2, 3_710_000), (2048, 2, 2048), (777, 2, 777), (15, 16, None), (2**99, 2, 4.25e9)],
)
def test_the_longest_length_has_three_digits_and_takes_few_tries(most, least, expected):
    tried = []
    assert longest_that_fits(lambda n: tried.append(n) or n <= most, least, 2048) == expected
    assert len(tried) <= 16


@pytest.mark.exhaustive
def test_the_longest_sequence_fits_and_a_longer_one_does_not(run, tmp_path, monkeypatch):
    traced, capture = [], trace.capture
    monkeypatch.setattr(trace, "capture", lambda *each: traced.append(0) or capture(*each))
    machine = "--device cpu --device-memory 128MiB --world-size 4"
    longest = run("plan", machine)["longest"]
    length = longest["sequence"]
    # Four ranks do not divide the two heads.
    assert longest["sequence_parallel_size"] == 2 and longest["tokens_per_step"] == 2 * length
    assert longest["blocks_save"]["tiles"] and len(traced) <= 3
    (tmp_path / "ds.json").write_text(json.dumps(longest["config"]))
    flags = f"{machine} --config {tmp_path}/ds.json --seq"
    assert run("schedule", f"{flags} {length}")["memory"]["peak_bytes"] == longest["peak_bytes"]
    with pytest.raises(SystemExit, match="the minimum for these inputs"):
        run("schedule", f"{flags} {int(1.02 * length)}")
    # The search finds the group by itself, and counts a group's sequence once.
    result = run("plan", f"{machine} --seq {length * 3 // 4} --tokens-per-step {3 * length}")
    assert {(p["sequence_parallel_size"], p["micro_steps"]) for p in result["plans"]} == {(2, 2)}
    assert result["longest"] is None
    text = "\n".join(plan_command._render({**result, "longest": longest}))
    assert f"fits has {length:,} tokens" in text and "stage 3, sequences split over 2" in text


def test_the_all_to_alls_of_a_split_sequence_take_their_bytes_and_their_time(run, tmp_path):
    (tmp_path / "ds.json").write_text('{"train_batch_size": 6, "zerograph": {"backend": "eager"}}')
    flags = f"--world-size 4 --sp 2 --seq 63 --config {tmp_path}/ds.json --device cpu"
    step = run("schedule", f"{flags} --ranks-per-node 1 --inter-node-bandwidth 1MB/s")
    assert (step["symbols"]["B"]["value"], step["symbols"]["S"]["value"]) == (3, 63)
    # Half of the queries, keys, values and results of 3 x 32 tokens leave the rank.
    sent = 4 * 3 * 32 * 256 * 4 // 2
    nodes = [node for node in step["nodes"] if node["op"] == "compute" and "sent_bytes" in node]
    assert [node["sent_bytes"] for node in nodes] == [sent] * 4
    for node in nodes:
        assert node["end_seconds"] - node["start_seconds"] == pytest.approx(sent / 1e6, rel=0.01)


@pytest.mark.exhaustive
@pytest.mark.parametrize("flags", ["", "--gradient-checkpointing"])
def test_a_window_that_is_longer_than_a_slice_gets_the_whole_mask(run, tmp_path, flags):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 8}
    sizes |= {"num_key_value_heads": 1, "num_hidden_layers": 8}
    hf.MistralConfig(sliding_window=3000, **sizes).save_pretrained(tmp_path / "window")
    step = run(
        "schedule",
        f"{flags} --world-size 2 --sp 2 --seq 4096 --gpu h100",
        model=tmp_path / "window",
    )
    assert step["memory"]["peak_bytes"] > 4096**2
    # Each block exchanges in its forward and its backward, and again if it is recomputed.
    sent = sum(node.get("sent_bytes", 0) for node in step["nodes"] if node["op"] == "compute")
    assert sent == 8 * (3 if flags else 2) * 4 * 2048 * 8 * 4 // 2


@pytest.mark.parametrize(
    ("model", "flags", "message"),
    [
        (None, "--sp 3", "is 3, which does not divide the 4 ranks"),
        (None, "--sp 4", "does not divide the 2 attention heads"),
        (None, "--sp 2 --seq 3", "no sequence of 4 tokens or more"),
        ("tests.factories:wide", "--sp 2", "by scaled_dot_product_attention alone"),
    ],
)
def test_a_split_that_cannot_be_predicted_is_named(run, model, flags, message):
    with pytest.raises(SystemExit, match=message):
        run("schedule", f"--world-size 4 {flags}", model=model)


@pytest.mark.exhaustive
def test_activations_go_to_the_host_only_if_it_has_room(run):
    flags = "--gpu h100 --device-memory 16MiB --world-size 1 --tokens-per-step 1 --host-memory"
    model = "tests.analysis.test_plan:long_stack"
    roomy, tight = (run("plan", f"{flags} {size}", model=model) for size in ("1GiB", "4MiB"))
    assert roomy["plans"][0]["offloads_activations"] and not tight["plans"]


def test_adapters_fit_where_the_whole_model_does_not(run):
    text = run(
        "plan", "--device cpu --device-memory 24MiB --seq 16 --world-size 1 --lora 4", "text"
    )
    assert "llama, sequence 16, on 1 rank of 21.6 MiB" in text and "stage 3" in text
    assert "Tracing the model" in run.progress and "Trying stage 3" in run.progress
    assert "Trying" not in text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "Give --gpu or --device-memory"),
        ("--gpu H100 --tokens-per-step 16", "one sequence on each rank is 4,096"),
        ("--gpu h100 --latency soon", "'latency' is 'soon'"),
        ("--gpu h100 --host-memory much", "--host-memory is 'much'"),
    ],
)
def test_what_cannot_be_planned_is_named(run, flags, message):
    with pytest.raises(SystemExit, match=message):
        run("plan", f"--world-size 2 {flags}")


def test_each_link_and_the_latency_count(run):
    def step(flags):
        machine = "--world-size 16 --ranks-per-node 8 --bandwidth 1GB/s --flops 1e30"
        return run("schedule", f"{machine} --device cuda {flags}", model="tests.factories:deep")

    plain, slow, late = step(""), step("--inter-node-bandwidth 25MB/s"), step("--latency 1ms")
    seconds = plain["traffic"]["sent_bytes_per_step"] / 1e9
    assert plain["time"]["step_seconds"] == pytest.approx(seconds)
    # Each of a node's eight links carries an eighth.
    assert slow["time"]["step_seconds"] == pytest.approx(seconds * 40 / 8, rel=0.01)
    collectives = sum(plain["traffic"][f"{op}_per_step"] for op in ("all_gathers", "reductions"))
    assert late["time"]["step_seconds"] == pytest.approx(seconds + collectives * 1e-3)
    for each in (slow, late):
        values = {name: symbol["value"] for name, symbol in each["symbols"].items()}
        formula = sympy.sympify(each["formulas"]["step_seconds"], locals=values)
        assert float(formula) == pytest.approx(each["time"]["step_seconds"], rel=0.01)


def test_the_page_names_the_job_and_draws_the_devices_memory(run):
    page = run("schedule", "--world-size 8 --batch 3 --seq 64 --device-memory 64MiB", "html")
    assert "<h1>llama, micro-batch 3, sequence 64</h1>" in page
    assert "device 64 MiB</div>" in page and "32 MiB</span>" in page


def test_two_blocks_of_each_kind_and_the_last_are_traced(run, monkeypatch):
    flags = "--world-size 4 --device cpu"
    folded = run("schedule", flags, model="tests.factories:alternating")
    model, _ = model_sources.build_model("tests.factories:alternating", None, None, False)
    layout = zerograph.sharding.layout.build_layout(model, zerograph.Config(), 4)
    assert [len(fold.templates) for fold in trace.find_folds(model, layout)] == [16 - 5]
    monkeypatch.setattr(trace, "find_folds", lambda *_: [])
    assert folded == run("schedule", flags, model="tests.factories:alternating")


class Gated(Block):
    """It saves a large tensor after its last weight, where the next block's segment may begin."""

    def forward(self, x):
        return super().forward(x).repeat(64, 1, 1).sin().sum(0)


def one_and_two():
    blocks = [kind(hidden=18000) for _ in range(4) for kind in (Gated, Block, Block)]
    return torch.nn.Sequential(*blocks), torch.ones(3, 6)


@pytest.mark.exhaustive
def test_blocks_whose_neighbours_are_not_their_templates_are_all_traced(run, monkeypatch):
    flags, model = "--world-size 4 --device cpu", f"{__name__}:one_and_two"
    folded = run("schedule", flags, model=model)
    monkeypatch.setattr(trace, "find_folds", lambda *_: [])
    assert folded == run("schedule", flags, model=model)


@pytest.mark.exhaustive
@on_ranks(2)
def test_compile_trains_with_the_file_that_was_written(world, tmp_path):
    folder = tmp_path / str(world.rank)
    llama_config().save_pretrained(folder)
    (folder / "base.json").write_text('{"zerograph": {"backend": "eager"}}')
    flags = f"--world-size 2 --device cpu --device-memory 48MiB --seq 64 --out {folder}/ds.json"
    main(["plan", str(folder), "--config", f"{folder}/base.json", *flags.split()])
    model = hf.LlamaForCausalLM(llama_config())
    zerograph.compile(model, folder / "ds.json", process_group=world.group)
    ids = tokens(world.rank, length=64)
    model(input_ids=ids, labels=ids).loss.backward()
    plan = zerograph.explain(model).to_dict()["plan"]
    assert plan["planned_peak_bytes"] < plan["memory_limit_bytes"] == int(0.9 * 48 * MIB)
