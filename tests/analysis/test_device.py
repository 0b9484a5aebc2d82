"""What the memory plan learns about the device and its host."""

import pytest
import torch

from zerograph.memory import rates

GPU = torch.device("cuda", 0)


@pytest.mark.parametrize(
    ("name", "world_size", "node_size", "expected"),
    [
        ("NVIDIA H100 80GB HBM3", 8, 8, (500e12, 360e9, 45e9)),
        ("NVIDIA H100 80GB HBM3", 64, 8, (500e12, 320e9, 45e9)),
        ("NVIDIA H100 80GB HBM3", 4, 1, (500e12, 40e9, 45e9)),
        ("NVIDIA H100 PCIe", 8, 8, (500e12, 45e9, 45e9)),
        ("NVIDIA A100-SXM4-40GB", 8, 8, (170e12, 230e9, 20e9)),
        ("NVIDIA A100-SXM4-80GB", 16, 8, (180e12, 160e9, 20e9)),
        ("NVIDIA GeForce RTX 4090", 2, 2, (110e12, 10e9, 20e9)),
        ("NVIDIA RTX A1000", 2, 2, (300e12, 25e9, 25e9)),
    ],
)
def test_a_live_gpu_gets_the_rates_of_its_card(monkeypatch, name, world_size, node_size, expected):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    assert rates.rates_of(GPU, world_size, node_size) == (*expected, False)


def test_transfers_between_cpu_ranks_take_their_time_from_the_compute():
    assert rates.rates_of(torch.device("cpu"), 2, 2).transfers_use_cores
