"""The engine on ranks that split sequences, by the config's key or by DeepSpeed's Ulysses."""

import copy

import pytest
import torch
import torch.distributed as dist

import zerograph
from tests.deepspeed.test_client_names import SGD, step_plainly
from tests.deepspeed.test_engine import start
from tests.models import Block
from tests.ranks import on_ranks
from tests.standins import flash_attention
from tests.tokens.batches import llama, padded_on_both_sides, right_padded
from tests.tokens.test_models import MODELS
from zerograph.deepspeed.runtime.sequence_parallel.ulysses_sp import (
    UlyssesSPAttentionHF,
    UlyssesSPDataLoaderAdapter,
)
from zerograph.errors import ConfigError, RankMismatchError, UnsupportedError

SPLIT = {"sequence_parallel_size": 2}


@on_ranks(4)
def test_batch_sizes_and_the_loader_count_groups(world):
    sizes = {"train_batch_size": 12, "train_micro_batch_size_per_gpu": 3}
    engine, _, loader, _ = start(world, Block(), SPLIT | sizes, training_data=list(range(12)))
    assert (engine.gradient_accumulation_steps(), engine.dp_world_size) == (2, 2)
    assert engine.get_data_parallel_rank() == world.rank // 2
    dist.all_gather_object(seen := [None] * 4, torch.cat(list(loader)).tolist(), world.group)
    assert seen[0] == seen[1] and seen[2] == seen[3]
    assert sorted(seen[0] + seen[2]) == list(range(12))
    assert (engine._consolidated_16bit_state_dict() is None) == (world.rank > 0)
    with pytest.raises(ConfigError, match=r"groups that split a sequence \(2\)"):
        start(world, Block(), SPLIT | sizes | {"gradient_accumulation_steps": 1})


def packed(length):
    ids = torch.arange(1, length + 1)[None]
    return {"input_ids": ids, "labels": ids, "position_ids": (ids - 1) % 8}


def check_slices(world, plain, batches):
    """Step on each batch with the Trainer's weights for the slices, and compare."""
    mpu = UlyssesSPAttentionHF(world.group, disable_in_eval=True)
    engine, *_ = start(world, copy.deepcopy(plain).train(), SGD | SPLIT, mpu=mpu)
    loader = UlyssesSPDataLoaderAdapter(batches[world.rank :: 2], world.rank, world.group, 2, "cpu")
    assert len(loader) == len(batches)
    for whole, own in zip(batches, loader, strict=True):
        output = engine(**own, labels=own["shift_labels"], use_cache=False)
        assert output.logits.shape[:2] == own["input_ids"].shape
        share = (own["shift_labels"] >= 0).sum() / (whole["labels"][:, 1:] >= 0).sum()
        engine.backward(torch.where(share > 0, output.loss, 0) * share)
        engine.step()
        step_plainly(plain, plain(**whole, use_cache=False).loss)
    torch.testing.assert_close(zerograph.full_state_dict(engine), plain.state_dict())
    return engine


@on_ranks(2)
def test_slices_of_padded_and_packed_rows_give_the_gradients_of_the_whole(world):
    plain = llama()
    engine = check_slices(world, plain, [padded_on_both_sides(length=13), packed(13)])
    assert any(
        node.get("sent_bytes")
        for node in zerograph.explain(engine).to_dict()["nodes"]
        if node["op"] == "compute"
    )
    with pytest.raises(RankMismatchError, match="must pass slices of one batch"):
        engine(**right_padded(length=12 + 2 * world.rank))
    with pytest.raises(UnsupportedError, match="got no 'input_ids'"):
        engine(inputs_embeds=torch.zeros(1, 4, 16))
    # In an evaluation, each rank has a whole batch of its own.
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        batch = right_padded(world.rank)
        torch.testing.assert_close(engine.eval()(**batch).loss, plain(**batch).loss)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["flash attention", "sliding window"])
@on_ranks(2)
def test_slices_under_other_attention_and_of_rows_too_short_to_split(world, name):
    flash_attention.calls.clear()
    check_slices(
        world, MODELS[name][0](), [right_padded(length=13), packed(13), packed(3), packed(2)]
    )
    assert bool(flash_attention.calls["forward"]) == (name == "flash attention")


@on_ranks(2)
def test_what_cannot_be_sliced_is_named(world):
    mpu = UlyssesSPAttentionHF(world.group, disable_in_eval=True)
    with pytest.raises(UnsupportedError, match="Block is no decoder"):
        start(world, Block(), mpu=mpu)
    with pytest.raises(ConfigError, match="is 4, and Accelerate's 'sp_size' is 2"):
        start(world, llama(), {"sequence_parallel_size": 4}, mpu=mpu)
    batches = [{"input_ids": torch.ones(2, 4), "labels": torch.ones(2)}]
    with pytest.raises(UnsupportedError, match="'labels' of one shape"):
        next(iter(UlyssesSPDataLoaderAdapter(batches, world.rank, world.group, 2, "cpu")))
