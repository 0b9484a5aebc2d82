"""Split each sequence over two ranks by all-to-all (Ulysses), and shard the model over all ranks.

    torchrun --nproc-per-node 4 --master-addr 127.0.0.1 examples/sequence_parallel.py

A rank holds a part of the tokens. Inside attention it holds all tokens, and a part of the heads.
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import functional

import zerograph

VOCABULARY, LENGTH, WIDTH, HEADS, IGNORED = 32, 16, 32, 4, -100


def all_to_all(x, group, split, join):
    """Divide dimension `split` among the ranks, and concatenate what arrives along `join`."""
    if group is None:
        return x
    parts = torch.stack(x.chunk(group.size(), split))
    return torch.cat(all_to_all_single_autograd(parts, None, None, group).unbind(), join)


class Attention(nn.Module):
    def __init__(self, group):
        super().__init__()
        self.group = group
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        # The dimensions are q/k/v, batch, heads, tokens and features.
        qkv = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        query, key, value = all_to_all(qkv, self.group, split=2, join=3)
        heads = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        heads = all_to_all(heads, self.group, split=2, join=1)
        return x + self.out(heads.transpose(1, 2).flatten(2))


class Model(nn.Module):
    def __init__(self, sequence_group=None):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.Sequential(Attention(sequence_group), Attention(sequence_group))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens, positions):
        return self.head(self.blocks(self.tokens(tokens) + self.positions(positions)))


def draw_batch(step, replica):
    """Return tokens that count upwards, their positions, and labels that are shifted already."""
    generator = torch.Generator().manual_seed(1000 * step + replica)
    positions = torch.arange(LENGTH).expand(4, -1)
    tokens = (torch.randint(VOCABULARY, (4, 1), generator=generator) + positions) % VOCABULARY
    # The prompt has no labels, so the ranks have different numbers of them.
    labels = ((tokens + 1) % VOCABULARY).masked_fill(positions < 3 + replica, IGNORED)
    return tokens, positions, labels


def train(model, mesh, steps):
    """Yield the mean loss over all ranks' labels, for each step."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for step in range(steps):
        # The ranks of a sequence group draw the same batch, and each keeps its part of the tokens.
        tokens, positions, labels = (
            tensor.chunk(mesh["sp"].size(), 1)[mesh["sp"].get_local_rank()].to(mesh.device_type)
            for tensor in draw_batch(step, mesh["dp"].get_local_rank())
        )
        count = (labels != IGNORED).sum()
        dist.all_reduce(count)
        logits = model(tokens, positions).flatten(0, 1)
        loss = functional.cross_entropy(logits, labels.flatten(), reduction="sum") / count
        # zerograph averages the ranks' gradients, and these losses are to be added.
        (loss * mesh.size()).backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total := loss.detach())
        yield total.item()


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "sp"))
    config = zerograph.Config(stage=3, persistence_threshold=0)
    model = zerograph.compile(Model(mesh.get_group("sp")), config)
    for step, loss in enumerate(train(model, mesh, steps=10), 1):
        if dist.get_rank() == 0:
            print(f"step {step:2}  loss {loss:.3f}", flush=True)
    dist.destroy_process_group()
