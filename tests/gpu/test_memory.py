"""What a rank holds on its device."""

import pytest
import torch
from torch import nn

import zerograph
from tests.gpu.watching import allocated
from tests.launching import python
from tests.models import Stack
from tests.ranks import on_ranks
from tests.world import capture, data

ON_FAKE_RANKS = """
import torch, torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from benchmarks import window

device = torch.device("cuda:0")
dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
# cuBLAS takes its workspaces from the allocator, once for each thread.
torch.nn.Linear(6, 6).to(device)(torch.ones(2, 6, device=device)).sum().backward()
print(*(window.peak_in_model_sizes(mode, device) for mode in window.MODES))
"""


@pytest.mark.parametrize("settings", [{}, {"quantized_weights": True}], ids=str)
@on_ranks(2)
def test_between_steps_a_rank_holds_its_model_states_and_little_else(world, settings):
    before = allocated()
    # The last layer is a unit of another size, as a language model's head is.
    model = nn.Sequential(Stack(width=256, hidden=512), nn.Linear(256, 2048))
    shard_elements = sum(parameter.numel() for parameter in model.parameters()) / world.size
    world.compile(model, precision="bf16", **settings)
    optimizer = zerograph.Optimizer(model, torch.optim.AdamW(model.parameters()))
    for step in range(3):
        with capture(False):
            model(data(step, shape=(3, 256))).float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    # A master and two moments in fp32.
    assert allocated() - before == pytest.approx(12 * shard_elements, rel=0.02)


def test_the_peak_as_one_of_eight_ranks(tmp_path):
    # The script ends with a backward. Autograd's device thread may still be freeing that, and
    # aborts the process if it asks for the GIL while Python exits.
    (tmp_path / "fake.py").write_text(ON_FAKE_RANKS + "import time; time.sleep(0.5)\n")
    peaks = python("-m", "tests.gpu.spawned", tmp_path / "fake.py").split()
    # Shards and their gradients are a quarter of the model.
    assert len(peaks) == 3 and all(0.25 < float(peak) < 0.7 for peak in peaks), peaks
