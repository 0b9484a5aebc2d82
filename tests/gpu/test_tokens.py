"""`padding_free` and `prefix_sharing` on the device, where reading a count is a wait."""

import copy

from tests.gpu.watching import host_waits
from tests.ranks import on_ranks
from tests.tokens.batches import BOTH, DECODER, Pair, batch_of, hf, own_loss


@on_ranks(1)
def test_the_fields_add_one_wait_to_a_forward_with_two_masks_and_a_chunked_loss(world):
    def batch(seed):
        return batch_of((0, 0, 30, 10 + seed), (0, 0, 30, 20), seed=seed, length=64)

    sizes = {**DECODER, "vocab_size": 4096, "use_cache": False, "sliding_window": 8}
    config = hf.Gemma3TextConfig(**sizes, layer_types=["sliding_attention", "full_attention"])
    pair = Pair(world, hf.Gemma3ForCausalLM(config), **BOTH)
    assert [pair.check(batch(seed))["computed"] for seed in range(3)][1:] == [61, 62]
    last = batch(3)
    # transformers waits by itself, to look at the mask.
    before = host_waits(lambda: own_loss(pair.plain, copy.copy(last)))
    assert host_waits(lambda: own_loss(pair.model, last)) == before + 1
