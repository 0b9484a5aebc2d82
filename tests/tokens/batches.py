"""Padded batches, small models of transformers, and the comparison with the plain model."""

import copy

import torch
import transformers as hf

import zerograph
from tests import world as worlds
from tests.world import whole

VOCABULARY, LENGTH = 53, 12
BOTH = {"padding_free": True, "prefix_sharing": True}
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
DECODER = {**SIZES, "num_key_value_heads": 1, "head_dim": 8}


def llama(**settings):
    return hf.LlamaForCausalLM(hf.LlamaConfig(**{**DECODER, **settings}))


def batch_of(*rows, seed=0, length=LENGTH, labels_on_padding=False):
    """Each row is (pads on the left, prompt's number, prompt's length, completion's length)."""
    generator = torch.Generator().manual_seed(seed)
    prompts = torch.randint(1, VOCABULARY - 4, (len(rows), length), generator=generator)
    ids = torch.zeros(len(rows), length, dtype=torch.int64)
    mask, labels = torch.zeros_like(ids), torch.full_like(ids, -100)
    for row, (left, prompt, asked, answered) in enumerate(rows):
        middle, end = left + asked, left + asked + answered
        ids[row, left:middle] = prompts[prompt, :asked]
        ids[row, middle:end] = torch.randint(1, VOCABULARY - 4, (answered,), generator=generator)
        # Different prompts differ at once, and so do the completions.
        ids[row, left], ids[row, middle] = 1 + prompt, VOCABULARY - 5 - row
        mask[row, left:end], labels[row, middle:end] = 1, ids[row, middle:end]
    batch = {"input_ids": ids, "attention_mask": mask, "labels": labels}
    if labels_on_padding:
        labels[0] = ids[0]
        labels[1:] = ids[1:].where(mask[1:] == 1, -100)
    return {name: tensor.to(worlds.DEVICE) for name, tensor in batch.items()}


def right_padded(seed=0, **options):
    """Of 36 positions, 26 are real and 21 distinct."""
    return batch_of((0, 0, 5, 3), (0, 0, 5, 6), (0, 1, 4, 3), seed=seed, **options)


def padded_on_both_sides(seed=0, **options):
    """Of 36 positions, 21 are real and 17 distinct."""
    return batch_of((2, 0, 4, 2), (2, 0, 4, 5), (4, 1, 3, 3), seed=seed, **options)


def own_loss(model, batch):
    return model(**batch).loss


def tokens_of(model):
    return zerograph.explain(model).tokens


class Pair:
    """A compiled model beside the plain one."""

    def __init__(self, world, plain, **settings):
        self.world, self.plain = world, plain.to(world.device)
        self.model = world.compile(copy.deepcopy(plain), **(settings or BOTH))

    def check(self, batch_of_rank, loss_of=own_loss):
        """Compare one loss and all gradients, and return what `explain` says of the tokens."""
        batches = batch_of_rank if callable(batch_of_rank) else lambda _: batch_of_rank

        def loss(model, rank):
            torch.manual_seed(rank)
            return loss_of(model, copy.deepcopy(batches(rank)))

        expected = [loss(self.plain, rank) for rank in range(self.world.size)]
        (sum(expected) / self.world.size).backward()
        (found := loss(self.model, self.world.rank)).backward()
        torch.testing.assert_close(found, expected[self.world.rank])
        self.compare_gradients()
        return tokens_of(self.model)

    def compare_gradients(self):
        ours, theirs = (
            {n: p.grad if p.grad is None else whole(p.grad) for n, p in model.named_parameters()}
            for model in (self.model, self.plain)
        )
        assert max(g.abs().max() for g in theirs.values() if g is not None) > 1e-3
        torch.testing.assert_close(ours, theirs, atol=2e-6, rtol=1e-4)
        self.model.zero_grad()
        self.plain.zero_grad()
