"""The benchmark's harness and its contenders. No test here is timed."""

import copy
import dataclasses
import itertools
import json
import math

import pytest
import torch
from torch.nn import functional
from transformers import LlamaConfig

from benchmarks import allocator, contenders, negotiation, padded_expert, worker
from benchmarks.contenders import Setting
from benchmarks.expert import ChunkedLoss
from benchmarks.report import compare
from benchmarks.workloads import IGNORED, WORKLOADS, Workload, blocks_of, build_model, draw_batches
from tests.launching import python, torchrun
from tests.ranks import on_ranks

CPU = torch.device("cpu")
PADDED = "sft", "dpo", "grpo"


@pytest.fixture
def folder(tmp_path):
    """A user's model."""
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    LlamaConfig(vocab_size=64, tie_word_embeddings=True, **sizes, **heads).save_pretrained(tmp_path)
    return str(tmp_path)


@pytest.mark.processes
def test_the_benchmark_runs_on_a_users_model_and_ranks(folder, tmp_path):
    output = torchrun(
        2,
        *("-m", "benchmarks", "--model", folder, "--out", folder, "--rounds", "2"),
        *("--workloads", "single", "grpo", "--batch", "33", "--seq", "16", "--contenders"),
        *("zerograph", "zerograph-defaults", "fsdp2", *contenders.EXPERTS, "limit"),
        # The harness is the subject, and building kernels would take most of the time.
        TORCH_COMPILE_DISABLE="1",
    )
    results = json.loads((tmp_path / "benchmark.json").read_text())["speed"]
    assert [len(summary["contenders"]) for summary in results.values()] == [5, 4]
    for summary in results.values():
        assert summary["losses_agree"] and summary["fastest_peer"].startswith("fsdp2")
        peaks = [result["peak_ratio"] for result in summary["contenders"].values()]
        assert max(peaks) < 2 * min(peaks)
    assert results["grpo"]["contenders"]["zerograph"]["tokens_a_rank"] < 33 * 16
    assert "no communication" in output
    assert (tmp_path / "benchmark.png").read_bytes().startswith(b"\x89PNG")


@on_ranks(1)
def test_the_benchmark_counts_tensors_and_bare_storages(world):
    allocator.reset_peak(CPU)
    before = allocator.live_bytes(CPU)
    tensor, storage = torch.empty(250), torch.UntypedStorage(200)
    storage.resize_(0)
    storage.resize_(30)
    del tensor
    assert (allocator.live_bytes(CPU) - before, allocator.peak_bytes(CPU) - before) == (30, 1200)


def measured(measure, folder):
    job = {"model": folder, "workload": dataclasses.asdict(Workload(2, 4, 1)), "rounds": 1}
    return worker.run({**job, "measure": measure, "bf16": False}, CPU)


# The benchmark runs on the default group, which has four ranks here.
@on_ranks(4)
def test_the_measurements_that_use_private_names_find_them(world, folder):
    with torch.compiler.set_stance("force_eager"):
        assert measured("negotiation", folder)["negotiations"] >= 4
        moved = {case: own["MiB moved"] for case, own in measured("zenflow", folder).items()}
    assert 0 < moved["ZenFlow"] < moved["plain offload"]
    assert len(negotiation.latency(repeats=10)) == 2


@on_ranks(1)
def test_planning_is_measured_without_the_ranks_that_it_plans_for(world, folder):
    assert "4096 ranks" in measured("planning", folder)


def padded_batch(name, step, rank=0, **sizes):
    (batch,) = draw_batches(dataclasses.replace(WORKLOADS[name], **sizes), 64, step, rank, CPU)
    return batch


@pytest.mark.parametrize("name", PADDED)
def test_padded_rows_have_the_documented_lengths_and_prompts(name):
    seen = set()
    for key in itertools.product(range(20), range(2)):
        torch.testing.assert_close(padded_batch(name, *key), padded_batch(name, *key))
        ids, mask, labels = padded_batch(name, *key).values()
        ends, completions = mask.sum(1), (labels != IGNORED).sum(1)
        prompts, positions = ends - completions, torch.arange(256)
        assert torch.equal(mask.bool(), positions < ends[:, None]) and len(ids) == 8
        assert torch.equal(
            labels, ids.where(mask.bool() & (positions >= prompts[:, None]), IGNORED)
        )
        texts = [tuple(row[:length].tolist()) for row, length in zip(ids, prompts, strict=True)]
        if name == "sft":
            assert ends[0] == 256 and torch.equal(prompts, ends * 2 // 5)
        distinct, *bounds = {
            "sft": (8, (ends[1:], 24, 200)),
            "dpo": (4, (prompts, 64, 176), (completions, 24, 80)),
            "grpo": (1, (prompts, 160, 160), (completions, 16, 96)),
        }[name]
        assert all(least <= own.min() and own.max() <= most for own, least, most in bounds)
        assert texts == texts[:distinct] * (8 // distinct) and len(set(texts)) == distinct
        assert len(ids.unique(dim=0)) == 8
        seen.add(tuple(ends.tolist()))
    assert len(seen) == 40


def test_the_lengths_of_the_first_steps_differ_by_step_and_by_rank():
    keys = itertools.product(range(2), range(2))
    lengths = {padded_batch("startup", *key)["input_ids"].shape[1] for key in keys}
    assert len(lengths) == 4 and all(64 <= length <= 128 for length in lengths)


@pytest.mark.parametrize("rewrite", [padded_expert.skip_ignored_labels, padded_expert.unpad])
def test_an_expert_has_the_plain_gradients_of_padded_rows_and_compiles_once(folder, rewrite):
    plain, graphs, layers_tokens = build_model(folder), [], []
    model = copy.deepcopy(plain)
    for block in blocks_of(model):
        block.forward = torch.compile(block.forward)
    rewrite(model)
    block.register_forward_pre_hook(lambda _, args: layers_tokens.append(args[0][..., 0].numel()))

    def loss_and_gradients(model, batch):
        loss = model(**batch).loss
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=lambda graph, _: graphs.append(graph) or graph):
        for name, step in itertools.product(PADDED, range(2)):
            batch = padded_batch(name, step, sequence=32)
            expected = loss_and_gradients(plain, batch)
            close = {"atol": 1e-7, "rtol": 1e-5}
            torch.testing.assert_close(loss_and_gradients(model, batch), expected, **close)
            is_packed = rewrite is padded_expert.unpad
            assert layers_tokens[-1] == (batch["attention_mask"].sum() if is_packed else 8 * 32)
    torch.compiler.reset()
    # One graph serves all blocks, and one the head with the loss.
    assert len(graphs) == 2


@pytest.mark.exhaustive
@pytest.mark.processes
def test_preferences_stays_inside_a_limit_that_the_other_contenders_would_fill(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 256, "num_attention_heads": 2}
    LlamaConfig(vocab_size=64, num_hidden_layers=8, **sizes).save_pretrained(tmp_path)
    words = (
        f"--measure preferences --seq 256 --rounds 1 --model {tmp_path} --out {tmp_path}".split()
    )
    python("-m", "benchmarks", *words, TORCH_COMPILE_DISABLE="1")
    summary = json.loads((tmp_path / "benchmark.json").read_text())["preferences"]
    ours, free, _ = summary["contenders"].values()
    assert ours["peak_tensor_bytes"] <= ours["limit_bytes"] < 0.65 * free["peak_tensor_bytes"]
    assert summary["losses_agree"] and ours["losses"][0] == pytest.approx(math.log(2))


@pytest.mark.parametrize("contender", ["zerograph", "fsdp2-expert"])
@on_ranks(4)
def test_a_contender_recomputes_each_block_under_checkpointing(world, folder, contender):
    workload = Workload(batch=1, sequence=4, micro_steps=1, checkpointing=True)
    model, runs = build_model(folder, workload), []
    blocks_of(model)[1].self_attn.register_forward_hook(lambda *_: runs.append(1))
    setting = Setting(workload, CPU, options={"backend": "eager"})
    with torch.compiler.set_stance("force_eager"):
        contenders.build(contender, model, setting)(draw_batches(workload, 64, 0, 0, CPU))
    assert len(runs) == 2


def test_ratios_are_medians_of_rounds_and_losses_must_agree():
    summary = compare(
        {
            "zerograph": {"seconds": [1, 2, 4], "losses": [3.0]},
            "fsdp2": {"seconds": [3, 3, 8], "losses": [3.0]},
            "deepspeed": {"seconds": [5, 5, 5], "losses": [3.3]},
        },
        tolerance=1e-4,
    )
    assert (summary["fastest_peer"], summary["speedup"]) == ("fsdp2", 2)
    assert not summary["losses_agree"]


def test_the_benchmarks_chunked_loss_equals_cross_entropy():
    torch.manual_seed(0)
    inputs = [torch.randn(size, 5, requires_grad=True) for size in (7, 11)]
    targets = torch.tensor([3, -100, 0, 10, 2, -100, 2])
    with torch.compiler.set_stance("force_eager"):
        chunked = ChunkedLoss.apply(*inputs, targets, 3)
    plain = functional.cross_entropy(functional.linear(*inputs), targets)
    torch.testing.assert_close(*((x, torch.autograd.grad(2 * x, inputs)) for x in (chunked, plain)))
