"""What a rank holds on its device."""

import copy

import pytest
import torch
import transformers as hf
from torch import nn

import zerograph
from benchmarks import window
from tests.gpu.watching import allocated
from tests.hf.test_transformers import tokens
from tests.launching import python
from tests.models import Stack
from tests.ranks import on_ranks
from tests.world import capture, data, whole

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


@pytest.mark.parametrize(("mib", "offloads"), [(24, False), (13, True)])
@on_ranks(2)
def test_a_memory_limit_holds_with_equal_results(world, mib, offloads):
    torch.manual_seed(0)
    source, x = Stack(depth=12, width=64, hidden=128), data(world.rank, shape=(4096, 64))

    def train(**settings):
        before, model = allocated(), copy.deepcopy(source)
        world.compile(model, **settings)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

        def steps():
            for _ in range(2):
                model(x).mean().backward()
                optimizer.step()
                optimizer.zero_grad()

        return model, allocated() - before + window.peak_bytes(steps, world.device)

    (plain, free), (model, peak) = train(), train(memory_limit=f"{mib}MiB")
    assert peak <= mib * 2**20 < free, (peak, free)
    assert zerograph.explain(model).memory_plan.offloads == offloads
    torch.testing.assert_close(*map(zerograph.full_state_dict, (model, plain)))


@on_ranks(2)
def test_a_language_models_loss_goes_in_chunks(world):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = hf.LlamaConfig(vocab_size=4096, num_hidden_layers=1, **sizes)
    reference = hf.LlamaForCausalLM(config).to(world.device)
    model = world.compile(copy.deepcopy(reference))

    def loss(model, rank):
        ids = tokens(rank, length=256)
        return model(input_ids=ids, labels=ids).loss

    logits = 2 * 256 * 4096 * 4
    assert window.peak_bytes(lambda: loss(model, world.rank).backward(), world.device) < 2 * logits
    world.mean(lambda rank: loss(reference, rank)).backward()
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(whole(ours.grad), theirs.grad, atol=1e-5, rtol=1e-3)
