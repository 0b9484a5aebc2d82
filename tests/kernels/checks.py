"""Compares each Triton kernel with its torch version: `checks.py DEVICE`.

It is a process of its own, since Triton reads TRITON_INTERPRET as it is imported.
"""

import copy
import math
import sys
from unittest import mock

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import zerograph
from tests.models import Stack
from tests.world import capture, data
from zerograph.comm.transports import packets_in
from zerograph.kernels import (
    accumulate,
    accumulate_triton,
    adamw,
    adamw_triton,
    multi_tensor,
    norm,
    norm_triton,
    quantize,
    quantize_triton,
)
from zerograph.kernels.cross_entropy import Transform, cross_entropy, cross_entropy_in_torch
from zerograph.sharding.backend_traits import GRADIENT_FORMAT, WEIGHT_FORMAT

DEVICE = torch.device(sys.argv[1])
NARROW = torch.bfloat16, torch.float16
HYPERPARAMETERS = adamw.Settings(0.5, (0.9, 0.999), 1e-8, 0.0, True)

drawn = settings(derandomize=True, deadline=None, database=None, max_examples=30)
dtypes = st.sampled_from([torch.float32, *NARROW])
edges = st.builds(lambda blocks, off: 2048 * blocks + off, st.integers(1, 6), st.integers(-1, 1))
sizes = st.integers(0, 40) | edges | st.integers(0, 10_000)
# A size and a start in the buffer for each tensor of a launch, which may be aligned or not.
places = st.lists(st.tuples(sizes, st.sampled_from([0, 0, 1, 3])), min_size=1, max_size=3)
# With few programs, each goes round its loop.
programs = st.sampled_from([2, 1024]).map(lambda n: mock.patch.object(multi_tensor, "PROGRAMS", n))


def fenced(size, dtype, start):
    """Random values in the middle of a buffer, so that a write beside them shows."""
    buffer = torch.randn(start + size + 5).to(DEVICE, dtype)
    return buffer, lambda whole: whole[start : start + size]


def assert_same(ours, theirs):
    # The interpreter cuts off bf16's last bit where a GPU rounds it.
    rtol = 2e-6 if ours.dtype == torch.float32 else 1.01 * torch.finfo(ours.dtype).eps
    torch.testing.assert_close(ours, theirs, rtol=rtol, atol=1e-6)


@drawn
@given(places, dtypes, dtypes, st.sampled_from([1, 1 / 3, 2**-6]), st.booleans(), programs)
def check_accumulate(places, bucket_dtype, term_dtype, scale, overwrite, programs):
    buffers, ours, theirs = [], [], []
    for size, start in places:
        buffer, inside = fenced(size, bucket_dtype, start)
        term = inside(fenced(size, term_dtype, start)[0])
        if overwrite:
            inside(buffer).fill_(math.nan)
        buffers.append((buffer, buffer.clone()))
        ours.append((inside(buffers[-1][0]), term))
        theirs.append((inside(buffers[-1][1]), term))
    with programs:
        accumulate_triton.accumulate(ours, scale, overwrite=overwrite)
    accumulate.accumulate_in_torch(theirs, scale, overwrite=overwrite)
    for pair in buffers:
        assert_same(*pair)


@drawn
@given(places, st.data(), programs)
def check_norm(places, extra, programs):
    tensors = []
    for size, start in places:
        dtype = extra.draw(dtypes)
        buffer, inside = fenced(size, dtype, start)
        buffer[start + size] = math.nan
        specials = [None, math.inf, -math.inf, math.nan, torch.finfo(dtype).max]
        if size and (special := extra.draw(st.sampled_from(specials))):
            inside(buffer)[extra.draw(st.integers(0, size - 1))] = special
        tensors.append(inside(buffer))
    with programs:
        nothing, *squares = norm_triton.squared_norms([None, *tensors], DEVICE).tolist()
    assert nothing == 0
    for ours, values in zip(squares, tensors, strict=True):
        theirs = norm.squared_norm_on_host(values.cpu())
        assert math.isfinite(ours) == math.isfinite(theirs) == bool(values.isfinite().all())
        assert not math.isfinite(ours) or math.isclose(ours, theirs, rel_tol=1e-5)


@drawn
@given(
    places,
    dtypes,
    st.builds(
        adamw.Settings,
        lr=st.sampled_from([0.0, 1e-3, 0.1]),
        betas=st.sampled_from([(0.9, 0.999), (0.0, 0.95)]),
        eps=st.sampled_from([1e-8, 0.1]),
        weight_decay=st.sampled_from([0.0, 0.1]),
    ),
    st.sampled_from([(1.0, 0.0), (3.7, 0.0), (65536.0, 0.0), (math.nan, 1.0)]),
    st.data(),
    programs,
)
def check_adamw(places, gradient_dtype, hyper, scale, extra, programs):
    pairs, ours, theirs = [], [], []
    for size, start in places:
        copy_dtype = extra.draw(st.sampled_from([None, *NARROW]))
        kinds = torch.float32, gradient_dtype, torch.float32, torch.float32, copy_dtype or NARROW[0]
        buffers, (inside, *_) = zip(*(fenced(size, kind, start) for kind in kinds), strict=True)
        buffers[3].square_().add_(0.01)
        twins = [buffer.clone() for buffer in buffers]
        for shards, own in ((ours, buffers), (theirs, twins)):
            shards.append(adamw.Shard(*map(inside, own[:4]), copy_dtype and inside(own[4])))
        pairs += [(buffers[position], twins[position]) for position in (0, 2, 3, 4)]

    counts = [extra.draw(st.sampled_from([1.0, 2.0, 1000.0])) for _ in places]
    steps, scale = (torch.tensor(values, device=DEVICE) for values in (counts, scale))
    with programs:
        adamw_triton.update(ours, steps, hyper, adamw.GradScale(*scale))
    adamw.update_in_torch(theirs, steps, hyper, adamw.GradScale(*scale))
    for pair in pairs:
        assert_same(*pair)


def check_cross_entropy():
    for dtype, classes in ((torch.float32, 3), (torch.bfloat16, 8192), (torch.float32, 8200)):
        for transform in (Transform(), Transform(0.25), Transform(0.5, 3.0)):
            logits = (4 * torch.randn(3, classes)).to(DEVICE, dtype)
            logits[1, 1] = -math.inf
            targets = torch.tensor([0, 2, classes - 1], device=DEVICE)
            expected = cross_entropy_in_torch(logits, targets, transform)
            for overwrite in (False, True):
                losses, gradient = cross_entropy(logits, targets, transform, overwrite=overwrite)
                assert (gradient is logits) == overwrite
                torch.testing.assert_close(losses, expected[0], atol=1e-5, rtol=1e-5)
                assert_same(gradient, expected[1])
    losses, _ = cross_entropy(logits, targets + classes, transform, overwrite=False)
    assert losses.isnan().all()


def check_that_many_tensors_take_one_launch():
    shards = [
        adamw.Shard(*torch.rand(4, 8 * size, device=DEVICE), None) for size in range(1, 1000, 90)
    ]
    steps, scale = torch.ones(len(shards), device=DEVICE), adamw.GradScale.known(1, DEVICE)
    for module, work in {
        accumulate_triton: lambda: accumulate.accumulate(shard[:2] for shard in shards),
        norm_triton: lambda: norm.squared_norms([shard.gradient for shard in shards], DEVICE),
        adamw_triton: lambda: adamw.update(shards, steps, HYPERPARAMETERS, scale),
    }.items():
        with mock.patch.object(module.kernel, "run", wraps=module.kernel.run) as launch:
            work()
        assert launch.call_count == 1, module


@drawn
@given(
    st.integers(1, 70) | st.integers(1, 5000),
    st.integers(1, 3),
    dtypes,
    st.sampled_from([WEIGHT_FORMAT, GRADIENT_FORMAT]),
    st.sampled_from([None, 0.0, 1e-40, math.inf, math.nan]),
)
def check_quantize(size, rows, dtype, code, special):
    values, chunk = torch.randn(size).to(DEVICE, dtype), -(-size // rows)
    if special is not None:
        values[: 1 if special else code.block] = special
    results = []
    for encode, decode in (
        (quantize_triton.quantize, quantize_triton.dequantize),
        (quantize.quantize_in_torch, quantize.dequantize_in_torch),
    ):
        message = torch.full((2, rows, code.nbytes([chunk])), 255, dtype=torch.uint8, device=DEVICE)
        for term in message:
            encode(values, chunk, packets_in(term, code))
        buffer, inside = fenced(size, torch.float32, 1)
        buffer.zero_()
        decode(inside(buffer), chunk, packets_in(message, code))
        assert buffer[0] == 0 and not buffer[size + 1 :].any()
        results.append(inside(buffer) / 2)

    finite = results[1].isfinite()
    assert torch.equal(results[0].isfinite(), finite)
    assert bool(finite[0]) == (special is None or math.isfinite(special))
    assert finite[code.block :].all() and (special != 0 or not results[0][: code.block].any())
    level = values.float().nan_to_num(0, 0, 0).abs().max() / (2 ** (code.bits - 1) - 1)
    for result in results:
        assert ((result - values).abs()[finite] <= 0.501 * level + 1e-36).all()
    # A value halfway between two levels may go either way.
    assert ((results[0] - results[1]).abs()[finite] > 1e-5).sum() <= 1 + size // 50


def check_that_training_uses_them():
    def train(model):
        config = {"gradient_clipping": 0.5, "initial_scale_power": 6, "persistence_threshold": 8}
        config = zerograph.Config(stage=1, precision="fp16", backend="eager", **config)
        zerograph.compile(model, config)
        optimizer = zerograph.Optimizer(model, torch.optim.AdamW(model.parameters(), 0.01, eps=0.1))
        for step in range(3):
            with capture(False), model.no_sync():
                for micro in range(2):
                    loss = model(data(step, micro).to(DEVICE)).float().square().mean()
                    optimizer.scale(loss).backward()
            optimizer.step()
            optimizer.zero_grad()
        return zerograph.full_state_dict(model)

    model = Stack(depth=2).to(DEVICE)
    with (
        mock.patch.object(accumulate, "suits_triton", lambda *_: False),
        mock.patch.object(norm, "suits_triton", lambda *_: False),
        mock.patch.object(adamw, "suits_triton", lambda *_: False),
    ):
        theirs = train(copy.deepcopy(model))
    with (
        mock.patch.object(accumulate, "accumulate_in_torch", None),
        mock.patch.object(norm, "squared_norm_on_host", None),
        mock.patch.object(adamw, "update_in_torch", None),
    ):
        torch.testing.assert_close(train(model), theirs)


def check_past_two_billion_elements():
    values = torch.zeros(2**31 + 5000, dtype=torch.float16, device=DEVICE)
    values[-1] = 3
    accumulate.accumulate([(values, values)])
    assert norm.squared_norms([values], DEVICE).tolist() == [36]
    master, mean, variance = (torch.zeros_like(values, dtype=torch.float32) for _ in range(3))
    steps, scale = torch.ones(1, device=DEVICE), adamw.GradScale.known(1, DEVICE)
    shard = adamw.Shard(master, values, mean, variance, values)
    adamw.update([shard], steps, HYPERPARAMETERS, scale)
    assert values[-2:].tolist() == [0, -0.5]


if __name__ == "__main__":
    torch.manual_seed(0)
    check_accumulate()
    check_norm()
    check_adamw()
    check_quantize()
    check_cross_entropy()
    check_that_many_tensors_take_one_launch()
    check_that_training_uses_them()
    if DEVICE.type == "cuda" and torch.cuda.mem_get_info()[0] > 32 * 2**30:
        check_past_two_billion_elements()
    print("passed")
