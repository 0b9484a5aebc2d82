"""`zerograph schedule`, and its renderings."""

import html.parser
import itertools
import json
import sys
from collections import Counter

import pytest
import sympy
import torch
import transformers as hf
from torch import nn
from torch._inductor.fx_passes import pad_mm
from torch.nn import functional

from tests import factories
from tests.hf.test_transformers import build
from tests.launching import ROOT, python
from tests.ranks import slow
from zerograph.analysis import trace
from zerograph.cli import main
from zerograph.commands import model_sources

EVERY_UNIT = {"zerograph": {"stage": 3, "persistence_threshold": 0, "backend": "eager"}}


@pytest.fixture
def dump(tmp_path, capsys):
    def run(model, *flags, config=EVERY_UNIT, ranks=4, format="json"):
        (tmp_path / "ds.json").write_text(json.dumps(config))
        name = f"tests.factories:{model}" if str(model).isidentifier() else model
        words = [name, "--config", tmp_path / "ds.json", "--world-size", ranks, "--format", format]
        main(["schedule", *map(str, [*words, "--device", "cpu", *flags])])
        output = capsys.readouterr().out
        return json.loads(output) if format in ("json", "trace") else output

    return run


@pytest.mark.processes
def test_the_command_plans_a_model_that_no_memory_here_could_hold():
    words = "schedule tests.factories:huge --world-size 64 --format json --device-memory 80GiB"
    step = json.loads(python("-m", "zerograph", *words.split()))
    parameters = 12 * (2 * 2**29 + 2**14 + 2**15)
    assert (step["version"], step["world_size"]) == (1, 64)
    assert step["memory"]["model_states_bytes"] == 16 * parameters / 64
    assert step["memory"]["model_states_bytes"] < step["memory"]["peak_bytes"] < 80 * 2**30
    assert step["memory"]["fits"] is True
    sent = step["traffic"]["sent_bytes_per_step"] / (4 * parameters * 63 / 64)
    assert sent == pytest.approx(3 - 2 / 12, rel=1e-4)
    ops = {node["op"] for node in step["nodes"]}
    assert ops >= {"all_gather", "wait", "compute", "release", "reduce_scatter"}


@pytest.mark.parametrize(
    ("config", "per_parameter"),
    [
        ({}, 16),
        ({"zero_optimization": {"stage": 1}}, 8 + 12 / 4),
        ({"zero_optimization": {"stage": 2}, "bf16": {"enabled": True}}, 2 + 16 / 4),
        ({**EVERY_UNIT, "optimizer": {"type": "SGD", "params": {"momentum": 0.9}}}, 12 / 4),
    ],
)
@pytest.mark.filterwarnings("error")
def test_model_states_are_the_zero_papers(dump, config, per_parameter):
    memory = dump("wide", config=config)["memory"]
    assert memory["model_states_bytes"] == per_parameter * 6 * (2 * 128 * 192 + 128 + 192)
    assert sum(memory["at_peak"].values()) == memory["peak_bytes"] >= memory["model_states_bytes"]


@pytest.mark.parametrize(
    ("stage", "paper"), list(enumerate([16, 4 + 12 / 64, 2 + 14 / 64, (16 - 2) / 64]))
)
def test_model_states_with_16_bit_gradients_on_64_ranks(dump, stage, paper):
    # At stage 3 a shard is cast as it is gathered, so the paper's 16-bit shard is not kept.
    config = {"zerograph": {"stage": stage, "precision": "bf16", "grad_accum_dtype": "bf16"}}
    memory = dump("wide", config=config, ranks=64)["memory"]
    assert memory["model_states_bytes"] == paper * 6 * (2 * 128 * 192 + 128 + 192)


@pytest.mark.parametrize("model", ["deep", "irregular", slow("tied")])
def test_tracing_three_blocks_gives_what_tracing_all_does(dump, monkeypatch, model):
    config = {"zerograph": {"stage": 3, "persistence_threshold": 20, "backend": "eager"}}
    folded = dump(model, config=config)
    monkeypatch.setattr(trace, "find_folds", lambda *_: [])
    assert folded == dump(model, config=config)


def test_the_formulas_hold_at_other_sizes(dump):
    formulas = dump("wide")["formulas"]
    other = dump("wide", "--batch", 6, "--seq", 20, ranks=3)
    symbols = {name: symbol["value"] for name, symbol in other["symbols"].items()}
    assert (symbols["N"], symbols["B"], symbols["S"]) == (3, 6, 20)

    def value(name):
        return float(sympy.sympify(formulas[name], symbols))

    assert value("model_states_bytes") == other["memory"]["model_states_bytes"]
    assert value("sent_bytes_per_step") == other["traffic"]["sent_bytes_per_step"]
    assert value("peak_bytes") == pytest.approx(other["memory"]["peak_bytes"], rel=0.03)
    # Three products for each weight, but the first block's input needs no gradient.
    assert value("flops_per_step") == (3 * 12 - 1) * 2 * 6 * 20 * 128 * 192
    assert value("step_seconds") == pytest.approx(other["time"]["step_seconds"])


def test_the_critical_path_hides_what_overlaps(dump):
    fast, slow = (dump("wide", "--bandwidth", link, "--flops", "1G") for link in ("1GB/s", "1kB/s"))
    # On a fast link, only the first gather and the last reduction are exposed.
    one_transfer = next(node["sent_bytes"] for node in fast["nodes"]) / 1e9
    assert fast["time"]["exposed_communication_seconds"] == pytest.approx(2 * one_transfer)
    assert slow["time"]["step_seconds"] == pytest.approx(
        slow["traffic"]["sent_bytes_per_step"] / 1e3, rel=1e-3
    )
    assert max(node["end_seconds"] for node in fast["nodes"]) == pytest.approx(
        fast["time"]["step_seconds"]
    )


def test_the_config_gives_the_micro_steps_and_a_budget_saves_their_traffic(dump):
    config = {**EVERY_UNIT, "train_batch_size": 64, "train_micro_batch_size_per_gpu": 2}
    plain = dump("wide", config=config)
    assert (plain["assumes"]["micro_steps"], plain["symbols"]["B"]["value"]) == (8, 2)
    assert plain["traffic"]["model_sizes_per_step"] == pytest.approx(8 * (3 - 2 / 6))
    for flags in (["1GiB"], ["auto", "--device-memory", "1GiB"]):
        roomy = dump("wide", "--memory-budget", *flags, config=config)
        assert roomy["traffic"]["model_sizes_per_step"] == 2


def test_the_text_folds_blocks_and_says_whether_it_fits(dump):
    text = dump("deep", "--device-memory", "1kB", "--formulas", format="text")
    assert "for i in 0, 1, ... 8:" in text and "blocks.{i+1}" in text and "blocks.5" not in text
    assert "too much" in text and "sent_bytes_per_step = " in text


def test_after_a_pass(dump):
    def ops(name):
        return {node["op"] for node in dump("wide", "--after-pass", name)["nodes"]}

    assert ops("cut_segments") == {"compute", "gradient"}
    assert ops("insert_gathers") == {"compute", "gradient", "all_gather", "wait", "release"}
    assert "hand_over" in ops("hand_over") - ops("prefetch")
    assert "backward of graph 1" in dump("wide", "--after-pass", "prefetch", format="text")


def test_the_trace_has_lanes_whose_slices_do_not_overlap(dump):
    events = dump("wide", "--micro-steps", 5, format="trace")["traceEvents"]
    lanes = {e["args"]["name"]: e["tid"] for e in events if e["name"] == "thread_name"}
    assert set(lanes) == {"compute", "communication"}
    for lane in lanes.values():
        slices = [event for event in events if event["ph"] == "X" and event["tid"] == lane]
        assert len(slices) >= 3 * 12
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(slices))
    assert any(event["ph"] == "C" and event["args"]["activations"] for event in events)


def test_the_page_stands_alone_and_names_stay_text(dump):
    tags, attributes, texts = set(), [], []
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, pairs: (tags.add(tag), attributes.extend(pairs))
    parser.handle_data = texts.append
    parser.feed(dump("named", format="html"))
    assert tags.isdisjoint({"img", "script", "link"})
    assert {name for name, _ in attributes}.isdisjoint({"src", "href", "onerror"})
    assert {value for name, value in attributes if name == "id"} >= {
        "compute",
        "communication",
        "memory",
    }
    assert any(factories.MARKUP in text for text in texts)
    assert "\x1b" not in dump("named", format="text")


@pytest.mark.parametrize("name", ["llama", "vit", *map(slow, ["gpt2", "mixtral", "bert", "t5"])])
def test_a_hugging_face_config_is_enough(dump, tmp_path, name):
    model = build(name)
    model.config.architectures = [type(model).__name__] if name in ("bert", "vit") else None
    model.config.save_pretrained(tmp_path / name)
    config = {"zerograph": {"stage": 3, "precision": "bf16", "backend": "eager"}}
    step = dump(tmp_path / name, config=config, ranks=1)
    assert step["memory"]["model_states_bytes"] == 16 * model.num_parameters()
    assert step["time"]["compute_seconds"] > 0


def test_eight_packed_experts_are_even_on_64_ranks(dump, tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_local_experts": 8}
    hf.MixtralConfig(num_hidden_layers=2, **sizes).save_pretrained(tmp_path / "mixtral")
    config = {"zerograph": {"stage": 3, "precision": "bf16", "backend": "eager"}}
    step = dump(tmp_path / "mixtral", "--device", "cuda", config=config, ranks=64)
    parameters = 2 * (8 * 3 * 14336 + 2.5 * 4096) * 4096 + 2 * 32000 * 4096
    assert step["memory"]["model_states_bytes"] == pytest.approx(16 * parameters / 64, rel=0.01)
    # Two gathers in bf16 and one reduction in fp32.
    assert step["traffic"]["sent_bytes_per_step"] < 8 * parameters


class LatentAttention(nn.Module):
    """Its values are narrower than its keys, as in DeepSeek-V3."""

    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 40)

    def forward(self, x):
        return functional.scaled_dot_product_attention(*self.project(x)[:, None].split(16, -1))


def latent_attention():
    return LatentAttention(), torch.ones(2, 4096, 8)


def gpt2():
    config = hf.GPT2Config(vocab_size=64, n_embd=16, n_layer=2, n_head=2, n_positions=4096)
    config.use_cache, tokens = False, torch.ones(2, 4096, dtype=torch.long)
    return hf.GPT2LMHeadModel(config), {"input_ids": tokens, "labels": tokens.clone()}


@pytest.mark.parametrize("model", ["gpt2", "latent_attention"])
def test_attention_on_a_gpu_has_neither_scores_nor_a_dense_mask(dump, model):
    config = {"zerograph": {"stage": 3, "backend": "eager", "capture": "blocks"}}
    step = dump(f"{__name__}:{model}", "--device", "cuda", config=config)
    assert step["memory"]["peak_bytes"] < 4 * 4096**2, "the scores of one head"
    assert "S**2" in step["formulas"]["flops_per_step"]
    assert "S**2" not in step["formulas"]["peak_bytes"]


def test_inductor_times_no_product_on_real_tensors(dump, monkeypatch):
    for name in ("check_device", "has_triton", "is_mm_compute_bound"):
        monkeypatch.setattr(pad_mm, name, lambda *_: True)
    monkeypatch.setattr(pad_mm, "get_cached_should_pad", lambda key: pytest.fail("about to time"))
    assert dump("few_rows", config={"zerograph": {"stage": 3}})["time"]["compute_seconds"] > 0


def checkpointing_llama():
    model, inputs = factories.llama(layers=4)
    model.activation_checkpointing_enable({"use_reentrant": False})
    model.config.use_cache = True
    return model, inputs


def test_a_limit_is_spent_in_place_of_the_models_checkpoints_and_cache(dump):
    flags = "--seq", 1024, "--memory-limit", "36MiB"
    step = dump(f"{__name__}:checkpointing_llama", *flags)
    plan, levels = step["plan"], Counter(step["plan"]["blocks_save"].values())
    assert 0.85 * 36 * 2**20 < step["memory"]["peak_bytes"] <= 36 * 2**20
    assert plan["planned_peak_bytes"] == step["memory"]["peak_bytes"] and plan["lazy_logits"]
    assert levels.total() == 4 and len(levels) > 1 and levels["input"] < 4


@pytest.mark.exhaustive
def test_attention_counts_among_the_recomputed_flops(dump):
    nodes = dump("llama", "--seq", 512, "--gradient-checkpointing")["nodes"]
    attention, products = 4 * 2 * 512 * 512 * 64, 2 * 1024 * 64 * (4 * 64 + 2 * 176)
    recomputed = sum(node.get("recomputed_flops", 0) for node in nodes)
    assert recomputed == pytest.approx(2 * (attention + products), rel=0.06)


@pytest.mark.exhaustive
def test_a_larger_limit_is_never_slower_and_the_minimum_is_enough(dump):
    def step(mib):
        return dump("wide", "--batch", 256, "--memory-limit", f"{mib}MiB")

    with pytest.raises(SystemExit, match=r"minimum for these inputs is (\d+) MiB") as caught:
        step(1)
    least = int(caught.value.code.split(" MiB")[1].split()[-1])
    limits = [least, least + 4, least + 10, 4 * least]
    steps = list(map(step, limits))
    assert all(s["memory"]["peak_bytes"] <= mib << 20 for s, mib in zip(steps, limits, strict=True))
    seconds = [each["time"]["step_seconds"] for each in steps]
    assert seconds == sorted(seconds, reverse=True) and steps[-1]["plan"]["budget_bytes"]


def test_images_need_not_be_square_but_need_a_size(dump, tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "patch_size": 4}
    hf.ViTConfig(image_size=[8, 12], num_hidden_layers=1, **sizes).save_pretrained(tmp_path)
    assert dump(tmp_path)["time"]["compute_seconds"] > 0
    hf.ResNetConfig().save_pretrained(tmp_path)
    with pytest.raises(SystemExit, match="takes 'pixel_values', for which there is no example"):
        dump(tmp_path)


@pytest.mark.filterwarnings("error::FutureWarning")
def test_checkpointing_is_switched_on_by_its_current_name():
    model, _ = model_sources.build_model("tests.factories:llama", None, None, checkpointing=True)
    assert all(layer.gradient_checkpointing for layer in model.model.layers)


@pytest.mark.processes
def test_a_pass_is_found_in_the_working_directory():
    words = "schedule tests.factories:deep --world-size 2 --config own_pass.json --after-pass"
    # With -P, as for the installed command, Python does not look there by itself.
    command = "-P", "-m", "zerograph", *words.split(), "reductions_first"
    assert "reduce_scatter" in python(*command, cwd=ROOT / "examples")


@pytest.mark.exhaustive
def test_gradient_checkpointing_trades_activations_for_flops(dump, tmp_path):
    factories.llama(layers=4)[0].config.save_pretrained(tmp_path)
    plain, lean = (dump(tmp_path, *flags) for flags in ([], ["--gradient-checkpointing"]))
    assert (
        lean["memory"]["at_peak"]["activations"] < 0.6 * plain["memory"]["at_peak"]["activations"]
    )
    assert 1.2 < lean["time"]["compute_seconds"] / plain["time"]["compute_seconds"] < 1.34


@pytest.mark.parametrize(
    ("model", "flags", "cause"),
    [
        ("branching", [], "depends on a tensor's data at factories.py:.*x.sum"),
        ("counting", [], "depends on a tensor's data"),
        ("mismatched", [], "The forward fails at models.py"),
        ("frozen", [], "No output of the model requires a gradient"),
        ("only_a_model", [], "must return a model and its example inputs"),
        ("failing", [], "KeyError: 'no such"),
        ("missing", [], "Cannot import 'tests.factories:missing'"),
        ("/no/such/folder", [], "Cannot read the model '/no/such/folder'"),
        ("deep", ["--seq", 8], "no sequence dimension"),
        ("deep", ["--after-pass", "x"], "no pass 'x'. Choose from cut_segments"),
        ("deep", ["--memory-budget", 10], "the minimum is"),
        ("deep", ["--bandwidth", "fast"], "'bandwidth' is 'fast'"),
        ("deep", ["--config", "nowhere.json"], "Cannot read nowhere.json"),
    ],
)
def test_a_failure_is_one_line(dump, model, flags, cause):
    with pytest.raises(SystemExit, match=cause) as caught:
        dump(model, *flags)
    assert "\n" not in caught.value.code


def test_a_models_own_code_never_runs(dump, tmp_path):
    code = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(code))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(SystemExit, match="code of its own"):
        dump(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_models_folder_is_not_searched_for_modules(dump, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="Cannot read the model"):
        dump("./")
    assert str(tmp_path) not in sys.path
