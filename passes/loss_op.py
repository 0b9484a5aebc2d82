"""The op that computes a linear head's cross entropy in chunks of tokens.

Each chunk makes its gradients at once, so the op takes the three matrix products of the plain
forward and backward, and saves the gradients where those would save the logits. The backward only
scales them, and reads no weight. The chunks add up the head's gradient in fp32, so it is rounded
once at any length, as that of one large product is. Tokens whose labels are ignored join no chunk.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import sympy
import torch
import torch.nn.functional as F
from torch import Tensor, fx

from zerograph import _torch
from zerograph.kernels.cross_entropy import Transform, cross_entropy
from zerograph.kernels.mm_accumulate import add_product, can_add_to
from zerograph.offload.readback import Readback
from zerograph.passes.measure_costs import OP_COSTS

# Each chunk reads and writes the weight's whole gradient, which a GPU hides only behind many rows.
_MOST_ROWS = {"cuda": 1024, "cpu": 256}
_FEWEST_ROWS, _FEWEST_CHUNKS = 32, 4
LOGITS_ARGUMENT = 3
# With more of the tokens counted than this, picking them takes longer than it saves.
_MOST_PICKED = 31 / 32


def chunk_rows(tokens: Any, device: torch.device) -> Any:
    """Return the number of tokens in a chunk. For the cost model, both may be formulas."""
    most = _MOST_ROWS.get(device.type, _MOST_ROWS["cuda"])
    lower, higher = (min, max) if isinstance(tokens, int) else (sympy.Min, sympy.Max)
    return lower(most, higher(_FEWEST_ROWS, (tokens + _FEWEST_CHUNKS - 1) // _FEWEST_CHUNKS))


def summed_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    logits: Tensor,
    targets: Tensor,
    counted: Tensor,
    transform: Transform,
    labels: Tensor | None = None,
) -> Tensor:
    """Return the sum of the counted tokens' losses, where `logits` is the head's plain result.

    If `labels` is given, no more tokens are counted than it has entries that are not negative.
    """
    hidden, weight = hidden.to(logits.dtype).flatten(0, -2), weight.to(logits.dtype)
    bias = None if bias is None else bias.to(logits.dtype)
    wanted = [tensor is not None and tensor.requires_grad for tensor in (hidden, weight, bias)]
    known = logits.detach().flatten(0, -2)
    results = CHUNKED_LOSS(
        hidden, weight, bias, known, targets, counted, labels, *transform, wanted
    )
    return results[0]  # type: ignore[no-any-return]


class LabelCount:
    """The number of a forward's counted labels, which reaches the host while the blocks run.

    The loss finds it for as long as this object lives. It then need not wait for the GPU.
    """

    known: ClassVar = weakref.WeakValueDictionary[Any, "LabelCount"]()

    def __init__(self, labels: Tensor) -> None:
        self._labels, self.count = labels, Readback((labels >= 0).sum())
        self.known[_torch.identity(labels)] = self


@torch.library.custom_op("zerograph_ops::chunked_loss", mutates_args=())
def _chunked_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    logits: Tensor | None,
    targets: Tensor,
    counted: Tensor,
    labels: Tensor | None,
    scale: float,
    cap: float,
    wanted: list[bool],
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the sum, and its `wanted` gradients. Without `logits`, each chunk computes its own."""
    total, of_hidden, of_weight, of_bias = _allocate(hidden, weight, wanted)
    total.zero_()
    of_bias.zero_()
    parts = _chunks(counted, labels, copies_logits=logits is not None)
    picks = isinstance(parts[0], Tensor)
    if picks:
        of_hidden.zero_()
    with torch.autocast(hidden.device.type, enabled=False):
        for number, part in enumerate(parts):
            inputs, counts = hidden[part], counted[part]
            own = F.linear(inputs, weight, bias) if logits is None else logits[part]
            losses, gradient = cross_entropy(
                own, targets[part], Transform(scale, cap), overwrite=logits is None or picks
            )
            del own
            total += losses.where(counts, 0).sum()
            # Masking the narrow factors saves a pass over the chunk.
            mask = counts.to(gradient.dtype)
            if wanted[0]:
                of_hidden[part] = torch.mm(gradient, weight).mul_(mask[:, None])
            if not can_add_to(of_weight.dtype, gradient.dtype, gradient.device) and any(wanted[1:]):
                gradient, mask = gradient.to(of_weight.dtype), mask.to(of_weight.dtype)
            if wanted[1]:
                add_product(of_weight, gradient.t(), inputs * mask[:, None], beta=int(number > 0))
            if wanted[2]:
                add_product(of_bias[None], mask[None], gradient)
            del gradient
    return total, of_hidden, of_weight, of_bias


def _chunks(counted: Tensor, labels: Tensor | None, *, copies_logits: bool) -> Sequence[Any]:
    """Cut the tokens into slices, or if enough are ignored, the others into lists of positions."""
    tokens, early = len(counted), LabelCount.known.get(_torch.identity(labels))
    count = int(counted.sum()) if early is None else early.count.read()
    rows = chunk_rows(tokens, counted.device)
    if count > _MOST_PICKED * tokens:
        return [slice(start, start + rows) for start in range(0, tokens, rows)]
    # torch's ops do not work in place, so a copy of the logits comes on top of their results.
    rows //= 1 + (copies_logits and not counted.is_cuda)
    positions = counted.logical_not().argsort(stable=True)[: max(1, count)]
    return positions.tensor_split(math.ceil(len(positions) / rows))


def _allocate(
    hidden: Tensor, weight: Tensor, wanted: list[bool]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    wide = torch.promote_types(hidden.dtype, torch.float32)
    return (
        hidden.new_empty((), dtype=wide),
        hidden.new_empty(hidden.shape if wanted[0] else 0),
        weight.new_empty(weight.shape if wanted[1] else 0, dtype=wide),
        weight.new_empty(weight.shape[0] if wanted[2] else 0, dtype=wide),
    )


@_chunked_loss.register_fake
def _(hidden: Tensor, weight: Tensor, *others: Any) -> Any:
    return _allocate(hidden, weight, others[-1])


def _save_gradients(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.wanted, ctx.dtype = inputs[-1], inputs[0].dtype
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*output[1:])


def _scale_gradients(ctx: Any, factor: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    pairs = zip(ctx.saved_tensors, ctx.wanted, strict=True)
    scaled = [(gradient * factor).to(ctx.dtype) if wanted else None for gradient, wanted in pairs]
    return *scaled, *[None] * 7


_chunked_loss.register_autograd(_scale_gradients, setup_context=_save_gradients)

CHUNKED_LOSS = torch.ops.zerograph_ops.chunked_loss.default


def _cost(loss: fx.Node, shape_of: Callable[[Tensor], list[Any]]) -> tuple[Any, Any]:
    """Return the op's FLOPs if all tokens are counted, and the bytes that one chunk takes."""
    hidden, weight = (source.meta["val"] for source in loss.all_input_nodes[:2])
    (tokens, width), classes = shape_of(hidden), shape_of(weight)[0]
    makes_logits, size = loss.args[LOGITS_ARGUMENT] is None, hidden.dtype.itemsize
    wanted: Any = loss.args[-1]
    # Triton works in place. torch's ops make an fp32 copy, and a 16-bit result of that.
    per_logit = size if hidden.is_cuda else size * makes_logits + (4 if size == 4 else 8)
    flops = 2 * (sum(wanted[:2]) + makes_logits) * tokens * width * classes
    return flops, chunk_rows(tokens, hidden.device) * classes * per_logit


OP_COSTS[CHUNKED_LOSS] = _cost
