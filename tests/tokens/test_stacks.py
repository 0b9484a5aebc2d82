"""What a stack of one's own blocks learns about the positions that its later blocks need."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.ranks import on_ranks
from tests.tokens.batches import VOCABULARY, Pair, padded_on_both_sides, right_padded
from zerograph.errors import UnsupportedError


class Attention(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.inner, self.outer = how, nn.Linear(8, 24), nn.Linear(8, 8)

    def forward(self, x, mask):
        query, key, value = self.inner(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        if self.how == "recurrence":
            return x + self.outer(value.cumsum(2).transpose(1, 2).flatten(2).tanh())
        allowed = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril() & mask[:, None, None]
        options = {
            "causal": {"is_causal": True},
            "causal mask": {"attn_mask": torch.ones_like(allowed).tril()},
            "float mask": {"attn_mask": torch.where(allowed, 0, torch.finfo(x.dtype).min)},
            "mask": {"attn_mask": allowed},
        }
        mixed = F.scaled_dot_product_attention(query, key, value, **options[self.how])
        return x + self.outer(mixed.transpose(1, 2).flatten(2))


class Decoder(nn.Module):
    def __init__(self, *kinds, between=None):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, 8), nn.Linear(8, VOCABULARY)
        self.blocks, self.between = nn.ModuleList(map(Attention, kinds)), between

    def forward(self, input_ids, attention_mask, labels, second_mask=None):
        x, mask = self.embedding(input_ids), attention_mask.bool()
        for block in self.blocks:
            x = block(x, mask) if self.between is None else self.between(block(x, mask))
            mask = mask if second_mask is None else second_mask
        return F.cross_entropy(self.head(x)[:, :-1].transpose(1, 2), labels[:, 1:])


def loss(model, batch):
    return model(*batch.values())


@pytest.mark.parametrize(
    ("kinds", "computed", "cause"),
    [
        (["causal", "causal"], 21, "Masked positions before others are computed"),
        (["causal mask", "causal mask"], 21, "Masked positions before others are computed"),
        (["float mask", "float mask"], 17, None),
        (["mask", "recurrence"], 32, "'cumsum' in 'blocks.1' may carry them"),
    ],
    ids=["causal", "causal mask", "float mask", "recurrence"],
)
@on_ranks(1)
def test_masked_positions_are_computed_where_an_op_carries_them(world, kinds, computed, cause):
    pair = Pair(world, Decoder(*kinds))
    pair.check(right_padded(), loss)
    pair.check(padded_on_both_sides(labels_on_padding=True), loss)
    tokens = pair.check(padded_on_both_sides(), loss)
    assert tokens["computed"] == computed
    assert any(cause in each for each in tokens["causes"]) if cause else not tokens["causes"]


@on_ranks(1)
def test_code_between_blocks_ends_sharing_and_raises_if_it_reads_masked_positions(world):
    pair = Pair(
        world, Decoder("mask", "mask", between=lambda x: x + torch.arange(3.0)[:, None, None])
    )
    tokens = pair.check(right_padded(), loss)
    assert (
        tokens["computed"] == round((21 + 26) / 2) and "outside the graphs" in tokens["causes"][0]
    )
    pair.model.between = lambda x: x - x.mean(1, keepdim=True)
    with pytest.raises(UnsupportedError, match="'padding_free', a gradient arrived"):
        loss(pair.model, right_padded()).backward()


@on_ranks(1)
def test_a_later_blocks_mask_that_stops_excluding_the_padding_raises(world):
    pair, batch = Pair(world, Decoder("mask", "mask")), padded_on_both_sides()
    assert pair.check({**batch, "second": batch["attention_mask"].bool()}, loss)["computed"] == 17
    with pytest.raises(UnsupportedError, match=r"'padding_free', a mask .* of 'blocks.1'"):
        loss(pair.model, {**batch, "second": torch.ones(3, 12, dtype=torch.bool)}).backward()


@on_ranks(1)
def test_a_hook_inside_a_later_block_gets_all_tokens_for_as_long_as_it_is_there(world):
    pair, seen = Pair(world, Decoder("mask", "mask"), padding_free=True), []
    assert pair.check(right_padded(), loss)["computed"] == 26
    hooks = [
        model.blocks[1].outer.register_forward_hook(lambda *call: seen.append(call[2].mean()))
        for model in (pair.plain, pair.model)
    ]
    assert pair.check(right_padded(), loss)["computed"] == 36
    torch.testing.assert_close(*seen)
    hooks[1].remove()
    assert pair.check(right_padded(), loss)["computed"] == 26


@on_ranks(1)
def test_an_edit_of_one_row_between_blocks_is_kept_in_inference_mode(world):
    def steer(x):
        x[1] += 1
        return x

    pair = Pair(world, Decoder("mask", "mask", between=steer))
    with torch.inference_mode():
        torch.testing.assert_close(*(loss(m, right_padded()) for m in (pair.model, pair.plain)))
