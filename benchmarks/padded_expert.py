"""What an expert does by hand for rows that are padded on the right.

Each function replaces the forward of a Hugging Face causal model, which then returns only its
loss. All indices are made before the first layer, so the host never waits for a busy GPU.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_outputs import CausalLMOutput

from benchmarks.workloads import IGNORED, blocks_of


def skip_ignored_labels(model: Any) -> None:
    """Run the head and the loss on the counted tokens only, as TRL does on a GPU."""

    def forward(input_ids: Tensor, attention_mask: Tensor, labels: Tensor) -> CausalLMOutput:
        counted, targets = _counted(_shifted(labels).flatten())
        output = model.base_model(input_ids=input_ids, attention_mask=attention_mask)
        return _output(model, output.last_hidden_state, counted, targets)

    model.forward = forward


def unpad(model: Any) -> None:
    """Also run the layers on one row of all real tokens. Only attention sees the rows."""
    AttentionInterface.register("repadded", _repadded_attention)
    model.set_attn_implementation("repadded")
    for block in blocks_of(model):
        block.register_forward_pre_hook(_mark_inputs, with_kwargs=True)

    def forward(input_ids: Tensor, attention_mask: Tensor, labels: Tensor) -> CausalLMOutput:
        rows, positions = attention_mask.nonzero().T.contiguous()
        counted, targets = _counted(_shifted(labels)[rows, positions])
        # Attention needs no more columns than the longest row has.
        width = int(positions.max()) + 1
        output = model.base_model(
            input_ids=input_ids[rows, positions][None],
            position_ids=_dynamic(positions[None], 1),
            token_slots=_dynamic(rows * width + positions, 0),
            padded_shape=_dynamic(rows.new_empty(len(input_ids), width, 0), 1),
        )
        return _output(model, output.last_hidden_state, counted, targets)

    model.forward = forward


def _repadded_attention(
    module: Any, *inputs: Any, token_slots: Tensor, padded_shape: Tensor, **options: Any
) -> tuple[Tensor, None]:
    """The padding follows a row's tokens, so the causal kernel serves, without any mask."""
    rows, width, _ = padded_shape.shape

    def padded(packed: Tensor) -> Tensor:
        tokens = packed[0].transpose(0, 1)
        slots = tokens.new_zeros(rows * width, *tokens.shape[1:]).index_copy(0, token_slots, tokens)
        return slots.unflatten(0, (rows, width)).transpose(1, 2)

    query, key, value = map(padded, inputs[:3])
    output, _ = sdpa_attention_forward(module, query, key, value, None, **options)
    return output.flatten(0, 1).index_select(0, token_slots)[None], None


def _dynamic(tensor: Tensor, dim: int) -> Tensor:
    """Mark a size that changes with each batch, so that the first graph serves them all."""
    torch._dynamo.maybe_mark_dynamic(tensor, dim)
    return tensor


def _mark_inputs(block: Any, args: tuple[Tensor, ...], kwargs: dict[str, Any]) -> None:
    """FSDP2's hook gives each block new tensors, which have lost their marks."""
    for tensor in (args[0], *kwargs.get("position_embeddings", ())):
        _dynamic(tensor, 1)


def _shifted(labels: Tensor) -> Tensor:
    return functional.pad(labels[:, 1:], (0, 1), value=IGNORED)


def _counted(targets: Tensor) -> tuple[Tensor, Tensor]:
    """The indices of the targets that are not ignored, and those targets."""
    (indices,) = (targets != IGNORED).nonzero(as_tuple=True)
    return indices, targets[indices]


def _output(model: Any, hidden: Tensor, counted: Tensor, targets: Tensor) -> CausalLMOutput:
    hidden = hidden.flatten(0, 1).index_select(0, counted)
    weight = model.get_output_embeddings().weight
    return CausalLMOutput(loss=_head_and_loss(_dynamic(hidden, 0), weight, _dynamic(targets, 0)))


@torch.compile
def _head_and_loss(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(functional.linear(hidden, weight).float(), targets)
