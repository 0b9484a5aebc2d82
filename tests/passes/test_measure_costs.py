"""The cost model counts the FLOPs of the kernels that a GPU job runs."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import flex_attention
from transformers.integrations import moe  # noqa: F401, it registers the fallback

from tests.standins import flash_attention as flash
from zerograph.passes import ir
from zerograph.passes.measure_costs import flops_of

ROWS, LENGTH, HEADS, WIDTH = 3, 128, 2, 16
ATTENTION = ROWS * HEADS * LENGTH * LENGTH * WIDTH


def counted(graph):
    return [flops for node in graph.nodes if (flops := flops_of(node, {}))]


def with_backward(function, *shapes):
    def step(*tensors):
        return torch.autograd.grad(function(*tensors).sum(), tensors)

    inputs = [torch.empty(shape, requires_grad=True) for shape in shapes]
    return make_fx(step, tracing_mode="fake")(*inputs).graph


def test_flash_attention_counts_as_much_as_torchs():
    shapes = [(ROWS, LENGTH, HEADS, WIDTH)] * 3

    def flash_attention(*states):
        bounds = torch.arange(ROWS + 1, dtype=torch.int32) * LENGTH
        flat = (each.flatten(0, 1) for each in states)
        return flash.flash_attn_varlen_func(*flat, bounds, bounds, LENGTH, LENGTH)

    def sdpa(*states):
        return torch.nn.functional.scaled_dot_product_attention(
            *(s.transpose(1, 2) for s in states)
        )

    expected = [4 * ATTENTION, 10 * ATTENTION]
    assert counted(with_backward(flash_attention, *shapes)) == expected
    assert counted(with_backward(sdpa, *shapes)) == expected


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_is_attention():
    graphs, states = [], torch.zeros(ROWS, HEADS, LENGTH, WIDTH)
    torch.compile(flex_attention, backend=lambda g, _: graphs.append(g.graph) or g)(*[states] * 3)
    for node in graphs[0].nodes:
        node.meta["val"] = node.meta.get("example_value")
    assert [ir.op_name(n) for n in graphs[0].nodes if ir.is_attention(n)] == ["flex_attention"]
    assert counted(graphs[0]) == [4 * ATTENTION]


def test_products_with_an_out_dtype_and_of_experts():
    def into_fp32(total, left, right):
        return torch.addmm(total, left, right, out_dtype=torch.float32, beta=0.5)

    with torch.device("meta"):
        operands = torch.empty(5, 7), torch.empty(5, 6).bfloat16(), torch.empty(6, 7).bfloat16()
    assert counted(make_fx(into_fp32, tracing_mode="fake")(*operands).graph) == [2 * 5 * 6 * 7]

    def experts(tokens, weights):
        ends = torch.full((4,), 5, dtype=torch.int32)
        return torch.ops.transformers.grouped_mm_fallback(tokens, weights, ends)

    assert counted(with_backward(experts, (5, 6), (4, 6, 7))) == [2 * 5 * 6 * 7, 4 * 5 * 6 * 7]
