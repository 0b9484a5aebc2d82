"""ZenFlow against a short reference in one process, which keeps whole matrices and masks."""

import copy
import io
import math

import pytest
import torch
from torch.nn.utils import clip_grad_norm_

import zerograph
from tests.models import Awkward, Routed, Stack
from tests.offload.test_offload import check, clipped_loop, square
from tests.ranks import on_ranks, slow
from tests.tiers import ThreadedCopyEngine
from tests.world import capture, data
from zerograph import deepspeed
from zerograph.optim import zenflow_columns

ZENFLOW = {"offload_optimizer": "cpu", "zenflow": True, "topk_ratio": 0.3}
LR, EPS, DECAY = 0.02, 0.1, 0.1


class Matrix:
    def __init__(self, parameter):
        self.weight = parameter.detach().flatten(1)
        self.parameter, self.round, self.pending = parameter, 0, None
        self.mean, self.variance, self.total = (torch.zeros_like(self.weight) for _ in range(3))
        self.steps, self.count, self.size = torch.zeros(self.weight.shape[1]), 0, 0

    def adamw(self, gradient, mask):
        """The new values of the masked columns."""
        self.steps += mask
        self.mean = torch.where(mask, 0.9 * self.mean + 0.1 * gradient, self.mean)
        self.variance = torch.where(
            mask, 0.999 * self.variance + 0.001 * gradient**2, self.variance
        )
        deviation = (self.variance / (1 - 0.999 ** self.steps.double())).sqrt().float()
        change = LR * self.mean / (1 - 0.9**self.steps) / (deviation + EPS)
        return mask, self.weight * (1 - LR * DECAY) - change

    def write(self, mask, values):
        self.weight.copy_(torch.where(mask, values, self.weight))
        self.parameter.detach().copy_(self.weight.view(self.parameter.shape))

    def boundary(self, overlap):
        if self.pending:
            self.write(*self.pending)
        self.pending = self.count and self.adamw(self.total / self.count, ~self.picked)
        self.total, self.count, self.size = torch.zeros_like(self.total), 0, 0
        if self.pending and not overlap:
            self.boundary(overlap)


class Reference:
    def __init__(self, model, config):
        self.config, self.steps, self.since = config, -config.full_warm_up_rounds, 0
        self.matrices = [Matrix(p) for p in model.parameters() if p.dim() > 1 and p.numel()]
        vectors = [p for p in model.parameters() if p.dim() < 2]
        self.vectors = torch.optim.AdamW([{"params": vectors}], LR, eps=EPS, weight_decay=DECAY)

    def step(self):
        config, step, self.steps = self.config, self.steps, self.steps + 1
        self.vectors.step()
        if step >= 0 and step % config.select_interval == 0:
            self.boundary(overlap=False)
        due = []
        for matrix in (m for m in self.matrices if m.parameter.grad is not None):
            gradient = matrix.parameter.grad.flatten(1)
            sizes = gradient.abs().sum(0)
            if step < 0:
                matrix.write(*matrix.adamw(gradient, sizes >= 0))
                continue
            if matrix.round != (number := 1 + step // config.select_interval):
                count = max(1, math.floor(config.topk_ratio * len(sizes)))
                places = sizes.argsort(descending=True, stable=True).argsort()
                matrix.round, matrix.picked = number, places < count
            matrix.write(*matrix.adamw(gradient, matrix.picked))
            matrix.total, matrix.count = matrix.total + gradient, matrix.count + 1
            matrix.size += sizes[~matrix.picked].mean()
            due.append(bool(matrix.size >= sizes[matrix.picked].mean()))
        self.since += step >= 0
        auto = config.update_interval == "auto" and sum(due) >= config.auto_ratio * len(due)
        if step >= 0 and (auto or self.since == config.update_interval):
            self.boundary(config.overlap_step)

    def boundary(self, overlap):
        self.since = 0
        for matrix in self.matrices:
            matrix.boundary(overlap)


def sharded_optimizer(model):
    inner = torch.optim.AdamW(model.parameters(), LR, eps=EPS, weight_decay=DECAY)
    return zerograph.Optimizer(model, inner)


def against_the_reference(world, model, loss=square, resume=False, **settings):
    settings = {**ZENFLOW, "select_strategy": "step", "select_interval": 5, **settings}
    fields = {
        key: value for key, value in settings.items() if key not in ("copy_engine", "hostile")
    }

    def train(model, over_ranks):
        is_ours, config = over_ranks == world.own, zerograph.Config(nvme_path=".", **fields)
        optimizer = sharded_optimizer(model) if is_ours else Reference(model, config)
        for step in range(9):
            over_ranks(lambda rank, step=step: loss(model, step, rank)).backward()
            is_ours or clip_grad_norm_(model.parameters(), 0.3)
            optimizer.step()
            model.zero_grad(set_to_none=True)
            if is_ours and resume:
                torch.save(optimizer.state_dict(), file := io.BytesIO())
                optimizer = sharded_optimizer(model)
                optimizer.load_state_dict(
                    torch.load(io.BytesIO(file.getvalue()), weights_only=False)
                )

    return check(world, model, train, **settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"stage": 1, "update_interval": 3},
        {"stage": 2, "update_interval": 2, "overlap_step": True, "full_warm_up_rounds": 2},
        slow({"update_interval": 2, "overlap_step": True, "copy_engine": ThreadedCopyEngine}),
        {"update_interval": 2, "overlap_step": True, "resume": True},
        {"auto_ratio": 0.8},
        {"auto_ratio": 0.5, "overlap_step": True, "hostile": False, "resume": True},
        {"update_interval": 2, "offload_optimizer": "nvme", "offload_param": "nvme"},
    ],
    ids=str,
)
@on_ranks(1, 2, 3, seed=6)
def test_it_equals_the_reference(world, settings):
    against_the_reference(world, Awkward(), **settings)


@on_ranks(3)
def test_parameters_without_a_gradient_at_some_steps(world):
    def loss(model, step, rank):
        return model(data(step, rank), [(0, 1), (3, 1, 2), (1,)][step % 3]).square().mean()

    against_the_reference(world, Routed(), loss, update_interval=2, overlap_step=True)


@pytest.mark.parametrize("kind", ["adamw", "adam"])
@on_ranks(2)
def test_with_an_interval_of_one_it_is_adam(world, kind):
    settings = {**ZENFLOW, "update_interval": 1, "select_strategy": "step", "select_interval": 2}
    check(world, Awkward(), clipped_loop(world, kind, steps=4), **settings)


@on_ranks(2)
def test_with_a_loss_scale_and_skipped_steps(world):
    results, original = [], Stack()
    for settings in ({}, {**ZENFLOW, "update_interval": 1}):
        scaling = {"initial_scale_power": 18, "hysteresis": 1, "gradient_clipping": 0.3}
        model = world.compile(copy.deepcopy(original), precision="fp16", **scaling, **settings)
        torch.testing.assert_close(zerograph.full_state_dict(model), original.state_dict())
        with capture(False), pytest.warns(match="skip the step"):
            clipped_loop(world, steps=7)(model, world.own)
        results.append(zerograph.full_state_dict(model))
    torch.testing.assert_close(*results)


@on_ranks(2)
def test_between_selections_it_moves_under_0_65_of_plain_offloads_bytes(world):
    moved = []
    for settings in ({}, {"zenflow": True, "update_interval": 4}):
        model = world.compile(Stack(width=40, hidden=60), offload_optimizer="cpu", **settings)
        optimizer, marks = sharded_optimizer(model), []
        for step in range(8):
            with capture(False):
                model(data(step, shape=(2, 40))).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            marks.append(zerograph.explain(model).traffic["host_bytes"])
        moved.append(marks[7] - marks[3])
        assert moved[-1] == 4 * zerograph.explain(model).to_dict()["traffic"]["host_bytes_per_step"]
    assert 0.5 < moved[1] / moved[0] <= 0.65


@on_ranks(2)
def test_a_failure_in_the_background_surfaces_on_all_ranks(world):
    model = world.compile(Stack(), hostile=False, **ZENFLOW, update_interval=1, overlap_step=True)
    optimizer = sharded_optimizer(model)
    with capture(False), pytest.MonkeyPatch.context() as patch:
        if world.rank == 1:
            patch.setattr(zenflow_columns, "_changing", lambda *_: 1 / 0)
        square(model, 0).backward()
        optimizer.step()
        square(model, 1).backward()
        with pytest.raises(zerograph.OffloadError, match="On rank 1: ZeroDivisionError"):
            optimizer.step()


@on_ranks(2)
def test_the_engine_selects_once_an_epoch_and_wants_adam(world):
    def start(kind):
        zero = {"stage": 2, "offload_optimizer": {"device": "cpu"}, "zenflow": {}}
        config = {"zero_optimization": zero, "optimizer": {"type": kind, "params": {"lr": 0.1}}}
        config |= {"train_batch_size": 4, "gradient_accumulation_steps": 2, "gradient_clipping": 0}
        config["zerograph"] = {"backend": "eager"}
        dataset = data(0, shape=(12, 6))
        return deepspeed.initialize(
            model=Stack(), config=config, training_data=dataset, process_group=world.group
        )

    with pytest.raises(zerograph.ConfigError, match="'zenflow' needs torch's Adam"):
        start("SGD")
    engine, optimizer, loader, _ = start("Adam")
    for epoch in (1, 2):
        for batch in loader:
            with capture(False):
                engine.backward(engine(batch).sum())
            engine.step()
            assert optimizer.state_dict()["zenflow"]["selections"] in (epoch - 1, epoch)
        assert optimizer.state_dict()["zenflow"]["selections"] == epoch
