"""Each of our waits between streams is needed, and the race detector sees when it is gone."""

import contextlib
import gc
import inspect
import textwrap
import warnings
from unittest import mock

import pytest
import torch

import zerograph
from tests import hostcuda
from tests.models import Stack
from tests.ranks import on_ranks
from tests.world import capture, loss_of
from zerograph.comm import communicator
from zerograph.offload.copy_engine import CudaCopyEngine

ON = communicator.Communicator, "_on"
WAIT_STREAM = "stream.wait_stream(torch.cuda.current_stream(self.device))"
# The function, the code to take out of it, and what takes its place.
WAITS = {
    "gathers after compute": (*ON, WAIT_STREAM, f"stream is self._gather_stream or {WAIT_STREAM}"),
    "reductions after compute": (
        *ON,
        WAIT_STREAM,
        f"stream is self._reduce_stream or {WAIT_STREAM}",
    ),
    "compute after a collective": (communicator, "_wait", "work.wait()", "pass"),
    "copies after compute": (CudaCopyEngine, "_on", "stream.wait_event(ready)", "pass"),
    "the host after a copy": (CudaCopyEngine, "cross", "done.synchronize", "lambda: None"),
}


def without(holder, name, code, replacement):
    function = inspect.unwrap(getattr(holder, name))
    source, names = textwrap.dedent(inspect.getsource(function)), dict(function.__globals__)
    assert source.count(code) == 1
    exec(source.replace(code, replacement), names)
    return mock.patch.object(holder, name, names[name])


@pytest.mark.hostcuda
@pytest.mark.parametrize("wait", WAITS)
@on_ranks(2)
def test_training_fails_without(world, wait):
    def symptoms(mutation):
        """The races, and whether a step was skipped: a copy that is not waited for reads as NaN."""
        model = world.compile(Stack(), offload_optimizer="cpu")
        optimizer = zerograph.Optimizer(model, torch.optim.AdamW(model.parameters()))
        with mutation, capture(False), warnings.catch_warnings(action="ignore"):
            for step in range(2):
                loss_of(model, step, world.rank).backward()
                optimizer.step()
                optimizer.zero_grad()
        return hostcuda.device.take_races(), optimizer.skipped_steps

    assert symptoms(contextlib.nullcontext()) == ([], 0)
    assert any(symptoms(without(*WAITS[wait])))
    # What is left of the broken model must not count against the next test.
    gc.collect()
    hostcuda.device.take_races()
