"""Packed weights on the `cuda` device."""

from unittest import mock

import pytest
import torch

from tests.quantized.test_quantized import adapters, build, train
from tests.ranks import on_ranks
from tests.world import capture


def import_libraries():
    pytest.importorskip("torchao")
    # bitsandbytes looks this up as it is imported, and a CPU build of torch lacks it.
    name = "_cuda_getCurrentRawStream"
    with mock.patch.object(torch._C, name, getattr(torch._C, name, None), create=True):
        pytest.importorskip("bitsandbytes")


@pytest.mark.parametrize("kind", [pytest.param("bnb nested", marks=pytest.mark.real_gpu), "int8"])
@on_ranks(2)
def test_adapters_train_as_in_one_process(world, kind):
    import_libraries()
    reference, model = build(kind), world.compile(build(kind))
    train(reference, world.mean)
    with capture(False):
        train(model, world.own)
    torch.testing.assert_close(adapters(model), adapters(reference), atol=1e-4, rtol=1e-4)
