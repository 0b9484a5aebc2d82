"""What a rank holds on its device."""

import copy
from unittest import mock

import pytest
import torch
import transformers as hf
from torch import nn

import zerograph
from benchmarks import window
from tests.gpu.watching import allocated
from tests.hf.test_transformers import tokens
from tests.launching import python
from tests.memory.steps import Limited, check, llama
from tests.models import Stack
from tests.ranks import on_ranks
from tests.standins import by_address, flash_attention
from tests.world import capture, data, whole

pytestmark = pytest.mark.shares_graphs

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


def of_rows(*rows):
    return lambda model, step, rank: model(data(step, rank, shape=(rows[step], 64))).mean()


@pytest.mark.parametrize(("mib", "offloads"), [(24, False), (13, True)])
@on_ranks(2)
def test_a_memory_limit_holds_with_the_default_adamw_and_equal_results(world, mib, offloads):
    source, loss = Stack(depth=12, width=64, hidden=128), of_rows(*[4096] * 4)
    adamw = lambda parameters: torch.optim.AdamW(parameters, lr=0.01, eps=0.1)  # noqa: E731
    limited = check(world, source, loss, mib, optimizer=adamw, tolerance=1e-4)
    assert zerograph.explain(limited.model).memory_plan.offloads == offloads


@on_ranks(1)
def test_a_limit_is_spent_behind_a_peak_counter_that_the_script_never_resets(world):
    rows = 2048, 2048, 2048, 3000, 1500, 3000
    limited, loss = Limited(world, Stack(depth=12, width=64, hidden=128), 16), of_rows(*rows)
    torch.cuda.reset_peak_memory_stats()
    reset = torch.cuda.reset_peak_memory_stats
    with mock.patch.object(torch.cuda, "reset_peak_memory_stats", wraps=reset) as resets:
        for step in range(len(rows)):
            result = loss(limited.model, step, 0)
            saved = allocated() - limited.before
            result.backward()
            peak = torch.cuda.max_memory_allocated() - limited.before
            assert peak <= limited.nbytes and (step < 2 or saved > 0.65 * limited.nbytes)
            # Only a size that has not been measured needs the counter.
            assert resets.call_count == (0, 0, 0, 1, 2, 2)[step], (step, resets.call_count)
            limited.optimizer.step()
            limited.optimizer.zero_grad()
    assert peak > 0.85 * limited.nbytes


@on_ranks(1)
def test_a_limit_holds_with_flash_attention_and_kernels_that_launch_by_address(world):
    source = llama(layers=6, vocabulary=256)
    flash_attention.use(source)
    by_address.use(source)

    def loss(model, step, rank):
        ids = tokens(step, rank, length=128)
        mask = torch.ones_like(ids)
        mask[0, 100 + step :] = 0
        return model(input_ids=ids, attention_mask=mask, labels=ids).loss

    check(world, source, loss, 8, tolerance=1e-4)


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
