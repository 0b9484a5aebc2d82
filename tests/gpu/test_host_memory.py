"""Offloaded activations take little more pinned memory than their own bytes."""

import weakref
from unittest import mock

import torch

from tests.ranks import on_ranks
from zerograph.offload.activations import ActivationOffloader
from zerograph.offload.copy_engine import SLAB_FILL, CudaCopyEngine


@on_ranks(1)
def test_activations_just_over_a_power_of_two_share_pinned_blocks(world):
    engine, blocks = CudaCopyEngine(world.device), []
    offloader, allocate = ActivationOffloader(engine, threshold=1), engine.pinned
    offloader.enabled = True

    def pinned(nbytes):
        block = allocate(nbytes)
        # That is what torch's allocator takes for it.
        blocks.append((1 << (nbytes - 1).bit_length(), weakref.ref(block.untyped_storage())))
        return block

    tensors = [torch.randn(2**12 + 1, device=world.device) for _ in range(32)]
    with mock.patch.object(engine, "pinned", pinned):
        on_host = [offloader.offload([tensor])[0] for tensor in tensors]
        offloader.finish_offloads()
    assert SLAB_FILL * sum(size for size, _ in blocks) <= sum(t.nbytes for t in tensors)
    assert all(tensor.is_pinned() for tensor in on_host)
    while on_host:
        assert torch.equal(offloader.wait(on_host.pop()), tensors.pop())
    assert not any(block() for _, block in blocks)
