"""The analysis of the token dimension, and the pass on it, on single ops and without processes."""

import pytest
import torch
import torch.nn.functional as F

from zerograph.passes.compact_tokens import compact_tokens
from zerograph.passes.token_flow import Reach, TokenFlow
from zerograph.tokens.maps import Selection

# The rows, the length and the width are equal, so that no rule can lean on a size.
SIZE = 4
WEIGHT = torch.randn(SIZE, SIZE, generator=torch.Generator().manual_seed(0))
MASK = torch.tensor([[1, 1, 1, 0], [0, 1, 1, 1], [0, 1, 0, 0], [1, 1, 1, 1]]).bool()


def added_in_place(x):
    x += x.tanh()
    return x


def written_through_a_view(x):
    x[:, 1].add_(x[:, 0])
    return x


def through_a_buffer(x):
    result = torch.zeros(x.shape)
    result[:, 1:] = x[:, :-1]
    return result


def attention(x, **options):
    heads = x.unflatten(-1, (2, 2)).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads, **options).transpose(1, 2).flatten(2)


def experts(x, capacity=None):
    flat = x.reshape(-1, SIZE)
    chosen, order = flat.topk(2)[1].reshape(-1).sort()
    rows = flat[order // 2] * WEIGHT[chosen]
    rows = rows if capacity is None else rows * (torch.arange(len(rows))[:, None] < capacity)
    return torch.empty_like(rows).index_copy_(0, order, rows).view(SIZE, SIZE, 2, SIZE).sum(2)


PER_TOKEN = {
    "norms": lambda x: F.layer_norm(x, (SIZE,)) + F.rms_norm(x, (SIZE,)) + F.normalize(x, dim=-1),
    "reductions": lambda x: x * x.pow(2).mean(-1, keepdim=True) + x.softmax(2).cumsum(-1),
    "flat": lambda x: torch.addmm(WEIGHT[0], x.view(-1, SIZE), WEIGHT).view(x.shape),
    "heads in rows": lambda x: F.layer_norm(x.reshape(-1, 2), (2,)).view(SIZE, SIZE, SIZE),
    "halves": lambda x: torch.cat([*reversed(x.chunk(2, -1))], -1) * x[..., :1],
    "channels first": lambda x: (WEIGHT @ x.transpose(1, 2)).permute(0, 2, 1),
    "time first": lambda x: torch.einsum("tbi,io->tbo", x.transpose(0, 1), WEIGHT).transpose(0, 1),
    "by position": lambda x: x * WEIGHT + WEIGHT[:, None],
    "in place": added_in_place,
    "dropout": lambda x: F.dropout(x, 0.5),
    "experts": experts,
    "masked attention": lambda x: attention(x, attn_mask=MASK[:, None, None]),
    "masked recurrence": lambda x: (x * MASK[..., None]).cumsum(1),
    "filled recurrence": lambda x: x.masked_fill(~MASK[..., None], 0).flip(1),
}
MIXERS = {
    "cumsum": lambda x: x.cumsum(1),
    "softmax": lambda x: x.softmax(-2),
    "mean": lambda x: x - x.mean(0),
    "max": lambda x: x - x.max(1, keepdim=True)[0],
    "roll": lambda x: x.roll(1, 1),
    "pad": lambda x: F.pad(x, (0, 0, 1, -1)),
    "getitem": lambda x: x - x[:, :1],
    "linear": lambda x: F.linear(x.transpose(1, 2), WEIGHT).transpose(1, 2),
    "add": lambda x: x + x.transpose(0, 1),
    "matmul": lambda x: x @ x.transpose(1, 2),
    "layer_norm": lambda x: F.layer_norm(x, (SIZE, SIZE)),
    "view": lambda x: x.view(2, 8, SIZE).sum(1)[0] + x,
    "mul": lambda x: experts(x, capacity=20),
    "attention": attention,
    "setitem|getitem": through_a_buffer,
    "linear|getitem": written_through_a_view,
}


def traced(op):
    """Return the Dynamo graph of the op between two linear layers, with its inputs and its flow."""
    found = []

    def backend(module, inputs):
        found.extend([module, inputs, TokenFlow(module.graph, [0])])
        return module.forward

    def block(x):
        return F.linear(op(F.linear(x, WEIGHT)), WEIGHT)

    torch._dynamo.reset()
    torch.compile(block, backend=backend, fullgraph=True)(
        torch.randn(SIZE, SIZE, SIZE).requires_grad_()
    )
    return found


@pytest.mark.parametrize("name", PER_TOKEN)
def test_a_list_of_tokens_gives_the_plain_results_and_gradients(name):
    module, inputs, flow = traced(PER_TOKEN[name])
    assert flow.reach is Reach.NONE
    count = int(MASK.sum())
    tokens, _ = Selection.without_sharing(MASK).token_list(count, count)
    compacted, results = compact_tokens(module, flow), []
    for run in (module, lambda *given: compacted(*given, *tokens.as_inputs())):
        torch.manual_seed(0)
        with torch.profiler.profile(record_shapes=True) as profile:
            kept = run(*inputs)[0][MASK]
        results.append((kept, torch.autograd.grad(kept.square().sum(), inputs[0])))
    torch.testing.assert_close(*results)
    linears = [e.input_shapes[0] for e in profile.events() if e.name == "aten::linear"]
    assert linears[-1] == [1, count, SIZE]


@pytest.mark.parametrize("names", MIXERS)
def test_an_op_that_mixes_tokens_needs_all_positions_and_is_named(names):
    flow = traced(MIXERS[names])[2]
    assert flow.reach is Reach.ALL and flow.obstacle
    assert flow.carrier in names.split("|")


@pytest.mark.parametrize(
    ("op", "obstacle"),
    [
        (lambda x: attention(x, is_causal=True), None),
        (lambda x: attention(x, is_causal=True, dropout_p=0.1), "dropout"),
        (lambda x: x * torch.rand(SIZE, 1, 1), "may differ between rows"),
        (PER_TOKEN["dropout"], "dropout"),
        (PER_TOKEN["masked recurrence"], "cumsum"),
    ],
    ids=["causal", "attention's dropout", "stochastic depth", "dropout", "recurrence"],
)
def test_sharing_needs_causal_mixing_and_no_randomness(op, obstacle):
    found = traced(op)[2].obstacle
    assert found is None if obstacle is None else obstacle in found
