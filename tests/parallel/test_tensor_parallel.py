"""Parameters that `parallelize_module` has split are sharded over the data-parallel group."""

import copy
import functools
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from torch.utils.checkpoint import checkpoint

import zerograph
from tests.memory.steps import at_level
from tests.parallel.models import Net, data_parallel, loss_of, mesh_of, parallelize
from tests.ranks import on_ranks, slow
from tests.world import (
    by_layer_loop,
    capture,
    data,
    micro_loop,
    plain_loop,
    runtime_of,
    whole,
)
from zerograph import ConfigError, UnsupportedError, _torch
from zerograph.memory.limit import MemoryLimit
from zerograph.schedule.plan import Level


def compiled(shape=(2, 2), by_sequence=False, make=Net, **settings):
    mesh = mesh_of(*shape)
    ranks = data_parallel(mesh)
    return ranks, ranks.compile(parallelize(make(), mesh["tp"], by_sequence), **settings)


def assert_same_weights(model, reference, tolerance=1e-5):
    expected = {name: value.cpu() for name, value in reference.state_dict().items()}
    found = zerograph.full_state_dict(model)
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


def train(model, optimizer, over_ranks, steps):
    for step in steps:
        with capture(False):
            over_ranks(lambda rank, step=step: loss_of(model, step, rank)).backward()
        optimizer.step()
        optimizer.zero_grad()


LOOPS = {
    "plain": plain_loop(loss_of),
    "clipped": micro_loop("no_sync", loss_of, clip=0.1, lr=1),
    "coalesced": micro_loop("coalesce", loss_of),
    "by layer": by_layer_loop(loss_of),
}


@pytest.mark.parametrize(
    ("loop", "captured", "options"),
    [
        ("plain", True, {"by_sequence": True}),
        ("clipped", False, {"by_sequence": True}),
        ("clipped", False, {"stage": 1}),
        ("coalesced", False, {"stage": 2, "persistence_threshold": 20}),
        ("by layer", False, {"capture": "blocks"}),
        ("plain", False, {"shape": (1, 4)}),
        slow("by layer", True, {"capture": "blocks"}),
        slow("plain", True, {"backend": "inductor", "hostile": False}),
        slow("clipped", True, {"capture": "blocks", "stage": 2}),
        slow("plain", False, {"shape": (4, 1), "shard_size": 2}),
        slow("clipped", False, {"memory_budget": "1MiB", "offload_activations": True}),
    ],
    ids=str,
)
@on_ranks(4)
def test_training_is_that_of_one_process(world, loop, captured, options):
    ranks, model = compiled(**options)
    reference = Net().to(world.device)
    expected = LOOPS[loop](reference, ranks.mean)
    with capture(captured):
        torch.testing.assert_close(LOOPS[loop](model, ranks.own), expected)
    assert_same_weights(model, reference)
    assert (reference.head.weight.cpu() - Net().head.weight).abs().max() > 1e-3

    explanation, runtime = zerograph.explain(model), runtime_of(model)
    assert bool(explanation.graphs) == captured != bool(explanation.read_eagerly)
    assert getattr(runtime, "widest", 0) <= 2
    assert runtime.gatherer.held.keys() <= runtime.plan.resident
    if "shape" not in options:
        assert "Tensor or expert parallelism splits 611, in parts of" in explanation.summary()


class Checkpointed(nn.Sequential):
    def forward(self, x):
        for block in self:
            x = checkpoint(block, x, use_reentrant=False)
        return x


@pytest.mark.parametrize("captured", [False, slow(True)])
@pytest.mark.parametrize(
    "settings", [{"precision": "bf16"}, slow({"torch_autocast": "bf16"}), slow({})], ids=str
)
@on_ranks(4)
def test_dtensors_may_pass_between_checkpointed_blocks_and_into_the_loss(world, settings, captured):
    model, mesh, reference = Net(), mesh_of(2, 2), Net().to(world.device)
    model.blocks, ranks = Checkpointed(*model.blocks), data_parallel(mesh)
    plan = {
        "embed": ColwiseParallel(output_layouts=Replicate(), use_local_output=False),
        "blocks.*.norm": SequenceParallel(),
        "blocks.*.up": ColwiseParallel(input_layouts=Shard(1), use_local_output=False),
        "blocks.*.down": RowwiseParallel(use_local_output=False),
        "head": ColwiseParallel(use_local_output=False),
    }
    parallelize_module(model, mesh["tp"], plan)
    model.scale = nn.Parameter(distribute_tensor(model.scale, mesh["tp"]))
    ranks.compile(model, capture="blocks", **settings)
    with capture(captured), loss_parallel():
        loss_of(model, ranks.rank).backward()
    ranks.mean(functools.partial(loss_of, reference)).backward()
    found, expected = ([whole(p.grad) for p in each.parameters()] for each in (model, reference))
    torch.testing.assert_close(found, expected, atol=3e-2 if settings else 1e-5, rtol=0)


class Experts(nn.Module):
    """Each expert gets an equal share of the tokens."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.weight = nn.Parameter(torch.randn(4, 6, 6))

    def forward(self, x):
        weight = self.weight.to_local() if isinstance(self.weight, DTensor) else self.weight
        return x @ weight


@pytest.mark.parametrize("captured", [False, slow(True)])
@on_ranks(4)
def test_experts_are_split_inside_the_data_parallel_group(world, captured):
    mesh = mesh_of(2, 2)["tp"]

    def split(name, module, mesh):
        module.weight = nn.Parameter(distribute_tensor(module.weight, mesh, [Shard(0)]))

    def dispatch(module, inputs, mesh):
        return _torch.all_to_all(inputs[0], mesh.get_group()).view(2, 2, -1, 6)

    def combine(module, output, mesh):
        return _torch.all_to_all(output.flatten(0, 1), mesh.get_group())

    model, reference = distribute_module(Experts(), mesh, split, dispatch, combine), Experts()
    world.compile(model)
    for each, over_ranks in ((reference, world.mean), (model, world.own)):
        with capture(captured):
            over_ranks(lambda r, m=each: m(data(r, shape=(4, 3, 6))).square().mean()).backward()
        assert torch.nn.utils.clip_grad_norm_(each.parameters(), 0.1) > 0.1
        torch.optim.SGD(each.parameters(), 1).step()
    assert model.weight.to_local().shape == (1, 6, 6)
    assert_same_weights(model, reference)


@pytest.mark.exhaustive
@on_ranks(4)
def test_ranks_with_other_memory_plans_run_the_same_collectives(world):
    ranks, model = compiled(capture="blocks", memory_limit="1GiB")
    reference, level = Net().to(world.device), max(Level) if world.rank % 2 else min(Level)
    with (
        at_level(level),
        mock.patch.object(MemoryLimit, "group_size", lambda *_: 3 + world.rank % 2),
    ):
        zerograph.accumulate(model, lambda step: loss_of(model, step, ranks.rank), range(6))
    assert list(zerograph.explain(model).memory_plan.levels.values()) == [level] * 3
    assert zerograph.explain(model).job.group_size == 3
    sum(ranks.mean(functools.partial(loss_of, reference, step)) for step in range(6)).backward()
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(whole(ours.grad), theirs.grad)


@on_ranks(4)
def test_masters_are_fsdp2s_and_a_rank_gathers_only_its_part(world, tmp_path):
    (ranks, model), mesh = compiled(), mesh_of(2, 2)
    theirs = fully_shard(parallelize(Net(), mesh["tp"]).blocks[0], mesh=mesh["dp"])
    for ours, other in zip(model.blocks[0].parameters(), theirs.parameters(), strict=True):
        assert isinstance(ours, DTensor) and ours.shape == other.shape
        assert ours.placements == other.placements
        assert torch.equal(ours.to_local(), other.to_local())
    saved = []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
    with capture(False), hooks:
        loss_of(model, ranks.rank).backward()
    assert not {(12, 6), (6, 12)}.intersection(tuple(t.shape) for t in saved)
    assert runtime_of(model).layout.specs[-2].shape == (6, 6)

    dcp.save(model.blocks.state_dict(), checkpoint_id=tmp_path)
    plain = Net(seed=1).blocks.state_dict()
    dcp.load(plain, checkpoint_id=tmp_path, no_dist=True)
    torch.testing.assert_close(plain, Net().blocks.state_dict())


@pytest.mark.parametrize(
    "settings", [{}, {"offload_optimizer": "cpu", "offload_param": "cpu"}], ids=str
)
@on_ranks(4)
def test_a_clipped_run_resumes_on_other_meshes_and_exports(world, tmp_path, settings):
    def start(model):
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)
        return zerograph.Optimizer(model, optimizer)

    settings = {"gradient_clipping": 0.1, **settings}
    ranks, model = compiled(by_sequence=True, **settings)
    reference, optimizer = Net().to(world.device), start(model)
    plain = torch.optim.AdamW(reference.parameters(), 0.01, eps=1e-3)
    clip, norms = torch.nn.utils.clip_grad_norm_, []
    plain.register_step_pre_hook(lambda *_: norms.append(clip(reference.parameters(), 0.1)))
    train(reference, plain, ranks.mean, range(2))
    train(model, optimizer, ranks.own, range(2))
    assert optimizer.grad_norm == pytest.approx(norms[-1].item(), rel=1e-5) and norms[-1] > 0.1
    zerograph.save(tmp_path / "job", model, optimizer, extra=world.rank)
    zerograph.export(model, tmp_path / "export")
    exported = load_file(tmp_path / "export/model.safetensors", str(world.device))
    torch.testing.assert_close(exported, reference.state_dict())
    assert bool(zerograph.full_state_dict(model, rank0_only=True)) == (world.rank == 0)

    train(reference, plain, ranks.mean, [2])
    # Without tensor parallelism, and then from that onto four tensor-parallel ranks.
    untouched = world.compile(Net(seed=1), **settings)
    for other in (untouched, compiled((1, 4), make=lambda: Net(seed=1), **settings)[1]):
        optimizer = start(other)
        assert zerograph.load(tmp_path / "job", other, optimizer) == world.rank
        zerograph.save(tmp_path / "job", other, optimizer, extra=world.rank)
        train(other, optimizer, ranks.mean, [2])
        assert_same_weights(other, reference)


@on_ranks(4)
def test_one_ranks_overflow_skips_the_step_on_all(world):
    ranks, model = compiled()
    optimizer = zerograph.Optimizer(model, torch.optim.SGD(model.parameters(), 1))
    with capture(False):
        loss_of(model, ranks.rank).backward()
    if world.rank == 3:
        model.head.weight.grad.to_local().fill_(torch.inf)
    with warnings.catch_warnings(action="ignore"):
        optimizer.step()
    assert optimizer.step_was_skipped
    assert_same_weights(model, Net(), 0)


@pytest.mark.parametrize("shape", [(2, 2), slow((1, 4))], ids=str)
@on_ranks(4)
def test_muon_orthogonalizes_whole_matrices(world, tmp_path, shape):
    (ranks, model), reference = compiled(shape), Net().to(world.device)
    for each, over_ranks in ((reference, ranks.mean), (model, ranks.own)):
        optimizer = torch.optim.Muon([p for p in each.parameters() if p.dim() == 2], 0.1)
        train(each, optimizer, over_ranks, [0])
    # The gradients differ in their last bits, which can tip a rounding to bf16.
    assert_same_weights(model, reference, 3e-3)
    assert (reference.head.weight.cpu() - Net().head.weight).abs().max() > 3e-2
    with pytest.raises(UnsupportedError, match=r"Adafactor cannot step 'embed\.weight'"):
        torch.optim.Adafactor(model.parameters()).step()


@on_ranks(4)
def test_parameters_read_and_change_as_whole_ones(world):
    (ranks, model), reference = compiled(stage=2), Net().to(world.device)
    for each, over_ranks in ((reference, ranks.mean), (model, ranks.own)):
        with torch.no_grad():
            each.head.weight[3].mul_(2)
            each.blocks[0].down.weight.add_(torch.arange(12.0, device=world.device))
        penalty = each.blocks[1].up.weight.square().sum() + each.head.bias.max()
        with capture(False):
            (over_ranks(lambda rank, each=each: loss_of(each, rank)) + penalty).backward()
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(whole(ours.grad), theirs.grad)
        torch.testing.assert_close(ours.grad.abs().norm(3), theirs.grad.norm(3))
    torch.testing.assert_close(dict(zerograph.named_full_parameters(model)), reference.state_dict())

    with zerograph.GatheredParameters(model.parameters(), modifier_rank=3):
        assert torch.equal(model.head.weight, reference.head.weight)
        if world.rank == 3:
            model.head.weight.data.zero_()
            model.scale.data.fill_(3)
    assert not model.head.weight.any() and model.scale.item() == 3
    model.load_state_dict(reference.state_dict())
    with zerograph.unwrap_model_for_generation(model), torch.no_grad():
        torch.testing.assert_close(loss_of(model, 5), loss_of(reference, 5))
    assert_same_weights(copy.deepcopy(model), reference, 0)


@on_ranks(4)
def test_ranks_start_from_the_first_ones_values_also_from_the_meta_device(world):
    _, model = compiled(make=lambda: Net(seed=world.rank))
    assert_same_weights(model, Net(), 0)
    with torch.device("meta"):
        model = Net()
    del model.scale
    mesh = mesh_of(2, 2)
    model = data_parallel(mesh).compile(parallelize(model, mesh["tp"]))
    weight = zerograph.full_state_dict(model)["blocks.0.up.weight"]
    assert 0 < weight.abs().max() < 6**-0.5 and len(weight.unique()) == weight.numel()


@on_ranks(4)
def test_a_group_that_includes_the_tensor_parallel_ranks_is_refused(world):
    for mesh in (mesh_of(2, 2), mesh_of(1, 4)):
        model = parallelize(Net(), mesh["tp"])
        with pytest.raises(ConfigError, match=r"'embed\.weight' is split over .*=mesh\['dp'\]"):
            world.compile(model)
    with pytest.raises(UnsupportedError, match="stage 0 shards nothing"):
        data_parallel(mesh).compile(model, stage=0)


class Failing(Net):
    """It raises between two of the plan's collectives, in its forward or in its backward."""

    def forward(self, tokens, fails=None):
        hidden = self.blocks[0](self.embed(tokens))
        if fails == "forward":
            raise KeyError("label")
        if fails == "backward":
            hidden.register_hook(lambda _: {}["label"])
        return self.head(self.blocks[1:](hidden)).sum() * self.scale


@pytest.mark.parametrize("fails", ["forward", slow("backward")])
@on_ranks(4)
def test_ranks_may_raise_together_and_one_that_raises_alone_is_named(world, fails):
    # The plan's group does not survive this, so no other test may share it. DTensor's caches tell
    # meshes apart by their names, and not by their groups.
    groups = [mesh_of(1, 4)["dp"].get_group(), dist.new_group(range(4))]
    mesh = DeviceMesh.from_group(groups, "cpu", [[0, 1, 2, 3]], mesh_dim_names=("dp", fails))
    model = data_parallel(mesh).compile(parallelize(Failing(), mesh[fails]), timeout=3)
    tokens = torch.arange(8).view(2, 4)
    with capture(False):
        with pytest.raises(KeyError):
            model(tokens, fails).backward()
        torch.testing.assert_close(model(tokens), Failing()(tokens))
        match = f"out of step: rank 1 raised .* in a {fails}"
        if world.rank == 1:
            with pytest.raises(KeyError):
                model(tokens, fails).backward()
        elif fails == "forward":
            with pytest.raises(zerograph.RankMismatchError, match="rank 1 raised KeyError"):
                model(tokens)
        else:
            # autograd hands gloo's own error to the script.
            with pytest.raises(RuntimeError):
                model(tokens).backward()
        # The next batch must not answer the collective that the others are waiting in.
        with pytest.raises(zerograph.RankMismatchError, match=match):
            model(tokens)
