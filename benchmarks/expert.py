"""What an expert adds to FSDP2: a compiled or chunked loss, and on gloo a faster transport."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.workloads import IGNORED
from zerograph.comm.transports import FlatBuffer, Pairwise
from zerograph.coordination import process_groups

# The tokens in a chunk of the loss. A GPU needs more of them to keep its products efficient.
CHUNK_TOKENS = {"cpu": 256, "cuda": 1024}


def compile_loss(model: Any) -> None:
    """Compile the head together with the loss."""

    def loss(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(functional.linear(hidden, weight).float(), targets)

    _replace_head(model, torch.compile(loss))


def chunk_loss(model: Any, device: torch.device) -> None:
    """Use a loss that never holds all logits."""
    tokens = CHUNK_TOKENS[device.type]

    def loss(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        if not hasattr(functional, "linear_cross_entropy"):
            return ChunkedLoss.apply(hidden, weight, targets, tokens)
        options = nn.LinearCrossEntropyOptions(batch_chunk_size=tokens, chunking_method=None)
        return functional.linear_cross_entropy(hidden, weight, targets, options=options)

    _replace_head(model, loss)


def _replace_head(model: Any, loss: Callable[[Tensor, Tensor, Tensor], Tensor]) -> None:
    """Have the head pass the hidden states on to `loss`. The model then returns no logits."""
    model = model.get_base_model() if hasattr(model, "peft_config") else model
    head = model.get_output_embeddings()

    def shifted(logits: Tensor, labels: Tensor, **options: Any) -> Tensor:
        if (targets := options.get("shift_labels")) is not None:
            share = (targets != IGNORED).sum() / options["num_items_in_batch"]
            return share * loss(logits.flatten(0, 1), head.weight, targets.flatten())
        targets = functional.pad(labels[:, 1:], (0, 1), value=IGNORED)
        return loss(logits.flatten(0, 1), head.weight, targets.flatten())

    head.forward, model.loss_function = lambda hidden: hidden, shifted


class ChunkedLoss(torch.autograd.Function):
    """`linear_cross_entropy` where torch has none. Each chunk makes its gradients at once."""

    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor, targets: Tensor, tokens: int) -> Any:
        count = (targets != IGNORED).sum()
        losses, hidden_gradients = [], []
        weight_gradient = torch.zeros_like(weight)
        for rows, labels in zip(hidden.split(tokens), targets.split(tokens), strict=True):
            loss, slopes = _loss_and_slopes(rows @ weight.T, labels, count)
            losses.append(loss)
            hidden_gradients.append(slopes @ weight)
            weight_gradient.addmm_(slopes.T, rows)
        context.save_for_backward(torch.cat(hidden_gradients), weight_gradient)
        return torch.stack(losses).sum()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return *(saved.mul_(gradient) for saved in context.saved_tensors), None, None


@torch.compile
def _loss_and_slopes(logits: Tensor, labels: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
    """A chunk's part of the mean loss, and its gradient in the logits."""
    logs, share = logits.float().log_softmax(1), (labels != IGNORED)[:, None] / count
    is_label = torch.arange(logits.shape[1], device=logits.device) == labels[:, None]
    loss = -(logs.gather(1, labels.clamp(min=0)[:, None]) * share).sum()
    return loss, ((logs.exp() - is_label.float()) * share).to(logits.dtype)


def use_pairwise_transport(modules: Sequence[Any]) -> None:
    """Send FSDP2's collectives as zerograph sends its own on gloo."""
    with process_groups.as_batch():
        transport = Pairwise(dist.new_group())
    for module in modules:
        module.set_custom_all_gather(_Collective(functools.partial(_all_gather, transport)))
        module.set_custom_reduce_scatter(_Collective(functools.partial(_reduce_scatter, transport)))


class _Collective:
    def __init__(self, run: Callable[[Tensor, Tensor], dist.Work | None]) -> None:
        self._run = run

    def allocate(self, size: Sequence[int], **kind: Any) -> Tensor:
        return torch.empty(size, **kind)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> dist.Work | None:
        return self._run(output_tensor, input_tensor)


class _Messages(dist.Work):
    """FSDP2 waits for an all-gather only as it needs the result, so its prefetches overlap."""

    def __init__(self, works: list[Any]) -> None:
        super().__init__()
        self._works = works

    def wait(self, timeout: Any = None) -> bool:
        while self._works:
            self._works.pop().wait()
        return True


def _all_gather(transport: Pairwise, whole: Tensor, own: Tensor) -> dist.Work:
    # FSDP2's input is a slice of its output.
    return _Messages(transport.all_gather([FlatBuffer(whole, len(own), tag=0)]))


def _reduce_scatter(transport: Pairwise, mean: Tensor, whole: Tensor) -> None:
    flat = FlatBuffer(whole, len(mean), tag=0)
    # With one other rank, its term arrives in the result.
    inbox = mean[None] if transport.size == 2 else mean.new_empty(transport.size - 1, len(mean))
    _Messages(transport.reduce_scatter([flat], [inbox])).wait()
    own, first, *others = transport.terms(flat, inbox)
    torch.lerp(first, own, 0.5, out=mean)
    for count, term in enumerate(others, 3):
        mean.lerp_(term, 1 / count)
