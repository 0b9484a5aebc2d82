"""What the memory plan learns about the device and its host."""

import pytest
import torch

from zerograph import _torch
from zerograph.memory import device, rates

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
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
    assert rates.rates_of(GPU, world_size, node_size) == (*expected, False)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("NVIDIA H100 80GB HBM3", 989e12),
        ("NVIDIA H100 PCIe", 756e12),
        ("NVIDIA H200 NVL", 835e12),
        ("NVIDIA A100 80GB PCIe", 312e12),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA RTX A1000", None),
    ],
)
def test_the_peak_flops_are_the_data_sheets_or_unknown(monkeypatch, name, expected):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
    assert rates.peak_flops(GPU) == expected
    assert rates.peak_flops(torch.device("cpu")) is None


def test_transfers_between_cpu_ranks_take_their_time_from_the_compute():
    assert rates.rates_of(torch.device("cpu"), 2, 2).transfers_use_cores


@pytest.mark.parametrize(
    ("variables", "backend", "asks", "share"),
    [
        ({}, "native", True, 0.9),
        ({"PYTORCH_ALLOC_CONF": "expandable_segments:False"}, "native", False, 0.8),
        ({"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:512"}, "native", False, 0.8),
        ({"PYTORCH_ALLOC_CONF": "expandable_segments: True"}, "native", False, 0.9),
        ({}, "pluggable", False, 0.8),
    ],
)
def test_auto_leaves_more_for_fragments_if_the_user_has_ruled_out_expandable_segments(
    monkeypatch, variables, backend, asks, share
):
    settings = []
    monkeypatch.setattr(device.os, "environ", variables)
    monkeypatch.setattr(_torch, "allocator_backend", lambda: backend)
    monkeypatch.setattr(_torch, "allocator_settings", lambda: ",".join(settings))
    monkeypatch.setattr(_torch, "set_allocator_settings", settings.append)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (600, 1100))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 400)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 300)
    assert [device.auto_limit(GPU, 300, node_size=8) for _ in range(2)] == [share * 1000] * 2
    assert settings == ["expandable_segments:True"] * asks


def test_the_ranks_of_a_node_divide_what_its_container_has_left(monkeypatch, tmp_path):
    for name, text in {"max": "9000", "current": "2000", "stat": "inactive_file 1000"}.items():
        (tmp_path / f"memory.{name}").write_text(text)
    monkeypatch.setattr(device, "_CGROUPS", [(tmp_path, "memory.max", "memory.current")])
    assert device.auto_limit(torch.device("cpu"), 1000, node_size=2) == 4500
    assert device.host_room_for_activations(2, promised_bytes=3000) == 600
    assert device.host_room_for_activations(4, promised_bytes=3000) == 0
