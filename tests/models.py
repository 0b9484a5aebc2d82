"""Small models. Their sizes divide by neither 2 nor 3 wherever they can."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class Block(nn.Module):
    def __init__(self, width=6, hidden=7):
        super().__init__()
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class BreakInside(Block):
    def forward(self, x):
        hidden = self.up(x).tanh()
        torch._dynamo.graph_break()
        return x + self.down(hidden)


class Uncaptured(Block):
    @torch.compiler.disable
    def forward(self, x):
        return super().forward(x)


@torch.compiler.disable
def _opaque_linear(x, weight, bias):
    return x @ weight + bias


class WeightEscapes(Block):
    def forward(self, x):
        hidden = self.up(x).tanh()
        return x + _opaque_linear(hidden, self.down.weight.t(), self.down.bias)


class Stack(nn.Module):
    def __init__(self, block=Block, depth=4, **sizes):
        super().__init__()
        self.blocks = nn.ModuleList(block(**sizes) for _ in range(depth))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


class BreakBetween(Stack):
    def forward(self, x):
        for block in self.blocks:
            x = block(x)
            torch._dynamo.graph_break()
        return x


class Checkpointed(Stack):
    def __init__(self, reentrant, block=Block, target="module"):
        super().__init__(block)
        self.reentrant, self.target = reentrant, target

    def forward(self, x):
        x = self.blocks[0](x)
        for block in self.blocks[1:]:

            def closure(x, block=block):
                return block(x) + block.down.bias

            function = block if self.target == "module" else closure
            x = checkpoint(function, x, use_reentrant=self.reentrant)
        return x


class PackedExperts(nn.Module):
    """Each parameter has too few rows for two or for three ranks."""

    def __init__(self, width=6, hidden=11):
        super().__init__()
        self.up = nn.Parameter(0.3 * torch.randn(1, width, hidden))
        self.mix = nn.Parameter(0.3 * torch.randn(1, 5, 5, hidden))
        self.down = nn.Parameter(0.3 * torch.randn(3, hidden, width))
        self.gate = nn.Parameter(0.3 * torch.randn(2, 12, width))

    def forward(self, x):
        hidden = (x @ self.up[0] + self.mix.mean(dim=(0, 1, 2))).tanh()
        return x + (hidden @ self.down).mean(0) * (x @ self.gate.flatten(0, 1).t()).sigmoid().mean()


class FewRows(Stack):
    def __init__(self, **sizes):
        super().__init__(PackedExperts, depth=3, **sizes)


class Awkward(nn.Module):
    """Every kind of parameter, and every way to read one, that has tripped a sharder."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(6, 6), nn.Linear(6, 6)
        self.last.weight = self.first.weight
        self.blocks = nn.ModuleList(Block() for _ in range(4))
        self.blocks[1].up.weight.requires_grad_(False)
        self.blocks[2].spare = nn.Parameter(torch.ones(5))
        self.unused = nn.Linear(3, 3)
        self.extras = nn.ParameterDict(
            {
                "scalar": torch.tensor(0.5),
                "empty": torch.zeros(0, 6),
                "hollow": torch.zeros(4, 0),
                "one_row": torch.randn(1, 6),
                "twice": torch.randn(3, 6),
                "wide": torch.randn(6, dtype=torch.float64),
                "transposed": torch.randn(5, 6).t(),
            }
        )
        self.order = nn.Parameter(torch.randperm(6), requires_grad=False)

    def forward(self, x):
        extras = self.extras
        x = self.first(x) * extras["scalar"] + extras["one_row"]
        x = x + extras["twice"] + extras["twice"]
        for block in (*self.blocks, self.blocks[3], self.blocks[0]):
            x = block(x).tanh()
        x = x + self.blocks[1].down.bias
        x = x + extras["empty"].sum(0) + extras["hollow"].sum()
        x = (x.double() * extras["wide"]).float()
        left, right = extras["transposed"].split([2, 3], dim=1)
        x = x + (x @ left).sum(1, keepdim=True) * (x @ right).mean(1, keepdim=True).tanh()
        return self.last(x[:, self.order].tanh())


class TwoHeads(nn.Module):
    def __init__(self, graph_break):
        super().__init__()
        self.trunk, self.side, self.main_head, self.side_head = (Block() for _ in range(4))
        self.graph_break = graph_break

    def forward(self, x):
        x = self.trunk(x)
        side = self.side(x)
        if self.graph_break:
            torch._dynamo.graph_break()
        main = self.main_head(x)
        return self.side_head(side), main[:2], main[1:]


class StockLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Sequential(nn.Conv1d(3, 5, 3, padding=1), nn.BatchNorm1d(5).eval())
        self.group_norm, self.slope = nn.GroupNorm(1, 5), nn.PReLU()
        self.encoder = nn.TransformerEncoderLayer(6, 2, 7, dropout=0.0, batch_first=True)
        self.lstm, self.gru = nn.LSTM(6, 6, 2, batch_first=True), nn.GRUCell(6, 6)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(6, 6))
        self.hooked = nn.utils.weight_norm(nn.Linear(6, 6))
        self.hooked.weight = self.hooked.weight.detach()
        self.bag, self.bilinear = nn.EmbeddingBag(7, 6), nn.Bilinear(6, 6, 5)

    def forward(self, x):
        x = self.slope(self.group_norm(self.convolution(x.expand(2, -1, -1))))
        x, _ = self.lstm(self.encoder(x))
        x = self.hooked(self.normed(self.gru(x[:, -1])))
        return self.bilinear(x, self.bag(torch.tensor([[1, 2], [6, 1]])))


class Routed(Stack):
    """Runs the blocks that it is told to, and a head that is tied to its input layer."""

    def __init__(self, block=Block, depth=5):
        super().__init__(block, depth)
        self.first, self.last = nn.Linear(6, 6), nn.Linear(6, 6)
        self.last.weight = self.first.weight
        self.gains = nn.ParameterList(torch.tensor(0.9) for _ in range(depth))

    def forward(self, x, route=(0, 1, 2, 3, 4), reentrant=None):
        x = self.first(x)
        for index in route:
            block = self.blocks[index]
            x = block(x) if reentrant is None else checkpoint(block, x, use_reentrant=reentrant)
            x = x.tanh() * self.gains[index]
        return self.last(x) if len(route) % 2 else x


class Experts(nn.Module):
    """Each row goes to the expert that its first feature names. One without rows does not run."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(Block() for _ in range(4))

    def forward(self, x):
        choices, result = x[:, 0].long(), torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            rows = (choices == index).nonzero()[:, 0]
            if len(rows):
                result = result.index_add(0, rows, expert(x[rows]))
        return result
