"""Trains under a memory limit beside the one-process oracle, and measures each step's real peak."""

import copy
import gc
import re
import warnings
from unittest import mock

import pytest
import torch
import transformers as hf
from torch import nn

import zerograph
from benchmarks import allocator
from tests.models import Block
from zerograph.memory.choose import options_of
from zerograph.memory.device_limit import DeviceLimit

MIB = 2**20


class Wide(Block):
    def __init__(self, dropout=0.0):
        super().__init__(32, 256)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return x + self.down(self.dropout(self.up(x).tanh()))


def llama(layers=4, vocabulary=2048):
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 2}
    config = hf.LlamaConfig(vocab_size=vocabulary, num_hidden_layers=layers, **sizes)
    return hf.LlamaForCausalLM(config)


def levels(model):
    return [level.name.lower() for level in zerograph.explain(model).memory_plan.levels.values()]


def at_level(level):
    """Give all blocks this level, whatever the limit."""

    def options(device, block, **_):
        return options_of({level: block.costs.at(block.sizes, level)}, device.rates, False)

    return mock.patch.object(DeviceLimit, "options", options)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.05)


class Limited:
    """A model with a limit of so many MiB beyond the tensors that the process has already."""

    def __init__(self, world, source, mib, optimizer=sgd, **settings):
        gc.collect()
        self.world, self.before = world, allocator.live_bytes(world.device)
        self.nbytes, self.peaks = mib and int(mib * MIB), []
        limit = mib and self.before + self.nbytes
        settings = {"hostile": False, "capture": "blocks", "memory_limit": limit, **settings}
        self.model = world.compile(copy.deepcopy(source), **settings)
        self.optimizer = optimizer([p for p in self.model.parameters() if p.requires_grad])

    def measure(self, work):
        allocator.reset_peak(self.world.device)
        work()
        self.peaks.append(allocator.peak_bytes(self.world.device) - self.before)
        return self.peaks[-1]

    def step(self, loss_of):
        def work():
            loss_of(self.model).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()

        return self.measure(work)

    def train(self, loss, steps=4):
        """Take steps on `loss(model, step, rank)`, which must hold the limit without a warning."""
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*memory_limit")
            for step in range(steps):
                self.step(lambda model, step=step: loss(model, step, self.world.rank))
        assert self.nbytes is None or max(self.peaks) <= self.nbytes, self.report()
        return self

    def assert_spent(self):
        assert set(levels(self.model)) != {"everything"}, self.report()
        assert min(self.peaks[2:]) >= 0.85 * self.nbytes, self.report()

    def report(self):
        return [round(peak / MIB, 2) for peak in self.peaks], self.nbytes / MIB, levels(self.model)

    def minimum(self, loss):
        """Return the MiB that the error of a limit which is too small asks for."""
        with pytest.raises(zerograph.ConfigError, match="'memory_limit' is") as caught:
            self.train(loss)
        return (
            int(re.search(r"minimum [a-z ]+ is (\d+) MiB", str(caught.value))[1])
            - self.before / MIB
        )


def check(world, source, loss, mib, steps=4, optimizer=sgd, tolerance=1e-5, **settings):
    """Assert that a limit holds, that it is spent, and that the weights are the oracle's."""
    # The oracle comes first, since its tensors would count against the limit.
    expected = trained_in_one_process(world, source, loss, steps, optimizer)
    moved = max((p.cpu() - expected[name]).abs().max() for name, p in source.named_parameters())
    assert moved > 10 * tolerance, "the training is too weak to tell right from wrong"
    limited = Limited(world, source, mib, optimizer, **settings).train(loss, steps)
    if levels(limited.model) and steps > 2:
        limited.assert_spent()
    for name, parameter in limited.model.named_parameters():
        found = parameter.detach().full_tensor().cpu()
        torch.testing.assert_close(found, expected[name], atol=tolerance, rtol=tolerance)
    return limited


def trained_in_one_process(world, source, loss, steps, optimizer=sgd):
    plain = copy.deepcopy(source).to(world.device)
    updater = optimizer([p for p in plain.parameters() if p.requires_grad])
    for step in range(steps):
        world.mean(lambda rank, step=step: loss(plain, step, rank)).backward()
        updater.step()
        updater.zero_grad()
    return {name: p.detach().cpu() for name, p in plain.named_parameters()}
