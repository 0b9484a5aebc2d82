"""The cost model counts FLOPs on symbolic sizes, however those are written."""

import pytest
import sympy
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from zerograph.passes.measure_costs import _flops

LENGTH = sympy.Symbol("s", positive=True, integer=True)


@pytest.mark.parametrize(
    ("op", "shapes", "flops"),
    [
        (torch.mm, [(3, 8), (8, 5)], 240),
        (torch.addmm, [(5,), (3, 8), (8, 5)], 240),
        (torch.bmm, [(2, 3, 8), (2, 8, 5)], 480),
        (torch.baddbmm, [(5,), (2, 3, 8), (2, 8, 5)], 480),
        (torch.conv1d, [(2, 3, 8), (5, 3, 1)], 480),
    ],
)
def test_sizes_that_are_equal_only_in_value(op, shapes, flops):
    graph = make_fx(op, tracing_mode="fake")(*map(torch.empty, shapes)).graph
    # So Qwen3-VL's merger of patches writes the inner size of its left factor.
    merged = 2 * (LENGTH // (LENGTH // 4))

    def shape_of(tensor):
        return [*tensor.shape[:-1], merged if tensor.shape[-1] == 8 else tensor.shape[-1]]

    assert sum(_flops(node, shape_of) for node in graph.nodes).subs(LENGTH, 16) == flops
