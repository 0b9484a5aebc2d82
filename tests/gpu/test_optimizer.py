"""The optimizer's step on the device: its results, its launches, and what the host waits for."""

import copy
import math

import pytest
import torch
from torch import nn

import zerograph
from tests.gpu.watching import host_waits, late_loss, launches
from tests.models import Awkward, Stack
from tests.optim.sharded_updates import assert_same_weights, train_both
from tests.ranks import on_ranks
from tests.world import capture, data, runtime_of, whole
from zerograph import _torch


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 0.02, eps=0.1)


def clipped_adamw(world):
    """Returns the norms. A sharded model needs `gradient_clipping=0.5`."""

    def train(model, over_ranks):
        is_sharded, norms = over_ranks == world.own, []
        optimizer = zerograph.Optimizer(model, adamw(model)) if is_sharded else adamw(model)
        for step in range(3):
            over_ranks(lambda rank, step=step: late_loss(model, step, rank)).backward()
            if not is_sharded:
                norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5).item())
            optimizer.step()
            optimizer.zero_grad()
            if is_sharded:
                norms.append(optimizer.grad_norm)
        assert max(norms) > 0.5
        return torch.tensor(norms)

    return train


@pytest.mark.parametrize(("kind", "stage"), [(Stack, 0), (Stack, 2), (Stack, 3), (Awkward, 3)])
@on_ranks(2)
def test_clipped_adamw(world, kind, stage):
    world.check(kind(), clipped_adamw(world), False, 3, 1e-4, stage=stage, gradient_clipping=0.5)


@on_ranks(2)
def test_a_plain_optimizer_clips_and_compares_its_settings_while_the_host_goes_on(world):
    def train(model, over_ranks):
        rate = torch.tensor(0.05, device=world.device)
        optimizer = torch.optim.SGD(model.parameters(), rate, fused=True)
        for step in range(3):
            over_ranks(lambda rank, step=step: late_loss(model, step, rank)).backward()
            if over_ranks == world.mean:
                assert nn.utils.clip_grad_norm_(model.parameters(), 0.5) > 0.5
            # Only the first step reads the rate, for the ranks to compare.
            assert host_waits(optimizer.step) == 0 or step == 0
            optimizer.zero_grad()

    model = world.check(Stack(), train, False, 3, 1e-4, gradient_clipping=0.5)
    with capture(False):
        late_loss(model, world.rank).backward()
    rate = torch.tensor(1.0 + world.rank, device=world.device)
    with pytest.raises(zerograph.RankMismatchError, match="lr 2 on rank 1"):
        torch.optim.SGD(model.parameters(), rate, fused=True).step()


@pytest.mark.parametrize("stage", [1, 3])
@on_ranks(2)
def test_a_bf16_step_clips_and_skips_while_the_host_goes_on(world, stage):
    source, settings = Stack(), {"stage": stage, "precision": "bf16", "gradient_clipping": 0.5}
    models = [world.compile(copy.deepcopy(source), **settings) for _ in range(2)]
    skipping, clean = (zerograph.Optimizer(model, adamw(model)) for model in models)
    batches = [data(step, world.rank) for step in range(3)]

    def step(model, optimizer, batch, factor=1.0):
        with capture(False):
            (factor * model(batch).float().square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()

    for batch in batches:
        step(models[1], clean, batch)
    step(models[0], skipping, batches[0])

    def others():
        step(models[0], skipping, batches[1], math.inf if world.rank else 1.0)
        for batch in batches[1:]:
            step(models[0], skipping, batch)

    with pytest.warns(UserWarning, match="is not finite, so all ranks skip"):
        assert host_waits(others) == 0
        assert (skipping.skipped_steps, skipping.step_was_skipped) == (1, False)
    assert skipping.grad_norm == pytest.approx(clean.grad_norm) and clean.grad_norm > 0.5
    assert {state["step"].item() for state in skipping.state.values()} == {3}
    torch.testing.assert_close(*map(zerograph.full_state_dict, models))


@pytest.mark.parametrize("flavor", ["fused", "foreach"])
@pytest.mark.parametrize("stage", [0, 1, 3])
@on_ranks(2)
def test_torchs_own_step_reaches_the_16_bit_weights(world, stage, flavor):
    """These kernels write past copy-on-write, and the fused one counts no version."""
    model = world.compile(Stack(), stage=stage, precision="bf16", persistence_threshold=7)
    optimizer = torch.optim.AdamW(model.parameters(), 0.1, **{flavor: True})
    reference = Stack().to(world.device, torch.bfloat16)
    for step in range(3):
        reference.load_state_dict(zerograph.full_state_dict(model))
        with capture(False):
            output = model(data(step).bfloat16())
        torch.testing.assert_close(output, reference(data(step).bfloat16()))
        output.float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


@on_ranks(2)
def test_fp16_skips_an_overflow_and_halves_its_scale(world):
    model = world.compile(Stack(), precision="fp16", initial_scale_power=30, hysteresis=1)
    optimizer, before = zerograph.Optimizer(model, adamw(model)), zerograph.full_state_dict(model)
    with capture(False):
        optimizer.scale(late_loss(model, world.rank)).backward()
    with pytest.warns(UserWarning, match="loss scale was"):
        optimizer.step()
    assert optimizer.step_was_skipped and optimizer.loss_scale == 2**29
    torch.testing.assert_close(zerograph.full_state_dict(model), before, atol=0, rtol=0)


@pytest.mark.hostcuda
@on_ranks(2)
def test_managed_memory_is_viewed_as_the_devices(world):
    managed = torch.zeros(2, 3, device="cpu")
    view = _torch.on_device(managed, torch.empty(0, device=world.device).device).add_(1)
    torch.cuda.synchronize()
    assert view.is_cuda and managed.eq(1).all()


@pytest.mark.real_gpu
@on_ranks(2)
def test_a_paged_optimizers_moments_are_in_managed_memory(world):
    kind = pytest.importorskip("bitsandbytes").optim.PagedAdamW8bit
    model, ours, reference, _ = train_both(world, [(1024, 512)], lambda p: kind(p, lr=0.02))
    assert_same_weights(model, reference)
    pages = {page.data_ptr() for page in ours.page_mng.paged_tensors}
    state = ours.state[model.used[0]]
    assert {state[key].to_local().data_ptr() for key in ("state1", "state2")} <= pages


class Sum(nn.Module):
    """One unit of many parameters, whose own work is a few launches."""

    def __init__(self, count):
        super().__init__()
        for number in range(count):
            self.register_parameter(f"term{number}", nn.Parameter(torch.randn(4, 6)))

    def forward(self, x):
        terms = [getattr(self, name) for name in self._parameters]
        return x * torch.cat(terms).mean(0)


@pytest.mark.hostcuda
@pytest.mark.parametrize(
    "settings",
    [{}, {"stage": 0}, {"stage": 1}, {"persistence_threshold": 100}, {"grad_accum_dtype": "bf16"}],
    ids=str,
)
@on_ranks(2)
def test_launches_do_not_grow_with_the_number_of_parameters(world, settings):
    def count(parameters):
        model = world.compile(Sum(parameters), precision="bf16", gradient_clipping=0.5, **settings)
        optimizer, batch = zerograph.Optimizer(model, adamw(model)), data(0)

        def step():
            with capture(False):
                with model.no_sync():
                    model(batch).sum().backward()
                model(batch).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        step()
        return launches(step)

    few, many = count(4), count(12)
    assert few["update_in_torch"] == 1 and not many - few, (few, many - few)


@on_ranks(2)
def test_bf16_products_add_to_fp32_sums_that_wait(world):
    source = Stack(width=8, hidden=16)
    model = world.compile(copy.deepcopy(source), precision="bf16", stage=1)
    reference, added = source.to(world.device, torch.bfloat16), []
    accumulator = runtime_of(model).reducer.accumulator
    noting, accumulator.added_already = (
        accumulator.added_already,
        lambda t: added.append(t) or noting(t),
    )
    expected = [torch.zeros_like(p, dtype=torch.float32) for p in reference.parameters()]
    for micro in range(3):
        with model.no_sync():
            model(
                data(micro, world.rank, shape=(5, 8)).bfloat16()
            ).float().square().mean().backward()
        for rank in range(world.size):
            loss = reference(data(micro, rank, shape=(5, 8)).bfloat16()).float().square().mean()
            terms = torch.autograd.grad(loss, list(reference.parameters()))
            torch._foreach_add_(expected, [term.float() / world.size for term in terms])
    # Two matrices in each of four blocks, in all micro-steps but the first.
    assert len(added) == 16 and {total.dtype for total in added} == {torch.float32}
    gradients = [whole(parameter.grad) for parameter in model.parameters()]
    torch.testing.assert_close(gradients, expected, atol=0.02, rtol=0.02)
