"""The 8-bit optimizers of bitsandbytes and torchao on shards, against their own in one process."""

import copy
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import zerograph
from tests.optim.sharded_updates import (
    BLOCKS,
    Tensors,
    assert_explained,
    assert_same_weights,
    backward,
    named,
    state_bytes,
    train_both,
    whole_state,
)
from tests.ranks import on_ranks, slow
from tests.world import runtime_of
from zerograph.optim import eight_bit
from zerograph.sharding.layout import ParamSpec

BNB, TORCHAO = "bitsandbytes.optim.AdamW8bit", "torchao.optim.AdamW8bit"


@pytest.mark.parametrize("settings", [{"stage": 3}, slow({"stage": 1})], ids=str)
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (BNB, {}),
        (TORCHAO, {}),
        slow("bitsandbytes.optim.Lion8bit", {}),
        slow("bitsandbytes.optim.PagedAdamW8bit", {"min_8bit_size": 16}),
        slow("bitsandbytes.optim.AdamW32bit", {}),
        slow(TORCHAO, {"amsgrad": True, "block_size": 64}),
    ],
    ids=str,
)
@on_ranks(3, slow(1), slow(2), slow(4))
def test_blocks_are_those_of_one_process_wherever_shards_end(world, kind, options, settings):
    model, ours, reference, theirs = train_both(
        world, BLOCKS, lambda params: named(kind)(params, lr=0.02, **options), **settings
    )
    assert_same_weights(model, reference)
    states = whole_state(ours, model)
    torch.testing.assert_close(states, whole_state(theirs, reference), atol=0, rtol=0)
    if "8bit" in kind:
        assert torch.uint8 in {value.dtype for value in states[1].values()}
    step = assert_explained(world, model, ours)
    if world.size == 3 and not options and kind in (BNB, TORCHAO):
        assert {spec.dim for spec in runtime_of(model).layout.specs} == {0, 1, 2}
        assert state_bytes(ours) < 0.4 * 3 * sum(p.numel() for p in model.parameters())
        assert step["traffic"]["optimizer_bytes_per_step"] > 0


@on_ranks(2)
def test_shards_of_whole_blocks_send_nothing_and_overrides_hold(world):
    model = Tensors([(96, 64)] * 3)
    optimizer = named(BNB)(model.parameters())
    optimizer.mng.override_config(model.used[1], "optim_bits", 32)
    world.compile(model)
    backward(model, world.own, 0)
    traffic = runtime_of(model).communicator.traffic
    before = traffic.sent_bytes
    optimizer.step()
    optimizer.mng.initialize()
    dtypes = [optimizer.state[parameter]["state1"].dtype for parameter in model.used]
    assert dtypes == [torch.uint8, torch.float32, torch.uint8] and traffic.sent_bytes == before


@on_ranks(2)
def test_a_paged_optimizers_shards_live_in_the_librarys_pages_also_after_a_load(world):
    kind, pages = named("bitsandbytes.optim.PagedAdamW8bit"), []

    def managed_memory(self, like, dtype):
        """The library has none without a GPU."""
        page = torch.zeros(like.shape, dtype=dtype)
        if isinstance(like, torch.nn.Parameter):
            return page
        page.is_paged = True
        pages.append(page)
        return page

    def addresses(tensors):
        return {getattr(tensor, "to_local", tensor.detach)().data_ptr() for tensor in tensors}

    with (
        mock.patch.object(kind, "get_state_buffer", managed_memory),
        mock.patch("bitsandbytes.functional.prefetch_tensor") as prefetch,
    ):
        model, ours, reference, theirs = train_both(world, BLOCKS, lambda p: kind(p, lr=0.02))
        count = len(pages)
        ours.load_state_dict(copy.deepcopy(ours.state_dict()))
        backward(model, world.own, 9)
        backward(reference, world.mean, 9)
        ours.step()
        theirs.step()
    assert_same_weights(model, reference)
    moments = [state[key] for state in ours.state.values() for key in ("state1", "state2")]
    assert len(moments) == len(pages) == count and addresses(moments) == addresses(pages)
    assert prefetch.called and addresses(c.args[0] for c in prefetch.call_args_list) <= addresses(
        pages
    )


@on_ranks(2)
def test_offload_and_norms_of_whole_tensors_are_refused(world):
    model = world.compile(Tensors(BLOCKS), offload_optimizer="cpu")
    for kind in (BNB, TORCHAO):
        with pytest.raises(zerograph.UnsupportedError, match="AdamW8bit cannot step offloaded"):
            zerograph.Optimizer(model, named(kind)(model.parameters()))
    model = world.compile(Tensors(BLOCKS))
    for name in ("LAMB8bit", "AdEMAMix8bit"):
        with pytest.raises(zerograph.UnsupportedError, match=f"{name} needs whole tensors"):
            named(f"bitsandbytes.optim.{name}")(model.parameters()).step()


@given(st.lists(st.integers(1, 7), min_size=1, max_size=3), st.integers(2, 5), st.data())
def test_each_rank_gets_the_elements_of_its_blocks(shape, ranks, draw):
    dim, size = draw.draw(st.integers(0, len(shape) - 1)), draw.draw(st.integers(1, 9))
    whole = torch.arange(torch.Size(shape).numel()).view(shape)
    spec = ParamSpec.standalone("", whole, ranks, dim)
    blocks = eight_bit._Blocks.of(spec, size)
    shards = [spec.shard_of(whole, rank).flatten() for rank in range(ranks)]
    for rank in range(ranks):
        held = [blocks.held(peer, rank) for peer in range(ranks)]
        arrived = torch.cat([shards[peer][at.start : at.stop] for peer, at in enumerate(held)])
        if (positions := blocks.positions(rank, whole.device)) is not None:
            arrived = arrived[positions.argsort()]
        assert torch.equal(arrived, whole.flatten()[rank * blocks.run :][: blocks.run])
        assert not blocks.are_the_shards or torch.equal(arrived, shards[rank])
