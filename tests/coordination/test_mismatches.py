"""Ranks that cannot go on together get an error that names the rank, and change no weight."""

import contextlib
import copy
import gc
import re
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import clip_grad_norm_

import zerograph
from tests.launching import free_port, job_environment
from tests.models import Routed, Stack
from tests.ranks import on_ranks
from tests.runtime.test_errors import assert_refused
from tests.sharding.test_parameters import EDITS
from tests.world import capture, data, loss_of, plain_loop, postponing, runtime_of, whole
from zerograph import RankMismatchError

TIMEOUT = 3


@contextlib.contextmanager
def weights_stay(model):
    def shards():
        return [getattr(p, "to_local", p.detach)().clone() for p in model.parameters()]

    before = shards()
    with capture(False):
        yield
    torch.testing.assert_close(shards(), before, atol=0, rtol=0)


def transposed(model):
    model.blocks[0].up.weight = nn.Parameter(torch.ones(6, 7))


def tied(model):
    model.blocks[1].up.weight = model.blocks[0].up.weight


def renamed(model):
    model.blocks[3].other = model.blocks[3].down
    del model.blocks[3].down


@on_ranks(3)
def test_models_and_configs_that_differ(world):
    for change, match in (
        (transposed, r"'blocks.0.up.weight' is \(7, 6\).* on rank 0 and \(6, 7\).* on rank 2"),
        (tied, "'blocks.0.up.weight' .* tied to 'blocks.1.up.weight' on rank 2"),
        (renamed, "'blocks.3.down.weight' .* missing on rank 2"),
        (lambda model: model.blocks[2].double(), "'blocks.2.up.weight' .*float64 on rank 2"),
    ):
        model = Stack()
        if world.rank == 2:
            change(model)
        assert_refused(model, RankMismatchError, match, world.compile)
    for key, value in (("stage", 2), ("precision", "bf16"), ("leaf_modules", ["blocks"])):
        settings = {key: value} if world.rank == 1 else {}
        match = f"'{key}' is .* on rank 0 and {re.escape(repr(value))} on rank 1"
        assert_refused(
            Stack(), RankMismatchError, match, lambda m, s=settings: world.compile(m, **s)
        )


@pytest.mark.parametrize("stage", [0, 3])
@on_ranks(3)
def test_calls_that_only_some_ranks_make(world, stage):
    model = world.compile(Stack(), stage=stage)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.1)

    def train():
        loss_of(model, world.rank).backward()
        optimizer.step()

    def save():
        zerograph.full_state_dict(model)

    for alone, others, match in (
        (save, train, r"rank 1 is in zerograph.full_state_dict, at test_mismatches.py:\d+"),
        (train, save, "rank 1 is in a backward.*rank 0 and rank 2 is in zerograph.full_state"),
        (optimizer.step, train, "rank 1 is in an optimizer step.* a backward.*zerograph.join"),
        (save, optimizer.step, "rank 1 is in zerograph.full_state_dict.* an optimizer step"),
        (lambda: world.compile(Stack()), train, "rank 1 is in zerograph.compile"),
    ):
        with weights_stay(model):
            with pytest.raises(RankMismatchError, match=match):
                (alone if world.rank == 1 else others)()
            optimizer.step()
    torch.manual_seed(0)
    world.check(Stack(), plain_loop(), captured=False, stage=stage)


@on_ranks(2)
def test_steps_that_differ(world):
    model = world.compile(Stack())
    parameters = list(model.parameters())
    with weights_stay(model):
        loss_of(model, world.rank).backward()
        with pytest.raises(RankMismatchError, match=r"lr 0\.1 on rank 0 and .* lr 0\.2 on rank 1"):
            torch.optim.SGD(parameters, lr=0.1 + 0.1 * world.rank).step()
        with pytest.raises(RankMismatchError, match=r"up\.weight' .* not stepped on rank 1"):
            torch.optim.SGD(parameters[world.rank :]).step()
        if world.rank == 1:
            model.zero_grad()
        with pytest.raises(RankMismatchError, match="without a gradient on rank 1"):
            torch.optim.SGD(parameters).step()


@pytest.mark.parametrize("block", ["plain", "coalesce"])
@pytest.mark.parametrize("stage", [0, 2, 3])
@on_ranks(3)
def test_a_forward_that_raises_alone_raises_on_all_which_can_skip_the_batch(world, stage, block):
    def train(model, over_ranks):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(2):
            expected = (
                pytest.raises(IndexError)
                if world.rank == 1 or over_ranks == world.mean
                else pytest.raises(RankMismatchError, match=r"rank 1 raised IndexError.* of Routed")
            )
            with expected, postponing(model, block):
                over_ranks(lambda rank, step=step: loss_of(model, step, rank)).backward()
                over_ranks(lambda rank: model(data(0), (0, 1, 9 if rank == 1 else 2)).sum())
            optimizer.step()
            optimizer.zero_grad()

    world.check(Routed(), train, captured=False, stage=stage, window=3)


@pytest.mark.parametrize(
    ("edit", "then_trains"),
    [("in place", True), ("in place", False), ("data", True), ("foreach", True)],
)
@on_ranks(2)
def test_an_edit_after_an_uneven_evaluation_never_mixes_weights(world, edit, then_trains):
    reference = Stack()
    model = world.compile(copy.deepcopy(reference))

    def evaluate_edit_and_go_on(wait):
        with torch.no_grad():
            for _ in range(1 + world.rank):
                torch.testing.assert_close(model(data(0)), reference(data(0)))
            wait(model)
            for edited in (model, reference):
                EDITS[edit](edited.blocks[2].up.weight)
        with torch.set_grad_enabled(then_trains):
            torch.testing.assert_close(model(data(0)), reference(data(0)))
        zerograph.barrier(model)

    with capture(False):
        evaluate_edit_and_go_on(zerograph.barrier)
        with pytest.raises(RankMismatchError, match=r"rank 0 is in .* and has edited its shards"):
            evaluate_edit_and_go_on(lambda model: None)


def failing_backward(model, block):
    def fail(*_):
        raise ArithmeticError

    def watch(module, inputs, output):
        output.register_hook(fail)

    with model.blocks[block].register_forward_hook(watch):
        loss = loss_of(model, 0)
    with pytest.raises(ArithmeticError):
        loss.backward()


@pytest.mark.parametrize("stage", [0, 3])
@on_ranks(2)
def test_a_backward_that_raises_unequally_leaves_no_partial_gradient(world, stage):
    model = world.compile(Stack(), stage=stage)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with weights_stay(model):
        if world.rank == 1:
            failing_backward(model, 1)
        else:
            with pytest.raises(RankMismatchError, match=r"rank 1 raised .* backward.*dropped"):
                loss_of(model, 0).backward()
        optimizer.step()
        with pytest.warns(UserWarning, match="different points"):
            failing_backward(model, 2 * world.rank)
            optimizer.step()


@on_ranks(2)
def test_autograd_grad_of_a_parameter_that_one_rank_does_not_reach(world):
    model = world.compile(Routed())
    wanted = [model.first.bias, model.blocks[1].up.weight]
    with capture(False):
        loss = model(data(0), [(0, 1), (0,)][world.rank]).sum()
    error = pytest.raises(RankMismatchError, match=r"'blocks\.1\.up\.weight'.*rank 1")
    with error if world.rank else contextlib.nullcontext():
        torch.autograd.grad(loss, wanted, allow_unused=True)
    assert all(parameter.grad is None for parameter in model.parameters())


class Pausing(Stack):
    def forward(self, x, pause):
        for index, block in enumerate(self.blocks):
            x = block(x)
            if index == 0:
                pause()
        return x


@on_ranks(2)
def test_a_rank_that_stalls_in_the_middle_of_an_agreed_schedule_is_named(world):
    def stall():
        dist.barrier(world.group)

    dist.barrier(world.group)
    model = world.compile(Pausing(), timeout=TIMEOUT)
    match = r"rank 1 did not come: it is at test_mismatches.py:\d+ in barrier.*gathering 'blocks.2'"
    with capture(False):
        model(data(0), lambda: None).sum().backward()
        with pytest.raises(RankMismatchError, match=match):
            model(data(0), stall if world.rank == 1 else lambda: None)
    if world.rank == 0:
        stall()
    world.check(Stack(), plain_loop(), captured=False)


@pytest.mark.parametrize("stage", [0, 3])
@on_ranks(3)
def test_a_rank_that_has_run_out_of_batches_is_named_with_its_line(world, stage):
    dist.barrier(world.group)
    model = world.compile(Stack(), stage=stage, timeout=TIMEOUT)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.1)
    with capture(False):
        loss_of(model, world.rank).backward()
    optimizer.step()
    match = (
        r"rank 1 did not come: it is at test_mismatches.py:\d+ in barrier\(\), and last began an "
        "optimizer step. Meanwhile .*rank 0.* waited in a forward of Stack.*zerograph.join"
    )
    with weights_stay(model):
        if world.rank != 1:
            # The one that comes late is not to blame.
            time.sleep(world.rank / 4)
            start = time.monotonic()
            with pytest.raises(RankMismatchError, match=match):
                loss_of(model, 0)
            assert world.rank or time.monotonic() - start >= TIMEOUT
        dist.barrier(world.group)
        with pytest.raises(RankMismatchError, match=match):
            optimizer.step()
    world.check(Stack(), plain_loop(), captured=False)


@on_ranks(4)
def test_a_rank_that_never_calls_compile(world):
    group = dist.new_group([1, 2, 3])
    if world.rank in (1, 2):
        match = f"rank 3 did not come, while rank {world.rank} waited in zerograph.compile"
        with pytest.raises(RankMismatchError, match=match):
            zerograph.compile(
                Stack(), zerograph.Config(backend="eager", timeout=1), process_group=group
            )
    dist.barrier(world.group)
    if world.rank:
        zerograph.compile(Stack(), zerograph.Config(backend="eager"), process_group=group)


@on_ranks(2)
def test_a_model_that_one_rank_has_dropped(world):
    kept, dropped = world.compile(Stack()), world.compile(Stack(), hostile=False)
    if world.rank == 1:
        del dropped
        gc.collect()
    with capture(False), pytest.raises(RankMismatchError, match="rank 1 has dropped"):
        loss_of(kept if world.rank else dropped, 0)


DYING = """
import os, sys, torch, zerograph, torch._dynamo
how, victim, port = sys.argv[1], *map(int, sys.argv[2:])
# Forking saves two imports.
children = []
while len(children) < 2 and all(children):
    children.append(os.fork())
rank = 0 if all(children) else len(children)
sys.stderr = open(f"{rank}.log", "w", buffering=1)
torch.distributed.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=3)
model = zerograph.compile(torch.nn.Linear(4, 3), zerograph.Config(backend="eager", timeout=200))
if rank == victim:
    os.kill(os.getpid(), 9) if how == "killed" else {}["label"]
zerograph.full_state_dict(model)
"""


@pytest.mark.processes
@pytest.mark.parametrize(
    ("how", "victim", "words"),
    # Rank 0 takes the store with it.
    [
        ("killed", 0, "rank 0 .*has exited or died"),
        ("raises", 1, "rank 1 has exited with KeyError"),
    ],
)
def test_a_rank_that_dies_is_named_at_once_on_all_others(tmp_path, how, victim, words):
    environment = job_environment(CUDA_VISIBLE_DEVICES="")
    command = [sys.executable, "-c", DYING, how, str(victim), str(free_port())]
    # This returns when all three have closed their output.
    subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, timeout=180)
    for survivor in {0, 1, 2} - {victim}:
        log = (tmp_path / f"{survivor}.log").read_text()
        assert re.search(f"RankMismatchError: .*{words}", log), log


FROZEN = """
import os, signal, sys, torch, zerograph, torch._dynamo
child = os.fork()
rank = int(child > 0)
address = f"tcp://127.0.0.1:{sys.argv[1]}"
torch.distributed.init_process_group("gloo", address, rank=rank, world_size=2)
model = zerograph.compile(torch.nn.Linear(4, 3), zerograph.Config(backend="eager", timeout=4))
if rank == 0:
    os.kill(os.getpid(), signal.SIGSTOP)
try:
    zerograph.full_state_dict(model)
except zerograph.RankMismatchError as error:
    print(error)
finally:
    os.kill(child, signal.SIGKILL)
"""


@pytest.mark.processes
def test_a_stopped_rank_that_hosts_the_store_is_noticed():
    environment = job_environment(CUDA_VISIBLE_DEVICES="")
    command = [sys.executable, "-c", FROZEN, str(free_port())]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=90)
    assert "store does not answer. Its host, which is rank 0" in done.stdout, done.stderr


@pytest.mark.parametrize(("stage", "average"), [(0, "active"), (3, "active"), (1, "all")])
@on_ranks(3)
def test_join_finishes_an_uneven_epoch(world, stage, average):
    lengths = [2, 4, 1]

    def train(model, over_ranks):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        sharded, norms = over_ranks == world.own, []
        for epoch in range(2):
            own = range(lengths[world.rank])
            for step in zerograph.join(model, own, average=average) if sharded else range(4):
                active = [world.rank] if sharded else [r for r in range(3) if step < lengths[r]]
                count = len(active) if sharded or average == "active" else 3
                for block in ("no_sync", "plain"):
                    with postponing(model, block):
                        (sum(loss_of(model, epoch, step, r) for r in active) / count).backward()
                norms.append(whole(clip_grad_norm_(model.parameters(), 0.5)))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        return norms, plain_loop(steps=1)(model, over_ranks)

    world.check(Stack(), train, captured=stage == 3, stage=stage)


@on_ranks(2)
def test_misuses_of_join(world):
    model = world.compile(Stack())
    with pytest.raises(zerograph.ConfigError, match="'average' is 'mean'"):
        zerograph.join(model, [], average="mean")
    assert list(zerograph.join(model, [])) == []
    with pytest.raises(RankMismatchError, match="no batch at all on rank 0"):
        list(zerograph.join(model, range(world.rank)))
    with pytest.raises(zerograph.UnsupportedError, match="before the previous one had run"):
        list(zerograph.join(model, range(1 + world.rank)))
    assert runtime_of(model).group_state.weight == 1
