"""Muon on shards against `torch.optim.Muon` in one process."""

import copy
import json
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import zerograph
import zerograph.deepspeed
from benchmarks import muon as benchmark
from benchmarks.contenders import Setting
from benchmarks.workloads import WORKLOADS
from tests.models import Block
from tests.optim.sharded_updates import (
    MATRICES,
    Tensors,
    assert_explained,
    assert_same_weights,
    backward,
    gradient,
    state_bytes,
    train,
    train_both,
    whole_state,
)
from tests.ranks import on_ranks, slow
from tests.world import capture, data, runtime_of
from zerograph import UnsupportedError, _torch
from zerograph.cli import main
from zerograph.optim import muon

OTHER = {"nesterov": False, "adjust_lr_fn": "match_rms_adamw", "ns_steps": 3, "momentum": 0.8}


@pytest.mark.parametrize(
    ("stage", "options"), [(3, {}), (1, OTHER), slow(0, {}), slow(2, {})], ids=str
)
@on_ranks(3, slow(1), slow(2), slow(4))
def test_a_plain_step_is_that_of_one_process_bit_for_bit(world, stage, options):
    model, ours, reference, theirs = train_both(
        world, MATRICES, lambda params: torch.optim.Muon(params, 0.05, **options), stage=stage
    )
    assert_same_weights(model, reference)
    torch.testing.assert_close(
        whole_state(ours, model), whole_state(theirs, reference), atol=0, rtol=0
    )
    if stage and world.size == 3:
        assert {spec.dim for spec in runtime_of(model).layout.specs} == {0, 1}
        assert state_bytes(ours) < 0.45 * state_bytes(theirs)
    assert_explained(world, model, ours)


@pytest.mark.parametrize(("shard_size", "rounds"), [(None, 1), (2, 3)])
@on_ranks(4)
def test_each_matrix_has_one_owner_and_the_work_is_balanced(world, shard_size, rounds):
    reference = Tensors([(16, 16)] * 4 + [(8, 16)] * 8)
    model = world.compile(copy.deepcopy(reference), shard_size=shard_size)
    ours, theirs = (torch.optim.Muon(each.parameters(), 0.05) for each in (model, reference))
    train(reference, theirs, world.mean, [0])
    backward(model, world.own, 0)
    communicator, owners = runtime_of(model).communicator, shard_size or world.size
    gathers = communicator.traffic.all_gathers
    with (
        mock.patch.object(muon, "_ROUND_ELEMENTS", 512 if shard_size is None else 384),
        mock.patch.object(_torch, "newton_schulz", wraps=_torch.newton_schulz) as iteration,
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as all_to_all,
    ):
        ours.step()
    shapes = [tuple(call.args[0].shape) for call in iteration.call_args_list]
    assert shapes == [(16, 16)] * (4 // owners) + [(8, 16)] * (8 // owners)
    assert (all_to_all.call_count, communicator.traffic.all_gathers) == (2 * rounds, gathers)
    assert_same_weights(model, reference)


@on_ranks(2)
def test_beside_adamw_with_closures_and_hooks(world):
    reference = Tensors([(12, 8), (7,), (5, 9), (3,)])
    model, calls = world.compile(copy.deepcopy(reference)), []
    for each, over_ranks in ((reference, world.mean), (model, world.own)):
        matrices, others = ([p for p in each.parameters() if p.dim() == n] for n in (2, 1))
        pair = torch.optim.Muon(matrices, 0.05), torch.optim.AdamW(others, 0.05)
        pair[0].register_step_pre_hook(lambda *_, p=matrices[1]: calls.append(p.sum().item()))
        pair[0].register_step_post_hook(lambda *_, p=matrices[1]: calls.append(p.sum().item()))
        scheduler = torch.optim.lr_scheduler.ExponentialLR(pair[0], 0.5)
        for step in range(2):

            def closure(each=each, over_ranks=over_ranks, step=step):
                each.zero_grad()
                backward(each, over_ranks, step)
                return step

            assert pair[0].step(closure) == step
            pair[1].step()
            scheduler.step()
    assert calls[4:] == pytest.approx(calls[:4], abs=1e-4) and calls[0] != calls[1]
    assert_same_weights(model, reference, 1e-6)
    assert_explained(world, model, *pair)


@on_ranks(4)
def test_experts_are_orthogonalized_among_the_ranks_that_hold_them(world):
    reference = zerograph.MoE(6, Block(), 4, ep_size=2, k=2)
    model = world.compile(copy.deepcopy(reference))
    for each, over_ranks in ((reference, world.mean), (model, world.own)):
        optimizer = torch.optim.Muon([p for p in each.parameters() if p.dim() == 2], 0.1)
        with capture(False):
            over_ranks(
                lambda rank, m=each: m(data(rank, shape=(9, 6)))[0].square().sum()
            ).backward()
        optimizer.step()
    # The gradients differ in their last bits, which can tip a rounding to bf16.
    assert_same_weights(model, reference, 3e-3)


class Language(nn.Module):
    """It has the names and the shapes by which DeepSpeed splits parameters."""

    def __init__(self):
        super().__init__()
        shapes = {"embed_tokens": (9, 4), "proj": (6, 5), "bias": (6,), "LM_head": (9, 4)}
        shapes |= {"experts": (4, 3, 5), "narrow_experts": (1, 6, 4), "filter": (5, 2, 2, 2)}
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(torch.randn(shape)))

    def forward(self, step, rank):
        weights = [getattr(self, name) for name in self._parameters]
        return sum((w * gradient(w, step, rank, n)).sum() for n, w in enumerate(weights)).float()


CONFIG = {
    "train_micro_batch_size_per_gpu": 1,
    "gradient_clipping": 0.0,
    "optimizer": {
        "type": "Muon",
        "params": {"muon_lr": 0.05, "adam_lr": 0.01, "momentum": 0.9, "weight_decay": 0.1},
    },
    "scheduler": {"type": "WarmupLR", "params": {"warmup_min_lr": [0.02, 0.001]}},
}


@pytest.mark.parametrize("stage", [0, 3, slow(1), slow(2)])
@on_ranks(2)
def test_a_config_splits_the_parameters_as_deepspeed_does(world, stage):
    reference = Language()
    config = {**CONFIG, "zero_optimization": {"stage": stage}, "zerograph": {"backend": "eager"}}
    engine, ours, _, scheduler = zerograph.deepspeed.initialize(
        model=copy.deepcopy(reference), config=config, process_group=world.group
    )
    groups = [(g["name"], g["use_muon"], len(g["params"])) for g in ours.param_groups]
    assert groups == [("muon-params", True, 4), ("adam-params", False, 3)]
    assert scheduler.max_lrs == [0.05, 0.01]

    def matrices_of(tensors):
        proj, experts, narrow, conv = tensors
        return [proj, *experts, *narrow, conv.flatten(1)]

    hidden = reference.proj, reference.experts, reference.narrow_experts, reference.filter
    matrices = matrices_of([p.detach() for p in hidden])
    others = reference.embed_tokens, reference.bias, reference.LM_head
    pair = (
        torch.optim.Muon(matrices, momentum=0.9),
        torch.optim.AdamW(others, betas=(0.9, 0.95), eps=1e-10, weight_decay=0.1),
    )
    for step in range(4):
        reference.zero_grad()
        backward(reference, world.mean, step)
        for matrix, grad in zip(matrices, matrices_of([p.grad for p in hidden]), strict=True):
            matrix.grad = grad
        for optimizer, rate in zip(pair, scheduler.get_last_lr(), strict=True):
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
        with capture(False):
            engine.backward(engine(step, world.rank))
        engine.step()
    assert_same_weights(engine.module, reference, 1e-6)
    assert_explained(world, engine.module, ours)


@on_ranks(2)
def test_a_groups_own_settings_win_over_the_configs(world):
    model = Language()
    model.narrow_experts.requires_grad_(False)
    groups = [
        {"params": [model.proj, model.embed_tokens, model.narrow_experts]},
        {"params": [model.bias], "weight_decay": 0.0, "lr": 0.5},
    ]
    config = {**CONFIG, "scheduler": None, "zero_optimization": {"stage": 2}}
    _, optimizer, *_ = zerograph.deepspeed.initialize(
        model=model, model_parameters=groups, config=config, process_group=world.group
    )
    keys = "name", "lr", "weight_decay"
    assert [(*map(group.get, keys), len(group["params"])) for group in optimizer.param_groups] == [
        ("group0-muon-params", 0.05, 0.1, 1),
        ("group0-adam-params", 0.01, 0.1, 1),
        ("group1-adam-params", 0.5, 0.0, 1),
    ]


@on_ranks(2)
def test_what_cannot_work_is_refused_before_anything_changes(world):
    source = Tensors(MATRICES)
    offloaded = world.compile(copy.deepcopy(source), offload_optimizer="cpu")
    with pytest.raises(UnsupportedError, match="Muon cannot step offloaded parameters"):
        zerograph.Optimizer(offloaded, torch.optim.Muon(offloaded.parameters()))
    config = {**CONFIG, "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}
    with pytest.raises(zerograph.ConfigError, match="cannot step offloaded parameters"):
        zerograph.deepspeed.initialize(model=source, config=config, process_group=world.group)

    class Changed(torch.optim.Muon):
        def step(self):
            raise AssertionError

    model = world.compile(copy.deepcopy(source))
    backward(model, world.own, 0)
    with pytest.raises(UnsupportedError, match="Changed needs whole tensors"):
        Changed(model.parameters()).step()
    optimizer, leaf = torch.optim.Muon(model.parameters()), torch.ones((), requires_grad=True)
    leaf.register_hook(lambda _: optimizer.step())
    with pytest.raises(UnsupportedError, match=r"update 'unused'|update 'used\.0', so it cannot"):
        (2 * leaf).backward()
    assert not optimizer.state
    assert_same_weights(model, source)


@pytest.mark.exhaustive
@on_ranks(4)
def test_the_benchmarks_peer_gives_the_same_weights_on_uneven_shards(world, tmp_path):
    sizes = {"vocab_size": 8, "hidden_size": 6, "intermediate_size": 21, "num_attention_heads": 1}
    folder = tmp_path / str(world.rank)
    folder.mkdir()
    config = {"model_type": "llama", "num_hidden_layers": 2, **sizes}
    (folder / "config.json").write_text(json.dumps(config))
    result = benchmark.compare(str(folder), Setting(WORKLOADS["narrow"], world.device), rounds=2)
    ours, peer = result["contenders"].values()
    assert result["weights_agree"] and ours["matrices"] < peer["matrices"] / 2 == 7
    assert 0 < ours["sent_bytes"] < peer["sent_bytes"]


def test_schedule_counts_the_state_and_the_all_to_alls(tmp_path, capsys):
    model = {"model_type": "llama", "vocab_size": 64, "hidden_size": 32, "intermediate_size": 32}
    model |= {"num_hidden_layers": 1, "num_attention_heads": 2, "tie_word_embeddings": False}
    (tmp_path / "config.json").write_text(json.dumps(model))
    zero = {"stage": 3, "param_persistence_threshold": 0}
    (tmp_path / "ds.json").write_text(json.dumps({**CONFIG, "zero_optimization": zero}))
    flags = "--world-size", "4", "--seq", "8", "--format", "json"
    main(["schedule", str(tmp_path), "--config", str(tmp_path / "ds.json"), *flags])
    step, matrix = json.loads(capsys.readouterr().out), 32 * 32
    moments = 7 * matrix + 2 * (2 * 64 * 32 + 3 * 32)
    assert step["memory"]["model_states"]["optimizer"] == 4 * moments // 4
    # Rank 0 owns two of the seven matrices.
    assert step["traffic"]["optimizer_bytes_per_step"] == 2 * (
        5 * matrix // 4 + 2 * matrix * 3 // 4
    )
