"""Muon, Adafactor and the 8-bit optimizers on the `cuda` device, against one process."""

import pytest
import torch

from tests.gpu.watching import host_waits
from tests.optim import test_muon as on_cpus
from tests.optim.sharded_updates import (
    BLOCKS,
    MATRICES,
    TENSORS,
    assert_same_weights,
    backward,
    named,
    train_both,
    whole_state,
)
from tests.ranks import on_ranks, slow

MUON, ADAFACTOR = "torch.optim.Muon", "torch.optim.Adafactor"


def check(world, shapes, kind, stage, tolerance=0.0, **options):
    model, ours, reference, theirs = train_both(
        world, shapes, lambda params: named(kind)(params, **options), stage=stage
    )
    assert_same_weights(model, reference, tolerance)
    # This also compares the devices on which the state lies.
    torch.testing.assert_close(
        whole_state(ours, model), whole_state(theirs, reference), atol=tolerance, rtol=tolerance
    )


@pytest.mark.parametrize("stage", [1, 3])
@on_ranks(3, slow(2))
def test_muon(world, stage):
    check(world, MATRICES, MUON, stage, lr=0.05)


@pytest.mark.parametrize(
    ("kind", "stage"),
    [(ADAFACTOR, 3), slow(ADAFACTOR, 1), slow("transformers.optimization.Adafactor", 3)],
)
@on_ranks(3, slow(2))
def test_adafactor(world, kind, stage):
    check(world, TENSORS, kind, stage, 1e-5, weight_decay=0.1)


@pytest.mark.parametrize(
    ("library", "stage"),
    [
        ("torchao", 3),
        slow("torchao", 1),
        pytest.param("bitsandbytes", 3, marks=pytest.mark.real_gpu),
    ],
)
@on_ranks(3, slow(2))
def test_8_bit_adamw(world, library, stage):
    pytest.importorskip(library)
    check(world, BLOCKS, f"{library}.optim.AdamW8bit", stage, lr=0.02)


@pytest.mark.parametrize("kind", [MUON, ADAFACTOR])
@on_ranks(2)
def test_the_host_does_not_wait_for_a_step(world, kind):
    model, ours, *_ = train_both(world, MATRICES, lambda params: named(kind)(params, lr=0.05))
    backward(model, world.own, 0)
    assert host_waits(ours.step) == 0


@pytest.mark.exhaustive
@on_ranks(4)
def test_the_benchmark_of_muon(world, tmp_path):
    on_cpus.test_the_benchmarks_peer_gives_the_same_weights_on_uneven_shards.body(world, tmp_path)
