"""The passes on tokens on the device, where a count is a wait and an exchange has a stream."""

import copy

import zerograph
from tests.gpu.watching import host_waits
from tests.parallel.test_sequence_parallel import SPLIT, unpadded
from tests.ranks import on_ranks
from tests.tokens.batches import BOTH, DECODER, Pair, batch_of, hf, llama, own_loss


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


@on_ranks(2)
def test_a_split_sequence_trades_tokens_for_heads(world):
    pair = Pair(world, llama(use_cache=False), **SPLIT)
    pair.check(unpadded(0, length=12))
    nodes = zerograph.explain(pair.model).to_dict()["nodes"]
    # Half of the queries, keys, values and results of 6 tokens, each of 16 floats
    assert max(n.get("sent_bytes") or 0 for n in nodes if n["op"] == "compute") == 4 * 6 * 64 // 2
